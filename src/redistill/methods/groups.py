"""Which images are made together. That shapes the result, so it never depends on the number of ranks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from redistill.models.card import Classes
from redistill.recipe.schema import Recover

_REGRESSION_CLASSES = 10
_SAFE_FOLDER = re.compile(r"[^./\\:*?\"<>|\0_@$][^/\\:*?\"<>|\0]{0,79}(?<![. ])")


class Group(NamedTuple):
    classes: tuple[int, ...]
    slots: range
    """Slot s is the s-th image of its class."""

    def members(self) -> list[tuple[int, int]]:
        """Each row's class and slot."""
        return [(index, slot) for slot in self.slots for index in self.classes]

    @property
    def name(self) -> str:
        return f"{self.classes[0]}-{self.slots.start}"


def make_groups(settings: Recover, classes: Sequence[int], ipc: int) -> list[Group]:
    """Consecutive classes at one slot, as in SRe2L, or at several if a batch has room.

    Class-wise methods take one class. Regression takes a few, so that a class's images can complement each other.
    """
    width = min(settings.batch_size, len(classes))
    if settings.regresses:
        width = min(width, _REGRESSION_CLASSES)
    elif settings.statistics == "class" or not settings.optimise:
        width = 1
    depth, first = settings.batch_size // width, settings.ipc_start or 0
    return [
        Group(tuple(classes[start : start + width]), range(max(slot, first), min(slot + depth, ipc)))
        for slot in range(first - first % depth, ipc, depth)
        for start in range(0, len(classes), width)
    ]


def class_folders(settings: Recover, classes: Classes) -> list[str]:
    """A folder name for each of the teacher's classes. Numbers stand in for names that a file system would not keep."""
    if settings.folders == "upstream":
        return [f"new{index:03d}" for index in range(len(classes.names))]
    distinct = len({name.casefold() for name in classes.names}) == len(classes.names)
    usable = distinct and all(map(_SAFE_FOLDER.fullmatch, classes.names))
    return list((classes if usable else Classes.numbered(len(classes.names))).names)


def file_names(settings: Recover, folders: Sequence[str], group: Group) -> list[str]:
    extension = "png" if settings.format == "png" else "jpg"
    return [f"{folders[index]}/class{index:03d}_id{slot:03d}.{extension}" for index, slot in group.members()]
