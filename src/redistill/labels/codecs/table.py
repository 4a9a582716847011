"""A small vector for each image, from which the logits of its views can be predicted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from redistill.labels.bits import pack_bits
from redistill.labels.codecs.components import fit_levels, leading_components, nearest
from redistill.labels.plan import Plan

WIDTHS = (1, 2, 4, 8)
"""The bits that an entry may take. Each divides a byte, so that one look-up decodes a whole byte."""

_MOST_PLAIN_COLUMNS = 1024
_SPAN = 256  # With more columns, a vector holds this many principal components instead.
_RIDGE = 0.5  # About the variance that a crop adds, over the variance between images.
_ITERATIONS = 16
_ROWS_AT_ONCE = 1024
_ENTRIES_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class Table:
    """An image's vector is its scale times its pattern."""

    entries: int
    """In one pattern."""
    codes: np.ndarray
    """uint8 [images, bytes]: the level of each entry, as packed bits."""
    levels: np.ndarray
    """float32 [2 ** width]"""
    scales: np.ndarray
    """float16 [images]"""
    span: np.ndarray | None
    """float16 [entries, columns]: what each entry adds to the logits. None where the entries are the columns."""

    @cached_property
    def _byte_values(self) -> np.ndarray:
        """float32 [256, entries in a byte]"""
        width = (len(self.levels) - 1).bit_length()
        values: np.ndarray = self.levels[(np.arange(256)[:, None] >> np.arange(0, 8, width)) % len(self.levels)]
        return values

    @cached_property
    def _span(self) -> torch.Tensor:
        return torch.from_numpy(self.span).float()

    def patterns(self, images: np.ndarray) -> torch.Tensor:
        """float32 [len(images), columns]"""
        values = self._byte_values.take(self.codes[images], axis=0).reshape(len(images), -1)
        patterns = torch.from_numpy(values[:, : self.entries])
        return patterns if self.span is None else patterns @ self._span


def image_bytes(columns: int, width: int) -> int:
    entries = columns if columns <= _MOST_PLAIN_COLUMNS else _SPAN
    return -(-entries * width // 8) + 2


def once_bytes(columns: int, width: int) -> int:
    span = 0 if columns <= _MOST_PLAIN_COLUMNS else 2 * _SPAN * columns
    return span + (4 << width)


def partner_rows(plan: Plan) -> np.ndarray:
    """Without a mix, each row is its own partner."""
    return np.arange(len(plan)) if plan.partners is None else plan.partners


class TableFit:
    """Ridge regression for the vectors m in: logits ≈ centre + share · m[image] + (1 − share) · m[partner].

    It keeps only the normal equations, so the logits of many epochs need not fit in memory.
    """

    def __init__(self, images: int, side: int, first_logits: np.ndarray) -> None:
        """`first_logits`: float32 [views, columns], each row of mean 0. Modifies them in place."""
        self._side = side
        self.centre = first_logits.mean(axis=0)
        self._whitening: torch.Tensor | None = None
        self._span: np.ndarray | None = None
        entries = first_logits.shape[1]
        if entries > _MOST_PLAIN_COLUMNS:
            first_logits -= self.centre
            variances, directions = leading_components(torch.from_numpy(first_logits), _SPAN)
            deviations = np.sqrt(variances.clip(min=1e-6), dtype=np.float32)[:, None]
            self._whitening = torch.from_numpy(directions / deviations).T
            self._span = np.ascontiguousarray(directions * deviations, np.float16)
            entries = len(directions)
        self._sums = torch.zeros(images, entries)
        self._pairs: list[torch.Tensor] = []
        self._shares: list[torch.Tensor] = []

    def add(self, plan: Plan, logits: np.ndarray) -> None:
        """`logits`: each row of mean 0."""
        values = torch.from_numpy(logits - self.centre)
        if self._whitening is not None:
            values = values @ self._whitening
        pair = torch.from_numpy(np.stack([plan.indices, plan.indices[partner_rows(plan)]]))
        share = plan.own_share(self._side)
        self._sums.index_add_(0, pair[0], values, alpha=share)
        self._sums.index_add_(0, pair[1], values, alpha=1 - share)
        self._pairs.append(pair)
        self._shares.append(torch.full((len(plan),), share))

    def tables(self, widths: list[int]) -> dict[int, Table]:
        """The solution, quantised to each of `widths`. It ends the fit."""
        vectors = self._solve().numpy()
        scales = np.sqrt(np.einsum("ij,ij->i", vectors, vectors) / vectors.shape[1]).astype(np.float16)
        vectors /= scales.astype(np.float32).clip(min=1e-6)[:, None]
        return {width: self._quantised(vectors, scales, width) for width in widths}

    def _solve(self) -> torch.Tensor:
        pairs, own = torch.cat(self._pairs, dim=1), torch.cat(self._shares)
        other = 1 - own
        images = len(self._sums)
        diagonal = torch.full((images,), _RIDGE).index_add_(0, pairs[0], own**2).index_add_(0, pairs[1], other**2)
        places = torch.cat([pairs, pairs.flip(0), torch.arange(images).expand(2, -1)], dim=1)
        products = torch.cat([own * other, own * other, diagonal])
        gram = torch.sparse_coo_tensor(places, products, (images, images), check_invariants=True).coalesce()
        # No entry of the matrix is negative, so steps divided by its rows' sums always converge.
        row_sums = gram @ torch.ones(images, 1)
        for part in self._sums.split(_ENTRIES_AT_ONCE, dim=1):
            solution = part / row_sums
            for _ in range(_ITERATIONS):
                solution += (part - gram @ solution) / row_sums
            part.copy_(solution)
        return self._sums

    def _quantised(self, patterns: np.ndarray, scales: np.ndarray, width: int) -> Table:
        images, entries = patterns.shape
        some = patterns[:: -(-images // _ROWS_AT_ONCE)]
        levels = fit_levels(some.ravel(), width).astype(np.float32)
        filling = -entries % (8 // width)
        rows = []
        for start in range(0, images, _ROWS_AT_ONCE):
            cells = np.pad(nearest(levels, patterns[start : start + _ROWS_AT_ONCE]), ((0, 0), (0, filling)))
            packed = pack_bits(cells, np.full(entries + filling, width))
            rows.append(np.frombuffer(packed, np.uint8).reshape(len(cells), -1))
        return Table(entries, np.concatenate(rows), levels, scales, self._span)
