"""What a view's images say about its logits.

The plan says which two images a view shows, and how much of each. With a vector m for each image,

    logits ≈ centre + (share + g₁ / ‖m[own]‖) · m[own] + (1 − share + g₂ / ‖m[partner]‖) · m[partner] + residual

A crop may show much of an image's subject or miss it, so a view can store the gains g.
"""

import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from redistill.labels.codecs.base import Shape, Size, largest
from redistill.labels.codecs.pca import Pca, leading_components, nearest
from redistill.labels.plan import Plan

STEPS = (math.inf, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
"""The steps that entries may be rounded to, over their root mean square. The first leaves a table of zeros."""

_MOST_PLAIN_CLASSES = 1024
_SPAN = 256  # With more classes, a vector holds this many principal components instead.
_RIDGE = 0.5  # About the variance that a crop adds, over the variance between images.
_ITERATIONS = 16
_ENTRIES_AT_ONCE = 128
_IMAGES_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Table:
    """A small vector for each image, from which the logits of its views can be predicted."""

    deflated: np.ndarray
    """uint8: the zlib stream of int8 [images, entries]. Most entries are small, so this halves them."""
    steps: np.ndarray
    """float32 [entries]: the unit of each."""
    span: np.ndarray | None
    """float16 [entries, classes]: the direction of each entry. None where the entries are the classes."""

    @cached_property
    def _codes(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.deflated.data), np.int8).reshape(-1, len(self.steps))

    @cached_property
    def _span(self) -> torch.Tensor:
        return torch.from_numpy(self.span).float()

    @cached_property
    def lengths(self) -> np.ndarray:
        """float32 [images], never 0. The span is orthonormal, so it changes no length."""
        squares = np.einsum("ij,ij,j->i", self._codes, self._codes, self.steps**2, dtype=np.float32)
        return np.sqrt(squares).clip(min=1e-6)

    @property
    def size(self) -> Size:
        span_bytes = 0 if self.span is None else self.span.nbytes
        return Size(0, self.steps.nbytes + span_bytes, self.deflated.nbytes)

    def vectors(self, images: np.ndarray) -> torch.Tensor:
        """float32 [len(images), classes]"""
        entries = torch.from_numpy(self._codes[images] * self.steps)
        return entries if self.span is None else entries @ self._span

    def blends(self, plan: Plan, weights: np.ndarray, centre: np.ndarray) -> torch.Tensor:
        """float32 [views, classes]: `centre` plus each view's own and partner's vectors, by [2, views] weights."""
        codes = torch.from_numpy(self._codes[plan.indices]).float()
        pairs = torch.from_numpy(np.column_stack([np.arange(len(plan)), partners_of(plan)]))
        # Decoding is bound by memory, and this gathers, weighs and sums in one pass.
        blends = F.embedding_bag(pairs, codes, mode="sum", per_sample_weights=torch.from_numpy(weights.T.copy()))
        if self.span is None:
            return torch.addcmul(torch.from_numpy(centre), blends, torch.from_numpy(self.steps), out=blends)
        return torch.addmm(torch.from_numpy(centre), blends * torch.from_numpy(self.steps), self._span)


def table_size(shape: Shape, bytes_per_entry: float) -> Size:
    """At most, for a table that deflates to `bytes_per_entry`."""
    entries, span_bytes = shape.classes, 0
    if shape.classes > _MOST_PLAIN_CLASSES:
        entries, span_bytes = _SPAN, 2 * _SPAN * shape.classes
    return Size(0, 4 * entries + span_bytes, math.ceil(shape.images * entries * bytes_per_entry) + 32)


def partners_of(plan: Plan) -> np.ndarray:
    """Without a mix, each view is its own partner."""
    return np.arange(len(plan)) if plan.partners is None else plan.partners


