"""The start of `centroid`: the real image nearest the mean feature of its part of the class."""

import torch

from redistill.methods.centroids import centroids, needs
from redistill.methods.group import Group
from redistill.methods.registry import register_start


@register_start("nearest", needs=needs)
def nearest(group: Group) -> torch.Tensor:
    return group.bench.real.cut(centroids(group).nearest, group.shape[-1])
