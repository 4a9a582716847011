"""Finds the file that each row of a table names."""

import os
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path, PurePosixPath

from redistill.errors import RedistillError, listed
from redistill.sources.listing import is_image, split_in, walk


def folded_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def find_files(table: Path, cells: list[str], split: str) -> list[str | None]:
    """Each cell's file, below the table's folder. If most are not there, they may all lie in one subfolder."""
    base = str(table.parent)

    @cache
    def spellings(folder: str) -> dict[str, list[str]]:
        """Windows and macOS ignore letter case, and an id has no extension."""
        found = defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) else []:
            found[folded_name(name)].append(name)
            if is_image(name):
                found[folded_name(name).rpartition(".")[0]].append(name)
        return found

    def find(cell: str) -> str | None:
        if os.path.isfile(os.path.join(base, cell)):
            return cell.removeprefix("./")
        name = "/" if cell.startswith("/") else ""
        for part in cell.replace("\\", "/").split("/"):
            if part not in ("", "."):
                folder = os.path.join(base, name)
                alike = (
                    [part] if os.path.exists(os.path.join(folder, part)) else spellings(folder).get(folded_name(part))
                )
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
