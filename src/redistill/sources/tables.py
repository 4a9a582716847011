"""A table of image paths and labels: CSV as spreadsheets save it, a `path label` list, or JSON lines."""

import csv
import difflib
import io
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import pandas as pd
import webencodings

from redistill.errors import RedistillError, listed, require_extra
from redistill.recipe.schema import Data
from redistill.sources.decode import EXTENSIONS
from redistill.sources.folder import FilesSource
from redistill.sources.labels import Unlabelled, choose_column, classes_in_column, classes_of, is_usual, plain_name
from redistill.sources.listing import SPLIT_NAMES, TRAIN_NAMES, Listing, image_files, is_image, split_in, walk
from redistill.store.catalog import Names

_MOST_SPLITS = 100
_TOP_ROWS = 200  # Enough to tell the separator, the header and the column of images.
_PATH_THEN_SPACE = re.compile(rf"^(.*?\.(?:{'|'.join(EXTENSIONS)})|\S+) +", re.IGNORECASE)
_SPLIT_COLUMNS = {"split", "partition", "usage"}
_MAYBE_SPLIT_COLUMNS = {"set", "subset", "dataset", "phase"}
_SPLIT_FLAG = re.compile(r"(?:is(train|valid)(?:ing)?|(?:is)?(val|validation|test))(?:set|image)?")
_NOTES = {"note", "notes", "remark", "remarks", "comment", "comments"}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


class Table:
    """Its `cells` are text, and are indexed by their line in the file. Paths are relative to the file."""

    def __init__(self, path: Path, data: Data, like: "Table | None" = None) -> None:
        """A test table has labels only in the columns where the training table, `like`, has them."""
        self.path = path
        self._data = data
        self.cells = _read(path)
        names = list(self.cells)
        if like is not None and not set(map(plain_name, like.labels)) <= set(map(plain_name, names)):
            raise Unlabelled(f"{path} has no column {listed(like.labels)}. Add it, or use another table.")
        paths = _path_columns(self.cells.iloc[:_TOP_ROWS].to_dict("list"), path)
        self._image = choose_column("image", data.image_column, names, paths, str(path))
        others = [name for name in names if name not in (*paths, self._image)]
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
            return name, column.map({cell: _SYNONYMS.get(value, value) for cell, value in values.items()})
        return None, pd.Series("", self.cells.index)

    def open(self, split: str | None) -> FilesSource:
        """The rows of `split`, or all of them."""
        where = f"{self.path} ({split})" if split else str(self.path)
        rows = self._splits.notna() if split is None else self._splits == split
        if len(self.labels) > 1:
            classes, targets = classes_of(self._one_hot(rows), where, self.labels)
        else:
            column = self.cells[self.labels[0]][rows]
            if (odd := column[column.str.contains(r"[\x00-\x1f]")]).size:
                raise RedistillError(
                    f"{self.path}, line {odd.index[0]} has a line break or control character in its label, "
                    f"{odd.iloc[0]!r:.60}. Remove it, or look for an unclosed quote."
                )
            classes, targets = classes_in_column(self.labels[0], list(map(cache(_label), column)), where, self._data)
        if not classes:
            raise Unlabelled(f"{where} has no labels. Fill them in, or set data.label_column.")
        written = self.cells[self._image][rows]
        found = _find_files(self.path, written.tolist(), split or "")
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
            remedy = f"Paths are relative to {base}, or all to one folder in it. Mend them, or put the files there"
            if PureWindowsPath(missing[0].partition("(")[2]).drive:
                remedy = f"That is a path on a Windows drive. Make the paths relative to {base}"
            raise RedistillError(f"{self.path} has rows with no file: {listed(missing)}. {remedy}.")
        _refuse_two_spellings(self.path, label_of)
        return FilesSource(where, self.path.parent, Listing(classes, Names.of(names), targets))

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


def _are_splits(values: dict[str, str]) -> bool:
    """Whatever their column is called."""
    return all(map(split_in, values)) and len(values) > 1 and any(value in TRAIN_NAMES for value in values.values())


def _read(path: Path) -> pd.DataFrame:
    """The rows of data, as text, indexed by their first line in the file."""
    if path.suffix.lower() == ".parquet":
        return _from_records(dict(enumerate(_parquet_rows(path), 1)))
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError:
        raise RedistillError(f'{path} is not Unicode text. Save it as "CSV UTF-8".') from None
    lines = io.StringIO(text, newline=None).readlines()
    return _from_records(dict(_json_rows(path, lines))) if path.suffix.lower() == ".jsonl" else _separated(path, lines)


def _parquet_rows(path: Path) -> list[dict[str, Any]]:
    require_extra("pyarrow", "parquet", f"reading {path}")
    try:
        frame = pd.read_parquet(path, dtype_backend="pyarrow")
    except (ValueError, OSError) as error:
        raise RedistillError(f"{path} is cut short or damaged: {error!s:.120}. Copy it again.") from None
    return frame.to_dict("records")


