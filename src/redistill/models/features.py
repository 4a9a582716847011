"""A frozen teacher that also reports its features: what its last linear layer is given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from redistill.models.registry import logits_of


class Embedding(NamedTuple):
    """Float32, with a row for each image."""

    logits: torch.Tensor
    features: torch.Tensor

    @staticmethod
    def joined(parts: Sequence["Embedding"]) -> "Embedding":
        return Embedding(*map(torch.cat, zip(*parts, strict=True)))


def classifier_of(model: nn.Module, example: torch.Tensor) -> nn.Linear | None:
    """The linear layer that runs last, if it gives a row of logits for each image."""
    ran: list[tuple[Any, torch.Size]] = []
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    hooks = [
        layer.register_forward_hook(lambda module, _, output: ran.append((module, output.shape))) for layer in linear
    ]
    shape = logits_of(model(example)).shape
    for hook in hooks:
        hook.remove()
    return ran[-1][0] if ran and ran[-1][1] == shape else None


class Embedder(nn.Module):
    """Takes over a frozen `model`. One that ends in no linear layer has its logits for features."""

    def __init__(self, model: nn.Module, example: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self._seen: torch.Tensor | None = None
        classifier = classifier_of(model, example)
        self._classify: Callable[[torch.Tensor], torch.Tensor] = torch.clone
        if classifier is not None:
            classifier.register_forward_pre_hook(self._keep)
            self._classify = classifier.forward

    def _keep(self, module: nn.Module, inputs: Any) -> None:
        self._seen = inputs[0]

    def forward(self, images: torch.Tensor) -> Embedding:
        logits = logits_of(self.model(images)).float()
        seen, self._seen = self._seen, None
        return Embedding(logits, logits if seen is None else seen.float())

    def from_features(self, features: torch.Tensor) -> Embedding:
        """The embedding of images whose features are known."""
        return Embedding(self._classify(features), features)
