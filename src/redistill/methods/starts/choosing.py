"""What the starts that choose whole real images by their features have in common."""

from collections.abc import Callable

import numpy as np
import torch

from redistill.methods.group import Group
from redistill.methods.registry import Needs
from redistill.recipe.schema import Recover

Order = Callable[[torch.Tensor, int], list[int]]
"""From float64 [candidates, features] and a count, to so many distinct rows. A larger count keeps the earlier ones."""


def needs_candidates(settings: Recover, side: int) -> Needs:
    return Needs(
        real_images=True, distinct_images=settings.ipc, candidates=settings.candidates, passes=1, keys=("candidates",)
    )


def chosen_images(group: Group, order: Order) -> torch.Tensor:
    """Slot s is the s-th candidate in `order`, by all the teachers' features. If there are too few, they repeat."""
    chosen = {}
    for index in group.classes:
        seen = [group.with_teacher(number).candidates(index) for number in range(len(group.bench.teachers))]
        features = torch.cat([one.features for one in seen], dim=1).cpu().double()
        chosen[index] = group.candidate_crops(index)[order(features, min(group.slots.stop, len(features)))]
    crops = np.stack([chosen[index].take(slot, 0, mode="wrap") for index, slot in group.members])
    return group.bench.real.cut(crops, group.shape[-1])
