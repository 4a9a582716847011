"""The class list of a pack of version 1 or 2, which stores one only with its label store or if it had no teacher."""

import re
from contextlib import suppress
from pathlib import Path

from redistill.errors import RedistillError
from redistill.labels.image_labels import read_image_labels
from redistill.models.classes import Classes
from redistill.sources.class_list import ClassList, made_for, recovered_folders
from redistill.sources.folder import FolderSource
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.tools.pack_format import CARD

_CLASSES_ON_CARD = re.compile(r" px, of (\d+) classes: (.*)\.$", re.MULTILINE)
_MOST_ON_CARD = 20


def regained_class_list(unpacked: Path) -> ClassList | None:
    """From the image labels, the card and the file names. None if the pack needs no list, or holds none."""
    images = unpacked / "images"
    manifest = read_manifest(images / MANIFEST)
    if made_for(manifest) or (unpacked / "labels").exists() or not images.is_dir():
        return None
    labels = read_image_labels(images)
    names = labels.classes if labels else _names_on_card(unpacked / CARD)
    if all(re.fullmatch(r"\d{5}", name) for name in names):  # A teacher with no names.
        names = []
    if manifest is None:  # The author's own images, or an import.
        with suppress(RedistillError):
            if names:
                classes, folders = Classes(names=tuple(names)), FolderSource(images).classes
                index_of = dict(zip(folders, classes.indices(folders, images), strict=True))
                return ClassList(classes=classes, folders=index_of)
        return None

    index_of = recovered_folders(manifest)
    folders = sorted(index_of, key=index_of.__getitem__)
    if len(names) > len(folders):  # With relabel.all_logits, they are all the teacher's.
        return ClassList(classes=Classes(names=tuple(names)), folders=index_of)
    if any(folder not in (f"{index:05d}", f"new{index:03d}") for folder, index in index_of.items()):
        names = folders
    if len(names) != len(folders):
        return None
    return ClassList(classes=Classes(names=tuple(names)), folders={name: at for at, name in enumerate(folders)})


def _names_on_card(card: Path) -> list[str]:
    """Empty if the card cut its list short, or if a name holds a comma."""
    match = _CLASSES_ON_CARD.search(card.read_text("utf-8", "replace")) if card.is_file() else None
    if match is None:
        return []
    names = re.sub(r"\\(.)", r"\1", match[2]).split(", ")
    return names if len(set(names)) == len(names) == int(match[1]) <= _MOST_ON_CARD else []
