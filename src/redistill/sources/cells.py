"""Reads a table's cells: CSV as spreadsheets save it, a `path label` list, JSON lines or Parquet."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import pandas as pd
import webencodings

from redistill.errors import RedistillError, require_extra
from redistill.sources.decode import EXTENSIONS
from redistill.sources.labels import is_usual
from redistill.sources.listing import image_files, is_image
from redistill.sources.table_paths import folded_name

_TOP_ROWS = 200  # Enough to tell the separator, the header and the column of images.
_PATH_THEN_SPACE = re.compile(rf"^(.*?\.(?:{'|'.join(EXTENSIONS)})|\S+) +", re.IGNORECASE)


def read_cells(path: Path) -> pd.DataFrame:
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
    if frame.index.name is not None or not pd.api.types.is_numeric_dtype(frame.index):  # It may hold the file names.
        frame = frame.reset_index(allow_duplicates=True)
    return frame.loc[:, ~frame.columns.duplicated()].to_dict("records")


def _json_rows(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        try:
            yield number, {**json.loads(line.strip() or "{}")}
        except (ValueError, TypeError):
            raise RedistillError(f"{path}, line {number} is not one JSON object. Mend or delete it.") from None


def _from_records(rows: dict[int, dict[str, Any]]) -> pd.DataFrame:
    """Binary cells, such as thumbnails, are left out."""
    texts = [
        {str(key): str(cell).strip() for key, cell in row.items() if not isinstance(cell, bytes | dict | None)}
        for row in rows.values()
    ]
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
    _refuse_stray_quotes(path, lines, separator, cells[paths], names_image)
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


def _refuse_stray_quotes(
    path: Path, lines: list[str], separator: str, paths: "pd.Series[str]", names_image: Callable[[str], bool]
) -> None:
    """A quoted cell may span lines. But if one of those is a row that names another image, the quote was a stray."""
    starts = paths.index.tolist()
    for start, end in zip(starts, [*starts[1:], len(lines) + 1], strict=True):
        unquoted = [line.replace('"', "") for line in lines[start - 1 : end - 1]] if end > start + 1 else []
        for _, row in _split(unquoted, separator):
            name = row[paths.name] if len(row) > max(1, paths.name) else ""
            if names_image(name) and name != paths[start].replace('"', ""):
                raise RedistillError(
                    f"{path}, line {start} has an unclosed quote, which would make one cell of it and the rows below, "
                    f"{name} among them. Remove the quote, or quote the whole cell and double the quotes in it."
                )


def _image_test(cells: list[str], table: Path) -> Callable[[str], bool]:
    """Whether a cell names an image: by its extension or, if none of `cells` has one, by the files near the table."""
    if any(map(is_image, cells)):
        return is_image
    stems = {folded_name(PurePosixPath(name).stem) for name in image_files(table.parent)}
    return lambda cell: folded_name(PureWindowsPath(cell).name) in stems


def path_columns(cells: pd.DataFrame, table: Path) -> list[str]:
    """The columns that may name the images."""
    columns = cells.iloc[:_TOP_ROWS].to_dict("list")
    names_image = _image_test([cell for column in columns.values() for cell in column], table)
    counts = {name: len(set(filter(names_image, column))) for name, column in columns.items()}
    # The labels 0, 1 and 2 may be the names of three images as well.
    least = 1 if names_image is is_image else max([1, *counts.values()])
    return [name for name, count in counts.items() if count >= least and not (least > 1 and is_usual("label", name))]
