"""`redistill pack`, which writes a pack, and `push`, which uploads one as a data set on the Hugging Face Hub."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from huggingface_hub import HfApi

from redistill.errors import RedistillError, listed
from redistill.jobs.originals import ORIGINAL
from redistill.labels.store import CATALOG
from redistill.recipe.loading import to_yaml
from redistill.recipe.stored import IMAGE_LABELS, SAVED_NAME, STORED
from redistill.runtime.console import notice, say, size_text
from redistill.sources.cache import cache_folder
from redistill.sources.class_list import CLASS_LIST, ClassList, made_for, with_class_names
from redistill.sources.decode import encode
from redistill.sources.folder import FolderSource
from redistill.sources.hub import hub_errors, repository_name
from redistill.sources.listing import list_folder
from redistill.store.manifest import MANIFEST, FileEntry, Manifest
from redistill.tools import pictures
from redistill.tools.card import card_text
from redistill.tools.distilled_set import DistilledSet, read_set
from redistill.tools.outputs import replacing
from redistill.tools.pack_format import (
    CARD,
    LISTING,
    PICTURE,
    REPOSITORY_ZIP,
    REPOSITORY_ZIPS,
    portable_manifest,
    portable_recipe,
    write_pack,
)
from redistill.tools.real_content import EARLIER_IMAGES

_BESIDE_THE_ZIP = (CARD, PICTURE, SAVED_NAME, LISTING)


def pack(run_dir: Path, out: Path, overwrite: bool = False) -> None:
    """`overwrite` lets it replace any pack, but no other file."""
    if out.suffix.lower() != ".zip":
        raise RedistillError(f"--out {out} must be the name of a file that ends in .zip.")
    found = read_set(run_dir)
    with replacing(out, overwrite and _is_a_pack(out)) as new:
        _pack_set(found, new, out.stem, out.name)
    say(f"pack: {out} ({size_text(out.stat().st_size)})")


def _is_a_pack(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return LISTING in archive.namelist()
    return False


def _pack_set(found: DistilledSet, file: Path, title: str, source: str) -> None:
    """`source` is what the card tells its reader to give to `redistill pull`."""
    class_list = _class_list(found)
    for name in class_list.folders:
        if "\\" in name or os.fsencode(name).decode(errors="replace") != name:
            raise RedistillError(f"a zip cannot hold the name {name!r}. Rename that class's folder, and run again.")
    with TemporaryDirectory(dir=file.parent) as scratch:
        if found.images_manifest is None:
            found = _pixels_only(found, class_list, Path(scratch, "images"))
        write_pack(file, _files(found, class_list, card_text(found, title, source), Path(scratch)))


def _class_list(found: DistilledSet) -> ClassList:
    """The classes of the author's student, and which of them each folder holds."""
    images, classes = found.images, found.layout.model_info.classes
    # A label store knows its images' classes even where, as with upstream's labels, their folders' names do not.
    if found.labels:
        indices = np.array(found.layout.columns)[found.labels.catalog().targets.numpy()]
    else:
        indices = np.array(classes.indices(images.classes, images.where))[images.targets.numpy()]
    return ClassList(classes=classes, folders=dict(zip(_folders(images), indices.tolist(), strict=True)))


def _folders(images: FolderSource) -> list[str]:
    """Each image's class folder. In a flat folder with a table, it is the class that the table gives."""
    listing = list_folder(images.root)
    return [listing.classes[target] for target in listing.targets[images.positions].tolist()]


def _pixels_only(found: DistilledSet, class_list: ClassList, folder: Path) -> DistilledSet:
    """With the user's own images as PNG files, numbered in the same order, of the pixels that a student sees."""
    images = found.images
    digits = len(str(len(images)))
    decoded = images.read(np.arange(len(images)), found.layout.model_info.preprocessing.channels)
    names = [f"{class_folder}/{index:0{digits}}.png" for index, class_folder in enumerate(_folders(images))]
    renamed = {images.names[position]: name for position, name in zip(images.positions.tolist(), names, strict=True)}
    for name, pixels in zip(names, decoded, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(pixels, "png", 100))
    labels = found.image_labels.of_files(renamed) if found.image_labels else None
    return replace(found, images=with_class_names(FolderSource(folder), class_list), image_labels=labels)


