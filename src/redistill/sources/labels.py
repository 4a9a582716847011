"""What every source with a column of labels shares: which column is meant, and how its values become classes."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
import torch

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data

Label = int | str

_FEW_ROWS = 20  # Up to this many, one image a class is no surprise.
_USUAL_NAMES = {
    "image": {"image", "images", "img", "x", "path", "file", "filename", "filepath", "imagepath", "imagefile"},
    "label": {"label", "labels", "y", "class", "classname", "classid", "cls", "category", "target", "targets"},
}
_NO_LABEL = re.compile(r"|NA|#?N/A|n/a|<NA>|(?i:nan)|NULL|null|\\N|#[A-Z/0]+[!?]")
_NO_NUMBER = {"None", "none", "-", "?", "."}  # Among names, each of these may be a class.
_NO_CLASS = {"nolabel", "nolabels", "unlabeled", "unlabelled", "notlabeled", "notlabelled", "untagged", "unannotated"}


class Unlabelled(RedistillError):
    """A whole split has no labels, as a competition's test set."""


def is_blank(cell: str) -> bool:
    """Whether a cell is empty, or what some program writes for an empty cell."""
    return _NO_LABEL.fullmatch(cell) is not None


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
        found = [name for name in columns if name == chosen]
        found = found or [name for name in columns if plain_name(name) == plain_name(chosen)]
        problem = f"has no column {chosen!r}"
    else:
        found = [name for name in fitting if is_usual(role, name)] or list(fitting)
        problem = f"has no {role} column"
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"has several columns that may hold the {role}"
    refusal = Unlabelled if role == "label" and not found and not fitting else RedistillError
    raise refusal(f"{where} {problem}. Its columns are {listed(list(columns), 30)}. Set data.{role}_column.")


def plain_labels(values: Sequence[Any], where: str, data: Data, names: Sequence[str] = ()) -> list[Label | None]:
    """Each value, as from `tolist()` or JSON, as a class's name or number. None marks a row with no label."""
    width = len(values[0]) if values and isinstance(values[0], list) else 0
    if width > 1 and all(isinstance(row, list) and len(row) == width and _is_one_hot(row) for row in values):
        return [row.index(1) if 1 in row else None for row in values]
    labels = [_one_label(value, where, row) for row, value in enumerate(values)]
    counts = Counter(str(label) for label in labels if label is not None)
    gaps = {"", *unlabelled_names(counts, data), *(_usual_gaps(counts) if data.unlabelled == "auto" else ())}
    if names:
        gaps = (gaps | {"-1"}) - set(names)
    elif data.unlabelled == "auto" and data.listing > 1:
        _refuse_doubtful_gaps(counts, gaps, where)
    return [None if label is None or str(label) in gaps else label for label in labels]


def unlabelled_names(names: Collection[str], data: Data) -> set[str]:
    """The class or folder `names` such as `no_label`, under which a tool puts the images that nobody has tagged."""
    if data.unlabelled != "auto":
        return set(data.unlabelled).intersection(names)
    found = {name for name in names if plain_name(name) in _NO_CLASS}
    # Beside `crooked_label`, `no_label` is a fault of a bottle.
    is_one_of_a_series = any(re.search("label|tagged", name, re.IGNORECASE) for name in set(names) - found)
    return set() if is_one_of_a_series or data.listing == 1 else found


def _usual_gaps(labels: Collection[str]) -> set[str]:
    """The labels that programs and people write where there is none."""
    gaps = set(filter(is_blank, labels))
    given = set(labels) - gaps - _NO_NUMBER
    if given and all(text.removeprefix("-").isdecimal() for text in given):
        gaps |= _NO_NUMBER
    given = set(labels) - gaps
    # -1 is a class as the other half of 1, or beside other negative numbers.
    return gaps if given == {"-1", "1"} or "-2" in given else gaps | {"-1"}


def _refuse_doubtful_gaps(counts: Counter[str], gaps: set[str], where: str) -> None:
    """`-1` beside 0 and 1, or `NA` beside `EU` and `AS`, may well be a class, if it is as common as one."""
    classes = sorted(counts.keys() - gaps)
    sizes = [counts[name] for name in classes] or [0]
    in_series = {"-1"} if {"0", "1"} <= set(classes) or classes == ["0"] else set()
    if 2 * sum(name.isupper() for name in classes) > len(classes):
        in_series |= {gap for gap in gaps if gap.isalpha() and gap.isupper()}
    for gap in sorted(in_series & gaps):
        if counts[gap] >= max(2, min(min(sizes), statistics.median(sizes) / 2)):
            raise RedistillError(
                f"{where} has {counts[gap]:,} rows labelled {gap}, beside {listed(classes)}. If {gap} is a class, "
                f"set data.unlabelled=[]. If those rows have no label, set data.unlabelled=[{gap!r}]."
            )


