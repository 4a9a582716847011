"""An image folder as a source, and the checks that it is still the folder that labels were made for."""

import os
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.sources.decode import Unreadable, decode, read_shape
from redistill.sources.listing import Listing, list_folder
from redistill.sources.source import EncodedSource, int64_digest
from redistill.store.catalog import Catalog
from redistill.store.files import digest

_CLOCK_STEP_NS = 2_000_000_000  # The coarsest file system's. A file so new might change again and keep its time.
_RESTORE = "Restore the images, or run `redistill relabel --overwrite`."


class FilesSource(EncodedSource):
    """Image files on disk, whose names are relative to the folder `base`."""

    def __init__(self, where: str, base: Path, listing: Listing) -> None:
        super().__init__(where, listing)
        self._base = str(base)

    def path(self, position: int) -> str:
        return os.path.join(self._base, self.names[position])

    @cached_property
    def _stats(self) -> np.ndarray:
        paths = (name if name.startswith("/") else f"{self._base}/{name}" for name in self.names)
        return np.fromiter(map(_stat, paths), (np.int64, 3), len(self.names))

    @cached_property
    def sizes(self) -> torch.Tensor:
        return torch.from_numpy(self._stats[:, 0].copy())

    def _state(self) -> tuple[Path, str] | None:
        if (abs(time.time_ns() - self._stats[:, 1:]) < _CLOCK_STEP_NS).any():
            return None
        return Path(self._base), digest(self.names.text.numpy().tobytes() + self._stats.tobytes())

    def _bytes(self, position: int) -> bytes:
        path = self.path(position)
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
            raise Unreadable(f"{path} cannot be read: {error.strerror}") from None

    def _shape(self, position: int) -> tuple[int, int]:
        return read_shape(self.path(position), draft_size=self.decoding.draft_size)


def _stat(path: str) -> tuple[int, int, int]:
    """A file's size, and when its contents and its status last changed. A broken link counts as empty."""
    try:
        state = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return 0, 0, 0
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns


class FolderSource(FilesSource):
    def __init__(self, root: Path, data: Data | None = None) -> None:
        super().__init__(str(root), root, list_folder(root, data))
        self.root = root
        self._expected: torch.Tensor | None = None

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
            now = set(self.names) - set(skipped)
            then = set(catalog.names)
            moved = [f"{name} is missing" for name in sorted(then - now)]
            moved += [f"{name} is new" for name in sorted(now - then)]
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
            raise RedistillError(f"{self.root} has changed since {store} was made: {listed(changes)}. {_RESTORE}")
        source = self._without(skipped)
        source._expected = torch.zeros_like(self.sizes).index_put_((source.positions,), catalog.digests)
        return source

    def _without(self, names: Sequence[str]) -> Self:
        unwanted = set(names)
        return self.subset(np.flatnonzero([n not in unwanted for n in self.names]) if names else np.arange(len(self)))

    def _decode(self, position: int, channels: int) -> np.ndarray:
        data = self._bytes(position)
        if self._expected is not None and int64_digest(data) != self._expected[position]:
            raise RedistillError(f"{self.path(position)} was edited after its labels were made. {_RESTORE}")
        return decode(data, self.path(position), channels, self.decoding)
