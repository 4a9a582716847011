"""Tables as sources. A table is parsed, and pandas imported, only when the cache lacks its rows."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from redistill.errors import listed
from redistill.recipe.schema import Data
from redistill.runtime.console import notice
from redistill.sources.cache import Facts, remembered
from redistill.sources.folder import FilesSource
from redistill.sources.listing import TRAIN_NAMES, Listing, ranked
from redistill.sources.source import Parts, Source
from redistill.store.catalog import Names
from redistill.store.files import digest_of_file


def table_parts(tables: dict[str, Path], data: Data) -> Parts:
    """The training table's own splits, or else one for each table. They are parsed again only when one changes."""
    train = tables[(ranked(tables, TRAIN_NAMES) or list(tables))[0]]
    state = " ".join(map(digest_of_file, tables.values()))

    @cache
    def table(path: Path) -> Any:
        from redistill.sources.tables import Table  # Only this needs pandas.

        return Table(path, data, like=None if path == train else table(train))

    def recall(split: str | None, find: Callable[[], Facts]) -> Facts:
        return remembered("tables", train, [str(train), split, data.image_column, data.label_column], state, find)

    def open_table(path: Path, split: str | None) -> Source:
        def find() -> Facts:
            found = table(path).open(split)
            return {"names": found.names.text, "targets": found.targets}, {"classes": found.classes}

        tensors, notes = recall(f"{path} {split}", find)
        images = Listing(notes["classes"], Names.from_text(tensors["names"]), tensors["targets"])
        source = FilesSource(f"{path} ({split})" if split else str(path), path.parent, images)
        return source if source.sizes[source.targets >= 0].all() else table(path).open(split)  # Files may have moved.

    counts = recall(None, lambda: ({}, {"counts": table(train).counts()}))[1]["counts"]
    if len(counts) == 1:
        return {name: partial(open_table, path, None) for name, path in tables.items()}
    notice(f"{train} has these rows in each split: {listed([f'{name} {n:,}' for name, n in counts.items()], 9)}")
    return {split: partial(open_table, train, split) for split in counts}
