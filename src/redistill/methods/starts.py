"""Where recover's images start. Each start takes a `Group`, and gives its normalised images."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.render import resized
from redistill.errors import RedistillError
from redistill.methods import centroid, schedules
from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.registry import Needs, register_start
from redistill.recipe.schema import Recover
from redistill.runtime.context import random_state, to_device

_IMAGES_A_CALL = 32


@register_start("noise", teacher=False)
def noise(group: Group) -> torch.Tensor:
    """SRe2L's: N(0, 1) in normalised space. Each image's noise is its own, whichever group it is in."""
    seed = group.context.seed
    images = [random_state(seed, "noise", *member).standard_normal(group.shape[1:]) for member in group.members]
    return to_device(np.stack(images).astype(np.float32), group.device)


@register_start(
    "real", needs=lambda settings, image_size: Needs(real_images=True, teacher=False, distinct_images=settings.ipc)
)
def random_real(group: Group) -> torch.Tensor:
    """Random real images: the baseline."""
    real = group.context.real
    orders = {index: real.shuffled(index) for index in group.classes}
    images = np.array([orders[index].take(slot, mode="wrap") for index, slot in group.members])
    return group.chosen_start(real.centres(images))


def _needs_patches(settings: Recover, image_size: int) -> Needs:
    tiles = schedules.tiles(settings, image_size)
    if tiles > image_size:
        raise RedistillError(
            f"recover.tiles is {tiles}, but the images are only {image_size} px wide. Use fewer tiles."
        )
    return Needs(
        real_images=True,
        distinct_images=settings.ipc * tiles**2,
        candidates=settings.candidates,
        passes=settings.candidate_crops,
        keys=("tiles", "candidates", "candidate_crops", "score_among"),
    )


@register_start("patches", needs=_needs_patches)
def patches(group: Group) -> torch.Tensor:
    """RDED's: the crops of real images that the teacher finds easiest, tiled into mosaics.

    Slot s tiles the patches from s · tiles² on, so a larger IPC leaves the earlier images as they were.
    """
    image_size = group.shape[-1]
    tiles = schedules.tiles(group.settings, image_size)
    each = tiles**2
    easiest = group.teacher.remembered(
        "patches", group.classes, lambda: {index: select_patches(group.context, index) for index in group.classes}
    )
    crops = [
        easiest[index].take(range(slot * each, (slot + 1) * each), 0, mode="wrap") for index, slot in group.members
    ]
    grid = group.context.real.cut(np.concatenate(crops), image_size // tiles).unflatten(0, (-1, tiles, tiles))
    return resized(grid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3), image_size)


def select_patches(context: RecoverContext, index: int) -> np.ndarray:
    """int64 [candidates, 5]: each candidate image's easiest crop, easiest first.

    A crop is scored at the size of a tile, in the middle of a blank image.
    """
    context.runtime.watch.stop_if_asked()
    settings, real = context.settings, context.real
    image_size = context.preprocessing.image_size
    tile = image_size // schedules.tiles(settings, image_size)
    each = settings.candidate_crops
    crops = real.squares(
        real.shuffled(index)[: settings.candidates], each, random_state(context.seed, "patches", index)
    )
    margins = ((image_size - tile) // 2, image_size - tile - (image_size - tile) // 2) * 2
    rivals = sorted(settings.classes or real.classes)
    if settings.score_among == "all" or len(rivals) == 1:
        rivals = list(range(context.class_count))
    scored = [
        -context.labeller(F.pad(images, margins))[:, rivals].log_softmax(dim=1)[:, rivals.index(index)]
        for images in real.in_batches(crops, tile, _IMAGES_A_CALL * each)
    ]
    losses = torch.cat(scored).cpu().numpy().reshape(-1, each)
    best_of_image = np.arange(len(losses)) * each + losses.argmin(axis=1)
    return crops[best_of_image[losses.min(axis=1).argsort(kind="stable")]]


Order = Callable[[torch.Tensor, int], list[int]]
"""From float64 [candidates, features] and a count, to so many distinct rows. A larger count keeps the earlier ones."""


def needs_candidates(settings: Recover, image_size: int) -> Needs:
    return Needs(
        real_images=True, distinct_images=settings.ipc, candidates=settings.candidates, passes=1, keys=("candidates",)
    )


def chosen_images(group: Group, order: Order, centred: bool = False) -> torch.Tensor:
    """Slot s is the s-th candidate in `order`, by all the teachers' features. If there are too few, they repeat.

    With `centred`, the features are less the mean of all classes.
    """
    chosen, with_teachers = {}, group.with_each_teacher()
    centres = [one.mean_feature() if centred else 0 for one in with_teachers]
    for index in group.classes:
        seen = [one.candidates(index).features - centre for one, centre in zip(with_teachers, centres, strict=True)]
        features = torch.cat(seen, dim=1).cpu().double()
        chosen[index] = group.candidate_crops(index)[order(features, min(group.slots.stop, len(features)))]
    crops = np.stack([chosen[index].take(slot, 0, mode="wrap") for index, slot in group.members])
    return group.chosen_start(crops)


@register_start("coreset", needs=lambda *settings: replace(needs_candidates(*settings), teacher=False))
def coreset(group: Group) -> torch.Tensor:
    """The real images that cover their class."""
    return chosen_images(group, covering_order, centred=True)


def covering_order(features: torch.Tensor, count: int) -> list[int]:
    """Greedy facility location: each row most raises the sum, over all rows, of the cosine to the nearest chosen."""
    directions = F.normalize(features, dim=1)
    cosines = directions @ directions.T
    covered = torch.full_like(cosines[0], -1)
    order: list[int] = []
    for _ in range(count):
        gains = cosines.maximum(covered).sum(1)
        gains[order] = -torch.inf
        order.append(int(gains.argmax()))
        covered = covered.maximum(cosines[order[-1]])
    return order


@register_start("herding", needs=needs_candidates)
def herding(group: Group) -> torch.Tensor:
    return chosen_images(group, herding_order)


@register_start("k-center", needs=needs_candidates)
def k_center(group: Group) -> torch.Tensor:
    return chosen_images(group, k_center_order)


def herding_order(features: torch.Tensor, count: int) -> list[int]:
    """Each row brings the mean of those chosen closest to the mean of all (Welling, 2009)."""
    centred = features - features.mean(0)
    order: list[int] = []
    for _ in range(count):
        errors = (centred[order].sum(0) + centred).norm(dim=1)
        errors[order] = torch.inf
        order.append(int(errors.argmin()))
    return order


def k_center_order(features: torch.Tensor, count: int) -> list[int]:
    """First the row nearest the mean, then each time the one farthest from all that are chosen."""
    order = [int((features - features.mean(0)).norm(dim=1).argmin())]
    distances = torch.full_like(features[:, 0], torch.inf)
    while len(order) < count:
        distances = distances.minimum((features - features[order[-1]]).norm(dim=1))
        distances[order] = -1
        order.append(int(distances.argmax()))
    return order


@register_start("spanning", needs=needs_candidates)
def spanning(group: Group) -> torch.Tensor:
    """The real images that best span their class's features."""
    return chosen_images(group, spanning_order)


def spanning_order(features: torch.Tensor, count: int) -> list[int]:
    """Each row explains most of what the earlier ones leave of all the rows."""
    left = features @ features.T
    floor = 1e-9 * left.diagonal().max().item() + 1e-30
    order: list[int] = []
    for _ in range(count):
        lengths = left.diagonal().clamp(min=floor)
        gains = left.square().sum(0) / lengths
        gains[order] = -1
        best = int(gains.argmax())
        order.append(best)
        left = left - torch.outer(left[best], left[best]) / lengths[best]
    return order


@register_start("nearest", needs=centroid.needs)
def nearest(group: Group) -> torch.Tensor:
    """The real image nearest the mean feature of its part of the class."""
    return group.chosen_start(centroid.centroids(group).nearest)
