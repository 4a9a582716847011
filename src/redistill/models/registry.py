"""One registry of models: ours, the user's, torchvision's, timm's and Hugging Face's."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from redistill.errors import RedistillError, nearest
from redistill.models import convnets, huggingface
from redistill.recipe.source_code import code_inputs

Factory = Callable[..., nn.Module]

_BUILT_IN: dict[str, Factory] = {
    "convnet": convnets.convnet,
    "alexnet_dc": convnets.alexnet_dc,
    "vgg11_dc": convnets.vgg11_dc,
    **{f"conv{depth}": partial(convnets.batch_norm_convnet, depth=depth) for depth in (3, 4, 5, 6)},
    **{f"conv{depth}_in": partial(convnets.instance_norm_convnet, depth=depth) for depth in (3, 4, 5)},
    **{f"resnet{depth}_small": partial(convnets.resnet_small, depth=depth) for depth in (18, 34, 50, 101, 152)},
}
_FACTORIES = dict(_BUILT_IN)
# The shipped recipes rely on these. Under any other built-in name, the user's model wins.
_RESERVED = ("convnet", "conv3", "resnet18_small")


def register_model(name: str, factory: Factory | None = None) -> Any:
    """Let recipes name a model. Also works as a decorator.

    `factory` gets `num_classes`, and `channels` and `image_size` if it has parameters of those names. A model whose
    factory does not take `channels` is given three.
    """
    if factory is None:
        return lambda decorated: register_model(name, decorated)
    if name in _RESERVED or name.startswith("timm/"):
        raise RedistillError(f"the model name {name!r} is taken. Register yours under another.")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise RedistillError(f"register_model({name!r}, …) takes a function or class that builds the model")
    _FACTORIES[name] = factory
    return factory


def model_code(name: str) -> dict[str, str]:
    """Digests of a registered model's code, for a stage's inputs. Other models have none."""
    return code_inputs(f"the model {name}", _FACTORIES[name]) if name in _FACTORIES else {}


@torch.no_grad()
def sample_answers(model: nn.Module, channels: int, image_size: int) -> list[float]:
    """Some fp32 logits of fixed noise. They show whether a registered model still computes what it was trained to."""
    noise = np.random.RandomState(0).standard_normal((2, channels, image_size, image_size))
    logits = logits_of(model.eval()(torch.from_numpy(noise).float()))
    return [round(value, 4) for value in logits[:, :8].flatten().tolist()]


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN and _FACTORIES[name] is _BUILT_IN[name]


def family(name: str) -> str:
    """`registered`, `torchvision`, `timm` or `hf`."""
    if name in _FACTORIES:
        return "registered"
    if name.startswith(huggingface.PREFIX):
        return "hf"
    import torchvision  # It takes over a second, which our own models need not wait for.

    known = torchvision.models.list_models(torchvision.models)
    if name in known:
        return "torchvision"
    if name.startswith("timm/"):
        import timm

        # is_model would take `hf-hub:…` and `local-dir:…` too, which are not names.
        if ":" not in name and timm.is_model(name.removeprefix("timm/")):
            return "timm"
        known = [f"timm/{model}" for model in timm.list_models()]
    raise RedistillError(
        f"unknown model {name!r}. The nearest is {nearest(name, [*_FACTORIES, *known])}. "
        "A Hugging Face model is hf/OWNER/NAME or hf/FOLDER. Your own needs register_model, in a --plugin or script."
    )


def input_channels(name: str, data_channels: int) -> int:
    """torchvision's and timm's models keep three channels, so that their weights load into the plain model."""
    if family(name) == "hf":
        return huggingface.architecture_of(name).channels
    follows_data = family(name) == "registered" and "channels" in inspect.signature(_FACTORIES[name]).parameters
    return data_channels if follows_data else 3


def build_model(name: str, num_classes: int, channels: int, image_size: int) -> nn.Module:
    """A new network on the CPU, with random weights."""
    kind = family(name)
    try:
        if kind == "torchvision":
            import torchvision

            sized = {"image_size": image_size} if name.startswith("vit_") else {}
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # GoogLeNet's, on initial weights
                return torchvision.models.get_model(name, num_classes=num_classes, **sized)
        if kind == "timm":
            return build_timm(name, image_size, num_classes=num_classes)
        if kind == "hf":
            return huggingface.Network(huggingface.architecture_of(name), num_classes)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RedistillError(f"cannot build {name} for {image_size} px images: {error}") from error
    factory = _FACTORIES[name]
    parameters = inspect.signature(factory).parameters
    offered = {"channels": channels, "image_size": image_size}
    taken = {key: value for key, value in offered.items() if key in parameters}
    by_name = "num_classes" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return factory(num_classes=num_classes, **taken) if by_name else factory(num_classes, **taken)


def build_timm(name: str, image_size: int | None, **options: Any) -> nn.Module:
    """`options` are those of `timm.create_model`. With no `image_size`, it has its own."""
    import timm

    name = name.removeprefix("timm/")
    config = timm.get_pretrained_cfg(name)
    if image_size and config and config.fixed_input_size:
        options["img_size"] = image_size
    return timm.create_model(name, **options)


def logits_of(output: Any) -> torch.Tensor:
    """Inception and GoogLeNet return their auxiliary logits too, while training."""
    logits: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return logits


def takes_size(model: nn.Module, channels: int, image_size: int) -> bool:
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, channels, image_size, image_size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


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
