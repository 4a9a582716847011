"""Does the teacher still give the stored logits on the replayed views?"""

from collections.abc import Iterable

import numpy as np
import torch

from redistill.data.cache import ImageCache
from redistill.data.render import crop, mix_and_normalise
from redistill.models.card import Preprocessing
from redistill.models.teacher import Labeller
from redistill.store.codecs import Codec
from redistill.store.plan import Plan

TOLERANCE = 0.15
"""Half precision and another resampler stay under a third of this. A wrong view or teacher is several times it."""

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
    """The worst batch's distance from the stored logits, relative to their size, beyond what `codec` itself loses."""
    worst = 0.0
    for plan, stored in batches:
        rows = len(plan) if teacher.train_mode else min(len(plan), _MOST_ROWS)
        part = plan.for_rows(range(rows))
        pixels = crop(cache, part, preprocessing.image_size).to(device)
        images = mix_and_normalise(pixels, part, rows, *preprocessing.tensors(device))
        again = teacher(images, plan.teacher_group).cpu().numpy()
        if again.shape != stored[:rows].shape:
            return float("inf")
        coding = 0.0 if codec is None else _distance(again, codec.round_trip(again))
        worst = max(worst, _distance(again, stored[:rows]) - 1.5 * coding)
    return worst


def _distance(true: np.ndarray, other: np.ndarray) -> float:
    if true.shape[1] > 1:  # A constant added to a row changes no label.
        true, other = (logits - logits.mean(axis=1, keepdims=True) for logits in (true, other))
    return float(np.nan_to_num(np.linalg.norm(true - other) / max(float(np.linalg.norm(true)), 1e-6), nan=np.inf))
