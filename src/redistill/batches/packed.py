"""Decoded images of any sizes, end to end in one buffer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from redistill.runtime.context import to_device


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
