"""Top-1 and top-5 on real images, each counted once whatever the number of ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from redistill.batches.cache import ImageCache
from redistill.batches.planner import CentrePlanner
from redistill.batches.stream import stream
from redistill.batches.views import Views
from redistill.fetcher import BatchKey
from redistill.models.card import Preprocessing
from redistill.runtime.context import Runtime
from redistill.sources.source import Source

_PIXELS_A_BATCH = {"cpu": 128 * 32 * 32, "cuda": 128 * 224 * 224}


class Scores(NamedTuple):
    top1: float | None = None
    """Percent. None without validation images."""
    top5: float | None = None
    val_images: int = 0


def centre_share(val_crop: float | str, image_size: int) -> float:
    """ImageNet's "resize to 256, crop 224" for large images. Small ones are used whole."""
    return (0.875 if image_size >= 128 else 1.0) if isinstance(val_crop, str) else val_crop


class Validation:
    def __init__(
        self, source: Source, preprocessing: Preprocessing, val_crop: float | str, cache_bytes: int, runtime: Runtime
    ) -> None:
        """`source.targets` are the network's column numbers."""
        self._runtime, self._views = runtime, None
        mine = torch.arange(len(source))[runtime.ranks.rank :: runtime.ranks.size].numpy()
        if len(mine):
            source, side = source.subset(mine), preprocessing.image_size
            batch_size = min(1024, max(8, _PIXELS_A_BATCH[runtime.device.type] // side**2))
            self._planner = CentrePlanner(len(source), batch_size, centre_share(val_crop, side))
            cache = ImageCache(source, preprocessing.channels, cache_bytes)
            self._views = Views(cache, source.targets, self._planner, preprocessing, runtime.device)

    @torch.no_grad()
    def __call__(self, network: Callable[[torch.Tensor], torch.Tensor]) -> Scores:
        counts, images = torch.zeros(2, dtype=torch.int64, device=self._runtime.device), 0
        if self._views is not None:
            for batch in stream(self._views, [BatchKey(0, n) for n in range(self._planner.batches)], self._runtime):
                logits = network(batch.images)
                hits = logits.topk(min(5, logits.shape[1])).indices == batch.targets[:, None]
                counts += torch.stack([hits[:, 0].sum(), hits.sum()])
                images += len(batch)
        top1, top5, total = self._runtime.ranks.total(torch.tensor([*counts.tolist(), images])).tolist()
        return Scores(round(100 * top1 / total, 4), round(100 * top5 / total, 4), int(total))
