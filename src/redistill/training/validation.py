"""Accuracy on real images, overall and for each class, each counted once whatever the number of ranks."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from redistill.batches.planner import CentrePlanner
from redistill.batches.stream import stream
from redistill.batches.views import Views
from redistill.errors import listed
from redistill.models.info import Preprocessing
from redistill.runtime.console import notice
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.decode import to_pillow
from redistill.sources.source import Source

_PIXELS_A_BATCH = {"cpu": 128 * 32 * 32, "cuda": 128 * 224 * 224}
_MOST_CONFUSED_CLASSES = 1000  # Past this, a confusion matrix has more cells than a screen has pixels.


@dataclass(frozen=True, eq=False)
class Scores:
    """Percentages. They are None without validation images."""

    top1: float | None = None
    top5: float | None = None
    classes: Sequence[str] = ()
    targets: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """int64 [images]: like `predictions`, positions in `classes`."""
    predictions: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def val_images(self) -> int:
        return len(self.targets)

    @cached_property
    def per_class(self) -> dict[str, float] | None:
        """Top-1 of each class that has validation images."""
        if not self.val_images:
            return None
        counts = np.bincount(self.targets).tolist()
        hits = np.bincount(self.targets, self.predictions == self.targets).tolist()
        return {self.classes[at]: round(100 * hits[at] / count, 4) for at, count in enumerate(counts) if count}

    @property
    def balanced_top1(self) -> float | None:
        return None if self.per_class is None else round(statistics.fmean(self.per_class.values()), 4)

    def log(self, monitor: Monitor) -> None:
        if self.top1 is not None and self.top5 is not None and self.balanced_top1 is not None:
            monitor.numbers(top1=self.top1, top5=self.top5, balanced_top1=self.balanced_top1)

    def log_confusion(self, monitor: Monitor) -> None:
        if self.val_images and (count := len(self.classes)) <= _MOST_CONFUSED_CLASSES:
            pairs = np.bincount(self.targets * count + self.predictions, minlength=count**2)
            monitor.confusion(pairs.reshape(count, count), self.classes)

    def tell_of_hidden_failures(self, network: str) -> None:
        """Name the classes that are never predicted, or never right, which the mean accuracy would hide."""
        if self.per_class is None:
            return
        never = [self.classes[at] for at in np.setdiff1d(self.targets, self.predictions)]
        wrong = sorted({name for name, score in self.per_class.items() if score == 0} - set(never))
        problems = []
        if never:
            problems.append(f"never predicts {len(never)} of {len(self.per_class)} classes: {listed(never)}")
        if wrong:
            problems.append(f"gets no image right of {listed(wrong)}")
        if problems:
            notice(f"the {network} {', and '.join(problems)}. Its balanced accuracy is {self.balanced_top1:.1f} %.")


def centre_share(val_crop: float | str, preprocessing: Preprocessing) -> float:
    """ImageNet's "resize to 256, crop 224" for large photos. Small or fitted images are used whole."""
    if not isinstance(val_crop, str):
        return val_crop
    return 0.875 if preprocessing.image_size >= 128 and preprocessing.fit == "crop" else 1.0


class Transformed(Source):
    """`source` through a transform that makes uint8 [channels, image_size, image_size] of a Pillow image."""

    def __init__(self, source: Source, transform: Callable[[Image.Image], torch.Tensor], image_size: int) -> None:
        super().__init__(source.where, source.classes, source.targets)
        self._source, self._transform, self._image_size = source, transform, image_size

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        for pixels in self._source.read(np.array(positions, np.int64), channels):
            yield self._transform(to_pillow(pixels)).permute(1, 2, 0).contiguous().numpy()

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return [(self._image_size, self._image_size)] * len(positions)


@dataclass(eq=False)
class Validation:
    """Call it with a network, for that network's scores. Each rank shows the network its own share of the images."""

    source: Source
    """Its `targets` are the network's column numbers."""
    preprocessing: Preprocessing
    val_crop: float | str
    cache_bytes: int
    runtime: Runtime
    tiles: int = 1
    whiten: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        preprocessing, device, ranks = self.preprocessing, self.runtime.device, self.runtime.ranks
        mine = self.source.subset(np.arange(ranks.rank, len(self.source), ranks.size)).decoded_as(
            preprocessing.decoding
        )
        batch_size = min(1024, max(8, _PIXELS_A_BATCH[device.type] // preprocessing.image_size**2))
        planner = CentrePlanner(len(mine), batch_size, centre_share(self.val_crop, preprocessing), self.tiles)
        self._keys = planner.keys
        if self._keys:
            self._views = Views(mine, planner, preprocessing, device, self.cache_bytes)

    def _batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's images and their targets."""
        for batch in stream(self._views, self._keys, self.runtime) if self._keys else ():
            yield self.whiten(batch.images) if self.whiten else batch.images, batch.targets

    @torch.no_grad()
    def __call__(self, network: Callable[[torch.Tensor], torch.Tensor]) -> Scores:
        top = min(5, len(self.source.classes))
        # A row for each image: its class, then the network's five likeliest.
        rows = [torch.zeros(0, 1 + top, dtype=torch.int64, device=self.runtime.device)]
        for images, targets in self._batches():
            rows.append(torch.cat([targets[:, None], network(images).topk(top).indices], dim=1))
        table = np.concatenate(self.runtime.ranks.gather(torch.cat(rows).cpu().numpy()))
        hits = table[:, 1:] == table[:, :1]
        top1, top5 = (round(100 * int(count) / len(table), 4) for count in (hits[:, 0].sum(), hits.sum()))
        return Scores(top1, top5, self.source.classes, targets=table[:, 0], predictions=table[:, 1])
