"""Logits coded by how they differ from what the view's images predict.

`Predictor` does the predicting, and `TrellisPca` codes what is left. This file fits the two to one budget.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from redistill.labels.bits import pack_bits, unpack_bits
from redistill.labels.codecs.base import Budget, Codec, Fitted, Labelled, Sample, Size, first_views, signal_lost, spread
from redistill.labels.codecs.pca import MANY_CLASSES, TRIAL_VIEWS, Pca, Room, exact_choices, fit_levels
from redistill.labels.codecs.predictor import STEPS, Predictor, TableFit, table_size
from redistill.labels.codecs.trellis import TrellisPca
from redistill.labels.plan import Plan

TABLE_EPOCHS = 16
"""The table is fitted to so many epochs."""

_GAIN_BITS = 3
_KEPT_VIEWS = 16384  # To fit the residual's components. With many classes, only the usual number fit in memory.
_BYTES_PER_ZERO = 0.002  # Twice what zlib takes.
_HEADER_BYTES = 640  # The names of its further arrays, in the codec's file.


@dataclass(frozen=True, eq=False)
class Predicted(Codec):
    name = "predicted"
    predictor: Predictor
    residual: TrellisPca
    error: float = 0.0
    """See `usual_error`."""

    @classmethod
    def least(cls, budget: Budget) -> Size:
        residual = TrellisPca.least(budget)
        predictor = _predictor_size(budget, table_size(budget.shape, _BYTES_PER_ZERO), gains=0)
        return Size(residual.view_bits, residual.once_bytes + predictor.once_bytes, predictor.table_bytes)

    @classmethod
    def most(cls, budget: Budget) -> Size:
        predictor = _predictor_size(budget, table_size(budget.shape, 1), gains=0)
        return predictor._replace(view_bits=_view_bits(budget))

    @classmethod
    def fit(cls, budget: Budget, sample: Sample) -> Fitted:
        shape = budget.shape
        batches = ((plan, _centred(logits)) for plan, logits in sample.batches)
        counts = _batch_counts(budget, sample)
        kept_views = _KEPT_VIEWS if shape.classes <= MANY_CLASSES else sample.usual_views * 4 // 5
        first = list(islice(batches, min(counts.table, sample.batches_for(kept_views))))
        fit = TableFit(shape.images, shape.image_size, np.concatenate([logits for _, logits in first]))
        for plan, logits in chain(first, islice(batches, counts.table - len(first))):
            fit.add(plan, logits)
        codec = _Search(budget, fit, first).best(list(islice(batches, counts.choosing)) or first[::-1])

        held_out = list(islice(batches, counts.held_out))
        true, decoded = _round_trips(codec, held_out or list(first_views(first, TRIAL_VIEWS)))
        lost = round(signal_lost(true, decoded, budget.settings.tuning_temperature), 6)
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

    def best(self, judged_on: Sequence[Labelled]) -> Predicted:
        """Starts from the smallest setting, and finds the best value of one part after another."""
        budget = self._budget
        few_classes = budget.shape.classes <= MANY_CLASSES
        trial = list(first_views(self._batches, 4 * TRIAL_VIEWS if few_classes else TRIAL_VIEWS))
        scored = list(first_views(judged_on, TRIAL_VIEWS if few_classes else TRIAL_VIEWS // 4))

        @cache
        def tried(setting: _Setting) -> tuple[float, Predicted | None]:
            codec = self._fitted(setting, trial, guide if setting.gains else None)
            if codec is None:
                return np.inf, None
            return signal_lost(*_round_trips(codec, scored), budget.settings.tuning_temperature), codec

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
        predictor = Predictor(budget.shape.image_size, self._centre, table, None)
        if setting.gains and guide is not None:
            gains = np.hstack([predictor.best_gains(*batch, guide) for batch in batches])[: setting.gains]
            predictor = replace(predictor, gains=np.array([fit_levels(g, _GAIN_BITS) for g in gains], np.float32))
        residuals = np.concatenate([predictor.split(*batch, setting.exact, guide).residual for batch in batches])
        residual = TrellisPca.fitted_to(residuals, setting.exact, room, find_all=False)
        return None if residual is None else Predicted(budget.shape.classes, predictor, residual)


def _view_bits(budget: Budget) -> float:
    """With no budget, an eightieth of fp16: half of what `Pca` takes."""
    return budget.bits_or(max(64, 0.2 * budget.shape.classes, Pca.least(budget).view_bits))


def _predictor_size(budget: Budget, table: Size, gains: int) -> Size:
    once = _HEADER_BYTES + 4 * budget.shape.classes + table.once_bytes + gains * (4 << _GAIN_BITS)
    return Size(gains * _GAIN_BITS, once, table.table_bytes)


class _Counts(NamedTuple):
    """How many batches serve each purpose, in the order that they are drawn."""

    table: int
    choosing: int
    """Settings are judged on these. There are none if the table has seen nearly all that the store will hold."""
    held_out: int


def _batch_counts(budget: Budget, sample: Sample) -> _Counts:
    stored = budget.shape.epochs * budget.shape.epoch_batches
    least = sample.batches_for(sample.usual_views * 4 // 5)
    table = max(least, TABLE_EPOCHS * budget.shape.epoch_batches)
    choosing = sample.batches_for(sample.usual_views // 10)
    held_out = sample.batches_for(sample.usual_views // 5)
    if sample.finite and stored < table + choosing + held_out:
        held_out = min(held_out, stored // 5)
        return _Counts(stored - held_out, 0, held_out)
    # Only `max_mb` lets a codec depend on the epochs: without it, a store can be extended.
    if budget.settings.max_mb is not None and stored <= table:
        return _Counts(max(least, stored), 0, held_out)
    return _Counts(table, choosing, held_out)


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=1, keepdims=True)


def _round_trips(codec: Codec, batches: Sequence[Labelled]) -> tuple[np.ndarray, np.ndarray]:
    """The true logits and the decoded ones."""
    true = np.concatenate([logits for _, logits in batches])
    return true, np.concatenate([codec.round_trip(*batch) for batch in batches])
