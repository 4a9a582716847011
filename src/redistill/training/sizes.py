"""Brings a batch to the student's own size, which may grow as it trains, and to its own normalisation."""

from dataclasses import replace

import torch

from redistill.batches.render import resized
from redistill.batches.views import Batch
from redistill.models.info import Preprocessing

_PHASES = 4


def growing_sizes(first: int | None, last: int) -> list[int]:
    """The side in each equal part of the training. Between the ends they are multiples of 8, which kernels favour."""
    if first is None or first == last:
        return [last]
    between = [first + (last - first) * phase / (_PHASES - 1) for phase in range(1, _PHASES - 1)]
    low, high = sorted((first, last))
    return [first, *(min(max(8 * round(image_size / 8), low), high) for image_size in between), last]


class Resizer:
    """A label belongs to its crop and mix, so it holds at any side."""

    def __init__(self, labelled: Preprocessing, own: Preprocessing, sizes: list[int], device: torch.device) -> None:
        self._sizes = sizes
        self._affine = None
        if (labelled.mean, labelled.std) != (own.mean, own.std):
            mean, std = labelled.tensors(device)
            own_mean, own_std = own.tensors(device)
            self._affine = std / own_std, (mean - own_mean) / own_std

    def __call__(self, batch: Batch, progress: float) -> Batch:
        """`progress`: the share of the steps that are done, from 0 to below 1."""
        images = resized(batch.images, self._sizes[int(progress * len(self._sizes))])
        if self._affine is not None:
            scale, shift = self._affine
            images = images * scale + shift
        if images is batch.images:
            return batch
        return replace(batch, images=images.contiguous(memory_format=torch.channels_last))
