"""A source is labelled images that can be read in any order, from pixels in memory or from files such as JPEGs."""

import copy
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from redistill.errors import RedistillError, listed
from redistill.recipe.types import PLAIN_DECODING, Decoding
from redistill.runtime.console import notice
from redistill.runtime.hardware import cores
from redistill.sources.cache import remembered
from redistill.sources.decode import (
    Unreadable,
    decode,
    deep_values,
    fitted,
    fitted_shape,
    has_unread_format,
    read_shape,
    thumbnail,
    thumbnail_of,
    to_pillow,
    with_channels,
)
from redistill.sources.labels import Unlabelled
from redistill.sources.listing import Listing
from redistill.store.files import digest_of_json

T = TypeVar("T")

_REMEMBERED_FILES = 1_000  # Fewer files are so quick to read again that nothing is cached.
_THREADED_BYTES = 20_000  # Smaller files spend their time in Python, where threads only get in each other's way.
_THUMBNAIL_BYTES = 8 * 8 * 3
_SKIP_HINT = "Replace or remove such files, or set data.skip_unreadable=true."
# Up to these sizes, every file is read before any work. Past them, a file is first read when it is needed.
_SCAN_FILES = 150_000
_SCAN_BYTES = 2_000_000_000


def is_quick_to_read(images: int, size: int) -> bool:
    return images <= _SCAN_FILES and size <= _SCAN_BYTES


class Source(ABC):
    """Subclasses read images by their position in the whole collection. Callers use indices into a `subset`."""

    pixel_sample: str | None = None
    """For a data set too large to read for its fingerprint: a digest of some of its pixels."""
    decoding = PLAIN_DECODING
    """`read` and `shapes` apply its `fit`. A subclass applies the rest."""
    group_columns: Mapping[str, torch.Tensor] = {}
    """By column of a table, int64 for the whole collection: each image's patient or other group, or -1."""

    def __init__(self, where: str, classes: Sequence[str], targets: torch.Tensor) -> None:
        self.where = where
        self.classes = list(classes)
        self.targets = targets
        """int64 [images]: positions in `classes`."""
        self.positions = torch.arange(len(targets))
        self._all_targets = targets

    def __len__(self) -> int:
        return len(self.targets)

    def subset(self, indices: np.ndarray) -> Self:
        narrowed = copy.copy(self)
        narrowed.targets = self.targets[indices]
        narrowed.positions = self.positions[indices]
        return narrowed

    def decoded_as(self, decoding: Decoding) -> Self:
        """The same images, with the same fingerprint and `contents`, whose pixels are made in another way."""
        changed = copy.copy(self)
        changed.decoding = decoding
        return changed

    def labelled(self) -> Self:
        """This source, less the images whose target is -1. Opening a source ends with this."""
        known = np.flatnonzero(self.targets.numpy() >= 0)
        if not len(known):
            raise Unlabelled(f"{self.where} has no labels. Use a split that has them.")
        if len(known) == len(self):
            return self
        notice(
            f"left out {len(self) - len(known):,} of the {len(self):,} images of {self.where}: they have no label. "
            "If NA, -1, no_label or the like is a class, set data.unlabelled=[]"
        )
        return self.subset(known)

    def path(self, position: int) -> str:
        """Where the user finds the image at this position of the whole collection."""
        return f"{self.where}#{position}"

    def spread(self, most: int) -> np.ndarray:
        """The indices of at most `most` images from all over the source."""
        return np.sort(np.random.RandomState(0).permutation(len(self))[:most])

    def read(self, indices: np.ndarray, channels: int) -> Iterator[np.ndarray]:
        """Each image as uint8 [height, width, channels]."""
        images = self._read(self.positions.numpy()[indices].tolist(), channels)
        return (fitted(image, self.decoding.fit) for image in images)

    def shapes(self, indices: np.ndarray) -> np.ndarray:
        """int64 [n, 2]: heights and widths."""
        shapes = self._shapes(self.positions.numpy()[indices].tolist())
        fitted_shapes = [fitted_shape(height, width, self.decoding.fit) for height, width in shapes]
        return np.array(fitted_shapes, np.int64).reshape(-1, 2)

    def deep_values(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """The images at `indices` that have more than 8 bits, as [height, width, channels] in their own units."""
        return iter(())

    def thumbnails(self) -> np.ndarray:
        """uint8 [images of the whole collection, 8 × 8 × 3]. An unreadable image's thumbnail is black."""
        images = self.decoded_as(PLAIN_DECODING)._read(list(range(len(self._all_targets))), 3)
        return np.frombuffer(b"".join(thumbnail_of(to_pillow(image)) for image in images), (np.uint8, _THUMBNAIL_BYTES))

    def readable(self, skip: bool) -> Self:
        """This source, less its unreadable images if `skip`; otherwise they are refused."""
        return self

    @property
    def is_small(self) -> bool:
        """Whether it is quick to read every image before any work."""
        return True

    def contents(self, deep: bool) -> np.ndarray:
        """int64 [images]: a digest of each image, which finds its exact copies in another source.

        Unless `deep`, a source may answer without reading the images, and then a renamed copy has another digest.
        """
        images = self.decoded_as(PLAIN_DECODING).read(np.arange(len(self)), 3)
        numbers = (xxhash.xxh3_64_intdigest(image.tobytes()) for image in images)
        return np.fromiter(numbers, np.uint64, len(self)).view(np.int64)

    @abstractmethod
    def fingerprint(self) -> str:
        """The identity of the whole collection, wherever it lies."""

    def stamp(self) -> str:
        """Changes whenever the collection does, as `fingerprint` does, but may be found with no image read."""
        return f"{self.fingerprint()} {self.pixel_sample}"

    @abstractmethod
    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]: ...

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return [image.shape[:2] for image in self._read(positions, 1)]


