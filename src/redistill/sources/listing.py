"""How a folder is laid out: its images and classes, in `ImageFolder`'s order."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.recipe.stored import SAVED_NAME, has_our_header, is_run_folder
from redistill.runtime.console import notice
from redistill.sources.cache import Facts
from redistill.sources.decode import EXTENSIONS, OTHER_EXTENSIONS, has_unread_format
from redistill.sources.labels import unlabelled_names
from redistill.store.catalog import Names

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")
"""The names of a validation split, in order of preference."""
SPLIT_NAMES = TRAIN_NAMES + VAL_NAMES
SPLIT_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}

IMAGE_EXTENSIONS = EXTENSIONS | OTHER_EXTENSIONS
"""They include formats that are refused, so that no image is passed over in silence."""
LAYOUT = "Put each class in a folder of its own:\n  {0}/cat/1.jpg\n  {0}/cat/2.jpg\n  {0}/dog/1.jpg"
_IMAGES_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
STORAGE_WORDS = {*_IMAGES_WORDS, "photos", "data", "part", "jpg", "jpeg", "png", *SPLIT_NAMES}
_MASK_WORDS = {"mask", "trimap", "segmentation", "annotation", "label", "gt", "groundtruth", "truth", "depth"}
_JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def words(name: str) -> list[str]:
    """`PublicTest` and `public_test2` are both `public`, `test`."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_in(name: str) -> str | None:
    """The last word of `name` that is a split's, as in `data/train-00001.parquet` or `x_test`."""
    return next((word for word in reversed(words(name)) if word in SPLIT_NAMES), None)


def without_split(name: str) -> str:
    """`train_images` and `val_images` are both `images`."""
    return re.sub(split_in(name) or "", "", name, flags=re.IGNORECASE).strip("_-/. ")