def _is_one_hot(row: list[Any]) -> bool:
    return row.count(1) <= 1 and row.count(0) + row.count(1) == len(row)


def _one_label(value: Any, where: str, row: int) -> Label | None:
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if value != value:  # NaN
        return None
    raise RedistillError(
        f"{where}, row {row} has the label {value!r:.60}. A label must be one class, as a name, a whole number or "
        "one-hot: soft and multi-hot labels are not read."
    )


def classes_of(
    values: Sequence[Any], where: str, data: Data, names: Sequence[str] = ()
) -> tuple[list[str], torch.Tensor]:
    """The classes that occur, and int64 [images] positions among them, with -1 for no label.

    Numbers are in numeric order, so that a student's output 10 is label 10. They are called `names`, if given.
    """
    labels = plain_labels(values, where, data, names)
    name_of = {label: str(label) for label in set(labels) if label is not None}
    classes = sorted(set(name_of.values()))
    if names and all(isinstance(label, int) for label in name_of):
        if unknown := name_of.keys() - range(len(names)):
            row = next(row for row, label in enumerate(labels) if label in unknown)
            raise RedistillError(
                f"{where}, row {row} has the label {labels[row]}, but its classes are 0 to {len(names) - 1}. "
                "Label that row, or leave it out."
            )
        first = {name: number for number, name in reversed(list(enumerate(names)))}  # ImageNet has two of `crane`.
        name_of = {n: name if first[name] == n else f"{name} ({n})" for n, name in enumerate(names) if n in name_of}
        classes = list(name_of.values())
    elif all(name.removeprefix("-" if data.listing > 1 else "").isdecimal() for name in classes):
        classes.sort(key=int)
    left_out = unlabelled_names(classes, data) if names else set()
    classes = [name for name in classes if name not in left_out]
    position_of = {name: position for position, name in enumerate(classes)}
    targets = (-1 if label is None else position_of.get(name_of[label], -1) for label in labels)
    return classes, torch.from_numpy(np.fromiter(targets, np.int64, len(labels)))


def classes_in_column(
    column: str, values: Sequence[Any], where: str, data: Data, names: Sequence[str] = ()
) -> tuple[list[str], torch.Tensor]:
    """`classes_of`, but a column of ids, of captions or of several tags is refused, unless the recipe insists."""
    classes, targets = classes_of(values, where, data, names)
    chosen, rows = data.label_column, len(values)
    if names:
        return classes, targets
    if chosen is None and not is_usual("label", column) and rows > _FEW_ROWS and len(classes) > 0.9 * rows:
        raise RedistillError(
            f"{where} has no column of classes: {column!r} has {len(classes):,} different values in {rows:,} rows. "
            "If they are classes, set data.label_column to it."
        )
    if (chosen is None or plain_name(column) != "label") and (example := _tagged(column, classes)):
        raise RedistillError(
            f"{where} has several tags in a cell of {column!r}, such as {example!r:.60}, and an image needs one class. "
            "If each value is one class, call that column `label`, and set data.label_column=label."
        )
    return classes, targets


def _tagged(column: str, classes: Sequence[str]) -> str | None:
    """A value that joins several tags. Unlike the words of `polar bear`, a few tags recombine into many values."""
    is_plural = plain_name(column).endswith(("labels", "tags", "classes", "categories", "targets", "ids"))
    for separator in ("|", ";", ",", " "):
        split = re.compile(re.escape(separator) + r"(?!0\d\d\b)").split  # The 000 of 1,000 is no tag.
        parts = {name: {part.strip() for part in split(name)} for name in classes}
        spare_values = len(parts) - len(set().union(*parts.values()))
        joined = [name for name in classes if len(parts[name]) > 1]
        with_lone_tag = [name for name in joined if any(part in parts for part in parts[name])]
        if with_lone_tag and (separator in "|;" or spare_values > 0 or (is_plural and spare_values == 0)):
            return with_lone_tag[0]
        if joined and plain_name(column).endswith("tags") and spare_values >= 0:
            return joined[0]
    return None


def reading_settings(data: Data) -> list[Any]:
    """The keys on which a table's images, labels and group columns depend. They name its entry in the cache."""
    return [data.image_column, data.label_column, data.unlabelled, data.listing, chosen_group_column(data)]


def chosen_group_column(data: Data) -> str | None:
    return None if data.group_column == "auto" else data.group_column
