"""How a network begins: its image size and normalisation, and its first weights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from redistill.batches.planner import centre_crops
from redistill.batches.render import crop_one
from redistill.errors import RedistillError
from redistill.models import weights
from redistill.models.classes import Classes
from redistill.models.info import ModelInfo, Preprocessing
from redistill.models.registry import build_model, input_channels
from redistill.recipe.schema import Data, Network, Recipe, Squeeze, Train
from redistill.sources.source import Source
from redistill.sources.split import Split

_SAMPLE = 1000
_LARGEST_FROM_SCRATCH = 64
_LUMA = np.array([[0.299], [0.587], [0.114]])


def choose_preprocessing(settings: Data, split: Split, model: str, known: Preprocessing | None) -> Preprocessing:
    """What the recipe states, then what is `known` of the weights, then what the training images show."""

    def images() -> Source:
        if split.listed_train is None:
            auto = [f"data.{key}" for key in ("image_size", "mean", "std") if getattr(settings, key) == "auto"]
            raise RedistillError(
                f"{(auto or ['data.channels'])[0]} is auto, but neither the weights nor any data.train say what it is. "
                "Set it."
            )
        return split.train

    sample = _Sample(images)
    channels = input_channels(model, _channels(settings, known, sample))
    image_size = settings.image_size
    if image_size == "auto":
        image_size = known.image_size if known else min(sample.typical_side, _LARGEST_FROM_SCRATCH)
    values: dict[str, Any] = {}
    for name in ("mean", "std"):
        found = getattr(settings, name)
        if found == "auto":
            found = getattr(known, name) if known else sample.moment(name, channels)
        if len(found) not in (1, channels):
            raise RedistillError(f"data.{name} has {len(found)} values, but {model} takes {channels} channels")
        values[name] = tuple(found) * (channels // len(found))
    return Preprocessing(image_size=image_size, mirror=bool(settings.mirror), **settings.decoding._asdict(), **values)


def _channels(settings: Data, known: Preprocessing | None, sample: "_Sample") -> int:
    if settings.channels != "auto":
        return int(settings.channels)
    if known:
        return known.channels
    stated = [len(values) for values in (settings.mean, settings.std) if values != "auto"]
    if stated == [1, 1]:
        return 1
    if 3 in stated:
        return 3
    return 1 if sample.is_grey else 3


class _Sample:
    """A spread of the training images, which is read only if something must be measured."""

    def __init__(self, images: Callable[[], Source]) -> None:
        self._images = images

    @cached_property
    def _measured(self) -> tuple[list[int], bool, np.ndarray]:
        """The short sides, whether all are grey, and uint8 [pixels, 3] of their thumbnails."""
        source = self._images()
        sizes, thumbnails = [], []
        grey = True
        for image in source.read(source.spread(_SAMPLE), 3):
            sizes.append(min(image.shape[:2]))
            grey = grey and bool((image == image[:, :, :1]).all())
            box = centre_crops(np.array([image.shape[:2]]))[0]
            thumbnails.append(crop_one(image, box, min(sizes[-1], 64)).reshape(-1, 3).numpy())
        return sizes, grey, np.concatenate(thumbnails)

    @property
    def typical_side(self) -> int:
        return int(np.median(self._measured[0]))

    @property
    def is_grey(self) -> bool:
        return self._measured[1]

    def moment(self, name: str, channels: int) -> tuple[float, ...]:
        pixels = self._measured[2] / 255
        if channels == 1:
            pixels = pixels @ _LUMA
        values = pixels.mean(0) if name == "mean" else pixels.std(0).clip(0.01)
        return tuple(values.round(4).tolist())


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
    return model


def model_for_checks(
    name: str, init: str | None, classes: int, channels: int, image_size: int
) -> tuple[nn.Module, list[Network]]:
    """The same with nothing downloaded, and the weights that were left out for that reason."""
    if init and weights.is_download(name, init):
        return build_model(name, classes, channels, image_size), [Network(model=name, weights=init)]
    return initial_model(name, init, classes, channels, image_size), []
