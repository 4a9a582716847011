"""The weights that a recipe names, in a file or on a hub, and how they fill a model."""

import hashlib
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import torchvision
import xxhash
from torch import nn

from redistill.errors import RedistillError
from redistill.models import fitting, huggingface
from redistill.models.card import Card, Classes, Preprocessing
from redistill.models.files import State as State
from redistill.models.files import load_plain as load_plain
from redistill.models.files import read_state as read_state
from redistill.models.registry import build_model, build_timm, family
from redistill.models.repository import IMAGENET_MEAN as IMAGENET_MEAN
from redistill.models.repository import IMAGENET_STD as IMAGENET_STD
from redistill.models.repository import Repository
from redistill.runtime.console import warn

# torchvision's weights for these expect the model to renormalise its input, which a new model does not do.
# A state dict says so with this one further tensor, which stays with it through fine-tuning.
_TRANSFORMING = ("googlenet", "inception_v3")
_TRANSFORMS_INPUT = "transforms_input"
_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")


class Published(NamedTuple):
    """What a hub says of its weights."""

    num_classes: int
    """0 for a backbone without a classifier."""
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _file_and_part(weights: str) -> tuple[Path | None, str | None]:
    """`FILE#PART` names one of several networks in a file."""
    if weights.lower() == "pretrained" or re.fullmatch(r"IMAGENET1K_\w+", weights):
        return None, None
    whole = os.path.expanduser(weights)
    if os.path.isfile(whole):
        return Path(whole), None
    file, _, part = whole.rpartition("#")
    if os.path.isfile(file):
        return Path(file), part
    raise RedistillError(f"no weights file {whole}. Give a file, `pretrained`, or null to train the teacher.")


def weights_file(weights: str) -> Path | None:
    """The file that `weights` names, or None if it names a hub's weights."""
    return _file_and_part(weights)[0]


def is_download(model: str, weights: str) -> bool:
    """Whether `fetch_state` may need the network."""
    return weights_file(weights) is None and not (family(model) == "hf" and Repository(model).folder)


def identity(model: str, weights: str) -> str:
    """Changes whenever the weights do. Downloads nothing."""
    path, part = _file_and_part(weights)
    if path is not None:
        found = _digest(path) if part is None else f"{_digest(path)}#{part}"
    elif family(model) == "hf" and (repository := Repository(model)).folder:
        found = " ".join(map(_digest, [repository.folder / "config.json", *repository.weight_files()]))
    else:
        found = weights.lower()
    if model in _TRANSFORMING and family(model) == "torchvision" and (path is None or _is_torchvisions(model, path)):
        return f"{found}, {_TRANSFORMS_INPUT}"
    return found


def _digest(path: Path, algorithm: Any = xxhash.xxh3_64) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def published(name: str, weights: str = "pretrained") -> Published:
    """Downloads no weights."""
    if family(name) == "hf":
        if weights.lower() != "pretrained":
            raise RedistillError(f"{name} has no weights {weights}. Give `pretrained` or a file.")
        repository = Repository(name)
        classes = repository.classes()
        return Published(len(classes.names) if classes else 0, **repository.preprocessing().model_dump())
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
    path = weights_file(weights)
    if path is not None and (card := _card_in(path)) is not None:
        return card.preprocessing, card.classes
    if path is not None and family(model) == "registered":
        return None, None
    hub = published(model) if path else published(model, weights)
    preprocessing = Preprocessing(image_size=hub.image_size, mean=hub.mean, std=hub.std)
    if path is not None or hub.num_classes == 0:
        return preprocessing, None
    if family(model) == "hf":
        return preprocessing, Repository(model).classes()
    return preprocessing, Classes.of_count(hub.num_classes)


