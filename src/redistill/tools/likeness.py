"""Whether real images contradict the classes that an import gives its images. It needs no teacher.

Each class's mean thumbnail in the set is compared with each real class's: by their cosine, after centring over the
classes and whitening by the real images' spread within a class. Some methods' images look like no class, and those
contradict nothing.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Recipe
from redistill.sources.source import Source
from redistill.sources.split import members_by_class, open_split

_SIDE = 8
_MOST_A_CLASS, _MOST_IMAGES = 200, 5000
_SHRINKAGE = 0.3
"""The share of the mean variance that is added in every direction, since the covariance is from few images."""
_TELLING = 0.35
"""About the mean cosine of ten real CIFAR-10 images a class. One image a class gives 0.15, and DATM's set 0.5."""


def real_images(recipe: Recipe) -> Source | None:
    """The training images that an import's recipe names, if any."""
    real = open_split(recipe.data, "train")
    return real.readable(skip=True) if real is not None and recipe.data.skip_unreadable else real


def _thumbnails(images: Iterable[np.ndarray]) -> torch.Tensor:
    """float64 [n, side² × channels], of uint8 [height, width, channels]."""
    pillows = (Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels) for pixels in images)
    small = [np.asarray(ImageOps.fit(image, (_SIDE, _SIDE), Image.Resampling.BOX)) for image in pillows]
    return torch.from_numpy(np.stack(small)).flatten(1).double()


class Likeness:
    def __init__(self, images: Iterable[np.ndarray], claimed: Sequence[int], real: Source, channels: int) -> None:
        """`images`: uint8 [height, width, channels]. `claimed`: the class of each, as an index of `real.classes`."""
        members = members_by_class(real)
        self._classes = sorted(index for index in set(claimed) if len(members[index]) > 1)
        self._cosines = torch.zeros(0, 0)
        if len(self._classes) < 2:
            return
        most = max(2, min(_MOST_A_CLASS, _MOST_IMAGES // len(self._classes)))
        chosen = [np.random.RandomState(0).permutation(members[index])[:most] for index in self._classes]
        self._real = _thumbnails(real.read(np.concatenate(chosen), channels)).split(list(map(len, chosen)))
        spread = torch.cat([own - own.mean(0) for own in self._real])
        variances, directions = torch.linalg.eigh(spread.T @ spread / len(spread))
        self._whitening = directions / (variances + _SHRINKAGE * variances.mean() + 1).sqrt()
        rows, targets = _thumbnails(images), torch.tensor(claimed)
        self._own = [rows[targets == index] for index in self._classes]
        self._cosines = self._compared(self._own, self._real)

    def _compared(self, ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> torch.Tensor:
        """[classes, classes] cosines, of two lists that hold each class's thumbnails."""
        means = (torch.stack([own.mean(0) for own in side]) for side in (ones, others))
        one, other = (F.normalize((side - side.mean(0)) @ self._whitening) for side in means)
        return one @ other.T

    def misfiled(self) -> dict[int, int]:
        """If another order fits far better: the real class that each of the clearly misfiled classes looks like."""
        cosines, count = self._cosines, len(self._cosines)
        matches: dict[int, int] = {}
        free = set(range(count))
        for pair in cosines.flatten().argsort(descending=True).tolist():
            own, other = divmod(pair, count)
            if own not in matches and other in free:
                matches[own] = other
                free.remove(other)
        moved = sorted(own for own, other in matches.items() if own != other)
        if not moved:
            return {}
        fits = cosines[moved, [matches[own] for own in moved]]
        gains = fits - cosines[moved, moved]
        # The fewer classes move, the more easily they fit by chance.
        if fits.mean() < _TELLING + 0.5 / len(moved) or gains.mean() < max(0.05, (1 - float(fits.mean())) / 2):
            return {}
        clear = [own for own, gain in zip(moved, gains, strict=True) if gain >= gains.mean() / 2]
        return {self._classes[own]: self._classes[matches[own]] for own in clear}

    def is_unrelated(self) -> bool:
        """Whether the set looks far less like its classes than as many real images do."""
        if not len(self._cosines):
            return False
        pairs = zip(self._own, self._real, strict=True)
        drawn, rest = zip(*(real.tensor_split([min(len(own), len(real) // 2)]) for own, real in pairs), strict=True)
        expected = float(self._compared(drawn, rest).diag().mean())
        return expected > 0.8 * _TELLING and float(self._cosines.diag().mean()) < expected / 3


def require_agreement(likeness: Likeness, real: Source, source: object, remedy: str) -> None:
    if moves := likeness.misfiled():
        pairs = [f"{real.classes[own]} like {real.classes[other]}" for own, other in moves.items()]
        raise RedistillError(
            f"the classes of {source} are in another order than those of {real.where}. Its images look like "
            f"other classes: {listed(pairs, 10)}. {remedy}"
        )
