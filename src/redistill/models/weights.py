"""Weights from a user's file or a model hub. Nothing in a file is ever executed."""

import argparse
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
import torchvision
from torch import nn

from redistill.errors import RedistillError, listed
from redistill.models.card import Card, Classes, Preprocessing
from redistill.models.registry import build_model, family

State = dict[str, torch.Tensor]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NESTS = ("state_dict", "model", "net", "model_state_dict", "model_state")
_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")


class Published(NamedTuple):
    """What a hub says of its weights."""

    num_classes: int
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def weights_file(weights: str) -> Path | None:
    """The file that `teacher.weights` names, or None if it names a hub's weights."""
    if weights.lower() == "pretrained" or re.fullmatch(r"IMAGENET1K_\w+", weights):
        return None
    path = Path(os.path.expanduser(weights))
    if not os.path.isfile(path):
        raise RedistillError(f"no weights file {path}. Give a file, `pretrained`, or null to train the teacher.")
    return path


def load_plain(path: Path) -> Any:
    """`torch.load` for tensors, with the NumPy numbers and argparse flags that scripts save beside them."""
    scalar = np.float64(0).__reduce__()[0]
    reconstruct = np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.ndarray]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # as NumPy 1 and NumPy 2 name them
        allowed += [(scalar, f"{module}.scalar"), (reconstruct, f"{module}._reconstruct")]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if (culprit := re.search(r"GLOBAL (\S+)", str(error))) is None:
            raise RedistillError(f"{path} is damaged, or was not written by torch.save") from error
        raise RedistillError(
            f"{path} holds a pickled {culprit[1]}, and loading that could run any code. "
            "Save plain tensors instead: torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise RedistillError(f"{path} is damaged, or was not written by torch.save: {error!s:.120}") from error


def read_state(path: Path) -> State:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        found = safetensors.torch.load_file(path) if is_safetensors else load_plain(path)
    except safetensors.SafetensorError as error:
        raise RedistillError(f"{path} is damaged: {error}") from error
    while isinstance(found, Mapping) and (nest := next((n for n in _NESTS if isinstance(found.get(n), Mapping)), None)):
        found = found[nest]
    tensors = {str(k): v for k, v in found.items() if torch.is_tensor(v)} if isinstance(found, Mapping) else {}
    if not tensors:
        raise RedistillError(f"{path} holds no state dict, at its top or under {', '.join(_NESTS)}")
    return {_PREFIX.sub("", key).replace("._orig_mod.", "."): value for key, value in tensors.items()}


def published(name: str, weights: str = "pretrained") -> Published:
    """Needs no download."""
    if family(name) == "timm":
        import timm

        try:
            config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
        except RuntimeError as error:
            raise RedistillError(f"{name}: {error}") from error
        if config is not None:
            return Published(config.num_classes, config.input_size[-1], tuple(config.mean), tuple(config.std))
    entry = _torchvision_weights(name, weights)
    resize = entry.transforms()
    return Published(len(entry.meta["categories"]), resize.crop_size[0], tuple(resize.mean), tuple(resize.std))


def known_of(model: str, weights: str) -> tuple[Preprocessing | None, Classes | None]:
    """What the weights say of themselves, or else the conventions of their model's family. Downloads no weights."""
    if (path := weights_file(weights)) is None:
        hub = published(model, weights)
        classes = Classes.imagenet() if hub.num_classes == 1000 else Classes.numbered(max(hub.num_classes, 1))
        return Preprocessing(image_size=hub.image_size, mean=hub.mean, std=hub.std), classes
    if (card := _card_in(path)) is not None:
        return card.preprocessing, card.classes
    if family(model) == "registered":
        return None, None
    hub = published(model)
    return Preprocessing(image_size=hub.image_size, mean=hub.mean, std=hub.std), None


def _card_in(path: Path) -> Card | None:
    """The card in a file that redistill wrote. None for any other file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return Card.model_validate_json((file.metadata() or {}).get("redistill", ""))
    except (safetensors.SafetensorError, OSError, ValueError):
        return None


def _torchvision_weights(name: str, weights: str) -> Any:
    if family(name) != "torchvision":
        raise RedistillError(f"{name} has no pretrained weights. Give a file, or choose a torchvision or timm model.")
    choices = torchvision.models.get_model_weights(name).__members__
    # Not DEFAULT: the papers use the first weights, and DEFAULT moves between torchvision's releases.
    wanted = next(iter(choices)) if weights.lower() == "pretrained" else weights
    if wanted not in choices:
        raise RedistillError(f"{name} has no weights {weights}. It has {', '.join(choices)}.")
    return choices[wanted]


def fetch_state(name: str, weights: str, image_size: int) -> State:
    """The state dict that `teacher.weights` or `squeeze.init` names."""
    if (path := weights_file(weights)) is not None:
        return read_state(path)
    published(name, weights)
    try:
        if family(name) == "timm":
            import timm

            config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
            sized: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
            return dict(timm.create_model(name.removeprefix("timm/"), pretrained=True, **sized).state_dict())
        state = _torchvision_weights(name, weights).get_state_dict(check_hash=True, weights_only=True)
        # torchvision's DenseNet files still spell `norm1` as `norm.1`.
        return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", key): value for key, value in state.items()}
    except Exception as error:  # Each hub client has its own exceptions.
        raise RedistillError(
            f"cannot download the weights of {name}: {str(error).strip().splitlines()[0]:.160}. "
            "Fetch the file on a machine with a network, and give its path in place of `pretrained`."
        ) from error


def head_tensors(name: str, channels: int, image_size: int) -> tuple[str, ...]:
    """The tensors whose shape depends on the number of classes."""
    one, other = (build_model(name, classes, channels, image_size).state_dict() for classes in (2, 3))
    return tuple(key for key in one if one[key].shape != other[key].shape)


def load_state(name: str, model: nn.Module, state: State, origin: str, fresh: tuple[str, ...] = ()) -> None:
    """Fill `model`, all but the `fresh` tensors, or say what does not fit."""
    wanted = {key: value for key, value in model.state_dict().items() if key not in fresh}
    missing = [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]
    extra = [key for key in state if key not in wanted and key not in fresh]
    misfits = [key for key in wanted if key in state and state[key].shape != wanted[key].shape]
    if misfits:
        key = misfits[0]
        problem = f"{key} is {list(state[key].shape)} there, but {list(wanted[key].shape)} in the model"
    elif missing or extra:
        problem = f"it lacks {listed(missing, 3)}" if missing else f"the model has no {listed(extra, 3)}"
    else:
        model.load_state_dict({key: state[key] for key in wanted if key in state}, strict=False)
        return
    raise RedistillError(f"{origin} does not fit {name}: {problem}. {_likely_model(state)}")


def _likely_model(state: State) -> str:
    depths = tuple(len({key.split(".")[1] for key in state if key.startswith(f"layer{n}.")}) for n in (1, 2, 3, 4))
    deep = "layer1.0.conv3.weight" in state
    names = {(2, 2, 2, 2): "18", (3, 4, 6, 3): "50" if deep else "34", (3, 4, 23, 3): "101", (3, 8, 36, 3): "152"}
    if depths in names and "conv1.weight" in state:
        small_stem = names[depths] == "18" and state["conv1.weight"].shape[-1] == 3
        return f"It looks like resnet{names[depths]}{'_small' * small_stem}: set teacher.model to that."
    return "Check teacher.model, data.channels and data.image_size."


def plain_state(model: nn.Module) -> State:
    """Contiguous copies on the CPU, as safetensors wants them."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in model.state_dict().items()}
