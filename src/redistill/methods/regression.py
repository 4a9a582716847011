"""Our loss: what a ridge regression on the views fails to learn about real images.

It stands in for the student. Each real image is written as a blend of the views, by their features. The same blend of
the views' logits should then give that image's logits.
"""

import torch

from redistill.models.features import Embedder, Embedding
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime

LOSS_NAMES = ("loss", "logit_error", "feature_error")

_RIDGE = 0.1  # Real images' centred features are scaled to a mean squared length of 1.
_TINY = 1e-12


class Regression:
    """One teacher's loss on a batch of views: float32 [3], as in `LOSS_NAMES`. Errors are shares of variance."""

    def __init__(self, teacher: Embedder, rows: int, runtime: Runtime) -> None:
        self.teacher, self._runtime = teacher, runtime
        self._call = Compiled(self._embed, rows, runtime.compile)

    def _embed(self, views: torch.Tensor) -> Embedding:
        with self._runtime.autocast():
            seen: Embedding = self.teacher(views)
        return seen

    def __call__(self, views: torch.Tensor, real: Embedding) -> torch.Tensor:
        seen = self._call(views)
        features, real_features = _standardised(seen.features, real.features)
        logits, real_logits = _standardised(*(z - z.mean(1, keepdim=True) for z in (seen.logits, real.logits)))
        gram = features @ features.T + _RIDGE * torch.eye(len(views), device=views.device)
        likeness = features @ real_features.T
        blends = torch.linalg.solve_ex(gram, likeness).result  # Unlike `solve`, it does not wait for the device.
        logit_error = (blends.T @ logits - real_logits).square().sum(1).mean()
        feature_error = 1 - (blends * likeness).sum(0).mean()  # The regression's own residual, with its penalty.
        return torch.stack([logit_error + feature_error, logit_error, feature_error])


def _standardised(seen: torch.Tensor, real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both, moved and scaled so that the rows of `real` have mean 0 and a mean squared length of 1."""
    mean = real.mean(0)
    scale = ((real - mean).square().sum(1).mean() + _TINY).rsqrt()
    return (seen - mean) * scale, (real - mean) * scale
