"""From the recipe's `codec` and budget to a codec, and back from its file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from redistill.errors import RedistillError
from redistill.labels.codecs.base import Codec, signal_lost
from redistill.labels.codecs.pca import Pca, fit_pca
from redistill.labels.codecs.plain import Fp16, Fp32, Int8, TopK
from redistill.labels.plan import Plan
from redistill.recipe.schema import Encoding
from redistill.store.files import load_checked

CODECS: dict[str, type[Codec]] = {codec.name: codec for codec in (Fp32, Fp16, Int8, TopK, Pca)}
_CODEC_HEADER_BYTES = 640
_EXACT_CHOICES = (0, 1, 2, 3, 5)
_DEFAULT_K = 10


class Fitted(NamedTuple):
    codec: Codec
    signal_lost: float | None = None
    """At `relabel.temperature`, on views that the codec was not fitted to. None where it was not measured."""

    def pack(self) -> bytes:
        return self.codec.pack(self.signal_lost)


def unpack_codec(data: bytes) -> Fitted | None:
    """None if the bytes are damaged."""
    if (found := load_checked(data)) is None:
        return None
    tensors, notes = found
    if notes["codec"] not in CODECS:
        raise RedistillError(
            f"these labels use the codec {notes['codec']!r}, which this release lacks. Upgrade redistill."
        )
    fields = notes["settings"] | {name: tensor.numpy() for name, tensor in tensors.items()}
    return Fitted(CODECS[notes["codec"]](**fields), notes["signal_lost"])


@dataclass(frozen=True)
class Choice:
    """What the settings allow for one store. Making one refuses a budget that cannot be met."""

    settings: Encoding
    columns: int
    views: int
    growing_bytes: int
    """At most this much that grows with the views is not logits: plans, indices and the shards' headers."""
    fixed_bytes: int
    """At most this much is the catalog and the rest of the manifest."""
    epoch_views: int = 1
    epoch_batches: int = 1

    def __post_init__(self) -> None:
        bits, arrays = self._smallest(self.name)
        if not self._fits(bits, arrays):
            per_view = bits / 8 + self.growing_bytes / self.views
            total = per_view * self.views + self.fixed_bytes + _CODEC_HEADER_BYTES + arrays
            key, least = (
                ("bytes_per_view", _up(per_view, 1)) if bits > self._most_bits else ("max_mb", _up(total / 1e6, 3))
            )
            raise RedistillError(
                f"relabel.{key} is {getattr(self.settings, key)}, but the least that "
                f"{self.name} can meet here is {least}. "
                "Raise it, or use relabel.codec=pca, a larger relabel.batch_size, or fewer relabel.epochs."
            )

    @property
    def _most_bits(self) -> float:
        budget = self.settings.bytes_per_view
        return math.inf if budget is None else 8 * (budget - self.growing_bytes / self.views)

    @property
    def _most_bytes(self) -> float:
        """For all logits, and the codec's own arrays."""
        others = self.growing_bytes + self.fixed_bytes + _CODEC_HEADER_BYTES
        return math.inf if self.settings.max_mb is None else self.settings.max_mb * 1e6 - others

    def _fits(self, bits: int, array_bytes: int = 0) -> bool:
        return bits <= self._most_bits and bits * self.views / 8 + array_bytes <= self._most_bytes

    @cached_property
    def name(self) -> str:
        if self.settings.codec != "auto":
            return self.settings.codec
        return "fp16" if self._fits(Fp16(self.columns).bits) else "pca"

    def _smallest(self, name: str) -> tuple[int, int]:
        """Its bits for a view, and the bytes of its arrays."""
        if name == "pca":
            return 1 + self._exact_choices()[0] * ((self.columns - 1).bit_length() + 16), 6 * self.columns + 9
        return (
            self._top(1 if self.settings.topk == "auto" else self.settings.topk)
            if name == "topk"
            else CODECS[name](self.columns)
        ).bits, 0

    def _top(self, k: int) -> TopK:
        return TopK(self.columns, min(k, self.columns), self.settings.topk_rest == "spread", self.settings.temperature)

    def _exact_choices(self) -> list[int]:
        exact = self.settings.exact_logits
        return sorted({min(count, self.columns - 1) for count in (_EXACT_CHOICES if exact == "auto" else [exact])})

    @property
    def bits(self) -> float:
        """The most that a view's logits will take."""
        budgeted = min(self._most_bits, 8 * self._most_bytes / self.views)
        if self.name == "pca":  # With no budget, a fortieth of fp16.
            return max(64, 0.4 * self.columns, self._smallest("pca")[0]) if budgeted == math.inf else budgeted
        if self.name == "topk" and self.settings.topk == "auto":
            return self._top(_DEFAULT_K).bits if budgeted == math.inf else budgeted
        return self._smallest(self.name)[0]

    @property
    def disk_bytes(self) -> int:
        return round(min(self.bits, Fp32(self.columns).bits) * self.views / 8) + self.growing_bytes + self.fixed_bytes

    def fit(self, batches: Iterator[tuple[Plan, np.ndarray]]) -> Fitted:
        """Draws what it needs of `batches`, which are in stored order. A fifth is kept back, to measure the loss."""
        if self.name in ("fp32", "fp16"):
            return Fitted(CODECS[self.name](self.columns))
        rows = 5 * min(max(2 * self.columns, 64), 1024)
        count = -(-rows * self.epoch_batches // self.epoch_views)
        sample = np.concatenate([logits for _, logits in islice(batches, count)])
        fitting, held_out = sample[: max(1, len(sample) * 4 // 5)], sample[len(sample) * 4 // 5 :]
        candidates: list[Codec | None] = [Int8(self.columns)]
        if self.name == "topk":
            each = self._top(2).bits - self._top(1).bits
            candidates = [self._top(1 + int((self.bits - self._top(1).bits) // max(each, 1)))]
        elif self.name == "pca":
            candidates = [
                fit_pca(fitting, exact, self.bits, self._most_bytes, self.views) for exact in self._exact_choices()
            ]

        def lost(codec: Codec, logits: np.ndarray) -> float:
            return signal_lost(logits, codec.round_trip(logits), self.settings.temperature)

        best = min((codec for codec in candidates if codec), key=lambda codec: lost(codec, fitting[:1024]))
        return Fitted(best, round(lost(best, held_out), 6))


def _up(value: float, digits: int) -> float:
    return math.ceil(value * 10**digits + 1e-6) / 10**digits
