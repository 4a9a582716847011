"""The start of `best`: the real images that best span their class's features."""

import torch

from redistill.methods.group import Group
from redistill.methods.registry import register_start
from redistill.methods.starts.choosing import chosen_images, needs_candidates


@register_start("spanning", needs=needs_candidates)
def spanning(group: Group) -> torch.Tensor:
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
