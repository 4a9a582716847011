"""A table of image paths: which of its columns give the labels, the splits and the groups."""

import difflib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.runtime.console import warn
from redistill.sources.cells import path_columns, read_cells
from redistill.sources.group_columns import GroupColumns, candidates, is_candidate, numbered
from redistill.sources.labels import (
    Unlabelled,
    choose_column,
    chosen_group_column,
    classes_in_column,
    classes_of,
    is_usual,
    plain_name,
)
from redistill.sources.listing import SPLIT_NAMES, SPLIT_SYNONYMS, TRAIN_NAMES, Listing, split_in
from redistill.sources.table_paths import find_files
from redistill.store.catalog import Names

_MOST_SPLITS = 100
_SPLIT_COLUMNS = {"split", "partition", "usage"}
_MAYBE_SPLIT_COLUMNS = {"set", "subset", "dataset", "phase"}
_SPLIT_FLAG = re.compile(r"(?:is(train|valid)(?:ing)?|(?:is)?(val|validation|test))(?:set|image)?")
_NOTES = {"note", "notes", "remark", "remarks", "comment", "comments"}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_THOUSAND = re.compile(r"-?[1-9]\d{0,2}[.,]000")
"""1,000 may be one or a thousand, so it stays text, unless its column has a number such as 0,000, with decimals."""
_NO_THOUSAND = r"-?(?:0|\d{4,})[.,]000"


