"""Drawing plans: which images share a batch, and their crops, flips and mixes.

A plan depends on the seed, the stage and the position, never on workers, ranks or what ran before.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.labels.plan import Plan
from redistill.recipe.schema import Augmentation
from redistill.runtime.context import random_state

VERSION = "redistill/1"
"""Changes whenever the same settings would give other plans."""

Shapes = Callable[[np.ndarray], np.ndarray]
Interval = tuple[float, float]

_TRIES = 10


@dataclass(eq=False)
class BatchRepetitionSampler:
    """A batch sampler after MixMo (Ramé et al., 2021), in which each index appears `repetitions` times in its batch.

    A sample is a dict of `index_0` … `index_{members-1}` and the batch's `batch_seed`. Each member is its own shuffle
    of the batch, except that the share `input_repetition` of samples has the same index in all members. A batch holds
    `batch_size // repetitions` of `sampler`'s indices.
    """

    sampler: Any
    batch_size: int
    repetitions: int = 1
    members: int = 1
    input_repetition: float = 0.0
    drop_last: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"batch_size": 1, "repetitions": 1, "members": 1, "seed": 0}.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
                raise InvalidSampler(f"{name} must be a whole number of at least {least}, but is {value!r}")
        if self.repetitions > self.batch_size:
            raise InvalidSampler(f"repetitions ({self.repetitions}) must not exceed batch_size ({self.batch_size})")
        if not 0 <= self.input_repetition <= 1:
            raise InvalidSampler(f"input_repetition must be from 0 to 1, but is {self.input_repetition!r}")
        self.distinct = self.batch_size // self.repetitions
        self.epoch = 0
        self._used_epoch: int | None = None
        self._advances = True

    def set_epoch(self, epoch: int) -> None:
        """Until this is first called, each pass gives the next epoch."""
        self._advances = False
        self._begin(epoch)

    def _begin(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        batches = len(self.sampler) / self.distinct
        return math.floor(batches) if self.drop_last else math.ceil(batches)

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        if self._advances and self._used_epoch == self.epoch:
            self._begin(self.epoch + 1)
        epoch = self.epoch
        indices = iter(self.sampler)
        for batch in count():
            chosen = list(islice(indices, self.distinct))
            if not chosen or (self.drop_last and len(chosen) < self.distinct):
                return
            slots, partners, batch_seed = self.arrange(len(chosen), epoch, batch)
            members = {f"index_{member}": order for member, order in enumerate([slots, *slots[partners]])}
            yield [
                {name: chosen[order[sample]] for name, order in members.items()} | {"batch_seed": batch_seed}
                for sample in range(len(slots))
            ]
            self._used_epoch = epoch

    def arrange(self, distinct: int, epoch: int, batch: int) -> tuple[np.ndarray, np.ndarray, int]:
        """One batch's slots, partners and seed, which depend on the sampler's seed and the position alone.

        `slots` is int64 [samples]: which of the distinct indices the first member has. `partners` is int64
        [members - 1, samples]: the sample of the first member whose index each further member has.
        """
        random = random_state(self.seed, "arrange", epoch, batch)
        batch_seed = int(random.randint(2**31, dtype=np.int64))
        samples = distinct * self.repetitions
        slots = random.permutation(samples).astype(np.int64) % distinct
        free = random.permutation(samples)[round(self.input_repetition * samples) :]
        partners = np.tile(np.arange(samples, dtype=np.int64), (self.members - 1, 1))
        for member in partners:
            member[free] = random.permutation(free)
        return slots, partners, batch_seed


class InvalidSampler(RedistillError, ValueError):
    """Also a ValueError, which torch's samplers raise for the same mistakes."""


