"""The optimiser, and the learning rate as a function of the step, so that a checkpoint needs no scheduler."""

import math
from typing import Any

import torch
from torch import nn

from redistill.recipe.schema import Optimisation


def make_optimizer(model: nn.Module, settings: Optimisation, device: torch.device) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = [parameter for parameter in trained if parameter.ndim > 1]
    norm_decay = settings.weight_decay if settings.decay_norms else 0.0
    groups = [
        {"params": weights, "weight_decay": settings.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": norm_decay},
    ]
    fused = device.type in ("cpu", "cuda")
    if settings.optimizer == "sgd":
        return _sgd(groups, settings, fused)
    if settings.optimizer == "muon":
        # The classifier, which comes last, and a transformer's tokens and positions are left to AdamW.
        hidden = [weight for weight in weights[:-1] if len(weight) > 1]
        others = [weight for weight in weights if all(weight is not one for one in hidden)]
        split = [groups[0] | {"params": hidden}, groups[0] | {"params": others}, groups[1]]
        return Muon(split, settings.lr, settings.momentum, fused)
    return torch.optim.AdamW(groups, settings.lr, fused=fused)


def _sgd(groups: list[dict[str, Any]], settings: Optimisation, fused: bool) -> torch.optim.SGD:
    """Momentum starts at zero. Fused SGD would leave it uninitialised if fp16 overflowed in the first step."""
    optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, fused=fused)
    if settings.momentum:
        for group in groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(settings: Optimisation, step: int, steps_an_epoch: int, epochs: int) -> float:
    epoch = step // steps_an_epoch if settings.schedule_unit == "epoch" else step / steps_an_epoch
    progress = epoch / (epochs * settings.slowdown)
    decay = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "step": 1.0 if progress <= 0.5 else 0.1,
        "multistep": 0.2 ** sum(epoch >= epochs * settings.slowdown * sixths // 6 for sixths in (4, 5)),
        "constant": 1.0,
    }
    warmup = min(1.0, (step + 1) / max(1.0, settings.warmup_epochs * steps_an_epoch))
    return settings.lr * warmup * decay[settings.schedule]


_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ADAMW_RMS = 0.2  # The size of AdamW's usual update, so that one learning rate serves both.


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors, with the singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (torch.linalg.matrix_norm(matrix) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Muon for the first group of parameters, each as a matrix with a row for each output. AdamW for the others.

    Muon (Jordan et al., 2024) is momentum, orthogonalised so that rare directions learn as fast as common ones. torch's
    own takes neither convolutions nor biases, and computes in bf16, which most CPUs only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float, fused: bool) -> None:
        # Fused by group. Were the whole optimiser fused, the loss scaler would leave unscaling and skipping to `step`.
        super().__init__([group | {"fused": fused} for group in groups], lr)
        self.param_groups[0]["momentum"] = momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not (state := self.state[weight]):  # AdamW refuses to load a state with no step.
                state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
            state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            update = orthogonalised(weight.grad.lerp(state["momentum"], group["momentum"]).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5)
            weight.grad = None
        super().step()
