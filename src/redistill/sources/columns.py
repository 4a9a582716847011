"""What tables of every kind share: which column is meant, and how its values become classes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from redistill.errors import RedistillError, listed

Label = int | str

_FEW_ROWS = 20  # Up to this many, one image a class is no surprise.
_USUAL_NAMES = {
    "image": {"image", "images", "img", "x", "path", "file", "filename", "filepath", "imagepath", "imagefile"},
    "label": {"label", "labels", "y", "class", "classname", "classid", "cls", "category", "target", "targets"},
}


class Unlabelled(RedistillError):
    """A whole split has no labels, as a competition's test set."""


def plain_name(column: str) -> str:
    """`File Name` and `file_name` are one name."""
    return "".join(filter(str.isalnum, column.casefold()))


def is_usual(role: Literal["image", "label"], column: str) -> bool:
    return plain_name(column) in _USUAL_NAMES[role]


def choose_column(
    role: Literal["image", "label"], chosen: str | None, columns: Sequence[str], fitting: Sequence[str], where: str
) -> str:
    """The column that the recipe chose, or the only one of the `fitting` type, or the only such with a usual name."""
    if chosen is not None:
        found = [chosen] if chosen in columns else [name for name in columns if plain_name(name) == plain_name(chosen)]
        problem = f"has no column {chosen!r}"
    else:
        found = [name for name in fitting if is_usual(role, name)] or list(fitting)
        problem = f"has no {role} column"
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"has several columns that may hold the {role}"
    raise RedistillError(f"{where} {problem}. Its columns are {listed(list(columns), 30)}. Set data.{role}_column.")


def refuse_ids(column: str, chosen: str | None, classes: int, rows: int, where: str) -> None:
    """A column that was taken for the labels only because it is the last one left may hold ids or captions."""
    if chosen is None and not is_usual("label", column) and rows > _FEW_ROWS and classes > 0.9 * rows:
        raise RedistillError(
            f"{where} has no column of classes: {column!r} has {classes:,} different values in {rows:,} rows. "
            "If they are classes, set data.label_column to it."
        )


def one_label(value: Any, where: str) -> Label:
    """A class's name or number. `value` is plain Python, as from `tolist()` or JSON."""
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and value:
        return value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if value is None or value == "":
        raise RedistillError(f"{where} has no label. Give it one, or leave it out.")
    raise RedistillError(
        f"{where} has the label {value!r:.60}. A label must be one class, as a name or a whole number: "
        "soft, one-hot and multi-hot labels are not read."
    )


def classes_of(labels: Sequence[Label], where: str, names: Sequence[str] = ()) -> tuple[list[str], torch.Tensor]:
    """The classes that occur, and int64 [images] positions among them.

    Numbers are in numeric order, so that a student's output 10 is label 10. They are called `names`, if given.
    """
    distinct = set(labels)
    if distinct == {-1}:
        raise Unlabelled(f"{where} has no labels: they are all -1. Use a split that has them.")
    if names and all(isinstance(label, int) for label in distinct):
        return _named_classes(labels, names, where)
    classes = sorted({str(label) for label in distinct})
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    return classes, _positions(labels, {label: str(label) for label in distinct}, classes)


def _named_classes(labels: Sequence[Label], names: Sequence[str], where: str) -> tuple[list[str], torch.Tensor]:
    name_of: dict[Label, str] = {}
    taken = set()
    for number, name in enumerate(names):
        name_of[number] = f"{name} ({number})" if name in taken else name  # ImageNet has two kinds of crane.
        taken.add(name)
    distinct = set(labels)
    if unknown := distinct - name_of.keys():
        row = next(row for row, label in enumerate(labels) if label in unknown)
        raise RedistillError(
            f"{where}, row {row} has the label {labels[row]}, but its classes are 0 to {len(names) - 1}. "
            "Label that row, or leave it out."
        )
    classes = [name for number, name in name_of.items() if number in distinct]
    return classes, _positions(labels, name_of, classes)


def _positions(labels: Sequence[Label], name_of: Mapping[Label, str], classes: list[str]) -> torch.Tensor:
    position_of = {name: position for position, name in enumerate(classes)}
    return torch.from_numpy(np.fromiter((position_of[name_of[label]] for label in labels), np.int64, len(labels)))