def resized_crops(
    random: np.random.RandomState, shapes: np.ndarray, scale: Interval, aspects: Interval = (3 / 4, 4 / 3)
) -> np.ndarray:
    """Boxes with the distribution of torchvision's `RandomResizedCrop`, for int [n, 2] heights and widths."""
    draws = random.random_sample((len(shapes), 2 * _TRIES + 2))
    area = shapes.prod(axis=1)[:, None] * (scale[0] + (scale[1] - scale[0]) * draws[:, :_TRIES])
    aspect = aspects[0] * (aspects[1] / aspects[0]) ** draws[:, _TRIES:-2]
    tries = np.sqrt(np.stack([area / aspect, area * aspect], axis=2)).round().astype(np.int64)
    fits = ((tries > 0) & (tries <= shapes[:, None])).all(axis=2)
    sizes = tries[np.arange(len(shapes)), fits.argmax(axis=1)]
    corners = (draws[:, -2:] * (shapes - sizes + 1)).astype(np.int64)
    widest = np.minimum(shapes, (shapes[:, ::-1] * [1 / aspects[0], aspects[1]]).round().astype(np.int64))
    return np.where(fits.any(axis=1)[:, None], np.hstack([corners, sizes]), np.hstack([(shapes - widest) // 2, widest]))


def centre_crops(shapes: np.ndarray, share: float = 1.0) -> np.ndarray:
    """Squares of `share` of the short side."""
    sizes = np.maximum(1, (shapes.min(axis=1, keepdims=True) * share).round()).astype(np.int64).repeat(2, axis=1)
    return np.hstack([((shapes - sizes) / 2).round().astype(np.int64), sizes])


def share_of(batch_size: int, part: tuple[int, int]) -> range:
    """The views of a batch that go to rank `part[0]` of `part[1]`. The first ranks get any that are left over."""
    rank, ranks = part
    each, extra = divmod(batch_size, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


@dataclass(eq=False)
class RandomPlanner:
    """Shuffled, cropped, flipped and mixed views."""

    images: int
    settings: Augmentation
    image_size: int
    seed: int
    stage: str
    teacher_group: int = 0
    balance: Sequence[np.ndarray] | None = None
    """The images of each class, if every class is to be shown equally often."""

    def __post_init__(self) -> None:
        settings = self.settings
        self._tiles = settings.within_tiles**2 if settings.each_tile else 1
        self._samples = samples = self.images * self._tiles
        self._stage_seed = seed = int(random_state(self.seed, self.stage).randint(2**63, dtype=np.int64))
        self._sampler = BatchRepetitionSampler(
            range(samples), settings.batch_size, settings.repetitions, 2, settings.input_repetition, seed=seed
        )
        self._order: tuple[int, np.ndarray] | None = None
        self.batches = len(self._sampler)
        self.views = samples * settings.repetitions
        self.batch_size = min(self._sampler.distinct, samples) * settings.repetitions
        """The views in a full batch."""

    def plan(self, epoch: int, batch: int, shapes: Shapes, part: tuple[int, int] = (0, 1)) -> Plan:
        """The whole batch's plan. Only the boxes of `part`'s views and their partners are meant to be drawn."""
        settings, distinct = self.settings, self._sampler.distinct
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, self._draw_order(epoch)
        chosen = self._order[1][batch * distinct : (batch + 1) * distinct]
        slots, (partners,), batch_seed = self._sampler.arrange(len(chosen), epoch, batch)
        indices, tile_numbers = np.divmod(chosen[slots], self._tiles)

        mine = np.array(share_of(len(indices), part), np.int64)
        needed = np.union1d(mine, partners[mine])
        sizes = np.ones((len(indices), 2), np.int64)
        sizes[needed] = shapes(indices[needed])  # For an image that is not cached, this opens its file.

        random = random_state(batch_seed, "views", epoch, batch)
        in_tiles = settings.within_tiles > 1
        boxes = self._boxes_in_tiles(random, sizes, tile_numbers) if in_tiles else self._boxes(random, sizes)
        flips = (random.random_sample(len(indices)) < 0.5) & bool(settings.flip)
        tiles = None
        if settings.shuffle_tiles > 1:
            tiles = random.random_sample((len(indices), 2, settings.shuffle_tiles)).argsort(axis=2)
        plan = Plan(indices, boxes, flips, tiles=tiles, teacher_group=self.teacher_group)
        return plan if settings.mix == "none" else self._mixed(plan, partners, random)

    def _draw_order(self, epoch: int) -> np.ndarray:
        random = random_state(self._stage_seed, "order", epoch)
        if self.balance is None:
            return random.permutation(self._samples).astype(np.int64)
        classes = [members for members in self.balance if len(members)]
        each = -(-self._samples // len(classes))
        drawn = np.concatenate([np.resize(random.permutation(members), each) for members in classes])
        if self._tiles > 1:
            drawn = drawn * self._tiles + random.randint(self._tiles, size=len(drawn), dtype=np.int64)
        return random.permutation(drawn)[: self._samples].astype(np.int64)

    def most_bytes(self, longest_side: int) -> int:
        """An upper bound on one epoch's packed plans, for images of at most `longest_side` pixels."""
        padded = longest_side + 2 * self.settings.padding * longest_side // self.image_size + 2

        def size(batch: int) -> int:
            plan = self.plan(0, batch, lambda indices: np.ones((len(indices), 2), np.int64))
            corner = padded if self.settings.crop == "pad" else longest_side - 1
            boxes = np.tile([corner, corner, longest_side, longest_side], (len(plan), 1))
            tiles = None if plan.tiles is None else np.full_like(plan.tiles, plan.tiles.shape[2] - 1)
            indices = np.full(len(plan), self._samples - 1)
            return len(replace(plan, indices=indices, boxes=boxes, flips=plan.flips | True, tiles=tiles).pack())

        return (self.batches - 1) * size(0) + size(self.batches - 1)

    def _boxes(self, random: np.random.RandomState, shapes: np.ndarray) -> np.ndarray:
        if self.settings.crop == "resized":
            return resized_crops(random, shapes, self.settings.crop_scale)
        boxes = centre_crops(shapes)
        if self.settings.crop == "pad":  # Padding is in the view's pixels, whatever the image's size.
            shifts = random.randint(-self.settings.padding, self.settings.padding + 1, (len(shapes), 2), np.int64)
            boxes[:, :2] += (shifts * boxes[:, 2:] / self.image_size).round().astype(np.int64)
        return boxes

    def _boxes_in_tiles(self, random: np.random.RandomState, shapes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """`numbers`: each view's tile, under `each_tile`."""
        tiles = self.settings.within_tiles
        tile_shapes = np.maximum(shapes // tiles, 1)
        boxes = self._boxes(random, tile_shapes)
        places = random.randint(tiles, size=shapes.shape, dtype=np.int64)
        boxes[:, :2] += (np.stack(np.divmod(numbers, tiles), axis=1) if self._tiles > 1 else places) * shapes // tiles
        inside = random.random_sample(len(shapes)) < self.settings.within_tiles_share
        return np.where(inside[:, None], boxes, self._boxes(random, shapes))

    def _mixed(self, plan: Plan, partners: np.ndarray, random: np.random.RandomState) -> Plan:
        settings, size = self.settings, self.image_size
        alpha = {"cutmix": 1.0, "mixup": 0.8}[settings.mix] if settings.mix_alpha == "auto" else settings.mix_alpha
        lam = float(np.float32(random.beta(alpha, alpha)))  # As it is stored.
        if settings.mix_share < 1 and random.random_sample() >= settings.mix_share:
            lam = 1.0  # The batch stays as it is.
        box = None
        if settings.mix == "cutmix":
            half = int(size * math.sqrt(1 - lam)) // 2
            row, column = random.randint(size, size=2, dtype=np.int64).tolist()
            box = (max(row - half, 0), max(column - half, 0), min(row + half, size), min(column + half, size))
        return replace(plan, partners=partners, lam=lam, mix_box=box)


class CentrePlanner:
    """For validation: every image once, in order, cropped to its centre. A mosaic shows one tile, by its index."""

    def __init__(self, images: int, batch_size: int, share: float, tiles: int = 1) -> None:
        self._images, self._batch_size, self._share, self._tiles = images, batch_size, share, tiles
        self.keys = [BatchKey(0, number) for number in range(-(-images // batch_size))]

    def plan(self, epoch: int, batch: int, shapes: Shapes, part: tuple[int, int] = (0, 1)) -> Plan:
        indices = np.arange(batch * self._batch_size, min((batch + 1) * self._batch_size, self._images))
        sizes = shapes(indices) // self._tiles
        boxes = centre_crops(sizes, self._share)
        boxes[:, :2] += sizes * np.stack(np.divmod(indices % self._tiles**2, self._tiles), axis=1)
        return Plan(indices, boxes, np.zeros(len(indices), bool))


Planner = RandomPlanner | CentrePlanner
