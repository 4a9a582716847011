"""The loss of `centroid`: 1 − cos(f(view) − c, m − c).

f is the teacher's feature, m the mean feature of the image's part of its class, and c the mean of all classes.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from redistill.methods.centroids import centroids, needs
from redistill.methods.group import Group
from redistill.methods.registry import register_loss


@register_loss("centroid", needs=needs)
def centroid(group: Group) -> Callable[[torch.Tensor], torch.Tensor]:
    centre, directions, _ = centroids(group)
    return lambda views: 1 - F.cosine_similarity(group.teacher(views).features - centre, directions).mean()
