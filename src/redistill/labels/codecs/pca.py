"""Logits coded by their principal components.

At a high temperature the loss is close to a squared error on centred logits, so the tail that top-k drops is most of
the signal. A basis fitted once catches it in few numbers, and each number gets as many bits as it deserves.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from redistill.labels.bits import pack_bits, unpack_bits
from redistill.labels.codecs.base import Codec, from_half_bits, half_bits, largest

# The squared error of the best quantiser of a unit Gaussian, with 0 to 8 bits.
_ERRORS = np.array([1, 0.3634, 0.1175, 0.03454, 0.009497, 0.002505, 0.00064, 0.00016, 0.00004])
_SAMPLES_A_LEVEL = 32


@dataclass(frozen=True, eq=False)
class Pca(Codec):
    name = "pca"
    exact: int
    """How many of a view's largest logits are kept beside the components."""
    mean: np.ndarray
    """float32 [columns]"""
    basis: np.ndarray
    """float16 [components, columns]"""
    widths: np.ndarray
    """uint8 [components]: the bits of each."""
    levels: np.ndarray
    """float32: the 2 ** width values that each component can take, one component after another."""

    @cached_property
    def _fields(self) -> np.ndarray:
        return np.concatenate([self.widths, _exact_widths(self.columns, self.exact)])

    @cached_property
    def _first_level(self) -> np.ndarray:
        counts = 1 << self.widths.astype(np.int64)
        return np.cumsum(counts) - counts

    @cached_property
    def _basis(self) -> torch.Tensor:
        return torch.from_numpy(self.basis).float()

    @property
    def bits(self) -> int:
        return int(self._fields.sum())

    def encode(self, logits: np.ndarray) -> bytes:
        rest, top, peaks = _without_peaks(logits, self.exact)
        values = (self._basis @ torch.from_numpy(rest - self.mean).T).numpy()
        codes = map(_nearest, np.split(self.levels, self._first_level[1:]), values)
        return pack_bits(np.column_stack([*codes, top, half_bits(peaks)]), self._fields)

    def decode(self, data: bytes, rows: int) -> np.ndarray:
        table, count = unpack_bits(data, rows, self._fields), len(self.widths)
        values = torch.from_numpy(self.levels.take(table[:, :count] + self._first_level))
        logits = torch.addmm(torch.from_numpy(self.mean), values, self._basis).numpy()
        if self.exact:
            top, peaks = np.split(table[:, count:], 2, axis=1)
            np.put_along_axis(logits, top, from_half_bits(peaks), axis=1)
        return logits


def _exact_widths(columns: int, exact: int) -> np.ndarray:
    return np.repeat([(columns - 1).bit_length(), 16], exact)


def _without_peaks(logits: np.ndarray, exact: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centred rows with their `exact` largest cut down to the next, so that no component is spent on those."""
    top = largest(logits, min(exact + 1, logits.shape[1]))
    peaks = np.take_along_axis(logits, top, axis=1)
    rest = np.minimum(logits, peaks[:, -1:])
    centre = rest.mean(axis=1, keepdims=True)
    return rest - centre, top[:, :exact], peaks[:, :exact] - centre


def _nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def fit_pca(sample: np.ndarray, exact: int, bits: float, total_bytes: float, views: int) -> Pca | None:
    """The codec of at most `bits` a view, and `total_bytes` for `views` and its own arrays.

    None if none is that small.
    """
    columns, rest = sample.shape[1], _without_peaks(sample, exact)[0]
    mean = rest.mean(axis=0)
    centred = torch.from_numpy(rest - mean).double()
    variances, vectors = (part.flip(-1).numpy() for part in torch.linalg.eigh(centred.T @ centred / len(sample)))

    # Each further bit goes to the component where it removes the most error, for as long as the budget lasts.
    gains = variances.clip(min=0)[: max(1, columns - 1), None] * -np.diff(_ERRORS)
    component, width = np.divmod(np.argsort(-gains, axis=None, kind="stable"), gains.shape[1])
    spent_bits = _exact_widths(columns, exact).sum() + np.arange(1, len(width) + 1)
    array_bytes = 4 * columns + np.cumsum(np.where(width == 0, 2 * columns + 9, 4 << width))
    affordable = (spent_bits <= bits) & (spent_bits * views / 8 + array_bytes <= total_bytes)
    if not affordable.any():
        return None
    widths = np.bincount(component[affordable])
    basis = np.ascontiguousarray(vectors.T[: len(widths)], np.float16)
    values = (torch.from_numpy(basis).double() @ centred.T).numpy()
    levels = np.concatenate([_levels(*pair) for pair in zip(values, widths.tolist(), strict=True)])
    return Pca(columns, exact, mean, basis, widths.astype(np.uint8), levels.astype(np.float32))


def _levels(values: np.ndarray, width: int) -> np.ndarray:
    """A Gaussian's best spacing, refined by Lloyd's algorithm where the sample is large enough to trust."""
    count = 1 << width
    levels = values.std() * np.sqrt(3) * torch.special.ndtri((torch.arange(count).double() + 0.5) / count).numpy()
    for _ in range(12 if len(values) >= _SAMPLES_A_LEVEL * count else 0):
        cells = _nearest(levels, values)
        members = np.bincount(cells, minlength=count)
        levels = np.where(members, np.bincount(cells, values, count) / members.clip(min=1), levels)
    return levels
