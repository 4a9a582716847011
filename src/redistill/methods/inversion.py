"""SRe2L's loss: the teacher's cross-entropy, its BatchNorm statistics, and priors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from redistill.models.statistics import Moments, Observed
from redistill.recipe.schema import Recover
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime

LOSS_NAMES = ("loss", "cross_entropy", "statistics")


def statistics_distance(seen: Moments, wanted: Moments, first_weight: float) -> torch.Tensor:
    """The sum over layers of ‖mean − wanted mean‖₂ + ‖variance − wanted variance‖₂."""

    def norms(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([torch.linalg.vector_norm(one - other) for one, other in zip(ones, others, strict=True)])

    layers = norms(seen.means, wanted.means) + norms(seen.variances, wanted.variances)
    return first_weight * layers[0] + layers[1:].sum()


def total_variation(x: torch.Tensor) -> torch.Tensor:
    """The L2 norms of the batch's horizontal, vertical and two diagonal differences, summed."""
    pairs = [
        (x[..., :, :-1], x[..., :, 1:]),
        (x[..., :-1, :], x[..., 1:, :]),
        (x[..., 1:, :-1], x[..., :-1, 1:]),
        (x[..., :-1, :-1], x[..., 1:, 1:]),
    ]
    return torch.stack([torch.linalg.vector_norm(one - other) for one, other in pairs]).sum()


class Inversion:
    """One teacher's loss on a batch of views: float32 [3], as in `LOSS_NAMES`."""

    def __init__(self, teacher: Observed, settings: Recover, rows: int, runtime: Runtime) -> None:
        self.teacher, self._settings, self._runtime = teacher, settings, runtime
        self._call = Compiled(self._losses, rows, runtime.compile)

    def __call__(self, views: torch.Tensor, targets: torch.Tensor, wanted: Moments) -> torch.Tensor:
        losses: torch.Tensor = self._call(views, targets, wanted)
        return losses

    def _losses(self, views: torch.Tensor, targets: torch.Tensor, wanted: Moments) -> torch.Tensor:
        settings = self._settings
        with self._runtime.autocast():
            logits, seen = self.teacher(views)
        cross_entropy = F.cross_entropy(logits, targets)
        statistics = (
            statistics_distance(seen, wanted, settings.first_bn_multiplier) if seen.means else logits.new_zeros(())
        )
        loss = cross_entropy + settings.r_bn * statistics
        if settings.tv_l2:
            loss = loss + settings.tv_l2 * total_variation(views)
        if settings.l2_scale:
            loss = loss + settings.l2_scale * torch.linalg.vector_norm(views, dim=(1, 2, 3)).mean()
        return torch.stack([loss, cross_entropy, statistics])
