"""How much room the recipe leaves for the logits of one store."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from redistill.errors import RedistillError
from redistill.recipe.schema import Encoding

_CODEC_HEADER_BYTES = 640

# `bytes_per_view` spreads what is kept for each image over the papers' 300 epochs. Spread over the store's own
# epochs, it would change the earlier ones whenever the store was extended.
_NOMINAL_EPOCHS = 300


class Shape(NamedTuple):
    """The sizes of a store."""

    columns: int
    images: int
    side: int
    """Of a view, in pixels."""
    epochs: int
    epoch_views: int
    epoch_batches: int

    @property
    def views(self) -> int:
        return self.epochs * self.epoch_views


class Size(NamedTuple):
    """What a codec takes."""

    view_bits: float
    once_bytes: int = 0
    table_bytes: int = 0
    """For what it keeps of each image, over all images."""


@dataclass(frozen=True)
class Budget:
    settings: Encoding
    shape: Shape
    growing_bytes: float = 0
    """At most this much that grows with the views is not logits: plans, indices and the shards' headers."""
    fixed_bytes: int = 0
    """At most this much is the catalog and the rest of the manifest."""

    @property
    def view_bits(self) -> float:
        """What `bytes_per_view` leaves for one view's logits."""
        if self.settings.bytes_per_view is None:
            return math.inf
        return 8 * (self.settings.bytes_per_view - self.growing_bytes / self.shape.views)

    @property
    def total_bytes(self) -> float:
        """What `max_mb` leaves for all logits and the codec's own arrays."""
        if self.settings.max_mb is None:
            return math.inf
        return self.settings.max_mb * 1e6 - (self.growing_bytes + self.fixed_bytes + _CODEC_HEADER_BYTES)

    def bits_or(self, default: float) -> float:
        """The most bits that both limits allow a view, or `default` if neither is set."""
        bits = min(self.view_bits, 8 * self.total_bytes / self.shape.views)
        return default if bits == math.inf else bits

    def bits_of(self, size: Size) -> float:
        """What counts against `view_bits`."""
        nominal_views = _NOMINAL_EPOCHS * self.shape.epoch_views
        return size.view_bits + 8 * size.table_bytes / nominal_views

    def bytes_of(self, size: Size) -> float:
        """What counts against `total_bytes`."""
        return size.view_bits * self.shape.views / 8 + size.once_bytes + size.table_bytes

    def allows(self, size: Size) -> bool:
        return self.bits_of(size) <= self.view_bits and self.bytes_of(size) <= self.total_bytes

    def refusal(self, codec: str, least: Size) -> RedistillError:
        if self.bits_of(least) > self.view_bits:
            key = "bytes_per_view"
            needed = _round_up(self.bits_of(least) / 8 + self.growing_bytes / self.shape.views, 1)
        else:
            key = "max_mb"
            others = self.growing_bytes + self.fixed_bytes + _CODEC_HEADER_BYTES
            needed = _round_up((self.bytes_of(least) + others) / 1e6, 3)
        return RedistillError(
            f"relabel.{key} is {getattr(self.settings, key)}, but the least that {codec} can meet here is {needed}. "
            "Raise it, or use relabel.codec=pca, a larger relabel.batch_size, or fewer relabel.epochs."
        )


def _round_up(value: float, digits: int) -> float:
    return float(math.ceil(value * 10**digits + 1e-6) / 10**digits)
