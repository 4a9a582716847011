"""The networks that a group hands to an algorithm."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from redistill.batches.render import resized
from redistill.models.frozen import Embedding, place
from redistill.models.info import State
from redistill.models.registry import build_model, input_channels, logits_of
from redistill.recipe.schema import Optimisation
from redistill.runtime.context import Runtime, autocast, to_device

PROXY_TRAINING = Optimisation(optimizer="muon", lr=0.012, momentum=0.85, weight_decay=0.1)
"""How recover trains a student of its own, which has only a few dozen steps to learn in."""


def new_network(name: str, classes: int, channels: int, image_size: int, runtime: Runtime) -> nn.Module:
    """The named model, with its own state dict. It takes images of any side, and gives float32 logits.

    It resizes its input, so a tile is enlarged as the student will see it, and computes in the run's precision.
    """
    taken = input_channels(name, channels)
    model = build_model(name, classes, taken, image_size)
    model.__class__ = _resizing(type(model), taken, image_size, runtime.device, runtime.dtype)  # type: ignore[arg-type]
    # `Module.to` would wait for a GPU once for each tensor, and some algorithms make a network at every step.
    return place(model, torch.device("cpu"))._apply(partial(to_device, device=runtime.device))


@cache  # Or `torch.compile` would take each new network for a new kind.
def _resizing(plain: Any, channels: int, image_size: int, device: torch.device, dtype: torch.dtype) -> Any:
    """A subclass, where a wrapper would rename the tensors, and a replaced method would not survive a `deepcopy`."""

    def forward(self: nn.Module, images: torch.Tensor) -> torch.Tensor:
        images = resized(images, image_size).expand(-1, channels, -1, -1).contiguous(memory_format=torch.channels_last)
        with autocast(device, dtype):
            return logits_of(plain.forward(self, images)).float()

    return type(plain.__name__, (plain,), {"forward": forward})


@torch.no_grad()
def largest_activation(network: nn.Module, image: torch.Tensor) -> int:
    """The most values that a layer gives for one image. It leaves `network` unfit for other use."""
    outputs: list[Any] = [image]
    for module in network.modules():
        module.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    network.eval()(image)
    return max(output.numel() for output in outputs if torch.is_tensor(output))


def passed(images: torch.Tensor, network: nn.Module) -> Any:
    """For `Group.compiled`, so that one graph serves every network of a kind."""
    return network(images)


def embed(network: nn.Module, images: torch.Tensor, call: Callable[..., Embedding] | None = None) -> Embedding:
    """The network's float32 `.logits`, and its `.features`, which are what its last linear layer is given.

    `call` is a compiled `call_watched`. The hooks are set outside it, since the compiler cannot set one.
    """
    seen: list[torch.Tensor] = []
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])) for layer in layers]
    try:
        return (call or call_watched)(images, network, seen)
    finally:
        for hook in hooks:
            hook.remove()


def call_watched(images: torch.Tensor, network: nn.Module, seen: list[torch.Tensor]) -> Embedding:
    logits = network(images)
    return Embedding(logits, seen.pop().flatten(1).float() if seen else logits)


def weight_gradient(
    images: torch.Tensor, targets: torch.Tensor, network: nn.Module, weights: State
) -> dict[str, torch.Tensor]:
    """Of the mean cross-entropy, at these `weights`. Unlike `autograd.grad`, it compiles with a second derivative.

    BatchNorm's running statistics stay as they are.
    """

    def entropy(weights: State) -> torch.Tensor:
        buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
        return F.cross_entropy(torch.func.functional_call(network, (weights, buffers), images), targets)

    gradient: dict[str, torch.Tensor] = torch.func.grad(entropy)(weights)
    return gradient
