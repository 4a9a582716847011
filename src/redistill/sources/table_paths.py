"""Finds the file that each row of a table names."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path, PurePosixPath

from redistill.errors import RedistillError, listed
from redistill.sources.listing import image_files, is_common_image, is_image, is_named_for_masks, split_in


def folded_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def find_files(table: Path, cells: list[str], split: str) -> list[str | None]:
    """Each cell's file, below the table's folder. If most are not there, they may lie in its subfolders."""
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
                exists = os.path.exists(os.path.join(folder, part))
                alike = [part] if exists else spellings(folder).get(folded_name(part))
                if not alike or len(alike := _preferred(alike)) > 1:
                    return None
                name = os.path.join(name, alike[0])
        return name if os.path.isfile(os.path.join(base, name)) else None

    found = list(map(find, cells))
    if 2 * found.count(None) <= len(found):
        return found
    files = list(image_files(table.parent))
    parents = {name.rpartition("/")[0] for name in files}
    folders = {str(up) for below in parents for up in PurePosixPath(below, "file").parents} - {"."}
    folders = {folder for folder in folders if posixpath.basename(folder).lower() not in ("masks", "trimaps")}
    likely = [folder for folder in sorted(folders) if any(find(f"{folder}/{cell}") for cell in cells[:5])]
    options = {folder: [find(f"{folder}/{cell}") for cell in cells] for folder in likely}
    fewest = min(names.count(None) for names in [found, *options.values()])
    best = [folder for folder in likely if options[folder].count(None) == fewest]
    best = [folder for folder in best if any(is_common_image(name or "") for name in options[folder])] or best
    best = [folder for folder in best if not is_named_for_masks(folder)] or best
    for word in filter(None, [split_in(split), split_in(table.name)]):  # Ids may start again in each split's folder.
        best = [folder for folder in best if split_in(folder) == word] or best
    if fewest and (spread := _in_several_folders(files, cells)) and spread.count(None) < fewest:
        return spread
    if len(best) > 1:
        raise RedistillError(f"{table} fits the images of several folders: {listed(best)}. Put one's in its paths.")
    return options[best[0]] if best else found


def _preferred(names: list[str]) -> list[str]:
    return list(filter(is_common_image, names)) or names


def _in_several_folders(files: list[str], cells: list[str]) -> list[str | None] | None:
    """Each cell's file, wherever it lies, as in `part_1` and `part_2`. None if some cell fits two files."""
    endings = [folded_name(cell.replace("\\", "/").removeprefix("./")) for cell in cells]
    by_ending = defaultdict(list)
    for depth in {ending.count("/") + 1 for ending in endings}:
        for name in (name for name in files if name.count("/") >= depth - 1):
            ending = folded_name("/".join(name.split("/")[-depth:]))
            by_ending[ending].append(name)
            by_ending[ending.rpartition(".")[0]].append(name)
    fits = [_preferred(by_ending.get(ending, [])) for ending in endings]
    folders = {posixpath.dirname(name) for names in fits for name in names}
    return None if len(folders) < 2 or max(map(len, fits)) > 1 else [names[0] if names else None for names in fits]