def _files(found: DistilledSet, class_list: ClassList, card: str, scratch: Path) -> Iterator[tuple[str, bytes]]:
    def bytes_of(manifest: Manifest) -> bytes:
        portable_manifest(manifest, found.file_options.values()).write(scratch / MANIFEST)
        return (scratch / MANIFEST).read_bytes()

    images, labels = found.images, found.labels
    pictures.save(pictures.first_classes(images), scratch / PICTURE)
    yield CARD, card.encode(errors="replace")
    yield PICTURE, (scratch / PICTURE).read_bytes()
    yield SAVED_NAME, to_yaml(portable_recipe(found.recipe, found.file_options.values())).encode()

    for name in images.names:
        yield f"images/{name}", (images.root / name).read_bytes()
    if found.image_labels:
        yield f"images/{IMAGE_LABELS}", found.image_labels.pack()
    for file in found.tensor_files:
        yield f"images/{STORED if file.name == STORED else ORIGINAL}", file.read_bytes()
    has_own_list = made_for(found.images_manifest) == found.layout.model_info
    if manifest := found.images_manifest:
        # A second teacher may have given the student other classes and preprocessing than the images were made for.
        details = {key: value for key, value in manifest.details.items() if key != "card" or has_own_list}
        if found.recipe.data.memory:
            details[EARLIER_IMAGES] = found.real_content.earlier
        yield f"images/{MANIFEST}", bytes_of(manifest.model_copy(update={"details": details}))
    folders = list(class_list.folders)
    if not has_own_list and not folders == list(map(class_list.name_of, folders)) == found.layout.class_names:
        yield f"images/{CLASS_LIST}", class_list.pack()

    if labels:
        # The catalog and the layout must name the packed files, and none that was held out or skipped.
        catalog = images.catalog(labels.catalog().targets).pack()
        files = labels.manifest.files | {CATALOG: FileEntry.of(catalog)}
        details = {**labels.manifest.details, "skipped": ()}
        for name in files:
            yield f"labels/{name}", catalog if name == CATALOG else (labels.folder / name).read_bytes()
        yield f"labels/{MANIFEST}", bytes_of(labels.manifest.model_copy(update={"files": files, "details": details}))


def push(run_dir: Path, repository: str, public: bool, overwrite: bool, confirm: Callable[[str], bool]) -> None:
    """`confirm` is asked before images that show real ones are made public."""
    name = repository_name(repository)
    found = read_set(run_dir)
    if public and any(found.real_content) and not confirm("Make them public?"):
        raise RedistillError("nothing was pushed. Leave out --public for a private repository.")

    api = HfApi()
    with hub_errors(name):
        url = api.create_repo(name, repo_type="dataset", private=not public, exist_ok=True)
        is_private = api.dataset_info(name).private
        there = api.list_repo_files(name, repo_type="dataset")
    if not is_private and not public:
        raise RedistillError(f"{name} exists, and is public. Pass --public to push there, or choose another name.")
    theirs = [file for file in (*_BESIDE_THE_ZIP, REPOSITORY_ZIP) if file in there]
    if theirs and LISTING not in there and not overwrite:
        raise RedistillError(
            f"{name} holds {listed(theirs)}, which a pack would replace. Choose another name, or pass --overwrite."
        )
    if is_private and public:
        notice(f"{name} exists, and stays private, since making it public shows its history too. Do that on its page.")

    cache_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="push-", dir=cache_folder()) as folder:
        _pack_set(found, Path(folder, REPOSITORY_ZIP), name.partition("/")[2], name)
        with zipfile.ZipFile(Path(folder, REPOSITORY_ZIP)) as archive:
            archive.extractall(folder, _BESIDE_THE_ZIP)
        earlier = REPOSITORY_ZIPS if LISTING in there else None
        with hub_errors(name):
            api.upload_folder(repo_id=name, folder_path=folder, repo_type="dataset", delete_patterns=earlier)
    say(f"pushed: {url} ({'private' if is_private else 'public'})\nTo fetch it: redistill pull {name} --out DIR")
