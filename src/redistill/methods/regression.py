"""For labels from the teacher: what a ridge regression on the views fails to learn about real images.

It stands in for the student. Each real image is written as a blend of the views, by their features. The same blend of
the views' logits should then give that image's logits.
"""

from collections.abc import Callable

import torch

from redistill.methods.group import Group
from redistill.methods.registry import Needs, register_loss
from redistill.models.frozen import Embedding
from redistill.recipe.schema import Recover

_RIDGE = 0.1  # Real images' centred features are scaled to a mean squared length of 1.
_TINY = 1e-12


def _needs(settings: Recover, image_size: int) -> Needs:
    """It takes a few classes at several slots, so that a class's images can complement each other."""
    return Needs(real_images=True, classes_together=10, candidates=settings.candidates, passes=1, keys=("candidates",))


@register_loss("regression", needs=_needs)
def regression(group: Group) -> Callable[[torch.Tensor], dict[str, torch.Tensor]]:
    real = Embedding.joined([group.candidates(index) for index in group.classes])
    return lambda views: regression_errors(group.teacher(views), real)


def regression_errors(seen: Embedding, real: Embedding) -> dict[str, torch.Tensor]:
    """Both are shares of the real images' variance."""
    features, real_features = _standardised(seen.features, real.features)
    logits, real_logits = _standardised(*(z - z.mean(1, keepdim=True) for z in (seen.logits, real.logits)))
    gram = features @ features.T + _RIDGE * torch.eye(len(features), device=features.device)
    likeness = features @ real_features.T
    blends = torch.linalg.solve_ex(gram, likeness).result  # Unlike `solve`, it does not wait for the device.
    return {
        "logit_error": (blends.T @ logits - real_logits).square().sum(1).mean(),
        "feature_error": 1 - (blends * likeness).sum(0).mean(),  # The regression's own residual, with its penalty.
    }


def _standardised(seen: torch.Tensor, real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both, moved and scaled so that the rows of `real` have mean 0 and a mean squared length of 1."""
    mean = real.mean(0)
    scale = ((real - mean).square().sum(1).mean() + _TINY).rsqrt()
    return (seen - mean) * scale, (real - mean) * scale
