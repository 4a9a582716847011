"""The weights that a recipe names, in a file or on a hub, and how they fill a model."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import safetensors
import torch
import xxhash
from PIL import Image
from torch import nn

from redistill.errors import RedistillError
from redistill.models import convnets, files, huggingface
from redistill.models.classes import Classes
from redistill.models.files import read_state
from redistill.models.info import ModelInfo, Preprocessing, Published, State
from redistill.models.registry import build_model, build_timm, family, is_built_in

# torchvision's weights for these expect the model to renormalise its input, which a new model does not do.
# A state dict says so with this one further tensor, which stays with it through fine-tuning.
_TRANSFORMING = ("googlenet", "inception_v3")
_TRANSFORMS_INPUT = "transforms_input"
_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")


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
    return weights_file(weights) is None and not (family(model) == "hf" and huggingface.folder_of(model))


def identity(model: str, weights: str) -> str:
    """Text that changes whenever the weights do. Downloads nothing."""
    path, part = _file_and_part(weights)
    if path is not None:
        found = _digest(path) if part is None else f"{_digest(path)}#{part}"
    elif family(model) == "hf" and (folder := huggingface.folder_of(model)):
        found = " ".join(map(_digest, huggingface.files_in(folder)))
    else:
        found = weights.lower()
    return f"{found}, {_TRANSFORMS_INPUT}" if _transforms_input(model, path) else found


def _digest(path: Path, algorithm: Any = xxhash.xxh3_64) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def published(name: str, weights: str = "pretrained") -> Published:
    """What the model's library says of these weights. Downloads no weights."""
    if family(name) == "hf":
        if weights.lower() != "pretrained":
            raise RedistillError(f"{name} has no weights {weights}. Give `pretrained` or a file.")
        return huggingface.published(name)
    if family(name) == "timm":
        import timm

        try:
            config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
        except RuntimeError as error:
            raise RedistillError(f"{name}: {error}") from error
        if config is not None:
            # timm gives the width of a CLIP tower's projection as its number of classes. Unlike any of timm's label
            # sets, those widths are multiples of 128, as is the 0 of a bare backbone.
            classes = Classes.of_count(config.num_classes) if config.num_classes % 128 else None
            preprocessing = Preprocessing(image_size=config.input_size[-1], mean=config.mean, std=config.std)
            return Published(preprocessing, classes, config.crop_pct, config.crop_mode, config.interpolation)
    entry = _torchvision_weights(name, weights)
    own = entry.transforms()
    preprocessing = Preprocessing(image_size=own.crop_size[0], mean=own.mean, std=own.std)
    classes = Classes.of_count(len(entry.meta["categories"]))
    return Published(preprocessing, classes, own.crop_size[0] / own.resize_size[0], "center", own.interpolation.value)


def known_of(model: str, weights: str) -> tuple[Preprocessing | None, Classes | None]:
    """What the weights say of themselves, or else the conventions of their model's family. Downloads no weights."""
    path, part = _file_and_part(weights)
    if path is None:
        return published(model, weights)[:2]
    if (model_info := stored_model_info(weights)) is not None:
        return model_info.preprocessing, model_info.classes
    if family(model) != "registered":
        return published(model).preprocessing, None
    if is_built_in(model) and convnets.rded_depth(state := read_state(path, part)):
        return convnets.rded_preprocessing(state), None
    return None, None


def validation_transform(
    model: str, weights: str, preprocessing: Preprocessing, val_crop: float | str
) -> Callable[[Image.Image], torch.Tensor] | None:
    """The resize and crop that the weights' own library validates with, giving uint8 [channels, size, size].

    None for weights that redistill trained, and for a file of a model that has no one transform.
    """
    path = weights_file(weights)
    if path is not None and (family(model) not in ("timm", "hf") or stored_model_info(weights)):
        return None
    from timm.data import create_transform

    own = published(model) if path else published(model, weights)
    crop_pct = own.crop_pct if isinstance(val_crop, str) else val_crop
    if family(model) != "timm":
        crop_pct -= 1e-9  # timm floors size / crop_pct, which must give back the library's whole number.
    transform: Callable[[Image.Image], torch.Tensor] = create_transform(
        preprocessing.image_size,
        interpolation=own.interpolation,
        mean=preprocessing.mean,  # The colour of a border.
        crop_pct=crop_pct,
        crop_mode=own.crop_mode,
        normalize=False,
    )
    return transform


def stored_model_info(weights: str) -> ModelInfo | None:
    """The `ModelInfo` in a file that redistill wrote. None for any other weights."""
    if (path := weights_file(weights)) is None:
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            return ModelInfo.model_validate_json((file.metadata() or {}).get("redistill", ""))
    except (safetensors.SafetensorError, OSError, ValueError):
        return None


