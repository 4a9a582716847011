"""Frozen networks: a `Labeller` gives logits, a `Backbone` features, and an `Embedder` both, with gradients."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from redistill.errors import RedistillError
from redistill.models.folding import fold_norms
from redistill.models.info import Preprocessing
from redistill.models.registry import logits_of
from redistill.runtime.context import Runtime

_PIXELS_A_CALL = {"cpu": 8 * 224 * 224, "cuda": 256 * 224 * 224}  # Larger calls need more memory, for little gain.


def frozen(model: nn.Module) -> nn.Module:
    return model.eval().requires_grad_(False)


def place(model: nn.Module, device: torch.device) -> nn.Module:
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def example_for(preprocessing: Preprocessing) -> torch.Tensor:
    return torch.zeros(2, preprocessing.channels, preprocessing.image_size, preprocessing.image_size)


def images_a_call(image_size: int, device: torch.device, times: int = 1) -> int:
    """How many images a frozen network is given at once. `times` multiplies the usual amount of work."""
    return min(1024 * times, max(1, times * _PIXELS_A_CALL.get(device.type, 1) // image_size**2))


def use_batch_statistics(model: nn.Module, use: bool) -> None:
    """Switch BatchNorm alone; dropout stays as it is."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.train(use)


@dataclass(eq=False)
class Labeller:
    """Normalised images in, float32 logits [batch_size, classes] out, averaged over the teachers.

    Modifies `models` in place. With `train_mode`, BatchNorm uses the statistics of each `group` of images.
    `classes` picks some of the teachers' outputs, and `batch_size` is the size to compile for.
    """

    models: Sequence[nn.Module]
    preprocessing: Preprocessing
    runtime: Runtime
    classes: Sequence[int] | None = None
    batch_size: int = 0
    train_mode: bool = False

    def __post_init__(self) -> None:
        device = self.runtime.device
        self._classes = None if self.classes is None else torch.tensor(self.classes, device=device)
        self._models = nn.ModuleList(map(frozen, self.models))
        for model in self._models:
            if not self.train_mode:
                fold_norms(model, example_for(self.preprocessing))
            for norm in (module for module in model.modules() if isinstance(module, _BatchNorm)):
                norm.momentum = 0.0  # A label must not depend on the batches before it.
        place(self._models, device)
        self.chunk = images_a_call(self.preprocessing.image_size, device, times=2)
        compiled_size = self.batch_size if self.train_mode else min(self.batch_size, self.chunk)
        self._call = self.runtime.compiled(self._forward, compiled_size)

    def _forward(self, images: torch.Tensor) -> torch.Tensor:
        with self.runtime.autocast():
            logits = torch.stack([logits_of(model(images)).float() for model in self._models]).mean(0)
        return logits if self._classes is None else logits[:, self._classes]

    @torch.no_grad()
    def __call__(self, images: torch.Tensor, group: int = 0) -> torch.Tensor:
        logits = []
        for part in images.split((group or len(images)) if self.train_mode else self.chunk):
            if self.train_mode:
                use_batch_statistics(self._models, len(part) > 1)  # One image has no statistics of its own.
            logits.append(self._call(part))
        return torch.cat(logits)


class Embedding(NamedTuple):
    """Float32, [batch_size, classes] and [batch_size, width]."""

    logits: torch.Tensor
    features: torch.Tensor

    @staticmethod
    def joined(parts: Sequence["Embedding"]) -> "Embedding":
        return parts[0] if len(parts) == 1 else Embedding(*map(torch.cat, zip(*parts, strict=True)))


def _last_linear(model: nn.Module, example: torch.Tensor) -> tuple[nn.Linear, torch.Tensor, torch.Tensor] | None:
    """The linear layer that runs last, its output and the model's logits, if those two have one shape."""
    last: dict[str, Any] = {}
    hooks = [
        module.register_forward_hook(lambda layer, _, output: last.update(layer=layer, output=output))
        for module in model.modules()
        if isinstance(module, nn.Linear)
    ]
    logits = logits_of(model(example))
    for hook in hooks:
        hook.remove()
    return (last["layer"], last["output"], logits) if last and last["output"].shape == logits.shape else None


class Embedder(nn.Module):
    """Takes over a frozen `model`. One that ends in no linear layer has its logits for features."""

    def __init__(self, model: nn.Module, example: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self._seen: torch.Tensor | None = None
        self._classify: Callable[[torch.Tensor], torch.Tensor] = torch.clone
        if last := _last_linear(model, example):
            classifier = last[0]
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


@torch.no_grad()
def head_of(name: str, model: nn.Module, channels: int, image_size: int) -> nn.Linear:
    """The linear layer whose output is the model's. Puts `model` in eval mode."""
    if last := _last_linear(model.eval(), torch.ones(1, channels, image_size, image_size)):
        head, output, logits = last
        if head.bias is not None and torch.equal(output, logits):
            return head
    raise RedistillError(
        f"{name} does not end in one linear layer with a bias, so there is no head to train alone. "
        "Choose another model, or set freeze to false."
    )


class Backbone:
    """Normalised images on the device in, float32 features [batch_size, width] out. `model` is copied."""

    def __init__(self, model: nn.Module, channels: int, image_size: int, runtime: Runtime) -> None:
        example = torch.zeros(2, channels, image_size, image_size)
        model = frozen(copy.deepcopy(model))
        fold_norms(model, example)
        self._embedder = place(Embedder(model, example), runtime.device)
        self._channels = channels
        self._runtime = runtime
        self.batch_size = images_a_call(image_size, runtime.device)
        self._call = runtime.compiled(self._forward, self.batch_size)

    def _forward(self, images: torch.Tensor) -> torch.Tensor:
        with self._runtime.autocast():
            features: torch.Tensor = self._embedder(images.expand(-1, self._channels, -1, -1)).features
        return features

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        # A copy, since a class token is a view that would keep all the other tokens in memory.
        return torch.cat([self._call(part).clone() for part in images.split(self.batch_size)])
