"""Tables as sources. A table is parsed, and pandas imported, only when the cache lacks its rows."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.runtime.console import notice
from redistill.sources.cache import Facts, remembered
from redistill.sources.folder import FilesSource, FolderSource
from redistill.sources.group_columns import GroupColumns
from redistill.sources.labels import is_usual, reading_settings
from redistill.sources.layout import split_folders, tables_in
from redistill.sources.listing import (
    SPLIT_SYNONYMS,
    STORAGE_WORDS,
    TRAIN_NAMES,
    Listing,
    entries,
    ranked,
    split_in,
    words,
)
from redistill.sources.source import Parts, Source
from redistill.store.files import digest, digest_of_file


def table_parts(tables: dict[str, Path], data: Data) -> Parts:
    """The training table's own splits, or else one for each table. They are parsed again only when one changes."""
    train = tables[(ranked(tables, TRAIN_NAMES) or list(tables))[0]]
    state = " ".join(map(digest_of_file, tables.values()))

    @cache
    def table(path: Path) -> Any:
        from redistill.sources.tables import Table  # Only this needs pandas.

        return Table(path, data, like=None if path == train else table(train))

    def recall(split: str | None, find: Callable[[], Facts]) -> Facts:
        return remembered("tables", train, [str(train), split, *reading_settings(data)], state, find)

    def open_table(path: Path, split: str | None) -> Source:
        opened = partial(FilesSource, f"{path} ({split})" if split else str(path), path.parent)
        source = opened(Listing.from_facts(recall(f"{path} {split}", lambda: table(path).listing(split).facts())))
        have_moved = not source.sizes[source.targets >= 0].all()
        return opened(table(path).listing(split)) if have_moved else source

    counts = recall(None, lambda: ({}, {"counts": table(train).counts()}))[1]["counts"]
    if len(counts) == 1:
        return {name: partial(open_table, path, None) for name, path in tables.items()}
    notice(f"{train} has these rows in each split: {listed([f'{name} {n:,}' for name, n in counts.items()], 9)}")
    return {split: partial(open_table, train, split) for split in counts}


def table_beside(root: Path, split: str, data: Data) -> Parts:
    """For a folder with no class folders, such as `Test`: the table in `root` that labels it. Empty if none does."""
    classes = {name for folder in split_folders(root) if folder != split for name in entries(root / folder).folders}
    tables = tables_in(root)
    if not (tables and classes):
        return {}
    from redistill.sources.tables import column_of_classes

    def label_column(path: Path) -> str | None:
        with suppress(RedistillError):  # It may be no table of images at all.
            return column_of_classes(path, classes, data)
        return None

    def plain(name: str) -> str | None:
        return SPLIT_SYNONYMS.get(word := split_in(name) or "", word)

    # A competition's test table lacks the training table's column of labels, though it may have others like it.
    required = {label_column(path) for path in tables if plain(path.stem) == "train"} - {None}
    for path in (path for path in tables if plain(path.stem) in (plain(split), "")):
        if (column := label_column(path)) and (not required or column in required or is_usual("label", column)):
            parts = table_parts({"": path}, data.model_copy(update={"label_column": column}))
            if own := {name: part for name, part in parts.items() if plain(name or path.stem) == plain(split)}:
                return own
    return {}


def with_groups(source: FolderSource, data: Data) -> FolderSource:
    """Class folders, with the group columns of any table that lies in their folder or just above it."""
    root = source.root.absolute()
    places = [root, root.parent] if STORAGE_WORDS.intersection(words(root.name)) else [root]
    tables = [path for place in places for path in tables_in(place) if path.suffix.lower() != ".txt"]
    if data.group_column is None or not tables:
        return source

    def find() -> Facts:
        from redistill.sources.tables import groups_of_files

        found: GroupColumns = {}
        for path in tables:
            above = "" if path.parent == root else f"{root.name}/"
            with suppress(RedistillError):  # It may be no table of these images.
                found = groups_of_files(path, [above + name for name in source.names], data) | found
        return found, {}

    state = " ".join([digest(source.names.text.numpy().tobytes()), *map(digest_of_file, tables)])
    source.group_columns = remembered("folder groups", root, reading_settings(data), state, find)[0]
    return source
