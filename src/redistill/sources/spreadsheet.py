"""A CSV of image paths and labels, as spreadsheets save it. Paths are relative to the file."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.sources.columns import Unlabelled, choose_column, classes_of, is_usual, plain_name, refuse_ids
from redistill.sources.folder import FilesSource
from redistill.sources.listing import SPLIT_NAMES, Listing
from redistill.sources.source import Parts, Source
from redistill.sources.tree import is_image
from redistill.store.names import Names

_SEPARATORS = ",;\t|"
_TOP_ROWS = 200  # Enough to tell the separator and the header.
_SPLIT_COLUMNS = {"split", "set", "subset", "partition", "dataset"}
_DECIMAL = re.compile(r"(-?\d+)[.,](\d+)")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Table(NamedTuple):
    path: Path
    separator: str
    header: _Row
    """If the file has none, the columns are called 1, 2 and so on."""

    def rows(self) -> Iterator[_Row]:
        """The rows of data. Files that were joined end to end repeat their header."""
        for row in _rows(self.path, self.separator):
            if row.line > self.header.line and row.cells != self.header.cells:
                yield row


class _Columns(NamedTuple):
    image: int
    label: int
    split: int | None


def csv_parts(path: Path, data: Data) -> Parts:
    table = _find_table(path)
    columns = _find_columns(table, data)
    splits = [""]
    if columns.split is not None:
        splits = sorted({row.cell(columns.split).lower() for row in table.rows()})
    if len(splits) > 1 and "" in splits:
        line = next(row.line for row in table.rows() if not row.cell(columns.split or 0))
        raise RedistillError(f"{path}, line {line} has no split. Give it one, or delete the line.")
    return {split: partial(_open, table, columns, split, data) for split in splits}


def _rows(path: Path, separator: str) -> Iterator[_Row]:
    """Without blank rows, empty cells at a row's end, and the spaces around each cell."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        try:
            for given in reader:
                cells = [cell.strip() for cell in given]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield _Row(reader.line_num, cells)
        except UnicodeDecodeError:
            raise RedistillError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except csv.Error as error:
            raise RedistillError(f"{path}, line {reader.line_num}: {error}. Look for an unclosed quote.") from None


def _is_data(row: _Row) -> bool:
    return len(row.cells) > 1 and any(map(is_image, row.cells))


def _is_usual(column: str) -> bool:
    return is_usual("image", column) or is_usual("label", column)


def _find_table(path: Path) -> _Table:
    """The separator is the one that gives the most rows with an image's path beside another cell."""
    tops = {separator: list(islice(_rows(path, separator), _TOP_ROWS)) for separator in _SEPARATORS}
    separator = max(tops, key=lambda separator: sum(map(_is_data, tops[separator])))
    top = tops[separator]
    first = next((index for index, row in enumerate(top) if _is_data(row)), None)
    if first is None:
        raise RedistillError(
            f"{path} has no row with an image's path and a label, such as `photos/1.jpg,cat`. "
            "A path needs its extension. Cells may be separated by commas, semicolons, tabs or bars."
        )
    # Above the data there may be a title and notes, as well as the header.
    above = [row for row in top[:first] if sum(map(bool, row.cells)) > 1]
    headers = [row for row in above if any(map(_is_usual, row.cells))] or above
    if headers:
        return _Table(path, separator, headers[-1])
    lone_paths = [row for row in top[:first] if any(map(is_image, row.cells))]
    title_lines = (lone_paths or top[first:])[0].line - 1
    numbers = [str(column + 1) for column in range(len(top[first].cells))]
    return _Table(path, separator, _Row(title_lines, numbers))


def _find_columns(table: _Table, data: Data) -> _Columns:
    top = list(islice(table.rows(), _TOP_ROWS))
    values = {}
    for column in range(max(len(row.cells) for row in [table.header, *top])):
        values[column] = [cell for row in top if (cell := row.cell(column))]
    # A column with no name, such as pandas' row numbers, is left alone.
    position = {name: column for column, name in enumerate(table.header.cells) if name}
    names = [name for name in table.header.cells if name]
    paths = [name for name in names if any(map(is_image, values[position[name]]))]
    split = next((position[name] for name in names if _names_splits(name, values[position[name]])), None)
    others = [name for name in names if name not in paths and position[name] != split]
    image = choose_column("image", data.image_column, names, paths, str(table.path))
    label = choose_column("label", data.label_column, names, others, str(table.path))
    if names.count(image) > 1 or names.count(label) > 1:
        raise RedistillError(f"{table.path} has two columns of one name: {listed(names, 30)}. Rename one.")
    return _Columns(position[image], position[label], None if split == position[label] else split)


