"""What every codec does, and what it is fitted to: a budget, and a sample of labelled batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.labels.plan import Plan
from redistill.recipe.schema import Encoding
from redistill.store.files import pack_checked

_CODEC_HEADER_BYTES = 640

# `bytes_per_view` spreads what is kept for each image over the papers' 300 epochs. Spread over the store's own
# epochs, it would change the earlier ones whenever the store was extended.
_NOMINAL_EPOCHS = 300

Labelled = tuple[Plan, np.ndarray]
"""A batch's plan, and its float32 [views, classes] logits."""


class Shape(NamedTuple):
    """The sizes of a store."""

    classes: int
    images: int
    image_size: int
    epochs: int
    epoch_views: int
    epoch_batches: int

    @property
    def views(self) -> int:
        return self.epochs * self.epoch_views


class Size(NamedTuple):
    """The space that a codec takes."""

    view_bits: float
    once_bytes: int = 0
    table_bytes: int = 0
    """The size of `predicted`'s table, which grows with the images."""


@dataclass(frozen=True)
class Budget:
    """How much room the recipe leaves for the logits of one store."""

    settings: Encoding
    shape: Shape
    growing_bytes: float = 0
    """An upper bound on the overhead that grows with the views: plans, indices and the shards' headers."""
    fixed_bytes: int = 0
    """An upper bound on the catalog and the rest of the manifest."""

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


