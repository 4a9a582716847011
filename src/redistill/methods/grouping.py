"""Which images are made together. That shapes the result, so it never depends on the number of ranks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from redistill.methods.registry import chosen_parts, declared_needs
from redistill.models.classes import Classes
from redistill.recipe.schema import Recover

SHARING_DEVICES = ("cuda",)
"""Where small groups share a pass of the teacher. On a CPU that gains nothing, and would change the rounding."""

_SAFE_FOLDER = re.compile(r"[^./\\:*?\"<>|\0_@$][^/\\:*?\"<>|\0]{0,79}(?<![. ])")
_FILE_NAME = re.compile(r"class\d+_id(\d+)\.\w+$")


class GroupKey(NamedTuple):
    classes: tuple[int, ...]
    slots: range
    """Slot s is the s-th image of its class."""

    def members(self) -> list[tuple[int, int]]:
        """Each row's class and slot."""
        return [(index, slot) for slot in self.slots for index in self.classes]

    @property
    def rows(self) -> int:
        return len(self.classes) * len(self.slots)

    @property
    def name(self) -> str:
        return f"{self.classes[0]}-{self.slots.start}"


def make_groups(settings: Recover, classes: Sequence[int], ipc: int, image_size: int) -> list[GroupKey]:
    """Consecutive classes at one slot, as in SRe2L, or at several if a group has room.

    Groups of the same classes come one after another, so that what is learnt of a class is computed once.
    """
    width, depth = 1, settings.batch_size
    if settings.optimise:
        needs = chosen_parts(settings)[-1].needs(settings, image_size)
        if needs.whole_set and classes:
            return [GroupKey(tuple(classes), range(settings.ipc_start or 0, ipc))]
        width = min(settings.batch_size, len(classes), needs.classes_together or len(classes))
        depth = max(settings.batch_size // width, needs.slots_together)
    first = settings.ipc_start or 0
    return [
        GroupKey(tuple(classes[start : start + width]), range(max(slot, first), min(slot + depth, ipc)))
        for start in range(0, len(classes), width)
        for slot in range(first - first % depth, ipc, depth)
    ]


def groups_a_pass(settings: Recover, rows: int, device: torch.device) -> int:
    """For groups of `rows`. A pass never has more rows than `recover.batch_size`."""
    can_share = settings.optimise and all(needs.shares_passes for needs in declared_needs(settings)[1:])
    return max(1, settings.batch_size // rows) if can_share and device.type in SHARING_DEVICES else 1


def class_folders(settings: Recover, classes: Classes) -> list[str]:
    """A folder name for each of the teacher's classes. Numbers stand in for names that a file system would not keep."""
    if settings.folders == "upstream":
        return [f"new{index:03d}" for index in range(len(classes.names))]
    distinct = len({name.casefold() for name in classes.names}) == len(classes.names)
    if distinct and all(map(_SAFE_FOLDER.fullmatch, classes.names)):
        return list(classes.names)
    return list(Classes.numbered(len(classes.names)).names)


def file_names(settings: Recover, folders: Sequence[str], group: GroupKey) -> list[str]:
    extension = "jpg" if settings.format == "jpeg" else settings.file_format
    return [f"{folders[index]}/class{index:03d}_id{slot:03d}.{extension}" for index, slot in group.members()]


def slots_of(names: Sequence[str]) -> range:
    """The slots that files of `file_names` span."""
    slots = [int(match[1]) for name in names if (match := _FILE_NAME.search(name))]
    return range(min(slots, default=0), max(slots, default=-1) + 1)