def _names_splits(name: str, values: list[str]) -> bool:
    return plain_name(name) in _SPLIT_COLUMNS and any(value.lower() in SPLIT_NAMES for value in values)


def _open(table: _Table, columns: _Columns, split: str, data: Data) -> Source:
    path = table.path
    where = f"{path} ({split})" if split else str(path)
    find = _file_finder(path.parent)
    seen: dict[str, str] = {}
    names = []
    labels = []
    missing = []
    unlabelled = []
    for row in table.rows():
        if columns.split is not None and row.cell(columns.split).lower() != split:
            continue
        place = f"{path}, line {row.line}"
        if len(row.cells) > len(table.header.cells):
            raise RedistillError(f"{place} has more cells than there are columns. Quote a cell with a separator in it.")
        written = row.cell(columns.image)
        name = find(written)
        if name is None and not (written and data.skip_unreadable):
            missing.append(f"line {row.line} ({written or 'no path'})")
        name = name or written
        label = _label(row.cell(columns.label), place)
        if not label:
            unlabelled.append(str(row.line))
        elif name and seen.setdefault(name, label) != label:
            raise RedistillError(
                f"{place} calls {written} {label}, and an earlier line {seen[name]}. Keep one of them."
            )
        names.append(name)
        labels.append(label)
    if len(unlabelled) == len(names):
        raise Unlabelled(f"{where} has no labels. Fill them in, or set data.label_column.")
    if missing:
        raise _no_file(path, missing)
    if unlabelled:
        raise RedistillError(f"{path} has no label in line {listed(unlabelled)}. Fill it in, or delete the line.")
    _refuse_two_spellings(path, seen)
    classes, targets = classes_of(labels, where)
    refuse_ids(table.header.cells[columns.label], data.label_column, len(classes), len(labels), where)
    return FilesSource(where, path.parent, Listing(classes, Names.of(names), targets))


def _label(text: str, place: str) -> str:
    """A spreadsheet may write the class 3 as 3.0 or 3,00."""
    if "\n" in text:
        raise RedistillError(f"{place} ends a label of several lines. Look for an unclosed quote above it.")
    if re.search(r"[\x00-\x1f]", text):
        raise RedistillError(f"{place} has a control character in its label, {text!r:.60}. Remove it.")
    number = _DECIMAL.fullmatch(text)
    if number is not None and int(number[2]) == 0:
        return number[1]
    return unicodedata.normalize("NFC", text)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _file_finder(base: Path) -> Callable[[str], str | None]:
    """Gives the name below `base` of the file that a cell means. Windows and macOS ignore a path's letter case."""

    @cache
    def spellings(folder: str) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) else []:
            found[_folded(name)].append(name)
        return found

    def find(written: str) -> str | None:
        if os.path.isfile(os.path.join(base, written)):
            return written.removeprefix("./")
        name = "/" if written.startswith("/") else ""
        for part in written.replace("\\", "/").split("/"):
            if part in ("", "."):
                continue
            if not os.path.exists(os.path.join(base, name, part)):
                alike = spellings(os.path.join(base, name)).get(_folded(part), [])
                if len(alike) != 1:
                    return None
                part = alike[0]
            name = os.path.join(name, part)
        return name if os.path.isfile(os.path.join(base, name)) else None

    return find


def _no_file(path: Path, missing: list[str]) -> RedistillError:
    remedy = f"Paths are relative to {path.parent.absolute()}. Mend or delete those lines"
    if PureWindowsPath(missing[0].partition("(")[2]).drive:
        remedy = f"That is a path on a Windows drive. Make the paths relative to {path.parent.absolute()}"
    return RedistillError(f"{path} has rows with no file: {listed(missing)}. {remedy}.")


def _refuse_two_spellings(path: Path, label_of: dict[str, str]) -> None:
    """`Cat` beside `cat` is most often a slip. It is meant if they are single letters, or each has its own folder."""
    in_own_folder = {label for name, label in label_of.items() if label in name.split("/")}
    spellings = defaultdict(set)
    for label in set(label_of.values()):
        spellings[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].add(label)
    for folded, labels in spellings.items():
        if len(labels) > 1 and len(folded) > 1 and not labels <= in_own_folder:
            raise RedistillError(
                f"{path} has labels that differ only in letter case, width or a full stop: {listed(sorted(labels))}. "
                "Spell them alike if they are one class, or give them other names."
            )
