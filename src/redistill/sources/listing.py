"""The one place where a folder becomes classes and file names. The order is torchvision's `ImageFolder`'s."""

import csv
import os
import re
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from redistill.errors import RedistillError, listed
from redistill.sources.columns import Unlabelled
from redistill.sources.tree import DISK, Tree
from redistill.store.names import Names

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")
"""In order of preference."""
SPLIT_NAMES = TRAIN_NAMES + VAL_NAMES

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
    return list_tree(DISK, str(root))


def has_images(root: Path) -> bool:
    return root.is_dir() and DISK.has_images(str(root))


def image_files(root: Path) -> Iterator[str]:
    """The path below `root` of every image, whatever the layout."""
    for below, files in DISK.walk(str(root)):
        yield from (f"{below}/{file}" if below else file for file in files)


def list_tree(tree: Tree, root: str) -> Listing:
    if (table := _annotations(tree, root)) is not None:
        return _list_annotated(tree, root, table)
    counts: dict[str, int] = {}

    def names() -> Iterator[str]:
        for folder in tree.entries(root).folders:
            if found := sorted(tree.walk(root, folder)):
                counts[folder] = sum(len(files) for _, files in found)
                yield from (f"{below}/{file}" for below, files in found for file in files)

    packed = Names.of(names())
    where = tree.shown(root)
    if not counts:
        raise RedistillError(f"{where} has no class folders with images in them. {_LAYOUT.format(where)}")
    if all(name.lower() in SPLIT_NAMES for name in counts) and packed[0].count("/") > 1:
        raise RedistillError(
            f"{where} holds splits ({', '.join(counts)}), not classes. Name one, such as {where}/{min(counts)}."
        )
    return Listing(list(counts), packed, torch.from_numpy(np.repeat(np.arange(len(counts)), list(counts.values()))))


def split_folders(tree: Tree, root: str) -> list[str]:
    """The folders in `root` that have images, if they are splits such as `train`; none if they are classes."""
    named = [name for name in tree.entries(root).folders if name.lower() in SPLIT_NAMES]
    inner = {name: len(list(islice(tree.image_folders(f"{root}/{name}"), 2))) for name in named}
    if not any(inner.values()):
        return []
    folders = list(tree.image_folders(root))
    if set(folders) <= set(named):
        return folders
    # Beside other folders, `train` may be a class, as it is in CIFAR-100.
    has_train = any(inner[name] > 1 for name in named if name.lower() in TRAIN_NAMES)
    has_val = any(name.lower() in VAL_NAMES for name in folders)
    return folders if has_train and has_val else []


def require_labels(tree: Tree, root: str, split: str) -> None:
    """Refuse if the folder `split` does not say which class its images have, as a competition's test folder."""
    folder = f"{root}/{split}"
    classes = list(islice(tree.image_folders(folder), 2))
    if len(classes) > 1 or _annotations(tree, folder) is not None:
        return
    # A lone folder, such as `images` or `unknown`, is a class only if training has it too.
    trains = [name for name in tree.entries(root).folders if name.lower() in TRAIN_NAMES]
    if classes and (not trains or classes[0] in tree.entries(f"{root}/{trains[0]}").folders):
        return
    where = tree.shown(folder)
    raise Unlabelled(f"{where} has no class folders with images in them. {_LAYOUT.format(where)}")


def _annotations(tree: Tree, root: str) -> str | None:
    """The table that gives the classes of a flat validation folder."""
    images, folders, _ = tree.entries(root)
    if set(folders) - {"images"} or not (images or folders):
        return None
    place = Path(root).absolute()
    tables = [place / "val_annotations.txt"]
    if place.name == "images":
        tables.append(place.parent / "val_annotations.txt")
    # Kaggle's is at the top of the download, four levels above ILSVRC/Data/CLS-LOC/val.
    tables += [folder / "LOC_val_solution.csv" for folder in (place, *list(place.parents)[:4])]
    return next((str(table) for table in tables if tree.read(str(table), 0) is not None), None)


def _annotation_rows(table: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Each image's name and class, without the box that follows them."""
    if table.endswith(".csv"):
        yield from ((row[0], row[1].split()[0]) for row in csv.reader(lines) if len(row) > 1 and row[1].strip())
        return
    for line in lines:
        if "\t" in line.strip():
            name, label, *_ = re.split(r"\s*\t\s*", line.strip())
            yield name, re.sub(r"( +\d+){4}$", "", label)
        elif len(words := line.split()) > 1:
            yield words[0], " ".join([words[1], *takewhile(lambda word: word[0].isalpha(), words[2:])])


def _list_annotated(tree: Tree, root: str, table: str) -> Listing:
    lines = (tree.read(table) or b"").decode("utf-8-sig", errors="replace").splitlines()
    class_of = {Path(name.strip()).stem: label for name, label in _annotation_rows(table, lines)}
    found = [
        (f"{below}/{file}" if below else file, Path(file).stem) for below, files in tree.walk(root) for file in files
    ]
    where = tree.shown(root)
    if unlisted := [name for name, stem in found if stem not in class_of]:
        raise RedistillError(f"{tree.shown(table)} gives no class for these images in {where}: {listed(unlisted)}")
    if not found:
        raise RedistillError(f"{where} has no images. {_LAYOUT.format(where)}")
    pairs = sorted((class_of[stem], name) for name, stem in found)
    classes, targets = np.unique([label for label, _ in pairs], return_inverse=True)
    return Listing(classes.tolist(), Names.of(name for _, name in pairs), torch.from_numpy(targets))
