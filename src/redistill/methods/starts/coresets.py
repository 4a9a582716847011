"""The classic coresets, as baselines: real images chosen by the teacher's features."""

import torch

from redistill.methods.group import Group
from redistill.methods.registry import register_start
from redistill.methods.starts.choosing import chosen_images, needs_candidates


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
