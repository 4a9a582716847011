"""What mirroring does to the classes of some images, measured on edge histograms, with no network."""

import math

import torch
import torch.nn.functional as F

SIDE = 32
_LEAST_MISTAKEN = 0.65  # Of a class's mirror images. A half would be chance.
_LEAST_LOST = 0.35  # Fashion-MNIST's sandals and sneakers reach 0.25, and MNIST's 2 and 5 reach 0.75.
_FALSE_ALARMS = 0.05
_LEAST_PAIRS = 100
_SYMMETRIC = 0.1  # A smaller distance between an image's features and its mirror image's is mostly rounding.


class Handedness:
    def __init__(self, images: torch.Tensor, targets: torch.Tensor) -> None:
        """`images`: float32 [n, 3, SIDE, SIDE], from 0 to 1."""
        views = [F.avg_pool2d(images, 2), _subject(images)]
        self._plain, self._mirrored = _features(views), _features([view.flip(3) for view in views])
        self._classes, self._targets = targets.unique(return_inverse=True)

    def swapped_classes(self) -> tuple[int, int] | None:
        """Two classes that are each other's mirror images, such as b and d, if there are any.

        Of each, most images are nearer to their own class than to the other, and their mirror images are not. A sign
        test over all pairs of classes rules out chance.
        """
        count = len(self._classes)
        plain, mirrored = self._nearer_to_own_class(self._plain), self._nearer_to_own_class(self._mirrored)
        mistaken, lost, gained = (
            torch.zeros(count, count).index_add(0, self._targets, changes.float())
            for changes in (~mirrored, plain & ~mirrored, mirrored & ~plain)
        )
        net, changed = lost - gained, lost + gained
        z_scores = (net + net.T) / (changed + changed.T).clamp(min=1).sqrt()
        is_significant = z_scores > math.sqrt(2 * math.log(max(1, math.comb(count, 2)) / _FALSE_ALARMS))
        sizes = self._targets.bincount()[:, None]
        shares = net / sizes * (mistaken / sizes >= _LEAST_MISTAKEN)
        shares = torch.minimum(shares, shares.T) * is_significant
        first, second = self._classes[list(divmod(int(shares.argmax()), count))].tolist()
        return (first, second) if shares.max() >= _LEAST_LOST else None

    def _nearer_to_own_class(self, features: torch.Tensor) -> torch.Tensor:
        """bool [images, classes]: whether an image is nearer to another of its own class than to any of that class."""
        similarities = (features @ self._plain.T).fill_diagonal_(-math.inf)
        nearest = torch.full((len(features), len(self._classes)), -math.inf)
        nearest.scatter_reduce_(1, self._targets.expand_as(similarities), similarities, "amax")
        return nearest.gather(1, self._targets[:, None]) > nearest

    def agreement(self) -> float:
        """How far images of one class are lopsided in the same way: 0 for photos, and about 0.45 for digits.

        It is the median cosine between the changes that mirroring makes to the features of two images of a class.
        """
        changes = F.normalize(self._plain - self._mirrored, eps=_SYMMETRIC)
        cosines = (changes @ changes.T)[(self._targets[:, None] == self._targets).triu(1)]
        return float(cosines.median()) if len(cosines) >= _LEAST_PAIRS else 0.0


def _features(views: list[torch.Tensor]) -> torch.Tensor:
    """Edges and coarse colours of each view: the whole image, and its subject wherever that lies."""
    parts = []
    for view in views:
        parts += [_standardised(_edges(view.mean(1, keepdim=True))), 0.5 * _standardised(F.avg_pool2d(view, 2))]
    return torch.cat(parts, 1)


def _standardised(maps: torch.Tensor) -> torch.Tensor:
    return F.normalize((maps - maps.mean((2, 3), keepdim=True)).flatten(1), eps=1e-3)


def _gradients(grey: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    padded = F.pad(grey, (1, 1, 1, 1), mode="replicate")
    return padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]


def _edges(grey: torch.Tensor) -> torch.Tensor:
    """[n, 4, height / 2, width / 2]: the strength of edges in four directions, whether dark on light or the reverse."""
    across, down = _gradients(grey)
    angles = torch.arange(4)[:, None, None] * math.pi / 4
    strengths = F.avg_pool2d((across * angles.cos() + down * angles.sin()).square(), 4, 2, 1).sqrt()
    return strengths - 0.7 * strengths.mean(1, keepdim=True)


def _subject(images: torch.Tensor) -> torch.Tensor:
    """The square around each image's strongest edges, at half of SIDE."""
    across, down = _gradients(F.avg_pool2d(images.mean(1, keepdim=True), 3, 1, 1, count_include_pad=False))
    energy = (across.square() + down.square())[:, 0]
    energy = (energy - energy.mean((1, 2), keepdim=True)).clamp(min=0) + 1e-9
    marginals = F.normalize(torch.stack([energy.sum(1), energy.sum(2)], 1), p=1, dim=2)
    places = (2 * torch.arange(SIDE) + 1) / SIDE - 1
    centres = marginals @ places
    radii = (marginals @ places.square() - centres.square()).sum(1).clamp(min=0).sqrt()
    zooms = torch.eye(2) * (1.6 * radii).clamp(0.2, 1)[:, None, None]
    shape = [len(images), 3, SIDE // 2, SIDE // 2]
    grid = F.affine_grid(torch.cat([zooms, centres[:, :, None]], 2), shape, align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
