"""How a batch's logits become bytes."""

from dataclasses import dataclass

import numpy as np

from redistill.errors import RedistillError
from redistill.store.files import pack_tensors


@dataclass(frozen=True)
class Codec:
    name: str
    columns: int

    def view_bytes(self) -> int:
        return self.columns * (4 if self.name == "fp32" else 2)

    def record(self, plan: bytes, logits: np.ndarray) -> bytes:
        return plan + logits.astype("<f4" if self.name == "fp32" else "<f2").tobytes()

    def decode(self, data: bytes, rows: int) -> np.ndarray:
        return np.frombuffer(data, "<f4" if self.name == "fp32" else "<f2").reshape(rows, self.columns).astype("f4")

    def round_trip(self, logits: np.ndarray) -> np.ndarray:
        return self.decode(self.record(b"", logits), len(logits))

    def pack(self) -> bytes:
        return pack_tensors({})


def open_codec(name: str, columns: int, packed: bytes) -> Codec:
    if name not in ("fp32", "fp16"):
        raise RedistillError(f"these labels use the codec {name!r}, which this release lacks. Upgrade redistill.")
    return Codec(name, columns)


def plain_codec(name: str, columns: int) -> Codec:
    return Codec(name, columns)
