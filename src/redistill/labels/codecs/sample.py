"""The labelled batches that a codec is fitted to. Each one drawn may cost a pass of the teacher."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from redistill.labels.codecs.budget import Shape
from redistill.labels.plan import Plan

Labelled = tuple[Plan, np.ndarray]
"""A batch's plan, and its float32 [rows, columns] logits."""


@dataclass(frozen=True)
class Sample:
    batches: Iterator[Labelled]
    """In stored order."""
    shape: Shape
    finite: bool
    """Whether the batches end with the store's last epoch."""

    @property
    def usual_views(self) -> int:
        """Enough to fit principal components to four fifths, and to measure the loss on the rest."""
        return 5 * min(max(2 * self.shape.columns, 64), 1024)

    def batches_for(self, views: int) -> int:
        """How many batches of the average size hold so many views."""
        return -(-views * self.shape.epoch_batches // self.shape.epoch_views)

    def split_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """The logits of about `usual_views`: four fifths to fit to, and a fifth to measure on."""
        logits = np.concatenate(list(self._first_logits()))
        cut = len(logits) * 4 // 5
        return logits[: max(1, cut)], logits[cut:]

    def _first_logits(self) -> Iterator[np.ndarray]:
        # The two ways to count can differ by a batch. Each is kept, since the stored bytes depend on it.
        if not self.finite:
            yield from (logits for _, logits in islice(self.batches, self.batches_for(self.usual_views)))
            return
        drawn = 0
        for _, logits in self.batches:
            yield logits
            drawn += len(logits)
            if drawn >= self.usual_views:
                return
