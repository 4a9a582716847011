"""Which images share a batch, and which rows are partners."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from redistill.errors import RedistillError
from redistill.runtime.randomness import random_state


class Arrangement(NamedTuple):
    slots: np.ndarray
    """int64 [rows]: which of the batch's distinct indices the first member has in each row."""
    partners: list[np.ndarray]
    """For each further member, int64 [rows]: the row of the first member whose image it has."""
    batch_seed: int


class BatchRepetitionSampler:
    """A batch sampler after MixMo (Ramé et al., 2021), in which each index appears `repetitions` times in its batch.

    Each row is a dict of `index_0` … `index_{members-1}` and the batch's `batch_seed`. Each member is its own shuffle
    of the batch, except that the share `input_repetition` of the rows has the same index in all members. A batch holds
    `batch_size // repetitions` of `sampler`'s indices.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int,
        repetitions: int = 1,
        members: int = 1,
        input_repetition: float = 0.0,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        least = {
            "batch_size": (batch_size, 1),
            "repetitions": (repetitions, 1),
            "members": (members, 1),
            "seed": (seed, 0),
        }
        for name, (value, lowest) in least.items():
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < lowest:
                raise InvalidSampler(f"{name} must be a whole number of at least {lowest}, but is {value!r}")
        if repetitions > batch_size:
            raise InvalidSampler(f"repetitions ({repetitions}) must not exceed batch_size ({batch_size})")
        if not 0 <= input_repetition <= 1:
            raise InvalidSampler(f"input_repetition must be from 0 to 1, but is {input_repetition!r}")
        self.sampler, self.batch_size, self.repetitions, self.members = sampler, batch_size, repetitions, members
        self.input_repetition, self.drop_last, self.seed = input_repetition, drop_last, seed
        self.distinct = batch_size // repetitions
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(len(self.sampler) / self.distinct)

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        epoch, indices, batch = self.epoch, iter(self.sampler), 0
        while (chosen := list(islice(indices, self.distinct))) and (len(chosen) == self.distinct or not self.drop_last):
            slots, partners, batch_seed = self.arrange(len(chosen), epoch, batch)
            rows = zip(slots, *(slots[member] for member in partners), strict=True)
            yield [
                {**{f"index_{m}": chosen[slot] for m, slot in enumerate(row)}, "batch_seed": batch_seed} for row in rows
            ]
            batch += 1

    def arrange(self, distinct: int, epoch: int, batch: int) -> Arrangement:
        """The rows of one batch. It depends on the seed and the position alone."""
        random = random_state(self.seed, "arrange", epoch, batch)
        batch_seed = int(random.randint(2**31, dtype=np.int64))
        rows = distinct * self.repetitions
        slots = random.permutation(rows).astype(np.int64) % distinct
        free = random.permutation(rows)[round(self.input_repetition * rows) :]
        partners = [np.arange(rows, dtype=np.int64) for _ in range(self.members - 1)]
        for member in partners:
            member[free] = random.permutation(free)
        return Arrangement(slots, partners, batch_seed)


class InvalidSampler(RedistillError, ValueError):
    """Also a ValueError, which torch's samplers raise for the same mistakes."""
