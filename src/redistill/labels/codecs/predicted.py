"""Logits coded by how they differ from what the view's images predict.

The plan says which two images a view shows, and how much of each. With a vector m for each image,

    logits ≈ centre + (share + g₁ / ‖m[own]‖) · m[own] + (1 − share + g₂ / ‖m[partner]‖) · m[partner] + residual

A crop may show much of an image's subject or miss it, so a view can store the gains g. `Pca` codes the residual.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from redistill.labels.bits import pack_bits, unpack_bits
from redistill.labels.codecs.base import Codec, Fitted, largest, signal_lost, spread
from redistill.labels.codecs.budget import Budget, Size
from redistill.labels.codecs.components import fit_levels, nearest
from redistill.labels.codecs.pca import MANY_COLUMNS, TRIAL_ROWS, Pca, Room, exact_choices, fit_pca
from redistill.labels.codecs.sample import Labelled, Sample
from redistill.labels.codecs.table import STEPS, Table, TableFit, partner_rows, table_size
from redistill.labels.plan import Plan

TABLE_EPOCHS = 16
"""The table is fitted to so many epochs."""

_GAIN_BITS = 3
_MOST_KEPT_LOGITS = 1 << 24  # Views are kept to fit the residual's components, beyond the usual number, up to this.
_BYTES_A_ZERO = 0.002  # Twice what zlib takes.
_HEADER_BYTES = 640  # The names of its further arrays, in the codec's file.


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
        vectors = self.table.vectors(plan.indices)
        weights = np.array([[share], [1 - share]], np.float32).repeat(len(plan), axis=1)
        if self.gains is not None:
            lengths = _lengths(vectors).numpy()
            gains = np.take_along_axis(self.gains, codes.T, axis=1)
            weights[: len(gains)] += gains / np.stack([lengths, lengths[partners]])[: len(gains)]
        own_weights, partner_weights = torch.from_numpy(weights)[:, :, None]
        prediction = vectors.index_select(0, torch.from_numpy(partners))
        torch.addcmul(torch.from_numpy(self.centre), prediction, partner_weights, out=prediction)
        return prediction.addcmul_(vectors, own_weights)

    def best_gains(self, plan: Plan, logits: np.ndarray, coder: Pca) -> np.ndarray:
        """float32 [2, rows]: g₁, then g₂, by least squares on the part of the residual that `coder` cannot mend."""
        no_codes = np.zeros((len(plan), 0), np.int64)
        left = torch.from_numpy(logits) - replace(self, gains=None).predict(plan, no_codes)
        vectors = self.table.vectors(plan.indices)
        directions = vectors / _lengths(vectors)[:, None]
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


@dataclass(frozen=True, eq=False)
class Predicted(Codec):
    name = "predicted"
    predictor: Predictor
    residual: Pca
    error: float = 0.0
    """See `usual_error`."""

    @classmethod
    def least(cls, budget: Budget) -> Size:
        residual = Pca.least(budget)
        predictor = _predictor_size(budget, table_size(budget.shape, _BYTES_A_ZERO), gains=0)
        return Size(residual.view_bits, residual.once_bytes + predictor.once_bytes, predictor.table_bytes)

    @classmethod
    def most(cls, budget: Budget) -> Size:
        predictor = _predictor_size(budget, table_size(budget.shape, 1), gains=0)
        return predictor._replace(view_bits=_view_bits(budget))

    @classmethod
    def fit(cls, budget: Budget, sample: Sample) -> Fitted:
        shape = budget.shape
        batches = ((plan, _centred(logits)) for plan, logits in sample.batches)
        table_batches, held_out_batches = _batch_counts(budget, sample)
        usual_views = sample.usual_views * 4 // 5
        kept_views = max(usual_views, _MOST_KEPT_LOGITS // shape.columns)
        first = list(islice(batches, min(table_batches, sample.batches_for(kept_views))))
        fit = TableFit(shape.images, shape.side, np.concatenate([logits for _, logits in first]))
        for plan, logits in first:
            fit.add(plan, logits)
        for plan, logits in islice(batches, table_batches - len(first)):
            fit.add(plan, logits)
        codec = _Search(budget, fit, first).best()

        held_out = list(islice(batches, held_out_batches))
        true, decoded = _round_trips(codec, held_out or list(_first_views(first, TRIAL_ROWS)))
        lost = round(signal_lost(true, decoded, budget.settings.temperature), 6)
        return Fitted(replace(codec, error=spread(true - decoded)), lost if held_out else None)

    @cached_property
    def _fields(self) -> np.ndarray:
        return np.concatenate([self.predictor.fields, self.residual.fields])

    @property
    def bits(self) -> int:
        return int(self._fields.sum())

    def encode(self, plan: Plan, logits: np.ndarray) -> bytes:
        parts = self.predictor.split(plan, _centred(logits), self.residual.exact, self.residual)
        residual_codes = self.residual.codes(parts.residual, parts.top, parts.peaks)
        return pack_bits(np.hstack([parts.gain_codes, residual_codes]), self._fields)

    def decode(self, plan: Plan, data: bytes) -> np.ndarray:
        codes = unpack_bits(data, len(plan), self._fields)
        gains = len(self.predictor.fields)
        return self.residual.logits(codes[:, gains:], self.predictor.predict(plan, codes[:, :gains]))

    def usual_error(self) -> float:
        return self.error


class _Setting(NamedTuple):
    step: float
    gains: int
    exact: int


class _Search:
    """Shares the budget among the table, the gains, the exact logits and the residual's components."""

    def __init__(self, budget: Budget, fit: TableFit, batches: Sequence[Labelled]) -> None:
        self._budget, self._batches = budget, batches
        self._centre = fit.centre
        self._tables = fit.tables()

    def best(self) -> Predicted:
        """Starts from the smallest setting, and finds the best value of one part after another."""
        budget = self._budget
        few_columns = budget.shape.columns <= MANY_COLUMNS
        trial = list(_first_views(self._batches, 4 * TRIAL_ROWS if few_columns else TRIAL_ROWS))
        scored = list(_first_views(self._batches[::-1], TRIAL_ROWS if few_columns else TRIAL_ROWS // 4))

        @cache
        def tried(setting: _Setting) -> tuple[float, Predicted | None]:
            codec = self._fitted(setting, trial, guide if setting.gains else None)
            if codec is None:
                return np.inf, None
            return signal_lost(*_round_trips(codec, scored), budget.settings.temperature), codec

        def best_of(settings: Iterator[_Setting]) -> tuple[_Setting, Predicted]:
            setting = min(settings, key=lambda setting: tried(setting)[0])
            codec = tried(setting)[1]
            assert codec is not None, "the smallest setting fits any budget that was not refused"
            return setting, codec

        mixed = any(plan.partners is not None for plan, _ in self._batches)
        best, codec = best_of(_Setting(step, gains=0, exact=exact_choices(budget)[0]) for step in STEPS)
        guide = codec.residual
        best, codec = best_of(best._replace(gains=gains) for gains in (0, 2 if mixed else 1))
        best, codec = best_of(best._replace(exact=exact) for exact in exact_choices(budget))
        if len(trial) == len(self._batches):
            return codec
        return self._fitted(best, self._batches, codec.residual) or codec

    def _fitted(self, setting: _Setting, batches: Sequence[Labelled], guide: Pca | None) -> Predicted | None:
        """The gains and the residual's coder depend on each other, so an earlier coder is the gains' `guide`."""
        budget, table = self._budget, self._tables[setting.step]
        size = _predictor_size(budget, table.size, setting.gains)
        view_bits = min(_view_bits(budget) - size.view_bits, budget.view_bits - budget.bits_of(size))
        room = Room(view_bits, budget.total_bytes - budget.bytes_of(size), budget.shape.views)
        predictor = Predictor(budget.shape.side, self._centre, table, None)
        if setting.gains and guide is not None:
            gains = np.hstack([predictor.best_gains(*batch, guide) for batch in batches])[: setting.gains]
            predictor = replace(predictor, gains=np.array([fit_levels(g, _GAIN_BITS) for g in gains], np.float32))
        residuals = np.concatenate([predictor.split(*batch, setting.exact, guide).residual for batch in batches])
        residual = fit_pca(residuals, setting.exact, room, find_all=False)
        return None if residual is None else Predicted(budget.shape.columns, predictor, residual)


def _view_bits(budget: Budget) -> float:
    """With no budget, an eightieth of fp16: half of what `Pca` takes."""
    return budget.bits_or(max(64, 0.2 * budget.shape.columns, Pca.least(budget).view_bits))


def _predictor_size(budget: Budget, table: Size, gains: int) -> Size:
    once = _HEADER_BYTES + 4 * budget.shape.columns + table.once_bytes + gains * (4 << _GAIN_BITS)
    return Size(gains * _GAIN_BITS, once, table.table_bytes)


def _batch_counts(budget: Budget, sample: Sample) -> tuple[int, int]:
    """How many batches the table is fitted to, and how many after those the loss is measured on."""
    shape = budget.shape
    # A store without `max_mb` can be extended, so its codec must not depend on its epochs.
    epochs = TABLE_EPOCHS if budget.settings.max_mb is None else min(TABLE_EPOCHS, shape.epochs)
    table = max(epochs * shape.epoch_batches, sample.batches_for(sample.usual_views * 4 // 5))
    held_out = sample.batches_for(sample.usual_views // 5)
    if sample.finite:
        stored = shape.epochs * shape.epoch_batches
        held_out = min(held_out, stored // 5)
        table = min(table, stored - held_out)
    return table, held_out


def _lengths(vectors: torch.Tensor) -> torch.Tensor:
    lengths: torch.Tensor = torch.linalg.vector_norm(vectors, dim=1)
    return lengths.clamp_(min=1e-6)


def _centred(logits: np.ndarray) -> np.ndarray:
    centred: np.ndarray = logits - logits.mean(axis=1, keepdims=True)
    return centred


def _first_views(batches: Sequence[Labelled], views: int) -> Iterator[Labelled]:
    for batch in batches:
        yield batch
        views -= len(batch[0])
        if views <= 0:
            return


def _round_trips(codec: Codec, batches: Sequence[Labelled]) -> tuple[np.ndarray, np.ndarray]:
    """The true logits and the decoded ones."""
    true = np.concatenate([logits for _, logits in batches])
    return true, np.concatenate([codec.round_trip(*batch) for batch in batches])
