"""RDED's start: the crops of real images that the teacher finds easiest, tiled into mosaics."""

import numpy as np
import torch
import torch.nn.functional as F

from redistill.errors import RedistillError
from redistill.methods import schedules
from redistill.methods.group import Group
from redistill.methods.real_images import resized
from redistill.methods.registry import Needs, register_start
from redistill.methods.workbench import Workbench
from redistill.recipe.schema import Recover
from redistill.runtime.randomness import random_state

_IMAGES_A_CALL = 32


def _needs(settings: Recover, side: int) -> Needs:
    tiles = schedules.tiles(settings, side)
    if tiles > side:
        raise RedistillError(f"recover.tiles is {tiles}, but the images are only {side} px wide. Use fewer tiles.")
    return Needs(
        real_images=True,
        distinct_images=settings.ipc * tiles**2,
        candidates=settings.candidates,
        passes=settings.candidate_crops,
        keys=("tiles", "candidates", "candidate_crops"),
    )


@register_start("patches", needs=_needs)
def patches(group: Group) -> torch.Tensor:
    """Slot s tiles the patches from s · tiles² on, so a larger IPC leaves the earlier images as they were."""
    side = group.shape[-1]
    tiles = schedules.tiles(group.settings, side)
    each = tiles**2
    easiest = group.teacher.remembered(
        "patches", group.classes, lambda: {index: select_patches(group.bench, index) for index in group.classes}
    )
    crops = [
        easiest[index].take(range(slot * each, (slot + 1) * each), 0, mode="wrap") for index, slot in group.members
    ]
    grid = group.bench.real.cut(np.concatenate(crops), side // tiles).unflatten(0, (-1, tiles, tiles))
    return resized(grid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3), side)


def select_patches(bench: Workbench, index: int) -> np.ndarray:
    """int64 [candidates, 5]: each candidate image's easiest crop, easiest first.

    A crop is scored at the size of a tile, in the middle of a blank image.
    """
    bench.runtime.watch.stop_if_asked()
    settings, real = bench.settings, bench.real
    side = bench.preprocessing.image_size
    tile = side // schedules.tiles(settings, side)
    each = settings.candidate_crops
    crops = real.squares(real.shuffled(index)[: settings.candidates], each, random_state(bench.seed, "patches", index))
    margins = ((side - tile) // 2, side - tile - (side - tile) // 2) * 2
    scored = [
        -bench.labeller(F.pad(images, margins)).log_softmax(dim=1)[:, index]
        for images in real.in_batches(crops, tile, _IMAGES_A_CALL * each)
    ]
    losses = torch.cat(scored).cpu().numpy().reshape(-1, each)
    best_of_image = np.arange(len(losses)) * each + losses.argmin(axis=1)
    return crops[best_of_image[losses.min(axis=1).argsort(kind="stable")]]