def _json_rows(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        try:
            yield number, {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError):
            raise RedistillError(f"{path}, line {number} is not one JSON object. Mend or delete it.") from None


def _from_records(rows: dict[int, dict[str, Any]]) -> pd.DataFrame:
    texts = [{str(key): str(cell).strip() for key, cell in row.items() if cell is not None} for row in rows.values()]
    return pd.DataFrame(texts, list(rows)).dropna(how="all").fillna("")


def _split(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, and its cells. With a space as the separator, only the space after the path is one."""
    if separator == " ":
        lines, separator = [_PATH_THEN_SPACE.sub("\\1\t", line) for line in lines], "\t"
    csv.field_size_limit(2**31 - 1)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for row in reader:
        yield start, [cell.strip() for cell in row]
        start = reader.line_num + 1


def _separated(path: Path, lines: list[str]) -> pd.DataFrame:
    head = lines[:_TOP_ROWS]
    names_image = _image_test(re.split(r"[\s,;|\"]+", "".join(head)), path)
    fits = {
        mark: sum(len(row) > 1 and any(map(names_image, row)) for _, row in _split(head, mark)) for mark in ",;\t| "
    }
    separator = max(fits, key=fits.__getitem__)
    rows = {line: dict(enumerate(row)) for line, row in _split(lines, separator) if any(row)}
    cells = pd.DataFrame(list(rows.values()), list(rows)).fillna("")
    top = cells.iloc[:_TOP_ROWS]
    paths = max(top, key=lambda column: len(set(filter(names_image, top[column]))), default=None)
    first = next((line for line in top.index if names_image(top.at[line, paths])), None)
    if first is None:
        raise RedistillError(
            f"{path} has no row with an image's path and a label, such as `photos/1.jpg,cat`, nor with the name of "
            f"an image in {path.parent.absolute()}. Cells may be separated by commas, semicolons, tabs or bars."
        )
    # Above the data there may be a title and notes, as well as the header.
    filled = (top != "").sum(axis=1)
    above = top[(top.index < first) & (filled >= min(2, filled[top.index >= first].max()))]
    usual = [line for line, row in above.iterrows() if any(is_usual("image", c) or is_usual("label", c) for c in row)]
    line = (usual or above.index)[-1] if len(above) else first - 1
    numbers = [str(column + 1) if top[column][top.index >= first].any() else "" for column in top]
    header = cells.loc[line].tolist() if len(above) else numbers
    # Files that were joined end to end repeat their header.
    cells = cells[(cells.index > line) & (cells != header).any(axis=1)]
    last = max(column for column, name in enumerate(header) if name)
    if (too_long := (cells.loc[:, last + 1 :] != "").any(axis=1)).any():
        raise RedistillError(
            f"{path}, line {too_long.idxmax()} has more cells than there are columns. Quote a cell with a separator."
        )
    # A column with no name, such as pandas' row numbers, is left out.
    return pd.DataFrame({name: cells[header.index(name)] for name in header if name})


def _image_test(cells: list[str], table: Path) -> Callable[[str], bool]:
    """Whether a cell names an image: by its extension or, if none of `cells` has one, by the files near the table."""
    if any(map(is_image, cells)):
        return is_image
    stems = {_folded(PurePosixPath(name).stem) for name in image_files(table.parent)}
    return lambda cell: _folded(PureWindowsPath(cell).name) in stems


def _path_columns(columns: dict[str, list[str]], table: Path) -> list[str]:
    names_image = _image_test([cell for cells in columns.values() for cell in cells], table)
    counts = {name: len(set(filter(names_image, cells))) for name, cells in columns.items()}
    # The labels 0, 1 and 2 may be the names of three images as well.
    least = 1 if names_image is is_image else max([1, *counts.values()])
    return [name for name, count in counts.items() if count >= least and not (least > 1 and is_usual("label", name))]


def _label(text: str) -> Any:
    """A spreadsheet may write the class 3 as 3.0, 3,00 or 3E+00, and a script may write a list."""
    if text.startswith("["):
        with suppress(ValueError):
            return json.loads(text.replace("'", '"'))
    if re.fullmatch(r"-?\d([.,]\d+)?[eE][+-]\d\d?", text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return unicodedata.normalize("NFKC" if text.isdecimal() else "NFC", re.sub(r"^(-?\d+)[.,]0+$", r"\1", text))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _find_files(table: Path, cells: list[str], split: str) -> list[str | None]:
    """Each cell's file, below the table's folder. If most are not there, they may all lie in one subfolder."""
    base = str(table.parent)

    @cache
    def spellings(folder: str) -> dict[str, list[str]]:
        """Windows and macOS ignore letter case, and an id has no extension."""
        found = defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) else []:
            found[_folded(name)].append(name)
            if is_image(name):
                found[_folded(name).rpartition(".")[0]].append(name)
        return found

    def find(cell: str) -> str | None:
        if os.path.isfile(os.path.join(base, cell)):
            return cell.removeprefix("./")
        name = "/" if cell.startswith("/") else ""
        for part in cell.replace("\\", "/").split("/"):
            if part not in ("", "."):
                folder = os.path.join(base, name)
                alike = [part] if os.path.exists(os.path.join(folder, part)) else spellings(folder).get(_folded(part))
                if not alike or len(alike) > 1:
                    return None
                name = os.path.join(name, alike[0])
        return name if os.path.isfile(os.path.join(base, name)) else None

    found = list(map(find, cells))
    if 2 * found.count(None) <= len(found):
        return found
    folders = {str(up) for below, _ in walk(table.parent) for up in PurePosixPath(below, "file").parents} - {"."}
    likely = [folder for folder in sorted(folders) if any(find(f"{folder}/{cell}") for cell in cells[:5])]
    options = {folder: [find(f"{folder}/{cell}") for cell in cells] for folder in likely}
    fewest = min(names.count(None) for names in [found, *options.values()])
    best = [folder for folder in likely if options[folder].count(None) == fewest]
    for word in filter(None, [split_in(split), split_in(table.name)]):  # Ids may start again in each split's folder.
        best = [folder for folder in best if split_in(folder) == word] or best
    if len(best) > 1:
        raise RedistillError(f"{table} fits the images of several folders: {listed(best)}. Put one's in its paths.")
    return options[best[0]] if best else found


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
