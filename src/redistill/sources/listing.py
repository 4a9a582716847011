"""The one place where a folder becomes classes and file names. The order is torchvision's `ImageFolder`'s."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from redistill.errors import RedistillError, listed
from redistill.sources.decode import EXTENSIONS
from redistill.store.names import Names

_JUNK_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_LAYOUT = "Put each class in a folder of its own:\n  {0}/cat/1.jpg\n  {0}/cat/2.jpg\n  {0}/dog/1.jpg"


class Listing(NamedTuple):
    classes: list[str]
    names: Names
    """Paths below the folder, with `/`."""
    targets: torch.Tensor
    """int64 [images]: positions in `classes`."""


def list_folder(root: Path) -> Listing:
    if not os.path.isdir(root):
        raise RedistillError(f"{root} is not a folder. {_LAYOUT.format(root)}")
    if (table := _annotations(root)) is not None:
        return _list_annotated(root, table)
    counts: dict[str, int] = {}

    def names() -> Iterator[str]:
        for folder in _entries(str(root))[1]:
            if found := sorted(_walk(str(root), folder, (os.path.realpath(root),))):
                counts[folder] = sum(len(files) for _, files in found)
                yield from (f"{below}/{file}" for below, files in found for file in files)

    packed = Names.of(names())
    if not counts:
        raise RedistillError(f"{root} has no class folders with images in them. {_LAYOUT.format(root)}")
    if {name.lower() for name in counts} <= _SPLITS and packed[0].count("/") > 1:
        raise RedistillError(
            f"{root} holds splits ({', '.join(counts)}), not classes. Name one, such as {root / min(counts)}."
        )
    return Listing(list(counts), packed, torch.from_numpy(np.repeat(np.arange(len(counts)), list(counts.values()))))


def has_images(root: Path) -> bool:
    return root.is_dir() and next(_walk(str(root), ".", ()), None) is not None


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """The image files and the folders, sorted, without junk."""
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif "." in entry.name and entry.name.rpartition(".")[2].lower() in EXTENSIONS:
                files.append(entry.name)
    return sorted(files), sorted(folders)


def _walk(root: str, below: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    real = os.path.realpath(os.path.join(root, below))
    if real not in ancestors:  # A link back up would never end.
        files, folders = _entries(real)
        if files:
            yield below, files
        for folder in folders:
            yield from _walk(root, f"{below}/{folder}", (*ancestors, real))


def _annotations(root: Path) -> Path | None:
    """The table that gives the classes of a flat validation folder."""
    flat_files, folders = _entries(str(root))
    if set(folders) - {"images"} or not (flat_files or folders):
        return None
    place = root.absolute()
    tables = [place / "val_annotations.txt", *([place.parent / "val_annotations.txt"] * (place.name == "images"))]
    # Kaggle's is at the top of the download, four levels above ILSVRC/Data/CLS-LOC/val.
    tables += [folder / "LOC_val_solution.csv" for folder in (place, *list(place.parents)[:4])]
    return next((table for table in tables if table.is_file()), None)


def _list_annotated(root: Path, table: Path) -> Listing:
    lines = table.read_text("utf-8-sig", errors="replace").splitlines()
    rows = csv.reader(lines) if table.suffix == ".csv" else (line.split() for line in lines)
    class_of = {Path(row[0].strip()).stem: row[1].split()[0] for row in rows if len(row) > 1 and row[1].strip()}
    found = [
        (f"{below}/{file}".removeprefix("./"), Path(file).stem)
        for below, files in _walk(str(root), ".", ())
        for file in files
    ]
    if unlisted := [name for name, stem in found if stem not in class_of]:
        raise RedistillError(f"{table} gives no class for these images in {root}: {listed(unlisted)}")
    if not found:
        raise RedistillError(f"{root} has no images. {_LAYOUT.format(root)}")
    pairs = sorted((class_of[stem], name) for name, stem in found)
    classes, targets = np.unique([label for label, _ in pairs], return_inverse=True)
    return Listing(classes.tolist(), Names.of(name for _, name in pairs), torch.from_numpy(targets))