@dataclass(frozen=True)
class Sample:
    """The labelled batches that a codec is fitted to. Each one drawn may cost a pass of the teacher."""

    batches: Iterator[Labelled]
    """In stored order."""
    shape: Shape
    finite: bool
    """Whether the batches end with the store's last epoch."""

    @property
    def usual_views(self) -> int:
        """Enough to fit principal components to four fifths, and to measure the loss on the rest."""
        return 5 * min(max(2 * self.shape.classes, 64), 1024)

    def batches_for(self, views: int) -> int:
        """How many batches of the average size hold so many views."""
        return -(-views * self.shape.epoch_batches // self.shape.epoch_views)

    def split_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """The logits of about `usual_views`: four fifths to fit to, and a fifth to measure on."""
        # The two ways to count can differ by a batch. Each is kept, since the stored bytes depend on it.
        if self.finite:
            batches = first_views(self.batches, self.usual_views)
        else:
            batches = islice(self.batches, self.batches_for(self.usual_views))
        logits = np.concatenate([logits for _, logits in batches])
        cut = len(logits) * 4 // 5
        return logits[: max(1, cut)], logits[cut:]


def first_views(batches: Iterable[Labelled], views: int) -> Iterator[Labelled]:
    """The first batches that together hold at least `views` views."""
    for batch in batches:
        yield batch
        views -= len(batch[0])
        if views <= 0:
            return


@dataclass(frozen=True, eq=False)
class Codec(ABC):
    """A subclass's fields are all that its decoder needs, and are stored once, under their names."""

    name: ClassVar[str]
    columns: int
    """The number of classes."""

    @classmethod
    def least(cls, budget: Budget) -> Size:
        """The smallest that it can be under the budget's settings. A budget below this is refused."""
        return Size(cls(budget.shape.classes).bits)

    @classmethod
    def most(cls, budget: Budget) -> Size:
        """About the largest that `fit` will make it, for the check of disk space."""
        return cls.least(budget)

    @classmethod
    @abstractmethod
    def fit(cls, budget: Budget, sample: Sample) -> "Fitted":
        """The best codec of this kind within `budget`."""

    @property
    @abstractmethod
    def bits(self) -> int:
        """The bits that one view's logits take."""

    @abstractmethod
    def encode(self, plan: Plan, logits: np.ndarray) -> bytes:
        """`logits`: float32 [views, classes]."""

    @abstractmethod
    def decode(self, plan: Plan, data: bytes) -> np.ndarray:
        """float32 [views, classes]. A lossy codec may shift a view's logits by a constant, which changes no label."""

    def round_trip(self, plan: Plan, logits: np.ndarray) -> np.ndarray:
        return self.decode(plan, self.encode(plan, logits))

    def usual_error(self) -> float:
        """The `spread` of its errors on the logits that it was made for, if it knows."""
        return math.inf


@dataclass(frozen=True, eq=False)
class LogitCodec(Codec):
    """A codec that needs no plan."""

    @abstractmethod
    def encode_logits(self, logits: np.ndarray) -> bytes: ...

    @abstractmethod
    def decode_logits(self, data: bytes, views: int) -> np.ndarray: ...

    def encode(self, plan: Plan, logits: np.ndarray) -> bytes:
        return self.encode_logits(logits)

    def decode(self, plan: Plan, data: bytes) -> np.ndarray:
        return self.decode_logits(data, len(plan))

    def lost(self, logits: np.ndarray, temperature: float) -> float:
        return signal_lost(logits, self.decode_logits(self.encode_logits(logits), len(logits)), temperature)

    def measured(self, held_out: np.ndarray, budget: Budget) -> "Fitted":
        return Fitted(self, round(self.lost(held_out, budget.settings.tuning_temperature), 6))


class Fitted(NamedTuple):
    codec: Codec
    signal_lost: float | None = None
    """At `relabel.temperature`, on views that the codec was not fitted to. None where it was not measured."""

    def pack(self) -> bytes:
        values = _flattened(self.codec)
        arrays = {name: torch.from_numpy(value) for name, value in values.items() if isinstance(value, np.ndarray)}
        settings = {name: value for name, value in values.items() if name not in arrays}
        return pack_checked(arrays, {"codec": self.codec.name, "settings": settings, "signal_lost": self.signal_lost})


def _flattened(part: Any, prefix: str = "") -> dict[str, Any]:
    """A dataclass's fields by name. Those of a dataclass inside it are named `outer.inner`."""
    values: dict[str, Any] = {}
    for field in fields(part):
        value = getattr(part, field.name)
        if is_dataclass(value):
            values |= _flattened(value, f"{prefix}{field.name}.")
        else:
            values[prefix + field.name] = value
    return values


def rebuilt(kind: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """The dataclass of type `kind` whose fields `Fitted.pack` stored."""
    arguments = {}
    for field in fields(kind):
        if is_dataclass(field.type):
            arguments[field.name] = rebuilt(field.type, values, f"{prefix}{field.name}.")
        else:
            arguments[field.name] = values[prefix + field.name]
    return kind(**arguments)


def signal_lost(true: np.ndarray, decoded: np.ndarray, temperature: float) -> float:
    """Mean KL(true ‖ decoded) over mean KL(true ‖ the average label): 0 loses nothing, and 1 is as bad as no labels."""
    log_true, log_decoded = ((torch.from_numpy(x).double() / temperature).log_softmax(dim=1) for x in (true, decoded))
    log_average = log_true.logsumexp(dim=0) - np.log(len(true))
    lost, signal = ((log_true.exp() * (log_true - other)).sum().item() for other in (log_decoded, log_average))
    return max(lost, 0) / max(signal, 1e-30)


def spread(logits: np.ndarray) -> float:
    """The root mean square, less each view's mean: a constant added to its logits changes no label."""
    return float(np.sqrt(logits.var(axis=1).mean()))


def half_bits(values: np.ndarray) -> np.ndarray:
    """Values as the 16 bits of their float16, for `pack_bits`."""
    return values.astype(np.float16).view(np.uint16).astype(np.int64)


def from_half_bits(bits: np.ndarray) -> np.ndarray:
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def largest(logits: np.ndarray, count: int) -> np.ndarray:
    """int64 [views, count]: each view's classes, largest logit first."""
    return torch.from_numpy(logits).topk(count, dim=1).indices.numpy()
