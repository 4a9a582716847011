"""What a view's images say about its logits.

The plan says which two images a view shows, and how much of each. With a vector m for each image,

    logits ≈ centre + (share + g₁ / ‖m[own]‖) · m[own] + (1 − share + g₂ / ‖m[partner]‖) · m[partner] + residual

A crop may show much of an image's subject or miss it, so a view can store the gains g.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from redistill.labels.codecs.base import largest
from redistill.labels.codecs.components import nearest
from redistill.labels.codecs.pca import Pca
from redistill.labels.codecs.table import Table, partner_rows
from redistill.labels.plan import Plan


@dataclass(frozen=True, eq=False)
class Predictor:
    side: int
    """Of a view, in pixels, which turns a CutMix box into a share."""
    centre: np.ndarray
    """float32 [columns]"""
    table: Table
    gains: np.ndarray | None
    """float32 [1 or 2, levels]: the values that g₁ and g₂ can take. None if views store no gains."""

    @property
    def fields(self) -> np.ndarray:
        """The bits of each gain."""
        if self.gains is None:
            return np.zeros(0, np.int64)
        return np.full(len(self.gains), (self.gains.shape[1] - 1).bit_length())

    def predict(self, plan: Plan, codes: np.ndarray) -> torch.Tensor:
        """float32 [rows, columns], from the int64 [rows, gains] levels of the gains."""
        partners, share = partner_rows(plan), plan.own_share(self.side)
        weights = np.array([[share], [1 - share]], np.float32).repeat(len(plan), axis=1)
        if self.gains is not None:
            lengths = self.table.lengths[plan.indices]
            gains = np.take_along_axis(self.gains, codes.T, axis=1)
            weights[: len(gains)] += gains / np.stack([lengths, lengths[partners]])[: len(gains)]
        return self.table.blends(plan, weights, self.centre)

    def best_gains(self, plan: Plan, logits: np.ndarray, coder: Pca) -> np.ndarray:
        """float32 [2, rows]: g₁, then g₂, by least squares on the part of the residual that `coder` cannot mend."""
        no_codes = np.zeros((len(plan), 0), np.int64)
        left = torch.from_numpy(logits) - replace(self, gains=None).predict(plan, no_codes)
        vectors = self.table.vectors(plan.indices)
        directions = vectors / torch.from_numpy(self.table.lengths[plan.indices, None])
        unreached = coder.unreached(directions)
        norms = (directions * unreached).sum(dim=1).clamp(min=1e-6)
        gains = []
        for rows in (np.arange(len(plan)), partner_rows(plan)):
            gain = (left * unreached[rows]).sum(dim=1) / norms[rows]
            left -= gain[:, None] * directions[rows]
            gains.append(gain)
        return torch.stack(gains).numpy()

    def split(self, plan: Plan, logits: np.ndarray, exact: int, coder: Pca | None) -> "Parts":
        """`logits`: each row of mean 0. `coder` is needed only with gains."""
        codes = np.zeros((len(plan), 0), np.int64)
        if self.gains is not None:
            assert coder is not None
            codes = np.column_stack(list(map(nearest, self.gains, self.best_gains(plan, logits, coder))))
        residual = logits - self.predict(plan, codes).numpy()
        top = largest(logits, exact)
        np.put_along_axis(residual, top, 0, axis=1)  # Those are stored exactly, so no component is spent on them.
        return Parts(codes, residual, top, np.take_along_axis(logits, top, axis=1))


class Parts(NamedTuple):
    """What there is to store of a batch."""

    gain_codes: np.ndarray
    residual: np.ndarray
    top: np.ndarray
    peaks: np.ndarray
