"""The real training images, as starts and losses ask for them."""

from collections.abc import Collection, Iterator

import numpy as np
import torch

from redistill.batches.crops import Cropper
from redistill.batches.planner import centre_crops, resized_crops
from redistill.models.whitening import Space
from redistill.runtime.context import random_state
from redistill.sources.source import Source
from redistill.sources.split import members_by_class

_BATCH_SIZE = 256


class RealImages:
    """Real training images by the teacher's class index, on the device, in the space that networks see."""

    def __init__(
        self, source: Source, indices: list[int], space: Space, seed: int, workers: int = 0, cache_bytes: int = 0
    ) -> None:
        """`indices`: the teacher's index of each of the source's classes."""
        self._source = source
        self._space = space
        self._seed = seed
        self._members = dict(zip(indices, members_by_class(source), strict=True))
        self._cropper = Cropper(source, space.preprocessing, space.mean.device, workers)
        self._room = cache_bytes
        self._kept: dict[int, dict[int, torch.Tensor]] = {}
        """An image's `levels`, by its number and then their side."""
        self._used: set[int] = set()
        """The images that the present group has asked for."""

    @property
    def classes(self) -> list[int]:
        """Those that have images."""
        return sorted(filter(self.has, self._members))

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

    def cut(self, crops: np.ndarray, image_size: int) -> torch.Tensor:
        """float32 [n, channels, size, size], for rows of image, top, left, height and width."""
        return self._space.from_normalised(self._cropper.cut(crops, image_size))

    def in_batches(self, crops: np.ndarray, image_size: int, rows: int) -> Iterator[torch.Tensor]:
        """The same, `rows` at a time, decoded ahead. Take them all before asking for other crops."""
        return map(self._space.from_normalised, self._cropper.in_batches(crops, image_size, rows))

    def drawn(self, index: int, count: int, size: int, generator: torch.Generator) -> torch.Tensor:
        """The centres of random images of a class."""
        images = self.shuffled(index)
        return self.kept(images[torch.randperm(len(images), generator=generator)[:count].numpy()], size, [size])

    def kept(self, images: np.ndarray, size: int, kept_sizes: Collection[int]) -> torch.Tensor:
        """`levels`, in the space that networks see."""
        return self._space.from_pixels(self.levels(images, size, kept_sizes) / 255)

    def levels(self, images: np.ndarray, size: int, kept_sizes: Collection[int]) -> torch.Tensor:
        """uint8 [n, channels, size, size]: their centres.

        An image that must be decoded is kept at the `kept_sizes` for later calls, as far as the cache has room.
        """
        self._used.update(numbers := images.tolist())
        found = {image: self._kept[image][size] for image in numbers if size in self._kept.get(image, ())}
        if missing := [image for image in dict.fromkeys(numbers) if image not in found]:
            batches = self._cropper.at_sizes(self.centres(np.array(missing)), sorted({size, *kept_sizes}), _BATCH_SIZE)
            for first, batch in zip(range(0, len(missing), _BATCH_SIZE), batches, strict=True):
                for side, views in batch.items():
                    decoded = (self._space.preprocessing.to_pixels(views) * 255).round().byte()
                    new = dict(zip(missing[first:], decoded, strict=False))
                    if side in kept_sizes:
                        self._keep(new, side)
                    if side == size:
                        found |= new
        return torch.stack([found[image] for image in numbers])

    def _keep(self, levels: dict[int, torch.Tensor], size: int) -> None:
        new = {image: one for image, one in levels.items() if size not in self._kept.get(image, ())}
        if (needed := sum(one.nbytes for one in new.values())) > self._room:
            self._drop_unused()
        if needed <= self._room:
            self._room -= needed
            for image, one in new.items():
                self._kept.setdefault(image, {})[size] = one

    def _drop_unused(self) -> None:
        for image in self._kept.keys() - self._used:
            self._room += sum(one.nbytes for one in self._kept.pop(image).values())

    def end_group(self) -> None:
        """Only this group's images stay, as the next may share them. So memory does not grow with the classes."""
        self._drop_unused()
        self._used.clear()

    def close(self) -> None:
        self._cropper.close()
