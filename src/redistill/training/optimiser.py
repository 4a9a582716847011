"""The optimiser, and the learning rate as a function of the step, so that a checkpoint needs no scheduler."""

import math
from typing import Any

import torch
from torch import nn

from redistill.recipe.schema import Optimisation
from redistill.runtime.context import Runtime
from redistill.training.muon import Muon


def make_optimizer(model: nn.Module, settings: Optimisation, runtime: Runtime) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = [parameter for parameter in trained if parameter.ndim > 1]
    norm_decay = settings.weight_decay if settings.decay_norms else 0.0
    groups = [
        {"params": weights, "weight_decay": settings.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": norm_decay},
    ]
    fused = runtime.has_fused_optimizers
    if settings.optimizer == "sgd":
        return _sgd(groups, settings, fused)
    if settings.optimizer == "muon":
        # The classifier, which comes last, and a transformer's tokens and positions are left to AdamW.
        hidden = [weight for weight in weights[:-1] if len(weight) > 1]
        others = [weight for weight in weights if all(weight is not one for one in hidden)]
        split = [groups[0] | {"params": hidden}, groups[0] | {"params": others}, groups[1]]
        return Muon(split, settings.lr, settings.momentum, fused, runtime.without_fp16().dtype)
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
