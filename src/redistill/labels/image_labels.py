"""One soft label for each image or tile, in a file beside the images' class folders."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

import safetensors
import safetensors.torch
import torch

from redistill.errors import RedistillError, listed
from redistill.models.classes import Classes
from redistill.recipe.stored import IMAGE_LABELS
from redistill.sources.folder import FolderSource


class ImageLabels(NamedTuple):
    classes: list[str]
    """The name of each logit's class."""
    logits: dict[str, torch.Tensor]
    """float32 [tiles, classes], by the image's path in its folder."""

    def pack(self) -> bytes:
        tensors = {_key_of(name): logits.float().contiguous().clone() for name, logits in self.logits.items()}
        return safetensors.torch.save(tensors, {"classes": json.dumps(self.classes)})

    def of_files(self, new_names: dict[str, str]) -> "ImageLabels":
        """The labels of only these files, each under its new name."""
        return self._replace(logits={new: self.logits[old] for old, new in new_names.items() if old in self.logits})

    def table(self, images: FolderSource, classes: Classes, columns: Sequence[int]) -> torch.Tensor:
        """float32 [images, tiles, columns]: the logits of `images`, in their order, for these indices of `classes`."""
        file = images.root / IMAGE_LABELS
        names = [images.names[at] for at in images.positions.tolist()]
        place_of = {index: place for place, index in enumerate(classes.indices(self.classes, file))}
        lacking = [name for name in names if name not in self.logits]
        lacking += [classes.names[index] for index in columns if index not in place_of]
        if lacking:
            raise RedistillError(f"{file} has no labels for {listed(lacking)}. Remove those, or set train.labels=hard.")
        tiles = {len(self.logits[name]) for name in names}
        if tiles != {math.isqrt(max(tiles)) ** 2}:
            raise RedistillError(f"the labels in {file} need the same f × f tiles in every image")
        return torch.stack([self.logits[name] for name in names])[:, :, [place_of[index] for index in columns]]


def _key_of(name: str) -> str:
    """A tensor's name must be UTF-8. Any other file name is percent-encoded, after a `/` that marks it."""
    return name if name.encode(errors="replace").decode() == name else "/" + quote(os.fsencode(name))


def _name_of(key: str) -> str:
    return os.fsdecode(unquote_to_bytes(key[1:])) if key.startswith("/") else key


def read_image_labels(folder: Path) -> ImageLabels | None:
    """None if the images have none."""
    path = folder / IMAGE_LABELS
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            classes = [str(name) for name in json.loads(file.metadata()["classes"])]
            logits = {_name_of(key): file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118 (not a dict)
        if not all(label.shape[1:] == (len(classes),) and label.isfinite().all() for label in logits.values()):
            raise ValueError(f"each tensor must be finite, and [tiles, {len(classes)}]")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise RedistillError(
            f"{path} is damaged, or holds no labels of images: {error!s:.100}. Copy it again, or move it away."
        ) from None
    return ImageLabels(classes, logits)
