"""The recipe's real data: its two splits, and what can be measured from them."""

from functools import cached_property

import numpy as np

from redistill.batches.planner import centre_crops
from redistill.batches.render import crop_one
from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.runtime.console import say
from redistill.runtime.randomness import random_state
from redistill.sources.opening import open_split
from redistill.sources.source import Source

_SAMPLE = 1000


class Split:
    """Nothing is opened until it is asked for, so a stage needs only the data that it uses."""

    def __init__(self, settings: Data, seed: int) -> None:
        self.settings, self._seed = settings, seed

    @cached_property
    def listed_train(self) -> Source | None:
        """As it is listed: with any held-out and unreadable images."""
        return open_split(self.settings, "train")

    @cached_property
    def listed_val(self) -> Source | None:
        return open_split(self.settings, "val")

    def require_train(self, purpose: str) -> Source:
        if self.listed_train is None:
            raise RedistillError(
                f"{purpose} needs real images. Set data.train to a folder of class folders, or data.name."
            )
        return self.listed_train

    @property
    def holds_out(self) -> bool:
        if self.settings.val is not None or not self.settings.holdout:
            return False
        return self.listed_val is None and self.listed_train is not None

    def train_identity(self, purpose: str) -> str:
        identity = self.require_train(purpose).fingerprint()
        return f"{identity} less {self.settings.holdout}" if self.holds_out else identity

    def val_identity(self) -> str:
        if self.holds_out:
            return f"held out of {self.train_identity('validation')} with seed {self._seed}"
        return self.listed_val.fingerprint() if self.listed_val else "none"

    @cached_property
    def _split(self) -> tuple[Source, Source | None]:
        whole = self.require_train("this").readable(self.settings.skip_unreadable)
        if not self.holds_out:
            return whole, None
        held = np.zeros(len(whole), bool)
        for label, members in enumerate(members_by_class(whole)):
            count = min(max(1, round(len(members) * self.settings.holdout)), len(members) - 1)
            held[random_state(self._seed, "holdout", label).permutation(members)[: max(count, 0)]] = True
        if not held.any():
            return whole, None
        say(f"data.val is not set: holding out {held.sum()} of the {len(whole)} images of {whole.where} for validation")
        return whole.subset(np.flatnonzero(~held)), whole.subset(np.flatnonzero(held))

    @property
    def train(self) -> Source:
        return self._split[0]

    @cached_property
    def val(self) -> Source | None:
        if self.holds_out:
            return self._split[1]
        return self.listed_val.readable(self.settings.skip_unreadable) if self.listed_val else None

    @cached_property
    def _sample(self) -> tuple[int, bool, np.ndarray]:
        """The median short side, whether all are grey, and uint8 [n, pixels, 3] of a spread of training images."""
        sides, grey, thumbnails = [], True, []
        for image in self.train.read(self.train.spread(_SAMPLE), 3):
            sides.append(min(image.shape[:2]))
            grey = grey and bool((image == image[:, :, :1]).all())
            box = centre_crops(np.array([image.shape[:2]]))[0]
            thumbnails.append(crop_one(image, box, min(sides[-1], 64)).reshape(-1, 3).numpy())
        return int(np.median(sides)), grey, np.concatenate(thumbnails)

    def typical_side(self) -> int:
        return self._sample[0]

    def channels(self) -> int:
        return 1 if self._sample[1] else 3

    def mean_and_std(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        pixels = self._sample[2] / 255
        if channels == 1:
            pixels = pixels @ np.array([[0.299], [0.587], [0.114]])
        return tuple(pixels.mean(0).round(4).tolist()), tuple(pixels.std(0).clip(0.01).round(4).tolist())


def members_by_class(source: Source) -> list[np.ndarray]:
    """The indices of each class's images, ascending."""
    targets = source.targets.numpy()
    return np.split(targets.argsort(kind="stable"), np.bincount(targets, minlength=len(source.classes)).cumsum()[:-1])