def ranked(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """The `names` with one of the `wanted` words, best first: `train` comes before `train_extra`."""
    found = [(len(words(name)), wanted.index(word), name) for name in names if (word := split_in(name) or "") in wanted]
    return [name for *_, name in sorted(found)]


class Listing(NamedTuple):
    classes: list[str]
    names: Names
    """Paths below the folder, with `/`."""
    targets: torch.Tensor
    """int64 [images]: positions in `classes`, or -1 for no label."""
    group_columns: Mapping[str, torch.Tensor] = {}
    """See `Source.group_columns`."""

    def facts(self) -> Facts:
        """The listing in the form that the cache stores."""
        groups = {f"group {number}": ids for number, ids in enumerate(self.group_columns.values())}
        notes = {"classes": self.classes, "groups": list(self.group_columns)}
        return {"names": self.names.text, "targets": self.targets, **groups}, notes

    @classmethod
    def from_facts(cls, facts: Facts) -> "Listing":
        tensors, notes = facts
        groups = {name: tensors[f"group {number}"] for number, name in enumerate(notes["groups"])}
        return cls(notes["classes"], Names.from_text(tensors["names"]), tensors["targets"], groups)


class Entries(NamedTuple):
    """The names in one folder, sorted."""

    images: list[str]
    folders: list[str]
    others: list[str]


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK_FOLDERS


def is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def is_common_image(name: str) -> bool:
    """Of several files of one photo, such as a raw one and a JPEG, this is the one to read."""
    return name.rpartition(".")[2].lower() in EXTENSIONS


def is_named_for_masks(folder: str) -> bool:
    return any(word.removesuffix("s") in _MASK_WORDS for word in words(folder))


def is_named_for_images(folder: str) -> bool:
    return STORAGE_WORDS.issuperset(words(folder)) and not _IMAGES_WORDS.isdisjoint(words(folder))


def entries(folder: Path) -> Entries:
    found = Entries([], [], [])
    with os.scandir(folder) as scanned:
        for entry in scanned:
            if not entry.is_dir():
                (found.images if is_image(entry.name) and entry.name[0] != "." else found.others).append(entry.name)
            elif not is_junk(entry.name):
                found.folders.append(entry.name)
    return Entries(*map(sorted, found))


def walk(root: Path, below: str = "", ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder from `root/below` down that has images: its path below `root`, and their names.

    Our outputs are never data, so they are left out, unless `root` itself is one.
    """
    if below and not ancestors:
        ancestors = (os.path.realpath(root),)
    real = os.path.realpath(root / below)
    if real in ancestors:  # A link back up would never end.
        return
    found = entries(Path(real))
    if below and _is_output(Path(real), found):
        return
    if found.images:
        yield below, found.images
    for folder in found.folders:
        yield from walk(root, f"{below}/{folder}" if below else folder, (*ancestors, real))


def _is_output(folder: Path, found: Entries) -> bool:
    """A run, or a stage's folder. A saved recipe alone is not enough: someone may have copied it among their images."""
    if any(re.fullmatch(r"\.redistill-run|\.progress.*\.json", name) for name in found.others):
        return True
    with suppress(OSError), (folder / "manifest.json").open("rb") as manifest:
        if b'"format": "redistill"' in manifest.read(64):
            return True
    return has_our_header(folder / SAVED_NAME) and is_run_folder(folder)


def has_images(root: Path) -> bool:
    return root.is_dir() and any(walk(root))


def image_folders(root: Path) -> Iterator[str]:
    """The folders in `root` that have images at any depth."""
    return (folder for folder in entries(root).folders if any(walk(root, folder)))


def image_files(root: Path) -> Iterator[str]:
    """The path below `root` of every image, whatever the layout."""
    for below, files in walk(root):
        yield from (f"{below}/{file}" if below else file for file in files)


def list_folder(root: Path, data: Data | None = None) -> Listing:
    """Without `data`, as for distilled images, every folder is a class, whatever its name."""
    if not os.path.isdir(root):
        raise RedistillError(f"{root} is not a folder. {LAYOUT.format(root)}")
    if table := annotations(root):
        return _list_annotated(root, table)
    folders = entries(root).folders
    unlabelled = unlabelled_names(folders, data) if data else set()
    counts: Counter[str] = Counter()
    left_out: Counter[str] = Counter()

    def names() -> Iterator[str]:
        for folder in folders:
            found = dict(sorted(walk(root, folder)))
            for below, files in found.items():
                kept, why = _used_files(below, found, data.listing if data else 2)
                if folder in unlabelled:
                    kept, why = [], f"those in {folder} have no label. If it is a class, set data.unlabelled=[]"
                left_out[why] += len(files) - len(kept)
                counts[folder] += len(kept)
                yield from (f"{below}/{file}" for file in kept)

    packed = Names.of(names())
    counts = +counts
    for why, count in (+left_out).items():
        notice(f"left out {count:,} images of {root}: {why}")
    if not counts:
        raise RedistillError(f"{root} has no class folders with images in them. {LAYOUT.format(root)}")
    if all(name.lower() in SPLIT_NAMES for name in counts) and packed[0].count("/") > 1:
        raise RedistillError(
            f"{root} holds splits ({', '.join(counts)}), not classes. Name one, such as {root}/{min(counts)}."
        )
    return Listing(list(counts), packed, torch.from_numpy(np.repeat(np.arange(len(counts)), list(counts.values()))))


def _used_files(below: str, found: dict[str, list[str]], version: int) -> tuple[list[str], str]:
    """The images of one folder in a class that are used, and why any others are not. `found` has all of its folders."""
    files, parts = found[below], below.split("/")
    if version == 1:
        return list(filter(is_common_image, files)), "data.listing=1, which this run began with, omits their formats"
    for depth in (depth for depth in range(1, len(parts)) if is_named_for_masks(parts[depth])):
        others = (other.split("/") for other in found)
        if any(
            other[:depth] == parts[:depth] and is_named_for_images("".join(other[depth : depth + 1]))
            for other in others
        ):
            return [], f"they are the masks in each class's folder {parts[depth]}"
    unread = set(filter(has_unread_format, files))
    stems = {file.rpartition(".")[0] for file in files if file not in unread} if unread else set()
    kept = [file for file in files if file not in unread or file.rpartition(".")[0] not in stems]
    return kept, "each has a copy in a format that is read"


def annotations(root: Path) -> Path | None:
    """Tiny-ImageNet's or Kaggle's table of the classes of a flat validation folder."""
    images, folders, _ = entries(root)
    if set(folders) - {"images"} or not (images or folders):
        return None
    place = root.absolute()
    tables = [place / "val_annotations.txt"]
    if place.name == "images":
        tables.append(place.parent / "val_annotations.txt")
    # Kaggle's is at the top of the download, four levels above ILSVRC/Data/CLS-LOC/val. It does not cover `test`.
    if place.name != "test":
        tables += [folder / "LOC_val_solution.csv" for folder in (place, *list(place.parents)[:4])]
    return next(filter(os.path.isfile, tables), None)


def _annotation_rows(table: Path) -> Iterator[tuple[str, str]]:
    """Each image's name and class, without the box that follows them."""
    text = table.read_text(encoding="utf-8-sig", errors="replace")
    for line in (re.sub('[,"]', " ", text) if table.suffix == ".csv" else text).splitlines():
        if "\t" in line.strip():
            name, label, *_ = re.split(r"\s*\t\s*", line.strip())
            yield name, re.sub(r"( +\d+){4}$", "", label)
        elif len(words := line.split()) > 1:
            yield words[0], " ".join([words[1], *takewhile(lambda word: word[0].isalpha(), words[2:])])


def _list_annotated(root: Path, table: Path) -> Listing:
    class_of = {Path(name.strip()).stem: label for name, label in _annotation_rows(table)}
    found = [(name, Path(name).stem) for name in image_files(root)]
    if unlisted := [name for name, stem in found if stem not in class_of]:
        raise RedistillError(f"{table} gives no class for these images in {root}: {listed(unlisted)}")
    if not found:
        raise RedistillError(f"{root} has no images. {LAYOUT.format(root)}")
    pairs = sorted((class_of[stem], name) for name, stem in found)
    classes, targets = np.unique([label for label, _ in pairs], return_inverse=True)
    return Listing(classes.tolist(), Names.of(name for _, name in pairs), torch.from_numpy(targets))
