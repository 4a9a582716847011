"""The ZCA whitening of MTT and DATM, and the space in which networks see images.

With m the mean of the training images (from 0 to 1, flattened as channels, height, width), and U·S·Uᵀ their unbiased
covariance, an image x is whitened as

    y = (x − m) · U (S + 0.1)^−½ Uᵀ
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from redistill.errors import RedistillError
from redistill.models.info import Preprocessing, State
from redistill.runtime.console import say, size_text
from redistill.runtime.hardware import memory_bytes

WHITENING = "whitening."
"""Begins the names of a stored network's tensors that whiten its input."""

_EPSILON = 0.1
_MATRICES = 4  # The covariance, its eigenvectors, and the solver's work space.


class Whitening(nn.Module):
    """Takes normalised images, and gives them whitened: x · matrix + shift, with each image as one row."""

    matrix: torch.Tensor
    shift: torch.Tensor

    def __init__(self, matrix: torch.Tensor, shift: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)
        self.register_buffer("shift", shift)

    @staticmethod
    def taken_from(state: State) -> "Whitening | None":
        """A stored network's, whose tensors are removed from `state`."""
        if f"{WHITENING}matrix" not in state:
            return None
        return Whitening(state.pop(f"{WHITENING}matrix"), state.pop(f"{WHITENING}shift"))

    def stored(self) -> State:
        return {f"{WHITENING}{name}": tensor.cpu() for name, tensor in self.state_dict().items()}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        whitened = torch.addmm(self.shift, images.flatten(1), self.matrix).view(-1, *images.shape[1:])
        return whitened.contiguous(memory_format=torch.channels_last)


class Whitened(nn.Sequential):
    """A `Whitening`, and then a network that was trained on whitened images."""


def without_whitening(load: Callable[[], nn.Module]) -> nn.Module:
    model = load()
    return model[1] if isinstance(model, Whitened) else model


class Zca(NamedTuple):
    """float32 m and W, for which y = (x − m) · W."""

    mean: torch.Tensor
    matrix: torch.Tensor

    @staticmethod
    def require_memory(shape: tuple[int, ...], remedy: str) -> None:
        if (needed := _MATRICES * 8 * math.prod(shape) ** 2) > memory_bytes():
            raise RedistillError(
                f"ZCA on images of {shape[1]}x{shape[2]} takes {size_text(needed)} of memory, and this machine has "
                f"{size_text(memory_bytes())}. {remedy}"
            )

    @staticmethod
    def fit(batches: Iterable[torch.Tensor]) -> "Zca":
        """`batches`: uint8 [up to 1,024, channels, height, width], with at least two images in all."""
        count, total, products = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        for batch in batches:
            values = batch.flatten(1).float() - 128  # Over one batch, their sums of products are exact in float32.
            count += len(values)
            total = total + values.sum(0).double()
            products = products + (values.T @ values).double()
        mean = total / count
        say(f"ZCA: finding the {len(mean):,} directions of the covariance")
        variances, directions = torch.linalg.eigh(products.addr_(mean, mean, alpha=-count).div_((count - 1) * 255**2))
        directions = directions.float()
        return Zca(((mean + 128) / 255).float(), directions / (variances + _EPSILON).sqrt().float() @ directions.T)

    def undone(self, images: torch.Tensor) -> torch.Tensor:
        """Whitened [n, channels, height, width] as pixels from 0 to 1."""
        pixels = torch.linalg.solve(self.matrix.double(), images.flatten(1).double(), left=False) + self.mean
        return pixels.float().view(images.shape)

    def after(self, preprocessing: Preprocessing) -> Whitening:
        """The same map, for images that are already normalised."""
        pixels = len(self.mean) // preprocessing.channels
        mean, std = (part.flatten().repeat_interleave(pixels) for part in preprocessing.tensors(torch.device("cpu")))
        return Whitening(std[:, None] * self.matrix, (mean - self.mean) @ self.matrix)


class Space:
    """Converts float32 [n, channels, size, size] between pixels from 0 to 1 and what networks see, differentiably."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device, zca: Zca | None = None) -> None:
        self.preprocessing, self.zca = preprocessing, zca
        self.mean, self.std = preprocessing.tensors(device)
        self._whitening = zca.after(preprocessing).to(device) if zca else None
        self.bounds = (-self.mean / self.std, (1 - self.mean) / self.std)
        """Black and white. Whitened values have none."""
        if zca:
            self.bounds = (self.mean - math.inf, self.mean + math.inf)

    def from_normalised(self, images: torch.Tensor) -> torch.Tensor:
        return self._whitening(images) if self._whitening else images

    def from_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.from_normalised((pixels - self.mean) / self.std)

    def to_pixels(self, images: torch.Tensor) -> torch.Tensor:
        if self._whitening:
            images = ((images.flatten(1) - self._whitening.shift) @ self._inverse).view(images.shape)
        return images * self.std + self.mean

    @cached_property
    def _inverse(self) -> torch.Tensor:
        assert self._whitening is not None
        return torch.linalg.inv(self._whitening.matrix)
