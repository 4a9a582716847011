"""The real training images, as starts and losses ask for them."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.planner import centre_crops, resized_crops
from redistill.batches.render import crop_one
from redistill.models.card import Preprocessing
from redistill.runtime.context import to_device
from redistill.runtime.randomness import random_state
from redistill.sources.source import Source
from redistill.sources.split import members_by_class


class RealImages:
    """Real training images by the teacher's class index, normalised, on the device."""

    def __init__(
        self, source: Source, indices: list[int], preprocessing: Preprocessing, seed: int, device: torch.device
    ) -> None:
        """`indices`: the teacher's index of each of the source's classes."""
        self.preprocessing = preprocessing
        self._source = source
        self._seed = seed
        self._device = device
        self._members = dict(zip(indices, members_by_class(source), strict=True))
        self._mean, self._std = preprocessing.tensors(device)

    def has(self, index: int) -> bool:
        return len(self._members.get(index, ())) > 0

    def shuffled(self, index: int) -> np.ndarray:
        """The numbers of one class's images, in an order that depends on the seed alone."""
        return random_state(self._seed, "real", index).permutation(self._members[index])

    def centres(self, images: np.ndarray) -> np.ndarray:
        """int64 [n, 5]: each image with the box of its centre."""
        return np.hstack([images[:, None], centre_crops(self._source.shapes(images))])

    def squares(self, images: np.ndarray, each: int, random: np.random.RandomState) -> np.ndarray:
        """int64 [n * each, 5]: `each` random square crops of every image."""
        boxes = resized_crops(random, self._source.shapes(images).repeat(each, axis=0), (0.08, 1.0), (1.0, 1.0))
        return np.hstack([images.repeat(each)[:, None], boxes])

    def cut(self, crops: np.ndarray, side: int) -> torch.Tensor:
        """float32 [n, channels, side, side], for rows of image, top, left, height and width."""
        distinct = np.unique(crops[:, 0])
        views = torch.empty(len(crops), side, side, self.preprocessing.channels, dtype=torch.uint8)
        for index, image in zip(distinct, self._source.read(distinct, self.preprocessing.channels), strict=True):
            for row in np.flatnonzero(crops[:, 0] == index):
                views[row] = crop_one(image, crops[row, 1:], side)
        return (to_device(views, self._device).permute(0, 3, 1, 2) / 255 - self._mean) / self._std

    def in_batches(self, crops: np.ndarray, side: int, rows: int) -> Iterator[torch.Tensor]:
        return (self.cut(crops[start : start + rows], side) for start in range(0, len(crops), rows))


def resized(images: torch.Tensor, side: int) -> torch.Tensor:
    if images.shape[-2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bilinear", antialias=side < max(images.shape[-2:]))
