"""An index says where each image lies in some large files. It is built once, and kept in the cache.

Bytes that cannot be read where they lie, such as those of a `.tar.gz`, are copied to one more file beside the index.
"""

import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.runtime.console import say
from redistill.sources.cache import check_unpacked_size, entry_for, holding, making
from redistill.sources.columns import Unlabelled
from redistill.sources.decode import Unreadable
from redistill.sources.encoded import EncodedSource
from redistill.sources.listing import Listing
from redistill.sources.members import Span
from redistill.sources.source import Parts, Source
from redistill.store.files import load_checked, pack_checked, write_whole
from redistill.store.names import Names

_VERSION = 1  # Raise it when the same files would give another index.
_INDEX = "index.safetensors"
_UNPACKED = "unpacked.bin"
_LARGEST_IMAGE_BYTES = 2_000_000_000

_PLAIN, _DEFLATED, _COPIED = range(3)
_COLUMNS = 6
"""A place is a row of int64: file, offset, stored length, size, how it is stored, and CRC-32 or -1."""
_SIZE = 3


class Index(NamedTuple):
    tensors: dict[str, torch.Tensor]
    notes: dict[str, Any]
    files: list[str]
    """The indexed files, and last the file of copied bytes."""


class Builder:
    """Collects the places of files' contents, and then the parts that a data set makes of them."""

    def __init__(self, files: Sequence[Path], where: str, max_gb: float, copies: IO[bytes], entry: Path) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.notes: dict[str, Any] = {"parts": {}}
        self.unpacked_bytes = 0
        self._files = [*map(str, files), copies.name]
        self._where = where
        self._max_gb = max_gb
        self._copies = copies
        self._entry = entry
        self._places = array("q")

    def in_place(self, file: int, span: Span, size: int) -> int:
        """Returns the new place's number."""
        if span.deflated:
            self._count(size)
        return self._add(file, span.offset, span.length, size, _DEFLATED if span.deflated else _PLAIN, span.crc)

    def copied(self, file: int, chunks: Iterable[bytes]) -> int:
        offset = self._copies.tell()
        if offset == 0:
            say(f"{self._where} cannot be read in place: unpacking it, once, into {self._entry}")
        for chunk in chunks:
            self._count(len(chunk))
            self._copies.write(chunk)
        size = self._copies.tell() - offset
        return self._add(file, offset, size, size, _COPIED, -1)

    def read(self, place: int, name: str) -> bytes:
        self._copies.flush()
        return read_place(self._files, self._places[place * _COLUMNS : (place + 1) * _COLUMNS], lambda: name)

    def file_of(self, place: int) -> str:
        return self._files[self._places[place * _COLUMNS]]

    def add_part(self, split: str, listing: Listing, places: Sequence[int], folder: str = "") -> None:
        """`places` has a number for each name of `listing`. The names are below `folder` of their archive."""
        rows = np.frombuffer(self._places, np.int64).reshape(-1, _COLUMNS)[np.asarray(places)]
        self.tensors[f"{split}/places"] = torch.from_numpy(rows)
        self.tensors[f"{split}/names"] = listing.names.text
        self.tensors[f"{split}/targets"] = listing.targets
        self.notes["parts"][split] = {"classes": listing.classes, "folder": folder}

    def add_problem(self, split: str, error: RedistillError) -> None:
        """A split that cannot be used is refused only if it is asked for."""
        self.notes["parts"][split] = {"problem": str(error), "unlabelled": isinstance(error, Unlabelled)}

    def _add(self, *place: int) -> int:
        self._places.extend(place)
        return len(self._places) // _COLUMNS - 1

    def _count(self, size: int) -> None:
        self.unpacked_bytes += size
        check_unpacked_size(self._where, self.unpacked_bytes, self._max_gb)


def indexed(files: Sequence[Path], where: str, data: Data, build: Callable[[Builder], None], key: str = "") -> Index:
    """The index that `build` makes of `files`, from the cache if they have not changed."""
    entry = entry_for("indexes", files, [_VERSION, key, data.image_column, data.label_column])
    index = _load(entry, files)
    if index is None:
        with holding(entry):
            index = _load(entry, files) or _make(entry, files, where, data, build)
    check_unpacked_size(where, index.notes["unpacked_bytes"], data.max_unpack_gb)
    return index


def _make(entry: Path, files: Sequence[Path], where: str, data: Data, build: Callable[[Builder], None]) -> Index:
    say(f"indexing {where}, once")
    with making(entry) as folder, open(folder / _UNPACKED, "wb") as copies:
        builder = Builder(files, where, data.max_unpack_gb, copies, entry)
        build(builder)
        notes = {**builder.notes, "unpacked_bytes": builder.unpacked_bytes, "copied_bytes": copies.tell()}
        write_whole(folder / _INDEX, pack_checked(builder.tensors, notes))
    index = _load(entry, files)
    assert index is not None
    return index


def _load(entry: Path, files: Sequence[Path]) -> Index | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if (loaded := load_checked((entry / _INDEX).read_bytes())) is not None:
            tensors, notes = loaded
            if (entry / _UNPACKED).stat().st_size == notes["copied_bytes"]:
                return Index(tensors, notes, [*map(str, files), str(entry / _UNPACKED)])
    return None


def read_place(files: Sequence[str], place: Sequence[int], name: Callable[[], str]) -> bytes:
    """No file stays open, so a source can be forked or pickled, and a thousand shards need no more handles than one."""
    file, offset, length, size, how, crc = place
    if size > _LARGEST_IMAGE_BYTES:
        raise Unreadable(f"{name()} is over 2 GB")
    with open(files[-1 if how == _COPIED else file], "rb", buffering=0) as stream:
        stream.seek(offset)
        data = stream.read(length)
    if how == _DEFLATED:
        with suppress(zlib.error):
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1)
    if len(data) != size or (crc >= 0 and zlib.crc32(data) != crc):
        raise Unreadable(f"{name()} is damaged inside its archive")
    return data


class IndexedSource(EncodedSource):
    def __init__(self, where: str, listing: Listing, files: list[str], places: torch.Tensor, folder: str) -> None:
        super().__init__(where, listing)
        self._files = files
        self._places = places
        self._folder = folder

    def path(self, position: int) -> str:
        return f"{self._files[self._places.numpy()[position, 0]]}{self._folder}/{self.names[position]}"

    def _size(self, position: int) -> int:
        return int(self._places[position, _SIZE])

    def _all_sizes(self) -> torch.Tensor:
        return self._places[:, _SIZE].contiguous()

    def _bytes(self, position: int) -> bytes:
        return read_place(self._files, self._places.numpy()[position].tolist(), partial(self.path, position))


def parts_of(index: Index, where: str) -> Parts:
    def open_part(split: str) -> Source:
        part = index.notes["parts"][split]
        if "problem" in part:
            raise Unlabelled(part["problem"]) if part["unlabelled"] else RedistillError(part["problem"])
        names = Names.from_text(index.tensors[f"{split}/names"])
        listing = Listing(part["classes"], names, index.tensors[f"{split}/targets"])
        shown = f"{where} ({split})" if split else where
        return IndexedSource(shown, listing, index.files, index.tensors[f"{split}/places"], part["folder"])

    return {split: partial(open_part, split) for split in index.notes["parts"]}
