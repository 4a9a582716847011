"""An image folder as a source, and the checks that it is still the folder that labels were made for."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from redistill.errors import RedistillError, listed
from redistill.runtime.console import warn
from redistill.runtime.hardware import cores
from redistill.sources.decode import Unreadable, decode, read_shape
from redistill.sources.listing import list_folder
from redistill.sources.source import Source
from redistill.store.catalog import Catalog
from redistill.store.files import digest_of_json

T = TypeVar("T")

# Up to these sizes, every file is read before any work. Past them, a file is first read when it is needed.
_SCAN_FILES, _SCAN_BYTES = 150_000, 2_000_000_000
_THREADED_BYTES = 20_000  # Smaller files spend their time in Python, where threads only get in each other's way.
_SKIP_HINT = "Replace or remove such files, or set data.skip_unreadable=true."


def _number(data: bytes) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(data), "big", signed=True)


class FolderSource(Source):
    def __init__(self, root: Path) -> None:
        self.root = root
        classes, self.names, targets = list_folder(root)
        super().__init__(str(root), classes, targets)
        self._all_targets = targets
        self._expected: torch.Tensor | None = None

    def path(self, position: int) -> str:
        return os.path.join(self.where, self.names[position])

    @cached_property
    def sizes(self) -> torch.Tensor:
        """int64: the bytes of each file of the whole folder. A broken link counts as empty."""

        def size(name: str) -> int:
            try:
                return os.stat(f"{self.where}/{name}").st_size
            except FileNotFoundError:
                return 0

        return torch.from_numpy(np.fromiter(map(size, self.names), np.int64, len(self.names)))

    @property
    def is_small(self) -> bool:
        return len(self.names) <= _SCAN_FILES and int(self.sizes.sum()) <= _SCAN_BYTES

    @cached_property
    def digests(self) -> torch.Tensor:
        """int64: the digest of each file of the whole folder. This reads them all."""
        sizes = self.sizes.numpy()
        found = self._map(lambda at: _number(Path(self.path(at)).read_bytes() if sizes[at] else b""), range(len(sizes)))
        return torch.from_numpy(np.fromiter(found, np.int64, len(sizes)))

    def contents(self, deep: bool) -> np.ndarray:
        if deep:
            return self.digests[self.positions].numpy()
        sizes, names = self.sizes.tolist(), (os.fsencode(name.rpartition("/")[2]) for name in self.names)
        numbers = [_number(b"%d %b" % pair) for pair in zip(sizes, names, strict=True)]
        return np.array(numbers, np.int64)[self.positions.numpy()]

    def fingerprint(self) -> str:
        parts = [self.names.text, self._all_targets, self.digests if self.is_small else self.sizes]
        return digest_of_json([self.classes, [xxhash.xxh3_64_hexdigest(part.numpy().data) for part in parts]])

    def readable(self, skip: bool) -> Self:
        positions = self.positions.tolist()
        if skip or self.is_small:
            problems = list(self._map(self._problem, positions))
        else:
            empty = (self.sizes == 0).tolist()
            problems = [f"{self.path(at)} is empty" if empty[at] else None for at in positions]
        found = [problem for problem in problems if problem]
        if found and (not skip or len(found) == len(self)):
            raise RedistillError(f"{len(found)} unreadable images: {listed(found, 10)}. {_SKIP_HINT}")
        if found:
            warn(f"skipped {len(found)} unreadable images: {listed(found, 3)}")
        return self.subset(np.flatnonzero([not problem for problem in problems]))

    def catalog(self, targets: torch.Tensor) -> Catalog:
        """The record of these images that a label store keeps."""
        whole = len(self) == len(self.names)
        names = self.names if whole else self.names.of(self.names[at] for at in self.positions.tolist())
        return Catalog(names, self.sizes[self.positions], self.digests[self.positions], targets)

    def left_out(self) -> list[str]:
        return [self.names[at] for at in np.setdiff1d(np.arange(len(self.names)), self.positions.numpy()).tolist()]

    def changes(self, catalog: Catalog, skipped: Sequence[str], deep: bool) -> list[str]:
        """How the folder differs from `catalog`. Only a `deep` look reads the files."""
        if skipped or not torch.equal(self.names.text, catalog.names.text):
            now, then = set(self.names) - set(skipped), set(catalog.names)
            moved = [f"{name} is missing" for name in sorted(then - now)] + [
                f"{name} is new" for name in sorted(now - then)
            ]
            if moved:
                return moved
        kept = self._without(skipped).positions
        edited = self.sizes[kept] != catalog.sizes
        if deep:
            edited |= self.digests[kept] != catalog.digests
        return [f"{catalog.names[index]} was edited" for index in edited.nonzero().flatten().tolist()]

    def as_labelled(self, catalog: Catalog, skipped: Sequence[str], store: Path, deep: bool = False) -> Self:
        """These images, if they are those of `catalog`. Each file's digest is then checked whenever it is read."""
        if changes := self.changes(catalog, skipped, deep):
            raise _not_as_labelled(f"{self.root} has changed since {store} was made: {listed(changes)}")
        source = self._without(skipped)
        source._expected = torch.zeros_like(self.sizes).index_put_((source.positions,), catalog.digests)
        return source

    def _without(self, names: Sequence[str]) -> Self:
        unwanted = set(names)
        return self.subset(np.flatnonzero([n not in unwanted for n in self.names]) if names else np.arange(len(self)))

    def _decode(self, position: int, channels: int) -> np.ndarray:
        path = self.path(position)
        try:
            data = Path(path).read_bytes()
        except (FileNotFoundError, PermissionError) as error:
            raise Unreadable(f"{path} cannot be read: {error.strerror}") from None
        if self._expected is not None and _number(data) != self._expected[position]:
            raise _not_as_labelled(f"{path} was edited after its labels were made")
        return decode(data, path, channels)

    def _problem(self, position: int) -> str | None:
        try:
            self._decode(position, 3)
        except Unreadable as error:
            return str(error)
        return None

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        return _with_hint(self._map(lambda position: self._decode(position, channels), positions))

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return list(_with_hint(read_shape(self.path(position)) for position in positions))

    def _map(self, work: Callable[[int], T], positions: Sequence[int]) -> Iterator[T]:
        """In order; on several threads where that is faster."""
        typical = os.path.getsize(path) if positions and os.path.exists(path := self.path(positions[0])) else 0
        if get_worker_info() is not None or len(positions) < 8 or typical < _THREADED_BYTES:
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


def _not_as_labelled(problem: str) -> RedistillError:
    return RedistillError(f"{problem}. Restore the images, or run `redistill relabel --overwrite`.")
