"""What every codec does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import torch

from redistill.store.files import pack_checked


@dataclass(frozen=True, eq=False)
class Codec(ABC):
    """A subclass's fields are all that its decoder needs, and are stored once."""

    name: ClassVar[str]
    columns: int

    @property
    @abstractmethod
    def bits(self) -> int:
        """For one view."""

    @abstractmethod
    def encode(self, logits: np.ndarray) -> bytes:
        """`logits`: float32 [rows, columns]."""

    @abstractmethod
    def decode(self, data: bytes, rows: int) -> np.ndarray:
        """float32 [rows, columns]. A lossy codec may shift a row by a constant, which changes no label."""

    def round_trip(self, logits: np.ndarray) -> np.ndarray:
        return self.decode(self.encode(logits), len(logits))

    def pack(self, lost: float | None) -> bytes:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: torch.from_numpy(value) for name, value in values.items() if isinstance(value, np.ndarray)}
        settings = {name: value for name, value in values.items() if name not in arrays}
        return pack_checked(arrays, {"codec": self.name, "settings": settings, "signal_lost": lost})


def signal_lost(true: np.ndarray, decoded: np.ndarray, temperature: float) -> float:
    """Mean KL(true ‖ decoded) over mean KL(true ‖ the average label): 0 loses nothing, and 1 is as bad as no labels."""
    log_true, log_decoded = ((torch.from_numpy(x).double() / temperature).log_softmax(dim=1) for x in (true, decoded))
    log_average = log_true.logsumexp(dim=0) - np.log(len(true))
    lost, signal = ((log_true.exp() * (log_true - other)).sum().item() for other in (log_decoded, log_average))
    return max(lost, 0) / max(signal, 1e-30)


def half_bits(values: np.ndarray) -> np.ndarray:
    """Values as the 16 bits of their float16, for `pack_bits`."""
    return values.astype(np.float16).view(np.uint16).astype(np.int64)


def from_half_bits(bits: np.ndarray) -> np.ndarray:
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def largest(logits: np.ndarray, count: int) -> np.ndarray:
    """int64 [rows, count]: each row's columns, largest logit first."""
    return torch.from_numpy(logits).topk(count, dim=1).indices.numpy()
