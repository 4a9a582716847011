"""Does the teacher still give the stored logits on the replayed views?"""

from collections.abc import Iterable

import numpy as np
import torch

from redistill.batches.cache import ImageCache
from redistill.batches.render import crop, mix_and_normalise
from redistill.labels.codecs.base import Codec
from redistill.labels.plan import Plan
from redistill.models.card import Preprocessing
from redistill.models.frozen import Labeller

TOLERANCE = 0.15
"""Well above what half precision or another resampler does, and well below what a wrong view or teacher does."""

_MOST_ROWS = 64


def sampled(total: int, count: int = 4) -> list[int]:
    return sorted({round(number) for number in np.linspace(0, total - 1, count)})


def logit_mismatch(
    batches: Iterable[tuple[Plan, np.ndarray]],
    cache: ImageCache,
    preprocessing: Preprocessing,
    teacher: Labeller,
    device: torch.device,
    codec: Codec | None = None,
) -> float:
    """The worst batch's distance from the stored logits, beyond what `codec` loses, over how much views differ."""
    distances, recomputed = [], []
    for plan, stored in batches:
        rows = len(plan) if teacher.train_mode else min(len(plan), _MOST_ROWS)
        part = plan.for_rows(range(rows))
        pixels = crop(cache, part, preprocessing.image_size).to(device)
        images = mix_and_normalise(pixels, part, rows, *preprocessing.tensors(device))
        recomputed.append(again := teacher(images, plan.teacher_group).cpu().numpy())
        coding = 0.0 if codec is None else _size(again - codec.round_trip(again))
        distances.append(_size(again - stored[:rows]) - 1.5 * coding)
    together = np.concatenate(recomputed)
    scale = max(_size(together - together.mean(axis=0)), 0.1 * _size(together), 1e-6)
    return float(np.nan_to_num(np.max(distances) / scale, nan=np.inf))


def _size(logits: np.ndarray) -> float:
    """The root mean square, less each row's mean: a constant added to a row changes no label."""
    return float(np.sqrt(logits.var(axis=1).mean()))