class Table:
    """A table of image paths. Its `cells` are text, indexed by their line. Paths are relative to its file."""

    def __init__(self, path: Path, data: Data, like: "Table | None" = None) -> None:
        """A test table has labels only in the columns where the training table, `like`, has them."""
        self.path = path
        self._data = data
        self.cells = read_cells(path)
        if self.cells.empty:
            raise RedistillError(f"{path} has no rows. Check the path.")
        names = list(self.cells)
        if like is not None and not set(map(plain_name, like.labels)) <= set(map(plain_name, names)):
            raise Unlabelled(f"{path} has no column {listed(like.labels)}. Add it, or use another table.")
        paths = path_columns(self.cells, path)
        self._image = choose_column("image", data.image_column, names, paths, str(path))
        self._groups = candidates(names, data, path)
        others = [name for name in names if name not in (*paths, self._image)]
        others = [name for name in others if not (chosen_group_column(data) and name in self._groups)]
        split_column, self._splits = self._find_splits(others)
        others = [name for name in others if name != split_column and plain_name(name) not in _NOTES]
        # One column of labels, or several of 0 and 1. Two such beside others may be attributes.
        flags = [name for name in others if self._marks(name)[self.cells[name] != ""].notna().mean() > 0.5]
        is_one_hot = len(flags) > 2 or len(flags) == len(others) == 2
        if like is not None:
            self.labels: list[str] = [choose_column("label", name, names, others, str(path)) for name in like.labels]
        elif is_one_hot and data.label_column is None and not any(is_usual("label", name) for name in others):
            self.labels = flags
        else:
            self.labels = [choose_column("label", data.label_column, names, others, str(path))]

    def counts(self) -> dict[str, int]:
        """The rows of each split."""
        return dict(sorted(Counter(self._splits).items()))

    def cuts_across_folders(self) -> bool:
        """Whether the images of some one folder have different labels."""
        folders = self.cells[self._image].str.removeprefix("./").str.partition("/")[0]
        return bool(self.cells[self.labels[0]].groupby(folders).nunique().max() > 1)

    def _find_splits(self, columns: list[str]) -> tuple[str | None, "pd.Series[str]"]:
        """The column that gives the splits, and each row's."""
        for name in columns:
            plain = plain_name(name)
            if is_usual("label", name) or plain == plain_name(self._data.label_column or ""):
                continue
            column = self.cells[name]
            if column.nunique() > _MOST_SPLITS:
                continue
            values = {cell: _spelling(str(_label(cell))) for cell in column.unique()}
            named = [cell for cell in values if split_in(cell) or values[cell] in SPLIT_NAMES]
            if (flag := _SPLIT_FLAG.fullmatch(plain)) and all(value in _TRUTH for value in values.values() if value):
                yes, no = ("train", "val") if flag[1] == "train" else ("val", "train")
                values = {cell: value and (yes if _TRUTH[value] else no) for cell, value in values.items()}
            elif plain in _SPLIT_COLUMNS and len(values) > 1 and not named:
                raise RedistillError(
                    f"{self.path}: its column {name!r} has {listed(sorted(values))}, and no split called train, "
                    "val or test. Call them so, or rename the column if it gives no splits."
                )
            elif not (named and (plain in _SPLIT_COLUMNS | _MAYBE_SPLIT_COLUMNS or _are_splits(values))):
                continue
            for cell, value in values.items():
                is_slip = value not in SPLIT_NAMES and difflib.get_close_matches(value, SPLIT_NAMES, 1, 0.7)
                if not value or (is_slip and cell not in named):
                    problem = f"the split {cell!r}" if cell else "no split"
                    raise RedistillError(
                        f"{self.path}, line {(column == cell).idxmax()} has {problem}. Make it train, val or test."
                    )
            values |= {cell: cell for cell in named if values[cell] not in SPLIT_NAMES}  # `PublicTest` is two words.
            return name, column.map({cell: SPLIT_SYNONYMS.get(value, value) for cell, value in values.items()})
        return None, pd.Series("", self.cells.index)

    def listing(self, split: str | None) -> Listing:
        """The rows of `split`, or all of them."""
        where = f"{self.path} ({split})" if split else str(self.path)
        rows = self._splits.notna() if split is None else self._splits == split
        if len(self.labels) > 1:
            classes, targets = classes_of(self._one_hot(rows), where, self._data, self.labels)
        else:
            column = self.cells[self.labels[0]][rows]
            if (odd := column[column.str.contains(r"[\x00-\x1f]")]).size:
                raise RedistillError(
                    f"{self.path}, line {odd.index[0]} has a line break or control character in its label, "
                    f"{odd.iloc[0]!r:.60}. Remove it, or look for an unclosed quote."
                )
            has_decimals = self._data.listing == 1 or self.cells[self.labels[0]].str.fullmatch(_NO_THOUSAND).any()
            label = cache(lambda text: text if _THOUSAND.fullmatch(text) and not has_decimals else _label(text))
            classes, targets = classes_in_column(self.labels[0], list(map(label, column)), where, self._data)
        if not classes:
            raise Unlabelled(f"{where} has no labels. Fill them in, or set data.label_column.")
        written = self.cells[self._image][rows]
        found = find_files(self.path, written.tolist(), split or "")
        label_of: dict[str, str] = {}
        names, missing = [], []
        for line, cell, name, target in zip(written.index, written, found, targets.tolist(), strict=True):
            names.append(name or cell)
            if target < 0:
                continue
            if name is None and not (cell and self._data.skip_unreadable):
                missing.append(f"line {line} ({cell or 'no path'})")
            elif label_of.setdefault(names[-1], classes[target]) != classes[target]:
                raise RedistillError(
                    f"{self.path}, line {line} calls {cell} {classes[target]}, and an earlier line "
                    f"{label_of[names[-1]]}. Keep one of them."
                )
        if missing:
            base = self.path.parent.absolute()
            remedy = f"Paths are relative to {base}, or to the folders in it. Mend them, or put the files there"
            if PureWindowsPath(missing[0].partition("(")[2]).drive:
                remedy = f"That is a path on a Windows drive. Make the paths relative to {base}"
            raise RedistillError(f"{self.path} has rows with no file: {listed(missing)}. {remedy}.")
        _refuse_two_spellings(self.path, label_of)
        groups = ((name, self.cells[name][rows]) for name in self._groups if name not in self.labels)
        return Listing(classes, Names.of(names), targets, numbered(groups, self._data))

    def _marks(self, column: str) -> "pd.Series[float]":
        """1 or 0 for each cell that says yes or no, and NaN for any other. A blank says no."""
        truth = cache(lambda cell: _TRUTH.get(str(_label(cell or "0")).lower()))
        return self.cells[column].map(truth).astype(float)

    def _one_hot(self, rows: "pd.Series[bool]") -> list[int]:
        marks = pd.DataFrame({name: self._marks(name)[rows] for name in self.labels})
        if (odd := marks.isna().any(axis=1)).any():
            raise RedistillError(
                f"{self.path}, line {odd.idxmax()} has something but 0 or 1 under {listed(self.labels, 30)}. "
                "Mend or delete it, or set data.label_column to one column."
            )
        counts = marks.sum(axis=1)
        if counts.max() > 1:
            raise RedistillError(
                f"{self.path}, line {counts.idxmax()} marks several of {listed(self.labels, 30)}, and an image needs "
                "one class. Mark one in each row, or set data.label_column to one column."
            )
        return ((marks.to_numpy().argmax(1) + 1) * counts - 1).astype(int).tolist()


