"""Folding a frozen BatchNorm into the convolution before it, for any network.

The pairs are found by watching one forward pass, so no model needs to be traceable or known by name.
"""

import copy
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from redistill.models.registry import logits_of

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_WITH_ACTIVATION = ("BatchNormAct2d", "SyncBatchNormAct")  # timm's


class Norm(NamedTuple):
    """A BatchNorm in eval mode, as the map `output = scale * input + shift` followed by `after`."""

    name: str
    module: Any
    scale: torch.Tensor
    shift: torch.Tensor
    after: nn.Module | None
    """None for a subclass whose forward we do not know."""
    producer: Any
    """The convolution whose output goes here and nowhere else, or None."""


def find_norms(model: nn.Module, example: torch.Tensor) -> list[Norm]:
    """The BatchNorm layers with running statistics, in the order in which they run. `model` is in eval mode."""
    made_by: dict[Any, nn.Module] = {}
    fed_by: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()

    def after_convolution(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        made_by[output.grad_fn] = module
        calls[module] += 1

    def before_norm(module: nn.Module, inputs: Any) -> None:
        fed_by[module] = inputs[0].grad_fn
        calls[module] += 1

    hooks = []
    for module in model.modules():
        if type(module) is nn.Conv2d or type(module).__name__ == "Conv2dSame":
            hooks.append(module.register_forward_hook(after_convolution))
        elif isinstance(module, _BatchNorm) and module.running_var is not None:
            hooks.append(module.register_forward_pre_hook(before_norm))
    with torch.enable_grad():
        uses = _count_uses(logits_of(model(example.clone().requires_grad_())).grad_fn)
    for hook in hooks:
        hook.remove()

    names = {module: name for name, module in model.named_modules()}
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    norms = []
    for norm, node in fed_by.items():
        producer = made_by.get(node)
        once = calls[norm] == places[norm] == 1
        alone = producer is not None and once and uses[node] == calls[producer] == 1
        norms.append(Norm(names[norm], norm, *_affine(norm), _after(norm), producer if alone else None))
    return norms


def _count_uses(root: Any) -> Counter[Any]:
    uses: Counter[Any] = Counter()
    pending = [root] if root is not None else []
    while pending:
        for source, _ in pending.pop().next_functions:
            uses[source] += 1
            if source is not None and uses[source] == 1:
                pending.append(source)
    return uses


def _affine(norm: Any) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight.detach() if norm.affine else 1)
    return scale, (norm.bias.detach() if norm.affine else 0) - norm.running_mean * scale


def _after(norm: Any) -> nn.Module | None:
    if type(norm) in _PLAIN:
        return nn.Identity()
    return copy.deepcopy(norm.act) if type(norm).__name__ in _WITH_ACTIVATION else None


def fold_norms(model: nn.Module, example: torch.Tensor) -> None:
    """Change `model`, which is frozen, in place. Its output stays the same within float error."""
    for norm in find_norms(model, example):
        if (convolution := norm.producer) is not None and norm.after is not None:
            bias = norm.shift if convolution.bias is None else convolution.bias * norm.scale + norm.shift
            convolution.weight = nn.Parameter(convolution.weight * norm.scale[:, None, None, None], False)
            convolution.bias = nn.Parameter(bias, False)
            model.set_submodule(norm.name, norm.after)
