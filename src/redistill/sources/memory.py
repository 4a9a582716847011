"""An earlier run's distilled images, and the training set in which they stand in for their classes' real images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from redistill.errors import RedistillError
from redistill.models.classes import Classes, composed
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source
from redistill.store.files import digest_of_json

RECORD = "memory.json"
SPLITS = ".splits"
"""The earlier runs' records of their training images, so that no score counts those."""

_LEAST_PHOTOS_STOOD_FOR = 100


MAY_BE_REAL = "may be real ones"


class MemoryRecord(BaseModel):
    """The defaults are the meaning of a record of version 1, which lacks those fields."""

    classes: list[str]
    """The name of each numbered folder's class, in the earlier student's order."""
    mosaic: int
    """The tiles along an image's side."""
    version: int = 1
    teacher: Classes | None = None
    """The classes of a teacher with weights of its own, in which the names of new photos are looked up."""
    photos_unknown: bool = False
    """The earlier run's own `Memory.photos_unknown`."""
    real_content: str | None = MAY_BE_REAL
    """How the images show real ones, as the end of a sentence. None if they were made from noise."""


class Memory:
    def __init__(self, folder: Path) -> None:
        try:
            self.record = MemoryRecord.model_validate_json((folder / RECORD).read_bytes())
        except (OSError, ValidationError):
            raise RedistillError(
                f"data.memory is {folder}, which has no readable {RECORD}. Only `redistill add` makes such a folder."
            ) from None
        self.folder, self.classes, self.across = folder, self.record.classes, self.record.mosaic
        self.images = FolderSource(folder)

    @property
    def photos_unknown(self) -> bool:
        """Whether `SPLITS` lacks some of the photos that the images were made from. A pack holds no record of them."""
        return self.record.photos_unknown or not (self.folder / SPLITS).is_dir()

    def fingerprint(self) -> str:
        return digest_of_json([self.classes, self.across, self.images.fingerprint()])

    def files_of(self, name: str) -> list[Path]:
        own = (self.images.targets == self.classes.index(name)).nonzero().flatten().tolist()
        return [Path(self.images.path(position)) for position in own]

    def require_like(self, ipc: int, across: int, keeps_values: bool) -> None:
        """Refuse new images of another number, tiling or kind than the earlier ones, which cannot be made again."""
        if keeps_values:
            raise RedistillError(
                f"this run keeps an earlier run's image files, in {self.folder}, and those have no unclamped or "
                "whitened values. Leave out recover.format=float and data.whiten."
            )
        for key, asked, kept in (("ipc", ipc, len(self.images) // len(self.classes)), ("mosaic", across, self.across)):
            if asked != kept:
                raise RedistillError(
                    f"recover.{key} is {asked}, but this run keeps an earlier run's images, in {self.folder}, and "
                    f"those have {kept}. Leave the setting out, or distil all the classes again in a new run."
                )

    def matched(self, names: Sequence[str]) -> list[str]:
        """Each name of a class of new photos, or the earlier class's own spelling if it is one of those."""
        teacher = self.record.teacher
        if self.record.version == 1:
            teacher = Classes(names=tuple(self.classes), synonyms=True)
        spelling_of = {composed(name): name for name in self.classes}

        def match(name: str) -> str:
            found = teacher.named_by([name]) if teacher else None
            return spelling_of.get(composed(teacher.names[found[0]] if teacher and found else name), name)

        return list(map(match, names))


class WithMemory(Source):
    """New photos, and then the memory's tiles. The earlier classes keep their indices, and new ones follow them.

    A class that has both repeats its old tiles, until they weigh as much as its new photos, and at least as 100.
    """

    def __init__(self, photos: Source, memory: Memory) -> None:
        self._photos, self._memory = photos, memory
        renamed = memory.matched(photos.classes)
        classes = list(dict.fromkeys([*memory.classes, *renamed]))
        if memory.record.version == 1:
            classes.sort()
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

    def path(self, position: int) -> str:
        if position < len(self._photos):
            return self._photos.path(int(self._photos.positions[position]))
        return self._memory.images.path(int(self._tiles[position - len(self._photos)]) // self._memory.across**2)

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
            yield tile_of(pixels, across, place).copy()

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        count, across = len(self._photos), self._memory.across
        at = np.array(positions, np.int64)
        shapes = np.zeros((len(at), 2), np.int64)
        shapes[at < count] = self._photos.shapes(at[at < count])
        shapes[at >= count] = self._memory.images.shapes(self._tiles[at[at >= count] - count] // across**2) // across
        return list(map(tuple, shapes.tolist()))


def tile_of(pixels: np.ndarray, across: int, place: int) -> np.ndarray:
    """One of the `across` × `across` tiles of [height, width, channels], which are numbered row by row."""
    (row, column), height, width = divmod(place, across), pixels.shape[0] // across, pixels.shape[1] // across
    return pixels[row * height : (row + 1) * height, column * width : (column + 1) * width]