def column_of_classes(path: Path, classes: Collection[str], data: Data) -> str | None:
    """The one column whose values are the names of these class folders, or most are if it has a usual name."""

    def plain(name: str) -> str:
        return re.sub(r"^0+(?=\d+$)", "", str(_label(name)))

    known, cells = set(map(plain, classes)), read_cells(path)
    values = {name: set(map(plain, cells[name].unique())) - {""} for name in cells}
    shared = {name: len(values[name] & known) for name in cells}
    usual = [
        name for name in cells if is_usual("label", name) or plain_name(name) == plain_name(data.label_column or "?")
    ]
    found = [name for name in usual if shared[name] > max(1, len(values[name]) / 2)]
    found = found or [name for name in cells if values[name] == known]
    return found[0] if len(found) == 1 else None


def groups_of_files(path: Path, files: Sequence[str], data: Data) -> GroupColumns:
    """What a table says of the groups of some image files, whose paths are relative to the table's folder."""
    cells = read_cells(path)
    if not (columns := [name for name in cells if is_candidate(name, data)]):
        return {}
    try:
        image = choose_column("image", data.image_column, list(cells), path_columns(cells, path), str(path))
        cells.index = pd.Index(find_files(path, cells[image].tolist(), ""))
    except RedistillError as error:
        warn(f"the column {listed(columns)} cannot group the images: {error}")
        return {}
    rows = cells[~cells.index.duplicated()].reindex(files).fillna("")
    return numbered(((name, rows[name]) for name in columns if rows[name].any()), data)


def _are_splits(values: dict[str, str]) -> bool:
    """Whether a column's values name splits, whatever the column is called."""
    return all(map(split_in, values)) and len(values) > 1 and any(value in TRAIN_NAMES for value in values.values())


def _label(text: str) -> Any:
    """A spreadsheet may write the class 3 as 3.0, 3,00 or 3E+00, and a script may write a list."""
    if text.startswith("["):
        with suppress(ValueError):
            return json.loads(text.replace("'", '"'))
    if re.fullmatch(r"-?\d([.,]\d+)?[eE][+-]\d\d?", text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return unicodedata.normalize("NFKC" if text.isdecimal() else "NFC", re.sub(r"^(-?\d+)[.,]0+$", r"\1", text))


def _spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _refuse_two_spellings(path: Path, label_of: dict[str, str]) -> None:
    """`Cat` beside `cat` is most often a slip. It is meant if they are single letters, or each has its own folder."""
    spellings = defaultdict(set)
    for label in set(label_of.values()):
        spellings[_spelling(label)].add(label)
    for folded, labels in spellings.items():
        in_own_folder = (label for name, label in label_of.items() if label in name.split("/"))
        if len(labels) > 1 and len(folded) > 1 and not labels.issubset(in_own_folder):
            raise RedistillError(
                f"{path} has labels that differ only in letter case, width or a full stop: {listed(sorted(labels))}. "
                "Spell them alike if they are one class, or give them other names."
            )
