"""A pretrained network taken apart: the frozen layers that make features, and the linear head that reads them."""

import copy

import torch
from torch import nn

from redistill.errors import RedistillError
from redistill.models.features import Embedder, classifier_of
from redistill.models.folding import fold_norms
from redistill.models.frozen import frozen, place
from redistill.models.registry import logits_of
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime

_PIXELS_A_CALL = {"cpu": 8 * 224 * 224, "cuda": 256 * 224 * 224}


def rows_a_call(side: int, device: torch.device) -> int:
    return min(1024, max(1, _PIXELS_A_CALL.get(device.type, 1) // side**2))


@torch.no_grad()
def head_of(name: str, model: nn.Module, channels: int, side: int) -> nn.Linear:
    """The linear layer whose output is the model's. Puts `model` in eval mode."""
    example = torch.ones(1, channels, side, side)
    head = classifier_of(model.eval(), example)
    if head is not None:
        outputs = []
        hook = head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
        logits = logits_of(model(example))
        hook.remove()
        if head.bias is not None and torch.equal(outputs[-1], logits):
            return head
    raise RedistillError(
        f"{name} does not end in one linear layer with a bias, so there is no head to train alone. "
        "Choose another model, or set freeze to false."
    )


class Backbone:
    """Normalised [n, channels, side, side] on the device in, float32 features [n, width] out. `model` is copied."""

    def __init__(self, model: nn.Module, channels: int, side: int, runtime: Runtime) -> None:
        example = torch.zeros(2, channels, side, side)
        model = frozen(copy.deepcopy(model))
        fold_norms(model, example)
        self._embedder = place(Embedder(model, example), runtime.device)
        self._channels = channels
        self._runtime = runtime
        self.rows = rows_a_call(side, runtime.device)
        self._call = Compiled(self._forward, self.rows, runtime.compile)

    def _forward(self, images: torch.Tensor) -> torch.Tensor:
        with self._runtime.autocast():
            features: torch.Tensor = self._embedder(images.expand(-1, self._channels, -1, -1)).features
        return features

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        # A copy, since a class token is a view that would keep all the other tokens in memory.
        return torch.cat([self._call(part).clone() for part in images.split(self.rows)])
