"""Logits coded by their principal components.

At a high temperature the loss is close to a squared error on centred logits, so the tail that top-k drops is most of
the signal. A basis fitted once catches it in few numbers, and each number gets as many bits as it deserves.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch

from redistill.labels.bits import pack_bits, unpack_bits
from redistill.labels.codecs.base import Budget, Fitted, LogitCodec, Sample, Size, from_half_bits, half_bits, largest

_SAMPLES_PER_LEVEL = 32
_SPARE_DIRECTIONS = 16
_EXACT_CHOICES = (0, 1, 2, 3, 5)
MANY_CLASSES = 4096
"""Beyond this, only the leading components are found, and settings are tried on a part of the sample."""
TRIAL_VIEWS = 1024
_MOST_LEADING = 1024  # A sample of 4,096 views says little about any further ones.


class Components(NamedTuple):
    """Principal components, by falling variance."""

    variances: np.ndarray
    """[components]"""
    directions: np.ndarray
    """[components, classes], orthonormal."""


def all_components(centred: torch.Tensor) -> Components:
    """`centred`: [views, classes]. Time is cubic in the classes, and memory quadratic."""
    variances, vectors = torch.linalg.eigh(centred.T @ centred / len(centred))
    return Components(variances.flip(-1).numpy(), vectors.flip(-1).numpy().T)


def leading_components(centred: torch.Tensor, count: int) -> Components:
    """The first `count`, by randomised subspace iteration (Halko et al., 2011), which is linear in the classes."""
    views, classes = centred.shape
    searched = min(count + _SPARE_DIRECTIONS, views, classes)
    # torch.svd_lowrank would draw from the global generator, and would factorise at the full width of the classes.
    blends = torch.randn(views, searched, generator=torch.Generator().manual_seed(0), dtype=centred.dtype)
    blends = torch.linalg.qr(centred @ (centred.T @ blends)).Q
    space = torch.linalg.qr(centred.T @ blends).Q
    variances, turns = all_components((centred @ space).double())
    return Components(variances[:count], (torch.from_numpy(turns[:count]).to(space.dtype) @ space.T).numpy())


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value's place among the rising `levels`."""
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def fit_levels(values: np.ndarray, width: int) -> np.ndarray:
    """2 ** `width` levels: a Gaussian's best spacing, refined by Lloyd's algorithm if there are enough values."""
    count = 1 << width
    quantiles = torch.special.ndtri((torch.arange(count).double() + 0.5) / count).numpy()
    levels: np.ndarray = values.std() * np.sqrt(3) * quantiles
    if len(values) < _SAMPLES_PER_LEVEL * count:
        return levels
    for _ in range(12):
        cells = nearest(levels, values)
        members = np.bincount(cells, minlength=count)
        levels = np.where(members, np.bincount(cells, values, count) / members.clip(min=1), levels)
    return levels


@dataclass(frozen=True)
class Room:
    """The limits on one `Pca`."""

    view_bits: float
    total_bytes: float
    """For all `views`, and its own arrays."""
    views: int


