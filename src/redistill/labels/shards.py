"""A shard: one byte record a batch, with offsets and digests, in a safetensors file. Any record can be read alone."""

import json
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from redistill.errors import RedistillError
from redistill.store.files import pack_tensors


class Seal(NamedTuple):
    """What ties a shard to its store."""

    codec: str
    store: str
    """A digest of the store's settings, inputs and fitted codec."""


def shard_name(batches: range) -> str:
    return f"batches-{batches.start:08d}-{batches.stop - 1:08d}.safetensors"


def _record_digest(record: bytes, seal: Seal, batch: int) -> int:
    # Seeded by store and position, so that a good record from another store, or another place, does not pass.
    return xxhash.xxh3_64_intdigest(record, seed=xxhash.xxh3_64_intdigest(f"{seal.store}/{batch}".encode()))


def pack_shard(records: Sequence[bytes], batches: range, seal: Seal) -> bytes:
    digests = [_record_digest(record, seal, batch) for record, batch in zip(records, batches, strict=True)]
    tensors = {
        "digests": torch.from_numpy(np.array(digests, np.uint64).view(np.int64)),
        "offsets": torch.from_numpy(np.cumsum([0, *map(len, records)], dtype=np.int64)),
        "records": torch.frombuffer(bytearray().join(records), dtype=torch.uint8),
    }
    return pack_tensors(tensors, {**seal._asdict(), "first_batch": batches.start})


class Shard:
    """Holds the index only. The file is opened for each read, so a loader's workers share no file position."""

    def __init__(self, path: Path, batches: range, seal: Seal) -> None:
        self.path, self.batches, self._seal = path, batches, seal
        try:
            with path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(min(length, 1 << 16)))
                count = len(batches)
                index = np.frombuffer(file.read(8 * (2 * count + 1)), "<u8")
                self._digests, self._offsets, self._start = index[:count], index[count:], file.tell()
                size = file.seek(0, 2) - self._start
            notes = json.loads(header["__metadata__"]["redistill"])
            sound = notes == {**seal._asdict(), "first_batch": batches.start}
            sound &= header["records"] == {
                "dtype": "U8",
                "shape": [size],
                "data_offsets": [index.nbytes, index.nbytes + size],
            }
            sound &= self._offsets[-1] == size and bool(np.all(self._offsets[:-1] <= self._offsets[1:]))
        except (FileNotFoundError, struct.error, ValueError, KeyError, TypeError, IndexError):
            sound = False
        if not sound:
            raise self._damaged("is missing, cut short or damaged")

    def read(self, batch: int) -> bytes:
        place = batch - self.batches.start
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._start + int(self._offsets[place]))
            record = file.read(int(self._offsets[place + 1] - self._offsets[place]))
        if _record_digest(record, self._seal, batch) != self._digests[place]:
            raise self._damaged(f"is damaged in batch {batch}")
        return record

    def __iter__(self) -> Iterator[bytes]:
        return (self.read(batch) for batch in self.batches)

    def _damaged(self, how: str) -> RedistillError:
        return damaged_shard(self.path, how)


def damaged_shard(path: Path, how: str) -> RedistillError:
    return RedistillError(f"the label shard {path} {how}. `redistill relabel` rebuilds only that shard.")
