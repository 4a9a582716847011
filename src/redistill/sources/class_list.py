"""An image set's classes: one exact, ordered list, which is stored with its images.

Folder names cannot serve as the list. They have no order, and numbers stand in for names such as `T-shirt/top`. Recover
stores the list in its manifest. An import or a pack that has no such manifest holds it as `redistill-classes.json`.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel, ValidationError, model_validator

from redistill.errors import RedistillError
from redistill.models.classes import Classes
from redistill.models.info import ModelInfo
from redistill.sources.folder import FolderSource
from redistill.store.manifest import MANIFEST, Manifest, read_manifest

CLASS_LIST = "redistill-classes.json"

_RECOVERED_FILE = re.compile(r"([^/]+)/class(\d+)_id\d+\.\w+")


class ClassList(BaseModel):
    classes: Classes
    """It may have classes of which the set has no images, such as a pretrained teacher's others."""
    folders: dict[str, int]
    """Each class folder's index in `classes`."""

    @model_validator(mode="after")
    def _folders_are_classes(self) -> Self:
        if not all(0 <= index < len(self.classes.names) for index in self.folders.values()):
            raise ValueError("a folder's index is not one of the classes")
        return self

    def name_of(self, folder: str) -> str:
        """A folder that the list lacks, which the user added, is named by itself."""
        return self.classes.names[self.folders[folder]] if folder in self.folders else folder

    def names_of(self, folders: Iterable[str]) -> list[str]:
        """The classes of these folders, in the list's order. Any that it lacks come last."""
        present = set(map(self.name_of, folders))
        return [name for name in dict.fromkeys([*self.classes.names, *sorted(present)]) if name in present]

    def pack(self) -> bytes:
        return self.model_dump_json(indent=1).encode()


def recovered_folders(manifest: Manifest) -> dict[str, int]:
    """The class index of each folder that recover wrote, which the names of its files give."""
    return {match[1]: int(match[2]) for name in manifest.files if (match := _RECOVERED_FILE.fullmatch(name))}


def made_for(manifest: Manifest | None) -> ModelInfo | None:
    """The classes and preprocessing that recover made the images for. Older manifests lack them."""
    return ModelInfo.model_validate(manifest.details["card"]) if manifest and "card" in manifest.details else None


def read_class_list(folder: Path) -> ClassList | None:
    """None for a folder that stores no list, such as the user's own. Its folder names are then its classes."""
    manifest = read_manifest(folder / MANIFEST)
    try:
        if manifest and (model_info := made_for(manifest)):
            return ClassList(classes=model_info.classes, folders=recovered_folders(manifest))
        path = folder / CLASS_LIST
        return ClassList.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError as error:
        raise RedistillError(
            f"the list of classes in {folder} is damaged: {error.errors()[0]['msg']}. Copy the folder again."
        ) from None


def with_class_names(images: FolderSource, class_list: ClassList | None) -> FolderSource:
    """The same images, whose `classes` have the list's names and order."""
    if class_list is None:
        return images
    named = images.subset(np.arange(len(images)))
    named.classes = class_list.names_of(images.classes)
    position_of = {name: position for position, name in enumerate(named.classes)}
    named.targets = torch.tensor([position_of[class_list.name_of(folder)] for folder in images.classes])[images.targets]
    return named


def open_set(folder: Path) -> FolderSource:
    """The images in `folder`, under their classes' own names and in their own order."""
    return with_class_names(FolderSource(folder), read_class_list(folder))