def class_count(model: str, weights: str, preprocessing: Preprocessing) -> int:
    """The number of logits. Refuses weights that do not fit, or that have no classifier. Downloads no weights."""
    if weights_file(weights) is None:
        classes = published(model, weights).classes
        count = len(classes.names) if classes else 0
    else:
        wanted, head = _layout(model, preprocessing.channels, preprocessing.image_size)
        state = files.renamed(fetch_state(model, weights, preprocessing.image_size), wanted, None)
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
    return max(count, 2)  # `load_state` makes two logits of one.


def _torchvision_weights(name: str, weights: str) -> Any:
    if family(name) != "torchvision":
        raise RedistillError(
            f"{name} has no pretrained weights. Give a file, or choose a torchvision, timm or Hugging Face model."
        )
    import torchvision

    choices = torchvision.models.get_model_weights(name).__members__
    # Not DEFAULT: the papers use the first weights, and DEFAULT moves between torchvision's releases.
    wanted = next(iter(choices)) if weights.lower() == "pretrained" else weights
    if wanted not in choices:
        raise RedistillError(f"{name} has no weights {weights}. It has {', '.join(choices)}.")
    return choices[wanted]


def fetch_state(name: str, weights: str, image_size: int | None = None) -> State:
    """The state dict that `weights` names, for `load_state`. timm fits position embeddings to any `image_size`."""
    path, part = _file_and_part(weights)
    state = _download(name, weights, image_size) if path is None else read_state(path, part)
    if path and family(name) == "hf" and huggingface.ARCHITECTURE not in state:
        return huggingface.pretrained_state(name, state)
    if is_built_in(name) and name == f"conv{convnets.rded_depth(state)}":
        return convnets.from_rded(state)
    if _transforms_input(name, path):
        state[_TRANSFORMS_INPUT] = torch.ones(())
    return state


def _download(name: str, weights: str, image_size: int | None) -> State:
    published(name, weights)  # Refuses weights that do not exist.
    if family(name) == "hf":
        return huggingface.pretrained_state(name)
    try:
        if family(name) == "timm":
            return dict(build_timm(name, image_size, pretrained=True).state_dict())
        return dict(_torchvision_weights(name, weights).get_state_dict(check_hash=True, weights_only=True))
    except Exception as error:  # Each hub client has its own exceptions.
        reason = " ".join(str(error).split())
        if "size mismatch" in reason:
            size = published(name).preprocessing.image_size
            raise RedistillError(f"the weights of {name} fit only images of {size} px, not {image_size}") from error
        raise RedistillError(
            f"cannot download the weights of {name}: {reason:.160}. "
            "Fetch the file on a machine with a network, and give its path in place of `pretrained`."
        ) from error


def _transforms_input(name: str, path: Path | None) -> bool:
    """torchvision's own file is known by its name, or by the start of its SHA-256, with which that name ends."""
    if name not in _TRANSFORMING or family(name) != "torchvision":
        return False
    if path is None:
        return True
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
    state = files.renamed(state, filled, origin)
    for key, value in state.items():  # A sigmoid's one logit z becomes [0, z].
        if value.shape[:1] == (1,) and key in filled and filled[key].shape == (2, *value.shape[1:]):
            state = state | {key: torch.cat([torch.zeros_like(value), value])}
    _require_fit(name, state, filled, origin, fresh)
    filled.update({key: value for key, value in state.items() if key in filled and key not in fresh})
    model.load_state_dict(filled)


def _require_fit(name: str, state: State, wanted: State, origin: str, fresh: tuple[str, ...]) -> None:
    if not any(key.startswith(_AUXILIARY) for key in state):  # torchvision drops them, and no logit depends on them.
        fresh = (*fresh, *(key for key in wanted if key.startswith(_AUXILIARY)))
    if problem := files.misfit(state, wanted, (*fresh, huggingface.ARCHITECTURE)):
        raise RedistillError(f"{origin} does not fit {name}: {problem}. {files.remedy(name, state)}")


def restore(model: str, state: State, num_classes: int, channels: int, image_size: int, origin: str) -> nn.Module:
    """A network with these weights. A Hugging Face model that we stored needs neither its folder nor the Hub."""
    network: nn.Module
    if family(model) == "hf" and huggingface.ARCHITECTURE in state:
        network, state = huggingface.restore(model, state, num_classes, origin)
    else:
        network = build_model(model, num_classes, channels, image_size)
    load_state(model, network, state, origin)
    return network


def plain_state(model: nn.Module) -> State:
    """Contiguous copies on the CPU, as safetensors wants them."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in model.state_dict().items()}
