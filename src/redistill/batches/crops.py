"""Chosen crops of real images, for recover: decoded in workers, ahead of the teacher, and rendered by the kernel."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from redistill.batches.cache import Packed
from redistill.batches.fused import render_fused, uses_kernel
from redistill.batches.render import crop_one
from redistill.batches.stream import keyed_loader, raising
from redistill.labels.plan import Plan
from redistill.models.info import Preprocessing
from redistill.runtime.context import to_device
from redistill.runtime.signals import shield_worker
from redistill.sources.source import Source

# Whole images wait in shared memory for the kernel. Larger photos than this allows are cropped in the worker.
_MOST_WHOLE_BYTES = 64 << 20
_IMAGES_A_PIECE = 12  # With fewer, passing them between processes costs more than a worker saves.

Request = tuple[np.ndarray, Sequence[int]]
"""Crops, and the sides at which to cut each."""
Decoded = tuple[Packed, np.ndarray] | dict[int, torch.Tensor]
"""Whole images with the crops to cut from them, or for each side, uint8 [n, side, side, channels] that are cut."""


def _decode(source: Source, channels: int, fused: bool, request: Request) -> Decoded:
    """Runs in a worker."""
    crops, sizes = request
    distinct, positions = np.unique(crops[:, 0], return_inverse=True)
    images = source.read(distinct, channels)
    if fused and source.shapes(distinct).prod(axis=1).sum() * channels <= _MOST_WHOLE_BYTES:
        return Packed.of(list(images)), np.column_stack([positions, crops[:, 1:]])
    views = {size: torch.empty(len(crops), size, size, channels, dtype=torch.uint8) for size in sizes}
    for position, image in enumerate(images):
        for view in np.flatnonzero(positions == position):
            for size in sizes:
                views[size][view] = crop_one(image, crops[view, 1:], size)
    return views


class Cropper:
    """Crops of a source's images, as normalised float32 [n, channels, image_size, image_size] on the device.

    `crops` are int64 [n, 5]: each one's image, top, left, height and width. Workers start at the first call, and
    stay until `close`.
    """

    def __init__(self, source: Source, preprocessing: Preprocessing, device: torch.device, workers: int = 0) -> None:
        self._device = device
        self._mean, self._std = preprocessing.tensors(device)
        self._decode = partial(_decode, source, preprocessing.channels, uses_kernel(device, preprocessing.channels))
        self._workers = workers
        self._requests: list[Request] = []
        self._loader: DataLoader[Any] | None = None

    def cut(self, crops: np.ndarray, image_size: int) -> torch.Tensor:
        (views,) = self.in_batches(crops, image_size, len(crops))
        return views

    def in_batches(self, crops: np.ndarray, image_size: int, batch_size: int) -> Iterator[torch.Tensor]:
        """The crops, in order. While the teacher works on one batch, the workers decode the next ones."""
        return (views[image_size] for views in self.at_sizes(crops, [image_size], batch_size))

    def at_sizes(self, crops: np.ndarray, sizes: Sequence[int], batch_size: int) -> Iterator[dict[int, torch.Tensor]]:
        """The same at each of several sides, from one decoding."""
        batches = [self._pieces(crops[start : start + batch_size]) for start in range(0, len(crops), batch_size)]
        decoded = self._decoded([(piece, sizes) for pieces in batches for piece in pieces])
        for pieces in batches:
            parts = list(islice(decoded, len(pieces)))
            views = {size: [self._finish(part, size) for part in parts] for size in sizes}
            yield {size: cut[0] if len(cut) == 1 else torch.cat(cut) for size, cut in views.items()}

    def close(self) -> None:
        self._loader = None

    def _pieces(self, crops: np.ndarray) -> list[np.ndarray]:
        """Splits a batch among the workers, so that the first batch is ready sooner."""
        count = min(self._workers, len(np.unique(crops[:, 0])) // _IMAGES_A_PIECE)
        return np.array_split(crops, max(1, count))

    def _decoded(self, requests: list[Request]) -> Iterator[Decoded]:
        if not self._workers:
            return map(self._decode, requests)
        self._requests[:] = requests  # The loader reads this list anew for each pass.
        if self._loader is None:
            options = {"num_workers": self._workers, "persistent_workers": True, "worker_init_fn": shield_worker}
            self._loader = keyed_loader(self._decode, self._requests, device=self._device, **options)
        return raising(self._loader)

    def _finish(self, decoded: Decoded, image_size: int) -> torch.Tensor:
        if isinstance(decoded, dict):
            return (to_device(decoded[image_size], self._device).permute(0, 3, 1, 2) / 255 - self._mean) / self._std
        images, crops = decoded
        plan = Plan(crops[:, 0], crops[:, 1:], np.zeros(len(crops), bool))
        return render_fused(images.to(self._device), plan, len(plan), image_size, self._mean, self._std)
