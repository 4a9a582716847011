"""A pack: a zip of a run's images, labels and recipe, with a card, and `pack.json`, which has each file's SHA-256.

Its recipe and manifests name no file or folder on its author's machine.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator

from redistill.errors import RedistillError
from redistill.recipe.loading import changed
from redistill.recipe.schema import DEFAULTS, STAGES, Recipe
from redistill.recipe.stored import CHOSEN, SAVED_NAME
from redistill.sources.registry import EMBEDDED
from redistill.store.manifest import FileName, Manifest

FORMAT = "redistill pack"
VERSION = 3
"""Since version 3, a pack always holds its classes' exact names and order."""
LISTING = "pack.json"
CARD = "README.md"
PICTURE = "preview.png"
FOLDERS = ("images/", "labels/")

REPOSITORY_ZIP = "pack.zip"
REPOSITORY_ZIPS = [REPOSITORY_ZIP, "parts/part-*.zip"]
"""Where a repository keeps the files. Version 1 shared them out among parts."""

PLACE_KEYS = (
    *(f"{stage}.dir" for stage in STAGES),
    *("data.root", "data.download", "data.train", "data.val", "data.memory"),
    *("teacher.weights", "teacher.ensemble", "train.original"),
)
"""Keys that make a command read, write or download something outside the run folder. A pack sets none."""

_MACHINE_KEYS = (
    "runtime.device",
    "runtime.workers",
    "runtime.checkpoint_seconds",
    "data.cache_mb",
    "data.max_unpack_gb",
)
READING_KEYS = (
    *("data.image_column", "data.label_column", "data.group_column", "data.unlabelled"),
    *("data.listing", "data.always_hold_out", "data.decided"),
)
"""Keys that say how to read one data set, and mean nothing for another."""
WITHHELD = "withheld"


class NotAPack(RedistillError):
    def __init__(self, where: object) -> None:
        super().__init__(f"{where} is not a pack: it has no {LISTING} of ours. `redistill import` reads other sets.")


class Damaged(RedistillError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Fetch it again, or ask its author for a copy.")


class PackListing(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    files: dict[FileName, tuple[int, str]]
    """Each file's size and SHA-256."""

    @model_validator(mode="after")
    def _only_a_packs_files(self) -> Self:
        for name in self.files:
            if name not in (CARD, PICTURE, SAVED_NAME) and not name.startswith(FOLDERS):
                raise ValueError(f"{name} has no place in a pack")
        if SAVED_NAME not in self.files:
            raise ValueError(f"{SAVED_NAME} is missing")
        return self

    @classmethod
    def parse(cls, data: bytes, where: object) -> Self:
        try:
            body = json.loads(data)
            if not isinstance(body, dict) or body.get("format") != FORMAT:
                raise NotAPack(where)
            if isinstance(version := body.get("version"), int) and version > VERSION:
                raise RedistillError(
                    f"{where} has format version {version}, and this release reads up to {VERSION}. Upgrade redistill."
                )
            return cls.model_validate(body)
        except (ValueError, RecursionError) as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise Damaged(f"the {LISTING} of {where} is damaged: {reason:.200}") from None

    def describes(self, name: str, size: int, stream: Any) -> bool:
        listed_size, digest = self.files[name]
        return size == listed_size and hashlib.file_digest(stream, "sha256").hexdigest() == digest

    def matches(self, folder: Path, name: str) -> bool:
        if not (path := folder / name).is_file():
            return False
        with path.open("rb") as file:
            return self.describes(name, path.stat().st_size, file)


def write_pack(path: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """The zip is uncompressed, as images and labels hardly shrink, and undated, so that a run always gives the same."""
    entries = {}
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, data: bytes) -> None:
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            archive.writestr(info, data)

        for name, data in files:
            add(name, data)
            entries[name] = len(data), hashlib.sha256(data).hexdigest()
        add(LISTING, PackListing(files=entries).model_dump_json().encode())


def portable_recipe(recipe: Recipe, paths: Collection[Any]) -> Recipe:
    """The recipe without paths. It trains the same student from the run folder alone."""
    values = {key: without_paths(value, paths) for key, value in recipe.flat().items() if key != "run_dir"}
    values |= {key: DEFAULTS[key] for key in (*PLACE_KEYS, *_MACHINE_KEYS, *READING_KEYS)}
    values["train.original"] = None if recipe.train.original is None else "auto"
    values["data.name"] = EMBEDDED if recipe.data.name == EMBEDDED else None
    return changed(recipe, values)


def portable_manifest(manifest: Manifest, paths: Collection[Any]) -> Manifest:
    """A model's folder, or a plug-in's option, may be a path. Class names are left as they are."""
    details = dict(manifest.details)
    for key in details.keys() & {"teacher", "card"}:
        if isinstance(details[key], dict):
            details[key] = {**details[key], "model": without_paths(details[key]["model"])}
        else:
            details[key] = without_paths(details[key])
    settings = {key: without_paths(value, paths) for key, value in manifest.spec.settings.items()}
    spec = manifest.spec.model_copy(update={"settings": settings})
    files = {name: entry for name, entry in manifest.files.items() if name != CHOSEN}
    return manifest.model_copy(update={"spec": spec, "details": details, "files": files})


def without_paths(value: Any, paths: Collection[Any] = ()) -> Any:
    """Each path in a setting becomes `WITHHELD`. The names of published models stay.

    `paths` are options that are known to be paths, though they may not look like one.
    """
    if isinstance(value, dict):  # Only an option can be one of `paths`, and options are members of a mapping.
        return {key: WITHHELD if one in paths else without_paths(one, paths) for key, one in value.items()}
    if isinstance(value, list):
        return [without_paths(member) for member in value]
    if not isinstance(value, str) or value.startswith("timm/"):
        return value
    if value.startswith("hf/"):
        place = value.removeprefix("hf/")
        is_hub_name = place.count("/") == 1 and not _is_path(place)
        return value if is_hub_name else f"hf/{WITHHELD}"
    has_suffix = PurePosixPath(value).suffix[1:2].isalpha()
    is_path = (has_suffix or _is_path(value)) if "/" in value else (has_suffix and _is_path(value))
    return WITHHELD if is_path else value


def _is_path(text: str) -> bool:
    return text.startswith(("/", "~", "./", "../")) or os.path.exists(text)
