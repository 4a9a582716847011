"""A student's loss for each row, as float32 [rows], from its float32 [rows, columns] logits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from redistill.batches.views import Batch
from redistill.recipe.schema import Train

Loss = Callable[[torch.Tensor, Batch], torch.Tensor]


def hard_loss(outputs: torch.Tensor, batch: Batch, smoothing: float = 0.0) -> torch.Tensor:
    """Cross-entropy, shared between a mixed view's two classes."""
    own = F.cross_entropy(outputs, batch.targets, reduction="none", label_smoothing=smoothing)
    if batch.own_share == 1:
        return own
    partner = F.cross_entropy(outputs, batch.partner_targets, reduction="none", label_smoothing=smoothing)
    return own.lerp(partner, 1 - batch.own_share)


def kl_loss(outputs: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """KL(teacher ‖ student). As in SRe2L, there is no factor of T²."""
    student, target = ((logits / temperature).log_softmax(dim=1) for logits in (outputs, teacher))
    return F.kl_div(student, target, reduction="none", log_target=True).sum(dim=1)


def student_loss(settings: Train) -> Loss:
    def loss(outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        if settings.loss == "mse":
            soft = (outputs - batch.logits).square().mean(dim=1)
        else:
            soft = kl_loss(outputs, batch.logits, settings.temperature)
        return soft + settings.hard_weight * hard_loss(outputs, batch) if settings.hard_weight else soft

    return hard_loss if settings.labels == "hard" else loss
