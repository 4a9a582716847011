"""One registry of models: ours, the user's, torchvision's and timm's."""

import difflib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from redistill.errors import RedistillError
from redistill.models import small

Factory = Callable[..., nn.Module]

_FACTORIES: dict[str, Factory] = {
    "convnet": small.convnet,
    "conv3": small.conv3,
    "resnet18_small": small.resnet18_small,
}
_OURS = frozenset(_FACTORIES)


def register_model(name: str, factory: Factory | None = None) -> Any:
    """Let recipes name a model. Also works as a decorator.

    `factory` gets `num_classes`, and `channels` and `image_size` if it has parameters of those names. A model whose
    factory does not take `channels` is given three.
    """
    if factory is None:
        return lambda decorated: register_model(name, decorated)
    if name in _OURS or name.startswith("timm/"):
        raise RedistillError(f"the model name {name!r} is taken. Register yours under another.")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise RedistillError(f"register_model({name!r}, …) takes a function or class that builds the model")
    _FACTORIES[name] = factory
    return factory


def family(name: str) -> str:
    """`registered`, `torchvision` or `timm`."""
    if name in _FACTORIES:
        return "registered"
    known = torchvision.models.list_models(torchvision.models)
    if name in known:
        return "torchvision"
    if name.startswith("timm/"):
        import timm

        # is_model would take `hf-hub:…` and `local-dir:…` too, which are not names.
        if ":" not in name and timm.is_model(name.removeprefix("timm/")):
            return "timm"
        known = [f"timm/{model}" for model in timm.list_models()]
    nearest = difflib.get_close_matches(name, [*_FACTORIES, *known], 1, 0)[0]
    raise RedistillError(f"unknown model {name!r}. The nearest is {nearest}. For your own, see register_model.")


def input_channels(name: str, data_channels: int) -> int:
    """torchvision's and timm's models keep three channels, so that their weights load into the plain model."""
    follows_data = family(name) == "registered" and "channels" in inspect.signature(_FACTORIES[name]).parameters
    return data_channels if follows_data else 3


def build_model(name: str, num_classes: int, channels: int, image_size: int) -> nn.Module:
    """A new network on the CPU, with random weights."""
    kind = family(name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torchvision's note on GoogLeNet's initial weights
            if kind == "torchvision":
                sized = {"image_size": image_size} if name.startswith("vit_") else {}
                model: nn.Module = torchvision.models.get_model(name, num_classes=num_classes, **sized)
                return model
        if kind == "timm":
            return _build_timm(name.removeprefix("timm/"), num_classes, image_size)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RedistillError(f"cannot build {name} for {image_size} px images: {error}") from error
    parameters = inspect.signature(_FACTORIES[name]).parameters
    offered = {"channels": channels, "image_size": image_size}
    taken = {key: value for key, value in offered.items() if key in parameters}
    by_name = "num_classes" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return _FACTORIES[name](num_classes=num_classes, **taken) if by_name else _FACTORIES[name](num_classes, **taken)


def _build_timm(name: str, num_classes: int, image_size: int) -> nn.Module:
    import timm

    config = timm.get_pretrained_cfg(name)
    sized: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    return timm.create_model(name, num_classes=num_classes, **sized)


def logits_of(output: Any) -> torch.Tensor:
    """Inception and GoogLeNet return their auxiliary logits too, while training."""
    logits: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return logits


def try_model(name: str, model: nn.Module, num_classes: int, channels: int, image_size: int) -> float:
    """Refuse a model that cannot take these images. Returns the FLOPs of one image's forward pass."""
    counter = FlopCounterMode(display=False)
    try:
        with counter, torch.no_grad():
            output = logits_of(model.eval()(torch.zeros(1, channels, image_size, image_size)))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RedistillError(
            f"{name} cannot take {channels}-channel images of {image_size} px: {str(error).splitlines()[0]}. "
            "Choose another model or data.image_size."
        ) from error
    if output.shape != (1, num_classes):
        raise RedistillError(f"{name} gives {list(output.shape)} for one image, where [1, {num_classes}] is needed")
    return float(counter.get_total_flops())
