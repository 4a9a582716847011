"""The loss of `centroid`: 1 − cos(f(view) − c, m − c).

f is the teacher's feature, m the mean feature of the image's own part of its class, and c the mean of all classes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from redistill.methods.group import Group
from redistill.methods.registry import Needs, register_loss
from redistill.recipe.schema import Recover


class Centroids(NamedTuple):
    centre: torch.Tensor
    """float32 [width]: the mean feature of all classes, each with the same weight."""
    directions: torch.Tensor
    """float32 [rows, width]: unit vectors from there to the mean of each row's part."""
    nearest: np.ndarray
    """int64 [rows, 5]: the image and box of the part's member whose feature is closest to that direction."""


def needs(settings: Recover, image_size: int) -> Needs:
    return Needs(
        real_images=True,
        distinct_images=settings.ipc,
        candidates=settings.candidates,
        passes=1,
        keys=("candidates",),
        divides_classes=True,
    )


def centroids(group: Group) -> Centroids:
    """By the group's teacher's features. The first teacher's decide the parts, so that all of an ensemble agree."""
    centre = group.mean_feature()
    directions = {}
    nearest = {}
    for index in group.classes:
        features = group.candidates(index).features - centre
        crops = group.candidate_crops(index)
        first_teachers = group.with_teacher(0).candidates(index).features.cpu().double()
        parts = equal_parts(first_teachers, min(group.settings.ipc, len(features)))
        for slot in group.slots:
            part = parts[slot % len(parts)]
            members = features[part.to(features.device)]
            directions[index, slot] = F.normalize(members.mean(0), dim=0)
            likeness = F.normalize(members, dim=1) @ directions[index, slot]
            nearest[index, slot] = crops[part[int(likeness.argmax())]]
    return Centroids(
        centre,
        torch.stack([directions[member] for member in group.members]),
        np.stack([nearest[member] for member in group.members]),
    )


def equal_parts(features: torch.Tensor, count: int) -> list[torch.Tensor]:
    """The row numbers of `count` parts of about one size, by cutting again and again across the widest direction.

    Unlike k-means, this gives no part to a stray image, and the parts' means average to the mean of the whole.
    """

    def cut(rows: torch.Tensor, count: int) -> list[torch.Tensor]:
        if count == 1:
            return [rows]
        centred = features[rows] - features[rows].mean(0)
        positions = torch.linalg.svd(centred, full_matrices=False).U[:, 0]
        positions = positions * positions[positions.abs().argmax()].sign()  # The solver may give either sign.
        ordered = rows[positions.argsort(stable=True)]
        first = count // 2
        size = len(rows) * first // count
        return cut(ordered[:size], first) + cut(ordered[size:], count - first)

    return cut(torch.arange(len(features)), count)


@register_loss("centroid", needs=needs)
def centroid(group: Group) -> Callable[[torch.Tensor], torch.Tensor]:
    centre, directions, _ = centroids(group)
    return lambda views: 1 - F.cosine_similarity(group.teacher(views).features - centre, directions).mean()
