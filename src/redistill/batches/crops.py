"""Chosen crops of real images, for recover: decoded in workers, ahead of the teacher, and rendered by the kernel."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from redistill.batches.fused import render_fused, uses_kernel
from redistill.batches.packed import Packed
from redistill.batches.render import crop_one
from redistill.errors import RedistillError
from redistill.fetcher import as_is
from redistill.labels.plan import Plan
from redistill.models.card import Preprocessing
from redistill.runtime.context import to_device
from redistill.runtime.signals import shield_worker
from redistill.sources.source import Source

# Whole images wait in shared memory for the kernel. A batch of larger photos is cropped in the worker instead.
_MOST_WHOLE_BYTES = 128 << 20

Decoded = tuple[Packed, np.ndarray] | torch.Tensor
"""Whole images with the crops to cut from them, or uint8 [n, side, side, channels] that are already cut."""


@dataclass
class _Decoder:
    """The share of a worker."""

    source: Source
    channels: int
    fused: bool

    def __getitem__(self, order: tuple[np.ndarray, int]) -> Decoded | RedistillError:
        try:
            return self.decode(*order)
        except RedistillError as error:  # A DataLoader would wrap its message in the worker's traceback.
            return error

    def decode(self, crops: np.ndarray, side: int) -> Decoded:
        distinct, positions = np.unique(crops[:, 0], return_inverse=True)
        images = self.source.read(distinct, self.channels)
        if self.fused and self.source.shapes(distinct).prod(axis=1).sum() * self.channels <= _MOST_WHOLE_BYTES:
            return Packed.of(list(images)), np.column_stack([positions, crops[:, 1:]])
        views = torch.empty(len(crops), side, side, self.channels, dtype=torch.uint8)
        for position, image in enumerate(images):
            for row in np.flatnonzero(positions == position):
                views[row] = crop_one(image, crops[row, 1:], side)
        return views


class Cropper:
    """Crops of a source's images, as normalised float32 [n, channels, side, side] on the device.

    `crops` are int64 [n, 5]: each one's image, top, left, height and width.
    """

    def __init__(self, source: Source, preprocessing: Preprocessing, device: torch.device) -> None:
        self._device = device
        self._mean, self._std = preprocessing.tensors(device)
        self._decoder = _Decoder(source, preprocessing.channels, uses_kernel(device, preprocessing.channels))

    def cut(self, crops: np.ndarray, side: int) -> torch.Tensor:
        return self._finish(self._decoder.decode(crops, side), side)

    def stream(self, batches: Iterable[np.ndarray], side: int, workers: int) -> Generator[torch.Tensor, None, None]:
        """`cut` of each batch of crops in turn. `batches` is drawn from lazily, a few batches for each worker ahead."""
        decoder: Any = self._decoder
        loader = DataLoader(
            decoder,
            sampler=((crops, side) for crops in batches),
            batch_size=None,
            collate_fn=as_is,
            num_workers=workers,
            worker_init_fn=shield_worker,
            pin_memory=self._device.type == "cuda",
            generator=torch.Generator(),
        )
        for decoded in loader:
            if isinstance(decoded, RedistillError):
                raise decoded
            yield self._finish(decoded, side)

    def _finish(self, decoded: Decoded, side: int) -> torch.Tensor:
        if isinstance(decoded, torch.Tensor):
            return (to_device(decoded, self._device).permute(0, 3, 1, 2) / 255 - self._mean) / self._std
        images, crops = decoded
        plan = Plan(crops[:, 0], crops[:, 1:], np.zeros(len(crops), bool))
        return render_fused(images.to(self._device), plan, len(plan), side, self._mean, self._std)
