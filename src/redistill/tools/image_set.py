"""A run's distilled images with their classes and tiles, and `redistill.dataset`, which serves them to any loop."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from redistill.errors import RedistillError
from redistill.jobs.batching import in_columns
from redistill.jobs.label_sources import HardLabels
from redistill.jobs.order import read_products
from redistill.labels.image_labels import ImageLabels, read_image_labels
from redistill.labels.store import Layout
from redistill.recipe.schema import Recipe
from redistill.sources.folder import FolderSource
from redistill.sources.listing import has_images
from redistill.store.manifest import manifest_of
from redistill.store.output import is_claimed
from redistill.tools.run_folder import RunFolder

_CACHE_BYTES = 500_000_000  # Each of a loader's workers has a cache of its own.


class ImageSet(NamedTuple):
    recipe: Recipe
    layout: Layout
    images: FolderSource
    """With the student's classes and class indices."""
    across: int
    """The tiles along an image's side."""
    enlarges_tiles: bool
    """Whether an algorithm chose or learnt the tiles, for a student that sees each one at the run's image size."""


def open_images(run: Path) -> ImageSet:
    """It needs neither the real images nor the teacher's weights."""
    outputs = RunFolder(run)
    recipe = outputs.recipe
    if recipe is None:
        raise RedistillError(f"{run} has no saved recipe. Name a run folder.")
    if is_claimed(outputs.images) or not has_images(outputs.images):
        raise RedistillError(f"{run} holds no finished images. `redistill run --run-dir {run}` finishes them.")
    products = read_products(recipe, "train")
    layout = products.labels.layout if products.labels else HardLabels(recipe, products).layout
    images = products.require_images(recipe)
    across = max(images.mosaic, recipe.relabel.within_tiles, recipe.relabel.shuffle_tiles)
    by_algorithm = images.spec is not None and images.spec.settings.get("recover.algorithm", "default") != "default"
    source = in_columns(images.open(), layout.model_info.classes, layout.columns)
    return ImageSet(recipe, layout, source, across, enlarges_tiles=by_algorithm and across > 1)


class DistilledImages(Dataset[tuple[Any, Any]]):
    def __init__(self, found: ImageSet, transform: Callable[[Image.Image], Any] | None, soft: bool) -> None:
        self._images, self._across = found.images, found.across
        self._channels = found.layout.model_info.preprocessing.channels
        self._enlarged_size = found.layout.model_info.preprocessing.image_size if found.enlarges_tiles else None
        self._probabilities = _own_probabilities(found) if soft else None
        self._decoded: dict[int, np.ndarray] = {}
        self._spare_bytes = _CACHE_BYTES
        self.transform = transform
        self.classes = list(found.images.classes)
        self.targets: list[int] = found.images.targets.repeat_interleave(found.across**2).tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        number, place = divmod(range(len(self))[index], self._across**2)
        if (pixels := self._decoded.get(number)) is None:
            (pixels,) = self._images.read(np.array([number]), self._channels)
            if self._spare_bytes >= pixels.nbytes:
                self._decoded[number], self._spare_bytes = pixels, self._spare_bytes - pixels.nbytes
        tile, (row, column) = pixels, divmod(place, self._across)
        if self._across > 1:
            tile = np.array_split(np.array_split(pixels, self._across)[row], self._across, axis=1)[column]
        image = Image.fromarray(tile[:, :, 0] if self._channels == 1 else tile)
        if self._enlarged_size:
            image = image.resize((self._enlarged_size,) * 2, Image.Resampling.BILINEAR)
        label = self.targets[index] if self._probabilities is None else self._probabilities[number, place].clone()
        return self.transform(image) if self.transform else image, label


def _own_probabilities(found: ImageSet) -> torch.Tensor:
    """float32 [images, tiles, classes]"""
    recipe, layout = found.recipe, found.layout
    labels = read_image_labels(found.images.root) or labels_made_for_student(recipe)
    if labels is None:
        raise RedistillError(
            f"the images of {recipe.run_dir} have no soft labels of their own. A method that learns labels gives them, "
            "and so does a teacher under train.labels=image. `redistill.replay` gives a teacher's labels of views."
        )
    probabilities = labels.table(found.images, layout.model_info.classes, layout.columns).softmax(2)
    tiles = found.across**2
    return probabilities if probabilities.shape[1] == tiles else probabilities.mean(1, True).expand(-1, tiles, -1)


def labels_made_for_student(recipe: Recipe) -> ImageLabels | None:
    """The labels that the teacher gave to unlabelled images during train, unless the images have changed since."""
    student = manifest_of(recipe, "train")
    if student and student.spec.inputs.get("images") == read_products(recipe, "train").require_images(recipe).identity:
        return read_image_labels(recipe.folder("train"))
    return None


def dataset(
    run: str | os.PathLike[str],
    transform: Callable[[Image.Image], Any] | None = None,
    labels: Literal["hard", "soft"] = "hard",
) -> DistilledImages:
    """A run's images as `(image, class index)`, with `.classes` in the student's order. Each tile is one sample.

    An image is Pillow's, in mode L or RGB, or whatever `transform` makes of that. With `labels="soft"`, each image's
    own probabilities, float32 [classes], take the place of its class index.
    """
    if labels not in ("hard", "soft"):
        raise RedistillError(f'labels is {labels!r}, but must be "hard" or "soft".')
    return DistilledImages(open_images(Path(run).expanduser()), transform, soft=labels == "soft")
