"""Does the teacher still give the stored logits on the replayed views?"""

from collections.abc import Iterable

import numpy as np

from redistill.batches.cache import ImageCache
from redistill.batches.render import crop, mix_and_normalise
from redistill.labels.codecs.base import Codec, spread
from redistill.labels.plan import Plan
from redistill.models.frozen import Labeller
from redistill.sources.source import Source

TOLERANCE = 0.15
"""Well above what half precision or another resampler does, and well below what a wrong view or teacher does."""

_MOST_VIEWS = 64
_SLACK = 1.5


def sampled(total: int, count: int = 4) -> list[int]:
    return sorted({round(number) for number in np.linspace(0, total - 1, count)})


def logit_mismatch(
    batches: Iterable[tuple[Plan, np.ndarray]], source: Source, teacher: Labeller, codec: Codec | None = None
) -> float:
    """The worst batch's logit error, less what `codec` loses, as a share of how much the logits vary among views."""
    preprocessing, device = teacher.preprocessing, teacher.runtime.device
    cache = ImageCache(source, preprocessing.channels, 0)
    distances, coding_errors, recomputed = [], [], []
    for plan, stored in batches:
        count = len(plan) if teacher.train_mode else min(len(plan), _MOST_VIEWS)
        part = plan.for_rows(range(count))
        pixels = crop(cache, part, preprocessing.image_size).to(device)
        images = mix_and_normalise(pixels, part, count, *preprocessing.tensors(device))
        again = teacher(images, plan.teacher_group).cpu().numpy()
        recomputed.append(again)
        distances.append(spread(again - stored[:count]))
        if codec is not None:
            whole_batch = np.concatenate([again, stored[count:]])
            coding_errors.append(spread(again - codec.round_trip(plan, whole_batch)[:count]))
    excused = 0.0 if codec is None else _excused(np.array(coding_errors), codec)
    together = np.concatenate(recomputed)
    scale = max(spread(together - together.mean(axis=0)), 0.1 * spread(together), 1e-6)
    return float(np.nan_to_num(np.max(np.array(distances) - excused) / scale, nan=np.inf))


def _excused(coding_errors: np.ndarray, codec: Codec) -> np.ndarray:
    """How much of each batch's distance is put down to the codec.

    A codec that remembers the images codes another teacher's logits badly, and that must not excuse them.
    """
    believable = _SLACK * codec.usual_error()
    if coding_errors.mean() > believable:
        coding_errors = coding_errors * believable / coding_errors.mean()
    return _SLACK * coding_errors
