"""How a network begins: its image size and normalisation, and its first weights."""

from collections.abc import Callable
from typing import Any

from torch import nn

from redistill.errors import RedistillError
from redistill.models import weights
from redistill.models.classes import Classes
from redistill.models.info import ModelInfo, Preprocessing
from redistill.models.registry import build_model, input_channels
from redistill.recipe.schema import Data, Network, Recipe, Squeeze, Train
from redistill.sources.sample import Sample, sample_of
from redistill.sources.split import Split

_LARGEST_FROM_SCRATCH = 64
# Some libraries start a head of few classes with large weights, whose first gradients wreck a pretrained backbone.
_LARGEST_HEAD_STD = 0.01


def choose_preprocessing(settings: Data, split: Split, model: str, known: Preprocessing | None) -> Preprocessing:
    """What the recipe states, then what is `known` of the weights, then what the training images show."""

    def sample() -> Sample:
        if split.listed_train is None:
            auto = [f"data.{key}" for key in ("image_size", "mean", "std") if getattr(settings, key) == "auto"]
            raise RedistillError(
                f"{(auto or ['data.channels'])[0]} is auto, but neither the weights nor any data.train say what it is. "
                "Set it."
            )
        return sample_of(split.train)

    channels = input_channels(model, _channels(settings, known, sample))
    image_size = settings.image_size
    if image_size == "auto":
        image_size = known.image_size if known else min(sample().typical_side, _LARGEST_FROM_SCRATCH)
    values: dict[str, Any] = {}
    for name in ("mean", "std"):
        found = getattr(settings, name)
        if found == "auto":
            found = getattr(known, name) if known else sample().moment(name, channels)
        if len(found) not in (1, channels):
            raise RedistillError(f"data.{name} has {len(found)} values, but {model} takes {channels} channels")
        values[name] = tuple(found) * (channels // len(found))
    return Preprocessing(image_size=image_size, mirror=bool(settings.mirror), **settings.decoding._asdict(), **values)


def _channels(settings: Data, known: Preprocessing | None, sample: Callable[[], Sample]) -> int:
    if settings.channels != "auto":
        return int(settings.channels)
    if known:
        return known.channels
    stated = [len(values) for values in (settings.mean, settings.std) if values != "auto"]
    if stated == [1, 1]:
        return 1
    if 3 in stated:
        return 3
    return 1 if sample().is_grey else 3


def initial_weights(settings: Squeeze | Train) -> str | None:
    """A backbone with random weights is not worth freezing, so `freeze` implies `pretrained`."""
    if settings.init is None and settings.freeze:
        return "pretrained"
    return settings.init


def model_info_of_data(recipe: Recipe, split: Split, model: str, init: str | None) -> ModelInfo:
    """The classes and preprocessing of a network that is to learn the real images."""
    train = split.train
    if len(train.classes) < 2:
        raise RedistillError(f"{train.where} has one class, {train.classes[0]}. A network needs at least two.")
    known = weights.known_of(model, init)[0] if init else None
    preprocessing = choose_preprocessing(recipe.data, split, model, known)
    return ModelInfo(model=model, classes=Classes(names=tuple(train.classes)), preprocessing=preprocessing)


def initial_model(name: str, init: str | None, classes: int, channels: int, image_size: int) -> nn.Module:
    model = build_model(name, classes, channels, image_size)
    if init:
        head = weights.head_tensors(name, channels, image_size)
        weights.load_state(name, model, weights.fetch_state(name, init, image_size), init, fresh=head)
        for key, weight in model.state_dict().items():
            if key in head and weight.ndim > 1:
                weight.mul_((_LARGEST_HEAD_STD / weight.std()).clamp(max=1))
    return model


def model_for_checks(
    name: str, init: str | None, classes: int, channels: int, image_size: int
) -> tuple[nn.Module, list[Network]]:
    """`initial_model` without any download, and the weights that were left out because they need one."""
    if init and weights.is_download(name, init):
        return build_model(name, classes, channels, image_size), [Network(model=name, weights=init)]
    return initial_model(name, init, classes, channels, image_size), []
