"""An earlier run's distilled images, and the training set in which they stand in for their classes' real images."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from redistill.errors import RedistillError
from redistill.models.classes import Classes
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source
from redistill.store.files import digest_of_json

RECORD = "memory.json"
SPLITS = ".splits"
"""The earlier runs' records of their training images, so that no score counts those."""

_LEAST_PHOTOS_STOOD_FOR = 100


class MemoryRecord(BaseModel):
    classes: list[str]
    """The name of each numbered folder's class."""
    mosaic: int
    """The tiles along an image's side."""


class Memory:
    def __init__(self, folder: Path) -> None:
        try:
            record = MemoryRecord.model_validate_json((folder / RECORD).read_bytes())
        except (OSError, ValidationError):
            raise RedistillError(
                f"data.memory is {folder}, which has no readable {RECORD}. Only `redistill add` makes such a folder."
            ) from None
        self.folder, self.classes, self.across = folder, record.classes, record.mosaic
        self.images = FolderSource(folder)

    def fingerprint(self) -> str:
        return digest_of_json([self.classes, self.across, self.images.fingerprint()])

    def files_of(self, name: str) -> list[Path]:
        own = (self.images.targets == self.classes.index(name)).nonzero().flatten().tolist()
        return [Path(self.images.path(position)) for position in own]


class WithMemory(Source):
    """New photos, and then the memory's tiles. Classes match by name.

    A class that has both repeats its old tiles, until they weigh as much as its new photos, and at least as 100.
    """

    def __init__(self, photos: Source, memory: Memory) -> None:
        self._photos, self._memory = photos, memory
        known = Classes(names=tuple(memory.classes))
        renamed = [memory.classes[found[0]] if (found := known.named_by([name])) else name for name in photos.classes]
        classes = sorted({*memory.classes, *renamed})
        index_of = {name: index for index, name in enumerate(classes)}
        new_targets = torch.tensor([index_of[name] for name in renamed])[photos.targets]
        old_targets = torch.tensor([index_of[name] for name in memory.classes])[memory.images.targets]
        old_targets = old_targets.repeat_interleave(memory.across**2)

        new_counts, old_counts = (targets.bincount(minlength=len(classes)) for targets in (new_targets, old_targets))
        weights = torch.where(new_counts > 0, new_counts.clamp(min=_LEAST_PHOTOS_STOOD_FOR), 0)
        repeats = (weights // old_counts.clamp(min=1)).clamp(min=1)
        self._tiles = torch.arange(len(old_targets)).repeat_interleave(repeats[old_targets]).numpy()
        self.untouched = [name for name in memory.classes if not new_counts[index_of[name]]]
        """The old classes that have no new photos."""
        super().__init__(photos.where, classes, torch.cat([new_targets, old_targets[self._tiles]]))

    def fingerprint(self) -> str:
        return digest_of_json([self._photos.fingerprint(), len(self._photos), self._memory.fingerprint()])

    @property
    def is_small(self) -> bool:
        return self._photos.is_small

    def contents(self, deep: bool) -> np.ndarray:
        old = self._memory.images.contents(deep)[self._tiles // self._memory.across**2]
        return np.concatenate([self._photos.contents(deep), old])[self.positions.numpy()]

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        count, across = len(self._photos), self._memory.across
        photos = self._photos.read(np.array([at for at in positions if at < count], np.int64), channels)
        for position in positions:
            if position < count:
                yield next(photos)
                continue
            image, place = divmod(int(self._tiles[position - count]), across**2)
            (pixels,) = self._memory.images.read(np.array([image]), channels)
            top, left = (self._tile_size * part for part in divmod(place, across))
            yield pixels[top : top + self._tile_size, left : left + self._tile_size].copy()

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        count = len(self._photos)
        photos = iter(self._photos.shapes(np.array([at for at in positions if at < count], np.int64)).tolist())
        return [tuple(next(photos)) if at < count else (self._tile_size, self._tile_size) for at in positions]

    @cached_property
    def _tile_size(self) -> int:
        return int(self._memory.images.shapes(np.arange(1))[0, 0]) // self._memory.across
