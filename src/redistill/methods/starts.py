"""Where recover's images start: noise, real images, or the teacher's choice of real patches."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.planner import centre_crops, resized_crops
from redistill.batches.render import crop_one
from redistill.methods import schedules
from redistill.methods.groups import Group
from redistill.models.card import Preprocessing
from redistill.models.frozen import Labeller
from redistill.recipe.schema import Recover
from redistill.runtime.context import to_device
from redistill.runtime.randomness import random_state
from redistill.sources.source import Source
from redistill.sources.split import members_by_class

_IMAGES_A_CALL = 32


class RealImages:
    """Real training images by the teacher's class index, normalised, on the device."""

    def __init__(
        self, source: Source, indices: list[int], preprocessing: Preprocessing, seed: int, device: torch.device
    ) -> None:
        """`indices`: the teacher's index of each of the source's classes."""
        self._source, self._seed, self._device, self.preprocessing = source, seed, device, preprocessing
        self._members = dict(zip(indices, members_by_class(source), strict=True))
        self._mean, self._std = preprocessing.tensors(device)

    def shuffled(self, index: int) -> np.ndarray:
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


def select_patches(real: RealImages, index: int, teacher: Labeller, settings: Recover, seed: int) -> np.ndarray:
    """RDED's selection for one class: each candidate image's easiest crop, easiest first."""
    size, each = real.preprocessing.image_size, settings.candidate_crops
    side = size // schedules.tiles(settings, size)
    crops = real.squares(real.shuffled(index)[: settings.candidates], each, random_state(seed, "patches", index))
    before = (size - side) // 2
    padded = (
        F.pad(patches, (before, size - side - before) * 2)
        for patches in real.in_batches(crops, side, _IMAGES_A_CALL * each)
    )
    losses = (
        torch.cat([-teacher(patches).log_softmax(dim=1)[:, index] for patches in padded])
        .cpu()
        .numpy()
        .reshape(-1, each)
    )
    best = np.arange(len(losses)) * each + losses.argmin(axis=1)
    return crops[best[losses.min(axis=1).argsort(kind="stable")]]


def noise_start(group: Group, preprocessing: Preprocessing, seed: int, device: torch.device) -> torch.Tensor:
    shape = (preprocessing.channels, preprocessing.image_size, preprocessing.image_size)
    noise = [random_state(seed, "noise", *member).standard_normal(shape) for member in group.members()]
    return to_device(np.stack(noise).astype(np.float32), device)


def real_start(group: Group, real: RealImages) -> torch.Tensor:
    orders = {index: real.shuffled(index) for index in group.classes}
    images = np.array([orders[index].take(slot, mode="wrap") for index, slot in group.members()])
    return real.cut(real.centres(images), real.preprocessing.image_size)


def patch_start(group: Group, real: RealImages, patches: dict[int, np.ndarray], tiles: int) -> torch.Tensor:
    """Slot s tiles the patches from s * tiles² on, so a larger IPC leaves the earlier images as they were."""
    size, each = real.preprocessing.image_size, tiles**2
    crops = [
        patches[index].take(range(slot * each, (slot + 1) * each), 0, mode="wrap") for index, slot in group.members()
    ]
    grid = real.cut(np.concatenate(crops), size // tiles).unflatten(0, (-1, tiles, tiles))
    return resized(grid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3), size)


def resized(images: torch.Tensor, side: int) -> torch.Tensor:
    if images.shape[-2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bilinear", antialias=side < max(images.shape[-2:]))