def _card_in(path: Path) -> Card | None:
    """The card in a file that redistill wrote. None for any other file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return Card.model_validate_json((file.metadata() or {}).get("redistill", ""))
    except (safetensors.SafetensorError, OSError, ValueError):
        return None


def class_count(model: str, weights: str, preprocessing: Preprocessing) -> int:
    """The number of logits. Refuses weights that do not fit, or that have no classifier. Downloads no weights."""
    if weights_file(weights) is None:
        count = published(model, weights).num_classes
    else:
        wanted, head = _layout(model, preprocessing.channels, preprocessing.image_size)
        state = fitting.renamed(fetch_state(model, weights, preprocessing.image_size), wanted, None)
        _require_fit(model, state, wanted, weights, head)
        lengths = [len(state[key]) for key in head if key in state and state[key].ndim]
        if not lengths:  # Layers that only a fresh head may replace are a misfit here.
            _require_fit(model, state, {key: value for key, value in wanted.items() if key not in head}, weights, ())
        count = lengths[-1] if lengths else 0
    if count == 0:
        raise RedistillError(
            f"the weights of {model} ({weights}) have no classifier. To train one on your images, set "
            f"teacher.weights=null squeeze.init={weights} squeeze.freeze=true"
        )
    return count


def _torchvision_weights(name: str, weights: str) -> Any:
    if family(name) != "torchvision":
        raise RedistillError(
            f"{name} has no pretrained weights. Give a file, or choose a torchvision, timm or Hugging Face model."
        )
    choices = torchvision.models.get_model_weights(name).__members__
    # Not DEFAULT: the papers use the first weights, and DEFAULT moves between torchvision's releases.
    wanted = next(iter(choices)) if weights.lower() == "pretrained" else weights
    if wanted not in choices:
        raise RedistillError(f"{name} has no weights {weights}. It has {', '.join(choices)}.")
    return choices[wanted]


def fetch_state(name: str, weights: str, image_size: int) -> State:
    """The state dict that `weights` names, for `load_state`."""
    path, part = _file_and_part(weights)
    state = _download(name, weights, image_size) if path is None else read_state(path, part)
    if family(name) == "hf" and huggingface.ARCHITECTURE not in state:
        return huggingface.converted(name, state)
    if name in _TRANSFORMING and family(name) == "torchvision":
        if path is None or _is_torchvisions(name, path):
            state[_TRANSFORMS_INPUT] = torch.ones(())
        elif _TRANSFORMS_INPUT not in state and _card_in(path) is None:
            warn(
                f"{path} does not say whether {name} was trained with transform_input, so it runs without. If it "
                "descends from torchvision's weights, set data.mean=[0.5] data.std=[0.5], which does the same."
            )
    return state


def _download(name: str, weights: str, image_size: int) -> State:
    published(name, weights)
    if family(name) == "hf":
        return Repository(name).state()
    try:
        if family(name) == "timm":
            return dict(build_timm(name, image_size, pretrained=True).state_dict())
        return dict(_torchvision_weights(name, weights).get_state_dict(check_hash=True, weights_only=True))
    except Exception as error:  # Each hub client has its own exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise RedistillError(
            f"cannot download the weights of {name}: {reason:.160}. "
            "Fetch the file on a machine with a network, and give its path in place of `pretrained`."
        ) from error


def _is_torchvisions(name: str, path: Path) -> bool:
    """By its name, or by the start of its SHA-256, with which that name ends."""
    official = Path(_torchvision_weights(name, "pretrained").url)
    return path.name == official.name or _digest(path, "sha256").startswith(official.stem.rpartition("-")[2])


def _layout(name: str, channels: int, image_size: int) -> tuple[State, tuple[str, ...]]:
    """A model's tensors for two classes, and the names of those whose shape depends on the number of classes."""
    # Not every model can be built without memory, but those of transformers can, and they are slow to initialise.
    with torch.device("meta") if family(name) == "hf" else nullcontext():
        one = build_model(name, 2, channels, image_size).state_dict()
        other = build_model(name, 3, channels, image_size).state_dict()
    return one, tuple(key for key in one if one[key].shape != other[key].shape)


def head_tensors(name: str, channels: int, image_size: int) -> tuple[str, ...]:
    """The tensors whose shape depends on the number of classes."""
    return _layout(name, channels, image_size)[1]


def load_state(name: str, model: nn.Module, state: State, origin: str, fresh: tuple[str, ...] = ()) -> None:
    """Fill `model`, all but the `fresh` tensors, or say what does not fit."""
    if _TRANSFORMS_INPUT in state and hasattr(model, "transform_input"):
        model.transform_input = True  # type: ignore[assignment]
        model.register_buffer(_TRANSFORMS_INPUT, torch.ones(()))
    filled = model.state_dict()  # It carries the layers' versions, without which MNASNet refuses to load.
    state = fitting.renamed(state, filled, origin)
    _require_fit(name, state, filled, origin, fresh)
    filled.update({key: value for key, value in state.items() if key in filled and key not in fresh})
    model.load_state_dict(filled)


def _require_fit(name: str, state: State, wanted: State, origin: str, fresh: tuple[str, ...]) -> None:
    if not any(key.startswith(_AUXILIARY) for key in state):  # torchvision drops them, and no logit depends on them.
        fresh = (*fresh, *(key for key in wanted if key.startswith(_AUXILIARY)))
    if problem := fitting.misfit(state, wanted, (*fresh, huggingface.ARCHITECTURE)):
        raise RedistillError(f"{origin} does not fit {name}: {problem}. {fitting.remedy(name, state)}")


def restore(model: str, state: State, num_classes: int, channels: int, image_size: int, origin: str) -> nn.Module:
    """A network with these weights. A Hugging Face model that we stored needs neither its folder nor the Hub."""
    network: nn.Module
    if family(model) == "hf" and huggingface.ARCHITECTURE in state:
        network = huggingface.Network(huggingface.architecture_in(state, origin), num_classes)
        if state.keys() != network.state_dict().keys():
            state = huggingface.updated(state, num_classes, origin)
    else:
        network = build_model(model, num_classes, channels, image_size)
    load_state(model, network, state, origin)
    return network


def plain_state(model: nn.Module) -> State:
    """Contiguous copies on the CPU, as safetensors wants them."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in model.state_dict().items()}
