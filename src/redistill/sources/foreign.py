"""A user's own data set, read through the user's own loader and collate."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils.data import Subset

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources.decode import from_pillow, is_deep, with_channels
from redistill.sources.labels import plain_labels
from redistill.sources.source import Source
from redistill.store.files import digest_of_json

_TOO_MANY_TO_SCAN = 150_000
_CHECKED_SAMPLES = 1_000
_MOST_CLASSES = 1_000_000


class ForeignSource(Source):
    """The arguments but `data` are `register_dataset`'s."""

    def __init__(
        self, where: str, dataset: Any, loader_class: Any, dims: Sequence[int | None] | None, classes: Any, data: Data
    ) -> None:
        self.where, self._loader_class, self._dims = where, loader_class, dims and tuple(dims)
        self._dataset = dataset if hasattr(dataset, "__getitem__") and not isinstance(dataset, type) else dataset()
        if not hasattr(self._dataset, "__len__") or not len(self._dataset):
            raise RedistillError(f"{self.where} must be a map-style data set, with a length and at least one sample")
        given, contents = self._scan()
        names = list(map(str, classes or getattr(self._dataset, "classes", None) or ()))
        labels: list[Any] = plain_labels(given, self.where, data, names)
        if -1 in labels:  # As a class, it cannot be an index.
            labels = [None if label is None else str(label) for label in labels]
        known = set(labels) - {None}
        if all(isinstance(label, str) for label in known):
            names = names or sorted(known)
            numbers = {name: number for number, name in enumerate(names)}
            labels = [numbers.get(label, label) for label in labels]
        limit = len(names) or _MOST_CLASSES
        for index, label in enumerate(labels):
            if label is not None and (isinstance(label, str) or not 0 <= label < limit):
                raise RedistillError(
                    f"{self.where}, row {index} has the label {given[index]!r}. "
                    f"Each label must be one of the data set's classes, by name or counted from 0 to {limit - 1}."
                )
        labels = [-1 if label is None else label for label in labels]
        super().__init__(self.where, names or [f"{n:05d}" for n in range(max(labels) + 1)], torch.tensor(labels))
        self._fingerprint = digest_of_json([self.classes, labels, contents])
        if len(labels) > _TOO_MANY_TO_SCAN:
            self._fingerprint, self.pixel_sample = digest_of_json([self.classes, labels, self.where]), contents

    def fingerprint(self) -> str:
        return self._fingerprint

    def _scan(self) -> tuple[list[Any], str]:
        """The labels, and a digest of the images. A large data set is only sampled, if its `targets` prove true."""
        count = len(self._dataset)
        if count > _TOO_MANY_TO_SCAN and len(getattr(self._dataset, "targets", ())) == count:
            targets = np.asarray(self._dataset.targets).tolist()
            positions = np.sort(np.random.RandomState(0).permutation(count)[:_CHECKED_SAMPLES]).tolist()
            labels, contents = self._labels_and_digest(positions)
            if labels == [targets[position] for position in positions]:
                return targets, contents
        return self._labels_and_digest(list(range(count)))

    def _labels_and_digest(self, positions: list[int]) -> tuple[list[Any], str]:
        labels = []
        contents = xxhash.xxh3_64()
        for image, label in self._samples(positions):
            labels.append(label.tolist() if hasattr(label, "tolist") else label)
            contents.update(self._pixels(image).tobytes())
        return labels, contents.hexdigest()

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        return (with_channels(self._pixels(image), channels) for image, _ in self._samples(positions))

    def deep_values(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Stops at the first image of 8 bits, so that an ordinary data set is not read."""
        images = (image for image, _ in self._samples(self.positions[indices].tolist()))
        deep = takewhile(lambda image: isinstance(image, Image.Image) and is_deep(image), images)
        return (np.asarray(image)[:, :, None] for image in deep)

    def _samples(self, positions: list[int]) -> Iterator[tuple[Any, Any]]:
        """Each image and label, as the data set gives them."""
        if self._loader_class is None:
            for position in positions:
                yield self._pair(self._dataset[position])
            return
        # A collate may pad to the largest image of its batch. One image a batch keeps each independent of the others.
        batch_size = 256 if self._dims and None not in self._dims else 1
        options = {"batch_size": batch_size, "shuffle": False, "num_workers": 0}
        count = 0
        with torch.random.fork_rng(devices=[]):  # A DataLoader draws a seed each time it starts.
            batches = iter(self._loader_class(Subset(self._dataset, positions), **options))
        for batch in batches:
            images, labels = self._pair(batch)
            # The default collate turns a label that is a list into a list of tensors, one for each of its places.
            if isinstance(labels, list) and all(getattr(part, "shape", None) == (len(images),) for part in labels):
                labels = torch.stack(labels, dim=1)
            for image, label in zip(images, labels, strict=True):
                count += 1
                yield image, label
        if count != len(positions):
            raise RedistillError(
                f"{self.where}: its loader_class gave {count} of {len(positions)} samples. It must drop none."
            )

    def _pair(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            image = next((item[key] for key in ("image", "images", "img", "pixel_values", "x") if key in item), None)
            label = next((item[key] for key in ("label", "labels", "target", "targets", "y") if key in item), None)
            if image is not None and label is not None:
                return image, label
        elif isinstance(item, Sequence) and len(item) >= 2:
            return item[0], item[1]
        raise RedistillError(
            f"{self.where} gave a {type(item).__name__}, not (image, label) or a dict of `image` and `label`"
        )

    def _pixels(self, image: Any) -> np.ndarray:
        """uint8 [height, width, channels]."""
        if isinstance(image, Image.Image):
            pixels = from_pillow(image, 1 if Image.getmodebase(image.mode) == "L" else 3, self.decoding.range)
        else:
            values = np.atleast_3d(np.asarray(image.detach().cpu() if torch.is_tensor(image) else image))
            first, last = values.shape[0] in (1, 3, 4), values.shape[-1] in (1, 3, 4)
            if np.ndim(image) == 3 and first and (torch.is_tensor(image) or not last):
                values = values.transpose(1, 2, 0)
            if values.ndim != 3 or values.shape[2] not in (1, 3, 4):
                raise RedistillError(f"{self.where} gave an image of shape {tuple(np.shape(image))}")
            white = 1 if values.dtype.kind in "fb" else 255
            if not -1e-3 <= values.min() <= values.max() <= white + 1e-3:
                raise RedistillError(
                    f"{self.where} gave pixels from {values.min():.3g} to {values.max():.3g}. They must be uint8, or "
                    "floats from 0 to 1. Leave out Normalize, and state data.mean and data.std in the recipe instead."
                )
            pixels = values.copy() if values.dtype == np.uint8 else (values * (255 / white)).round().astype(np.uint8)
        shape = (pixels.shape[2], *pixels.shape[:2])
        if self._dims and any(declared not in (None, size) for declared, size in zip(self._dims, shape, strict=True)):
            raise RedistillError(
                f"{self.where} gave an image of {shape}, but dims is {self._dims}. Use None for a size that varies."
            )
        return pixels