class TableFit:
    """Ridge regression for the vectors m in: logits ≈ centre + share · m[image] + (1 − share) · m[partner].

    It keeps only the normal equations, so the logits of many epochs need not fit in memory.
    """

    def __init__(self, images: int, image_size: int, first_logits: np.ndarray) -> None:
        """`first_logits`: float32 [views, classes], with mean 0 for each view. Modifies them in place."""
        self._image_size = image_size
        self.centre = first_logits.mean(axis=0)
        self._span: torch.Tensor | None = None
        entries = first_logits.shape[1]
        if entries > _MOST_PLAIN_CLASSES:
            first_logits -= self.centre
            self._span = torch.from_numpy(leading_components(torch.from_numpy(first_logits), _SPAN).directions)
            entries = len(self._span)
        self._sums = torch.zeros(images, entries)
        self._pairs: list[torch.Tensor] = []
        self._shares: list[torch.Tensor] = []

    def add(self, plan: Plan, logits: np.ndarray) -> None:
        """`logits`: with mean 0 for each view."""
        values = torch.from_numpy(logits - self.centre)
        if self._span is not None:
            values = values @ self._span.T
        pair = torch.from_numpy(np.stack([plan.indices, plan.indices[partners_of(plan)]]))
        share = plan.own_share(self._image_size)
        self._sums.index_add_(0, pair[0], values, alpha=share)
        self._sums.index_add_(0, pair[1], values, alpha=1 - share)
        self._pairs.append(pair)
        self._shares.append(torch.full((len(plan),), share))

    def tables(self) -> dict[float, Table]:
        """The solution, rounded to each of `STEPS`. It ends the fit."""
        vectors = self._solve()
        return {step: self._rounded(vectors, step) for step in STEPS}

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

    def _rounded(self, vectors: torch.Tensor, step: float) -> Table:
        largest = torch.maximum(vectors.amax(dim=0), -vectors.amin(dim=0)).clamp(min=1e-6)
        typical = max(torch.linalg.vector_norm(vectors).item() / math.sqrt(vectors.numel()), 1e-6)
        # A finer step would overflow int8, and a coarser one rounds everything to zero all the same.
        steps = torch.full_like(largest, step * typical).clamp(largest / 127, 4 * largest)
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # Entries do not repeat, so longer matches only cost bits.
        deflated = bytearray()
        for part in vectors.split(_IMAGES_AT_ONCE):
            deflated += deflater.compress((part / steps).round().to(torch.int8).numpy().tobytes())
        deflated += deflater.flush()
        span = None if self._span is None else self._span.half().numpy()
        return Table(np.frombuffer(deflated, np.uint8), steps.numpy(), span)


@dataclass(frozen=True, eq=False)
class Predictor:
    side: int
    """The image size, which turns a CutMix box into a share of the view."""
    centre: np.ndarray
    """float32 [classes]"""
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
        """float32 [views, classes], from the int64 [views, gains] levels of the gains."""
        partners, share = partners_of(plan), plan.own_share(self.side)
        weights = np.array([[share], [1 - share]], np.float32).repeat(len(plan), axis=1)
        if self.gains is not None:
            lengths = self.table.lengths[plan.indices]
            gains = np.take_along_axis(self.gains, codes.T, axis=1)
            weights[: len(gains)] += gains / np.stack([lengths, lengths[partners]])[: len(gains)]
        return self.table.blends(plan, weights, self.centre)

    def best_gains(self, plan: Plan, logits: np.ndarray, coder: Pca) -> np.ndarray:
        """float32 [2, views]: g₁, then g₂, by least squares on the part of the residual that `coder` cannot mend."""
        no_codes = np.zeros((len(plan), 0), np.int64)
        left = torch.from_numpy(logits) - replace(self, gains=None).predict(plan, no_codes)
        vectors = self.table.vectors(plan.indices)
        directions = vectors / torch.from_numpy(self.table.lengths[plan.indices, None])
        unreached = coder.unreached(directions)
        norms = (directions * unreached).sum(dim=1).clamp(min=1e-6)
        gains = []
        for shown in (np.arange(len(plan)), partners_of(plan)):
            gain = (left * unreached[shown]).sum(dim=1) / norms[shown]
            left -= gain[:, None] * directions[shown]
            gains.append(gain)
        return torch.stack(gains).numpy()

    def split(self, plan: Plan, logits: np.ndarray, exact: int, coder: Pca | None) -> "Parts":
        """`logits`: with mean 0 for each view. `coder` is needed only with gains."""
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
