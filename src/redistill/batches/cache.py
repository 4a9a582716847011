"""Images decoded once, as uint8, up to a capacity. The rest are read from their source when needed."""

import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.runtime.context import to_device
from redistill.runtime.hardware import memory_bytes
from redistill.sources.source import Source


@dataclass(frozen=True)
class Packed:
    pixels: torch.Tensor
    """uint8 [bytes], on any device. Each image is [height, width, channels]."""
    offsets: np.ndarray
    """int64 [images]: where each starts."""
    shapes: np.ndarray
    """int64 [images, 2]: heights and widths."""
    channels: int

    @classmethod
    def of(cls, images: Sequence[np.ndarray]) -> "Packed":
        sizes = np.array([image.size for image in images], np.int64)
        shapes = np.array([image.shape[:2] for image in images], np.int64)
        pixels = torch.from_numpy(np.concatenate([image.reshape(-1) for image in images]))
        return cls(pixels, np.cumsum(sizes) - sizes, shapes, images[0].shape[2])

    @classmethod
    def of_stack(cls, images: torch.Tensor) -> "Packed":
        """uint8 [images, height, width, channels], without a copy."""
        count, height, width, channels = images.shape
        offsets = np.arange(count, dtype=np.int64) * (height * width * channels)
        return cls(images.reshape(-1), offsets, np.tile(np.array([height, width], np.int64), (count, 1)), channels)

    def pin_memory(self) -> "Packed":
        """A DataLoader calls this in a thread of its own."""
        return replace(self, pixels=self.pixels.pin_memory())

    def to(self, device: torch.device) -> "Packed":
        return replace(self, pixels=to_device(self.pixels, device))


_QUICK_TO_DECODE = 4096  # images


def capacity_bytes(cache_mb: float | str) -> int:
    return memory_bytes() // 4 if isinstance(cache_mb, str) else int(cache_mb * 1e6)


def decoded_bytes(source: Source, channels: int) -> int:
    """The memory that all the images would take in a cache, estimated from a sample."""
    areas = []
    for index in source.spread(64):
        with suppress(RedistillError):  # An unreadable image is skipped, or reported when it is needed.
            areas.append(source.shapes(index[None]).prod())
    return int(np.mean(areas or 0) * channels * len(source))


class ImageCache:
    """Holds the first images that fit, in one flat tensor, which a loader's workers share rather than copy."""

    def __init__(self, source: Source, channels: int, capacity: int, lazy: bool = False) -> None:
        """A `lazy` cache is ready at once. It keeps each image of the first one's size when that is first read."""
        self.source = source
        self.channels = channels
        self.first_shape = tuple(source.shapes(np.arange(1))[0].tolist())
        shapes = self._shapes_that_fit(capacity, lazy)
        self.count = len(shapes)
        self._one_size = bool((shapes == self.first_shape).all())
        self._shapes = torch.from_numpy(shapes)
        self._offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(shapes.prod(axis=1) * channels)]))
        self.bytes = int(self._offsets[-1])
        self._pixels = _shared_zeros(self.bytes) if lazy else torch.empty(self.bytes, dtype=torch.uint8)
        self._held = _shared_zeros(len(source)).view(torch.bool)
        if not lazy:
            deque(self.images(np.arange(self.count)), maxlen=0)

    def _shapes_that_fit(self, capacity: int, lazy: bool) -> np.ndarray:
        found = [np.zeros((0, 2), np.int64)]
        used = 0
        for start in range(0, len(self.source) if capacity else 0, 256):
            indices = np.arange(start, min(start + 256, len(self.source)))
            shapes = np.tile(self.first_shape, (len(indices), 1)) if lazy else self.source.shapes(indices)
            totals = used + np.cumsum(shapes.prod(axis=1) * self.channels)
            found.append(shapes[totals <= capacity])
            if (used := totals[-1]) > capacity:
                break
        return np.concatenate(found)

    @property
    def complete(self) -> bool:
        """Whether there is room for all the images."""
        return self.count == len(self.source)

    def as_packed(self) -> Packed | None:
        """The images, if all are cached."""
        if not self._held.numpy().all():
            return None
        return Packed(self._pixels, self._offsets.numpy()[:-1], self._shapes.numpy(), self.channels)

    def as_one_tensor(self) -> torch.Tensor | None:
        """uint8 [images, height, width, channels], if all are cached and of one size."""
        return self._pixels.view(-1, *self.first_shape, self.channels) if self._one_size and self.as_packed() else None

    def shapes(self, indices: np.ndarray) -> np.ndarray:
        """int64 [n, 2]: heights and widths."""
        held = self._held.numpy()[indices]
        shapes = np.empty((len(indices), 2), np.int64)
        shapes[held] = self._shapes.numpy()[indices[held]]
        shapes[~held] = self.source.shapes(indices[~held])
        return shapes

    def images(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each distinct index with its image, uint8 [height, width, channels]. None is decoded twice."""
        distinct, held = np.unique(indices), self._held.numpy()
        is_held = held[distinct]
        yield from ((index, self._slot(index)) for index in distinct[is_held].tolist())
        if len(rest := distinct[~is_held]):
            for index, image in zip(rest.tolist(), self.source.read(rest, self.channels), strict=True):
                if index < self.count and (slot := self._slot(index)).shape == image.shape:
                    slot[...] = image  # Two workers that decode the same image write the same bytes.
                    held[index] = True
                yield index, image

    def _slot(self, index: int) -> np.ndarray:
        start, stop = self._offsets.numpy()[index : index + 2]
        return self._pixels.numpy()[start:stop].reshape(*self._shapes.numpy()[index], self.channels)


def _shared_zeros(size: int) -> torch.Tensor:
    """uint8. An anonymous mapping, unlike torch's shared memory, is not limited by a container's small /dev/shm."""
    return torch.frombuffer(mmap.mmap(-1, max(1, size)), dtype=torch.uint8)[:size]


def suits_a_lazy_cache(source: Source) -> bool:
    """Whether the images are many, and seem to be of one size."""
    return len(source) > _QUICK_TO_DECODE and len(np.unique(source.shapes(source.spread(64)), axis=0)) == 1
