"""A recipe's real images: opened from its `data` keys, and split into training and validation."""

import copy
from functools import cached_property
from typing import Literal, Self

import numpy as np

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.recipe.types import Decoding
from redistill.sources.groups import Groups, find_groups
from redistill.sources.holdout import held_out
from redistill.sources.locations import open_location, open_own_val, say_once
from redistill.sources.memory import Memory, WithMemory
from redistill.sources.registry import open_named
from redistill.sources.source import Source
from redistill.store.manifest import REAL_IMAGES, SAMPLED_PIXELS


def open_split(data: Data, split: Literal["train", "val"]) -> Source | None:
    """The split as it is listed, with any unreadable images. None if the recipe has no such split."""
    location = getattr(data, split)
    if split == "val":  # Only training images are grouped.
        data = data.model_copy(update={"group_column": None})
    if location is not None:
        return open_location(location, data, split)
    if data.name:
        return open_named(data, split)
    if split == "val" and data.train is not None:
        return open_own_val(data.train, data)
    return None


class Split:
    """Nothing is opened until it is asked for, so a stage needs only the data that it uses."""

    def __init__(self, settings: Data, seed: int) -> None:
        """`seed` chooses the held-out images."""
        self.settings = settings
        self.seed = seed
        self.decoding = settings.decoding

    def decoded_as(self, decoding: Decoding) -> Self:
        """The same split, with all that it has opened, whose pixels are made in another way."""
        changed = copy.copy(self)
        changed.decoding = decoding
        for name in ("train", "val"):
            vars(changed).pop(name, None)
        return changed

    @cached_property
    def listed_train(self) -> Source | None:
        """The training images as they are listed, with any held-out and unreadable images."""
        return open_split(self.settings, "train")

    @cached_property
    def listed_val(self) -> Source | None:
        return open_split(self.settings, "val")

    @cached_property
    def fingerprint(self) -> str | None:
        """The fingerprint of `listed_train`."""
        return None if self.listed_train is None else self.listed_train.fingerprint()

    def require_train(self, purpose: str) -> Source:
        if self.listed_train is None:
            raise RedistillError(
                f"{purpose} needs real images. Set data.train to a folder of class folders, or data.name."
            )
        return self.listed_train

    @property
    def _has_val(self) -> bool:
        return self.settings.val is not None or self.listed_val is not None

    @property
    def holds_out(self) -> bool:
        if not self.settings.holdout or (not self.settings.always_hold_out and self._has_val):
            return False
        return self.listed_train is not None

    @cached_property
    def groups(self) -> Groups:
        """The training images that are held out together or not at all."""
        source = self.require_train("this")
        return find_groups(source, members_by_class(source), self.settings.group_column)

    def train_identity(self, purpose: str, stage_seed: int) -> str:
        """Names the training images in a stage's inputs. It states the split's seed only if the stage's differs."""
        self.require_train(purpose)
        identity = str(self.fingerprint)
        if self.holds_out:
            identity += f" less {self.settings.holdout}"
            if self.seed != stage_seed:
                identity += f" with seed {self.seed}"
            identity += self.groups.identity
        return identity

    def train_inputs(self, purpose: str, stage_seed: int) -> dict[str, str]:
        sample = self.require_train(purpose).pixel_sample
        inputs = {REAL_IMAGES: self.train_identity(purpose, stage_seed)} | ({SAMPLED_PIXELS: sample} if sample else {})
        return inputs | ({"earlier images": self.memory.fingerprint()} if self.memory else {})

    def val_identity(self) -> str:
        if self.listed_val is not None:
            return self.listed_val.fingerprint() + (self.listed_val.pixel_sample or "")
        if self.holds_out:
            return f"held out of {self.train_identity('validation', self.seed)} with seed {self.seed}"
        return "none"

    @cached_property
    def _parts(self) -> tuple[Source, Source | None]:
        whole = self.require_train("this").readable(self.settings.skip_unreadable)
        held = held_out_mask(whole, self.settings.holdout, self.seed, self.groups.numbers) if self.holds_out else None
        if held is None or not held.any():
            return whole, None
        if not self._has_val:
            share = f"{held.sum()} of the {len(whole)} images of {whole.where}"
            say_once(f"data.val is not set: holding out {share} for validation")
        say_once(self.groups.reason)
        return whole.subset(np.flatnonzero(~held)), whole.subset(np.flatnonzero(held))

    @cached_property
    def memory(self) -> Memory | None:
        return Memory(self.settings.memory) if self.settings.memory else None

    @cached_property
    def train(self) -> Source:
        """The images to train on: those not held out, and all that `add` kept of an earlier run (`memory`)."""
        photos = self._parts[0].decoded_as(self.decoding)
        return WithMemory(photos, self.memory) if self.memory else photos

    @property
    def held_out(self) -> Source | None:
        held = self._parts[1] if self.holds_out else None
        return None if held is None else held.decoded_as(self.decoding)

    @cached_property
    def val(self) -> Source | None:
        if self.listed_val is not None:
            return self.listed_val.readable(self.settings.skip_unreadable).decoded_as(self.decoding)
        return self.held_out


def held_out_mask(source: Source, share: float, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """bool [images]: true for a held-out image. `groups` are `Groups.numbers`."""
    numbers = np.arange(len(source)) if groups is None else groups[source.positions.numpy()]
    return held_out(members_by_class(source) if share else [], source.targets.numpy(), numbers, share, seed)


def members_by_class(source: Source) -> list[np.ndarray]:
    """The indices of each class's images, ascending."""
    targets = source.targets.numpy()
    return np.split(targets.argsort(kind="stable"), np.bincount(targets, minlength=len(source.classes)).cumsum()[:-1])
