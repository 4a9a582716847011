"""Codecs that learn nothing from the logits."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from redistill.labels.bits import pack_bits, unpack_bits
from redistill.labels.codecs.base import Budget, Fitted, LogitCodec, Sample, Size, from_half_bits, half_bits, largest

_DROPPED = -1e4  # No probability at any usual temperature, yet finite in a loss.
_DEFAULT_K = 10


class Fp32(LogitCodec):
    name = "fp32"
    dtype: ClassVar[str] = "<f4"

    @classmethod
    def fit(cls, budget: Budget, sample: Sample) -> Fitted:
        return Fitted(cls(budget.shape.classes))

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize * self.columns

    def encode_logits(self, logits: np.ndarray) -> bytes:
        return logits.astype(self.dtype).tobytes()

    def decode_logits(self, data: bytes, views: int) -> np.ndarray:
        stored = np.frombuffer(bytearray(data), self.dtype).reshape(views, self.columns)
        return torch.from_numpy(stored).float().numpy()  # torch widens float16 many times faster than NumPy.


class Fp16(Fp32):
    name = "fp16"
    dtype = "<f2"

    def encode_logits(self, logits: np.ndarray) -> bytes:
        return torch.tensor(logits).half().numpy().tobytes()  # It rounds as NumPy does, many times faster.


def _to_bytes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each view's least value and step, as float16 [views, 2], and its logits in those steps, as uint8."""
    least = values.min(axis=1, keepdims=True).astype("<f2")
    step = np.maximum((values.max(axis=1, keepdims=True) - least) / 255, 1e-4).astype("<f2")
    return np.hstack([least, step]), ((values - least) / step).round().clip(0, 255).astype(np.uint8)


class Int8(LogitCodec):
    name = "int8"

    @classmethod
    def fit(cls, budget: Budget, sample: Sample) -> Fitted:
        return cls(budget.shape.classes).measured(sample.split_logits()[1], budget)

    @property
    def bits(self) -> int:
        return 8 * self.columns + 32

    def encode_logits(self, logits: np.ndarray) -> bytes:
        return b"".join(part.tobytes() for part in _to_bytes(logits))

    def decode_logits(self, data: bytes, views: int) -> np.ndarray:
        ranges = np.frombuffer(data, "<f2", 2 * views).reshape(views, 2).astype(np.float32)
        return (
            np.frombuffer(data, np.uint8, offset=4 * views).reshape(views, self.columns) * ranges[:, 1:] + ranges[:, :1]
        )


@dataclass(frozen=True, eq=False)
class TopK(LogitCodec):
    """FKD's codecs.

    The other classes share their probability at `temperature` evenly if `spread`, and else get none.
    """

    name = "topk"
    k: int
    spread: bool
    temperature: float

    @classmethod
    def _keeping(cls, k: int, budget: Budget) -> "TopK":
        classes, settings = budget.shape.classes, budget.settings
        return cls(classes, min(k, classes), settings.topk_rest == "spread", settings.tuning_temperature)

    @classmethod
    def _largest(cls, budget: Budget) -> "TopK":
        if budget.settings.topk != "auto":
            return cls._keeping(budget.settings.topk, budget)
        first_bits = cls._keeping(1, budget).bits
        further_bits = max(1, cls._keeping(2, budget).bits - first_bits)
        bits = budget.bits_or(cls._keeping(_DEFAULT_K, budget).bits)
        return cls._keeping(1 + int((bits - first_bits) // further_bits), budget)

    @classmethod
    def least(cls, budget: Budget) -> Size:
        k = 1 if budget.settings.topk == "auto" else budget.settings.topk
        return Size(cls._keeping(k, budget).bits)

    @classmethod
    def most(cls, budget: Budget) -> Size:
        return Size(cls._largest(budget).bits)

    @classmethod
    def fit(cls, budget: Budget, sample: Sample) -> Fitted:
        return cls._largest(budget).measured(sample.split_logits()[1], budget)

    @property
    def _widths(self) -> np.ndarray:
        """The least value, the step and the others' logit; the classes; their values."""
        return np.repeat([16, (self.columns - 1).bit_length(), 8], [3, self.k, self.k])

    @property
    def bits(self) -> int:
        return int(self._widths.sum())

    def encode_logits(self, logits: np.ndarray) -> bytes:
        top = largest(logits, self.k)
        ranges, values = _to_bytes(np.take_along_axis(logits, top, axis=1))
        others = np.full((len(logits), 1), _DROPPED)
        if self.spread and self.k < self.columns:
            scaled = (torch.from_numpy(logits) / self.temperature).scatter(1, torch.from_numpy(top), -torch.inf)
            others = self.temperature * (scaled.logsumexp(1, keepdim=True).numpy() - np.log(self.columns - self.k))
        return pack_bits(np.hstack([half_bits(ranges), half_bits(others), top, values]), self._widths)

    def decode_logits(self, data: bytes, views: int) -> np.ndarray:
        halves, top, values = np.split(unpack_bits(data, views, self._widths), [3, 3 + self.k], axis=1)
        least, step, others = np.split(from_half_bits(halves), 3, axis=1)
        logits = others.repeat(self.columns, axis=1)
        np.put_along_axis(logits, top, values * step + least, axis=1)
        return logits
