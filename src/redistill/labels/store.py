"""Reading a label store: for every batch of every epoch, its plan and the teacher's logits.

A shard is a safetensors file of one byte record a batch, with offsets and digests. Any record can be read alone.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
import xxhash
from pydantic import BaseModel, ConfigDict, Field, model_validator

from redistill.errors import RedistillError
from redistill.labels.codecs import unpack_codec
from redistill.labels.plan import Plan
from redistill.models.info import ModelInfo
from redistill.recipe.types import Count, Mix
from redistill.store.catalog import Catalog, Names
from redistill.store.files import digest, pack_tensors
from redistill.store.manifest import Manifest, Spec, require_manifest

CATALOG = "catalog.safetensors"
CODEC = "codec.safetensors"
_OPEN_SHARDS = 64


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
            raise _damaged_shard(self.path, "is missing, cut short or damaged")

    def read(self, batch: int) -> bytes:
        place = batch - self.batches.start
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._start + int(self._offsets[place]))
            record = file.read(int(self._offsets[place + 1] - self._offsets[place]))
        if _record_digest(record, self._seal, batch) != self._digests[place]:
            raise _damaged_shard(self.path, f"is damaged in batch {batch}")
        return record


def _damaged_shard(path: Path, how: str) -> RedistillError:
    return RedistillError(f"the label shard {path} {how}. `redistill relabel` rebuilds only that shard.")


class Layout(BaseModel):
    """All that a later stage needs to know of a store, so that the user need not say it again."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    model_info: ModelInfo = Field(alias="teacher")
    """The teacher's classes and preprocessing."""
    columns: Annotated[tuple[int, ...], Field(min_length=1)]
    """The teacher's class index of each stored logit."""
    chosen_classes: bool = False
    """Whether `recover.classes` picked the classes, so that validation may have others."""
    images: Count
    skipped: tuple[str, ...] = ()
    epochs: Count
    batches: Count
    """In one epoch."""
    views: Count
    """In one epoch."""
    batch_size: Count
    shard_batches: Count
    mix: Mix
    planner: str
    teacher_mode: str = "eval"

    @model_validator(mode="after")
    def _columns_are_classes(self) -> Self:
        if not all(0 <= column < len(self.model_info.classes.names) for column in self.columns):
            raise ValueError("a column is not one of the teacher's classes")
        return self

    @property
    def class_names(self) -> list[str]:
        return [self.model_info.classes.names[column] for column in self.columns]

    def shard_of(self, number: int) -> range:
        """Batches are numbered straight through the epochs."""
        start = number - number % self.shard_batches
        return range(start, min(start + self.shard_batches, self.epochs * self.batches))

    def shards(self) -> list[range]:
        return [self.shard_of(start) for start in range(0, self.epochs * self.batches, self.shard_batches)]

    def file_names(self) -> list[str]:
        return [CATALOG, CODEC, *map(shard_name, self.shards())]


def catalog_bytes(images: int, name_bytes: int) -> int:
    """An upper bound on the size of the catalog's file."""
    return 400 + 24 * images + name_bytes


def read_catalog(folder: Path, manifest: Manifest) -> Catalog:
    tensors = safetensors.torch.load(manifest.read_file(folder, CATALOG))
    return Catalog(Names.from_text(tensors["names"]), tensors["sizes"], tensors["digests"], tensors["targets"])


def seal_of(spec: Spec, codec: str, packed_codec: bytes) -> Seal:
    return Seal(codec, digest(spec.lineage.encode() + packed_codec))


class LabelStore:
    """Opening checks names and sizes. A record's digest is checked whenever it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = require_manifest(folder, "labels", "relabel")
        self.layout = self.manifest.details_as(Layout, folder)
        self.preprocessing = self.layout.model_info.preprocessing
        for name, problem in self.manifest.problems(folder, deep=False).items():
            if name not in (CATALOG, CODEC):
                raise _damaged_shard(folder / name, problem)
        packed = self.manifest.read_file(folder, CODEC)
        if (fitted := unpack_codec(packed)) is None or fitted.codec.columns != len(self.layout.columns):
            raise RedistillError(f"{folder / CODEC} is not the codec of these labels. Copy it again.")
        self.codec, self.signal_lost = fitted
        self._seal = seal_of(self.manifest.spec, fitted.codec.name, packed)
        self._shards: dict[int, Shard] = {}

    def catalog(self) -> Catalog:
        return read_catalog(self.folder, self.manifest)

    def read(self, epoch: int, batch: int) -> tuple[Plan, np.ndarray]:
        """The plan and the float32 [views, classes] logits of one batch."""
        if not (0 <= epoch < self.layout.epochs and 0 <= batch < self.layout.batches):
            raise RedistillError(
                f"{self.folder} has {self.layout.epochs} epochs of {self.layout.batches} batches, "
                f"so no batch {batch} of epoch {epoch}"
            )
        number = epoch * self.layout.batches + batch
        plan, rest = Plan.unpack(self._shard(self.layout.shard_of(number)).read(number))
        return plan, self.codec.decode(plan, rest)

    def _shard(self, batches: range) -> Shard:
        if batches.start not in self._shards:
            if len(self._shards) >= _OPEN_SHARDS:
                self._shards.clear()
            path = self.folder / shard_name(batches)
            self._shards[batches.start] = Shard(path, batches, self._seal)
        return self._shards[batches.start]

    def __iter__(self) -> Iterator[tuple[Plan, np.ndarray]]:
        return (self.read(*divmod(n, self.layout.batches)) for n in range(self.layout.epochs * self.layout.batches))