Parts = dict[str, Callable[[], Source]]
"""The splits of a data set by their own names, such as `train` and `test`, each opened only if it is called.

A data set with no splits has one part, named "".
"""


class ArraySource(Source):
    def __init__(self, where: str, classes: Sequence[str], pixels: np.ndarray, targets: np.ndarray) -> None:
        """`pixels`: uint8 [images, height, width] or [images, height, width, 3]."""
        super().__init__(where, classes, torch.tensor(targets, dtype=torch.int64))
        self._pixels = torch.tensor(pixels.reshape(*pixels.shape[:3], -1)).contiguous()

    def fingerprint(self) -> str:
        contents = [xxhash.xxh3_64_hexdigest(tensor.numpy().data) for tensor in (self._pixels, self._all_targets)]
        return digest_of_json([self.classes, contents])

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        pixels = self._pixels.numpy()
        return (with_channels(pixels[position], channels) for position in positions)

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return [tuple(self._pixels.shape[1:3])] * len(positions)


def int64_digest(data: bytes) -> int:
    """Signed, so that it fits a tensor."""
    return int.from_bytes(xxhash.xxh3_64_digest(data), "big", signed=True)


class EncodedSource(Source):
    """Image files, wherever their bytes lie: in a folder, an archive or a table."""

    def __init__(self, where: str, listing: Listing) -> None:
        super().__init__(where, listing.classes, listing.targets)
        self.names = listing.names
        self.group_columns = listing.group_columns

    @abstractmethod
    def _bytes(self, position: int) -> bytes: ...

    @property
    @abstractmethod
    def sizes(self) -> torch.Tensor:
        """int64: the bytes of each file of the whole collection."""

    @abstractmethod
    def _state(self) -> tuple[Path, str] | None:
        """Where the files are, and text that changes whenever one of them does. None if that cannot be told."""

    def _remembered(self, kind: str, find: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`find` reads every file, so its result is cached until one of them changes."""
        state = self._state() if len(self.names) >= _REMEMBERED_FILES else None
        if state is None:
            return find()
        return remembered(kind, state[0], self.where, state[1], lambda: ({kind: find()}, {}))[0][kind]

    @cached_property
    def digests(self) -> torch.Tensor:
        """int64: the digest of each file of the whole collection. This reads them all."""
        found = self._map(self._digest, range(len(self.names)))
        return torch.from_numpy(np.fromiter(found, np.int64, len(self.names)))

    @cached_property
    def known_digests(self) -> torch.Tensor:
        """`digests` as they were last read, if no file has been written since."""
        # A large set that is new to the cache will be checked too, so each of its files is read once for both.
        is_scanned = len(self.names) >= _REMEMBERED_FILES and self.is_small
        return self._remembered("digests", lambda: self._scanned[0] if is_scanned else self.digests)

    def _digest(self, position: int) -> int:
        try:
            return int64_digest(self._bytes(position))
        except Unreadable:  # `readable` reports the file.
            return int64_digest(b"")

    @property
    def is_small(self) -> bool:
        return is_quick_to_read(len(self.names), 0) and is_quick_to_read(0, int(self.sizes.sum()))

    def contents(self, deep: bool) -> np.ndarray:
        if deep:
            return self.known_digests[self.positions].numpy()
        file_names = (os.fsencode(name.rpartition("/")[2]) for name in self.names)
        numbers = [int64_digest(b"%d %b" % pair) for pair in zip(self.sizes.tolist(), file_names, strict=True)]
        return np.array(numbers, np.int64)[self.positions.numpy()]

    def fingerprint(self) -> str:
        parts = [self.names.text, self._all_targets, self.known_digests if self.is_small else self.sizes]
        return digest_of_json([self.classes, [xxhash.xxh3_64_hexdigest(part.numpy().data) for part in parts]])

    def stamp(self) -> str:
        if (state := self._state()) is None:
            return super().stamp()
        return digest_of_json([state[1], self.classes, xxhash.xxh3_64_hexdigest(self._all_targets.numpy().data)])

    @cached_property
    def _scanned(self) -> tuple[torch.Tensor, list[bytes | None]]:
        """Each file's digest, and its thumbnail or None if it is unreadable. This decodes them all."""
        names = list(self.names)

        def scan(position: int) -> tuple[int, bytes | None]:
            data = b""
            try:
                data = self._bytes(position)
                return int64_digest(data), thumbnail(data, names[position])
            except Unreadable:
                return int64_digest(data), None

        digests, thumbnails = zip(*self._map(scan, range(len(self.names))), strict=True)
        return torch.from_numpy(np.array(digests, np.int64)), list(thumbnails)

    def thumbnails(self) -> np.ndarray:
        joined = b"".join(found or bytes(_THUMBNAIL_BYTES) for found in self._scanned[1])
        return np.frombuffer(joined, (np.uint8, _THUMBNAIL_BYTES))

    def readable(self, skip: bool) -> Self:
        if skip or self.is_small:
            suspects = self._remembered("refused", lambda: torch.tensor([not found for found in self._scanned[1]]))
        else:
            suspects = (self.sizes == 0) | torch.tensor([has_unread_format(name) for name in self.names])
        pairs = zip(self.positions.tolist(), suspects[self.positions].tolist(), strict=True)
        problems = [self._problem(at) if is_suspect else None for at, is_suspect in pairs]
        found = [problem for problem in problems if problem]
        if found and (not skip or len(found) == len(self)):
            raise RedistillError(f"{len(found)} unreadable images: {listed(found, 10)}. {_SKIP_HINT}")
        if found:
            notice(f"skipped {len(found)} unreadable images: {listed(found, 3)}")
        return self.subset(np.flatnonzero([not problem for problem in problems]))

    def deep_values(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        found = self._map(lambda at: deep_values(self._bytes(at), self.path(at)), self.positions[indices].tolist())
        return (values for values in _with_hint(found) if values is not None)

    def _decode(self, position: int, channels: int) -> np.ndarray:
        return decode(self._bytes(position), self.path(position), channels, self.decoding)

    def _shape(self, position: int) -> tuple[int, int]:
        return read_shape(io.BytesIO(self._bytes(position)), self.path(position), self.decoding.draft_size)

    def _problem(self, position: int) -> str | None:
        try:
            thumbnail(self._bytes(position), self.path(position))
        except Unreadable as error:
            return str(error)
        return None

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        return _with_hint(self._map(lambda position: self._decode(position, channels), positions))

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return list(_with_hint(map(self._shape, positions)))

    def _map(self, work: Callable[[int], T], positions: Sequence[int]) -> Iterator[T]:
        """`work` of each position, in order, on several threads where that is faster."""
        if get_worker_info() is not None or len(positions) < 8 or self.sizes[positions[0]] < _THREADED_BYTES:
            yield from map(work, positions)
            return
        with ThreadPoolExecutor(min(cores(), 16)) as threads:
            for start in range(0, len(positions), 64):  # Bounds the decoded images in flight.
                yield from threads.map(work, positions[start : start + 64])


def _with_hint(items: Iterator[T]) -> Iterator[T]:
    try:
        yield from items
    except Unreadable as error:
        raise RedistillError(f"{error}. {_SKIP_HINT}") from None