@dataclass(frozen=True, eq=False)
class Pca(LogitCodec):
    name = "pca"
    errors: ClassVar[np.ndarray] = np.array([1, 0.3634, 0.1175, 0.03454, 0.009497, 0.002505, 0.00064, 0.00016, 0.00004])
    """The squared error that its quantiser leaves of a unit Gaussian, with 0 to 8 bits."""
    levels_per_code: ClassVar[int] = 1

    exact: int
    """How many of a view's largest logits are kept beside the components."""
    mean: np.ndarray
    """float32 [classes]"""
    basis: np.ndarray
    """float16 [components, classes]"""
    widths: np.ndarray
    """uint8 [components]: the bits of each."""
    levels: np.ndarray
    """float32: the values that each component can take, one component after another."""

    @classmethod
    def least(cls, budget: Budget) -> Size:
        classes = budget.shape.classes
        bits = 1 + int(peak_widths(classes, exact_choices(budget)[0]).sum())
        return Size(bits, once_bytes=4 * classes + cls._component_bytes(classes))

    @classmethod
    def most(cls, budget: Budget) -> Size:
        fortieth_of_fp16 = 0.4 * budget.shape.classes
        return Size(budget.bits_or(max(64, fortieth_of_fp16, cls.least(budget).view_bits)))

    @classmethod
    def fit(cls, budget: Budget, sample: Sample) -> Fitted:
        fitting, held_out = sample.split_logits()
        room = Room(cls.most(budget).view_bits, budget.total_bytes, budget.shape.views)
        few_classes = budget.shape.classes <= MANY_CLASSES

        def candidate(logits: np.ndarray, exact: int) -> Pca | None:
            return cls.fitted_to(_without_peaks(logits, exact)[0], exact, room, find_all=few_classes)

        trial = fitting if few_classes else fitting[-TRIAL_VIEWS:]
        scored = fitting[: TRIAL_VIEWS if few_classes else TRIAL_VIEWS // 4]
        candidates = filter(None, (candidate(trial, exact) for exact in exact_choices(budget)))
        best = min(candidates, key=lambda codec: codec.lost(scored, budget.settings.tuning_temperature))
        if len(trial) < len(fitting):
            best = candidate(fitting, best.exact) or best
        return best.measured(held_out, budget)

    @classmethod
    def fitted_to(cls, rest: np.ndarray, exact: int, room: Room, find_all: bool) -> Self | None:
        """A codec for logits like `rest`, plus `exact` peaks. None if none fits. Modifies `rest` in place."""
        classes = rest.shape[1]
        peak_bits = int(peak_widths(classes, exact).sum())
        mean = rest.mean(axis=0)
        rest -= mean
        centred = torch.from_numpy(rest)
        if find_all:
            centred = centred.double()
            components = all_components(centred)
        else:  # A component takes at least a bit of each view, and its direction.
            by_bytes = room.total_bytes / (cls._component_bytes(classes) + room.views / 8)
            usable = min(room.view_bits - peak_bits, by_bytes, _MOST_LEADING)
            components = leading_components(centred, int(max(1, usable)))
        widths = cls._share_out_bits(components, peak_bits, room)
        if not len(widths):
            return None
        basis = np.ascontiguousarray(components.directions[: len(widths)], np.float16)
        levels = cls.fit_all_levels((torch.from_numpy(basis).to(centred.dtype) @ centred.T).numpy(), widths)
        return cls(classes, exact, mean, basis, widths.astype(np.uint8), levels.astype(np.float32))

    @classmethod
    def _component_bytes(cls, classes: int) -> int:
        """The bytes of one component: its direction, its width and the levels of its first bit."""
        return 2 * classes + 1 + 8 * cls.levels_per_code

    @classmethod
    def _share_out_bits(cls, components: Components, peak_bits: int, room: Room) -> np.ndarray:
        """Each further bit goes to the component where it removes the most error, for as long as the room lasts."""
        classes = components.directions.shape[1]
        variances = components.variances.clip(min=0)[: max(1, classes - 1)]  # Centred logits span one fewer.
        gains = variances[:, None] * -np.diff(cls.errors)
        component, width = np.divmod(np.argsort(-gains, axis=None, kind="stable"), gains.shape[1])
        spent_bits = peak_bits + np.arange(1, len(width) + 1)
        further_bytes = np.where(width == 0, cls._component_bytes(classes), (4 << width) * cls.levels_per_code)
        array_bytes = 4 * classes + np.cumsum(further_bytes)
        affordable = (spent_bits <= room.view_bits) & (spent_bits * room.views / 8 + array_bytes <= room.total_bytes)
        return np.bincount(component[affordable])

    @classmethod
    def fit_all_levels(cls, values: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """`values`: [components, views]."""
        return np.concatenate([fit_levels(*pair) for pair in zip(values, widths.tolist(), strict=True)])

    def quantise(self, values: np.ndarray) -> np.ndarray:
        """int64 [views, components] codes, for [components, views] values."""
        return np.column_stack(list(map(nearest, np.split(self.levels, self.first_level[1:]), values)))

    def places(self, codes: np.ndarray) -> np.ndarray:
        """Each code's place among its component's levels."""
        return codes

    @cached_property
    def fields(self) -> np.ndarray:
        """The bits of each number of a view: the components, the peaks' classes, the peaks' values."""
        return np.concatenate([self.widths, peak_widths(self.columns, self.exact)])

    @cached_property
    def first_level(self) -> np.ndarray:
        return first_levels(self.widths, self.levels_per_code)

    @cached_property
    def _basis(self) -> torch.Tensor:
        return torch.from_numpy(self.basis).float()

    @property
    def bits(self) -> int:
        return int(self.fields.sum())

    def encode_logits(self, logits: np.ndarray) -> bytes:
        return pack_bits(self.codes(*_without_peaks(logits, self.exact)), self.fields)

    def decode_logits(self, data: bytes, views: int) -> np.ndarray:
        return self.logits(unpack_bits(data, views, self.fields))

    def codes(self, rest: np.ndarray, top: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        """int64 [views, fields], for [views, classes] to approximate, and the [views, exact] peaks to put over it."""
        values = (self._basis @ torch.from_numpy(rest - self.mean).T).numpy()
        return np.hstack([self.quantise(values), top, half_bits(peaks)])

    def logits(self, codes: np.ndarray, prediction: torch.Tensor | None = None) -> np.ndarray:
        """The inverse of `codes`. The components are added to `prediction`, in place, if there is one."""
        count = len(self.widths)
        values = torch.from_numpy(self.levels.take(self.places(codes[:, :count]) + self.first_level))
        if prediction is None:
            logits = torch.addmm(torch.from_numpy(self.mean), values, self._basis).numpy()
        else:
            logits = prediction.add_(torch.from_numpy(self.mean)).addmm_(values, self._basis).numpy()
        if self.exact:
            top, peaks = np.split(codes[:, count:], 2, axis=1)
            np.put_along_axis(logits, top, from_half_bits(peaks), axis=1)
        return logits

    def unreached(self, vectors: torch.Tensor) -> torch.Tensor:
        """[views, classes], with each component shrunk to the share of its variance that coding would leave."""
        removed = torch.from_numpy(1 - self.errors[self.widths]).float()
        return vectors - (vectors @ self._basis.T * removed) @ self._basis


def exact_choices(budget: Budget) -> list[int]:
    stated = budget.settings.exact_logits
    counts = _EXACT_CHOICES if stated == "auto" else [stated]
    return sorted({min(count, budget.shape.classes - 1) for count in counts})


def peak_widths(classes: int, exact: int) -> np.ndarray:
    return np.repeat([(classes - 1).bit_length(), 16], exact)


def first_levels(widths: np.ndarray, levels_per_code: int) -> np.ndarray:
    """Where each component's levels begin."""
    counts = levels_per_code << widths.astype(np.int64)
    return np.cumsum(counts) - counts


def _without_peaks(logits: np.ndarray, exact: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centred logits with each view's `exact` largest cut down to the next, so that no component is spent on those."""
    top = largest(logits, min(exact + 1, logits.shape[1]))
    peaks = np.take_along_axis(logits, top, axis=1)
    rest = np.minimum(logits, peaks[:, -1:])
    centre = rest.mean(axis=1, keepdims=True)
    rest -= centre
    return rest, top[:, :exact], peaks[:, :exact] - centre
