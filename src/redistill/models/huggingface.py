"""A transformers vision model as a plain classifier: normalised images in, logits out.

transformers is given a configuration and tensors, and never a repository, so it has no code to fetch or run.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import nn

from redistill.errors import RedistillError, require_extra
from redistill.models.files import State
from redistill.models.repository import Repository, is_classifier

ARCHITECTURE = "_extra_state"
"""The tensor of a `Network`'s state dict that holds its `Architecture`, as UTF-8 JSON."""

# What names code to load, and what we decide ourselves.
_DROPPED = ("auto_map", "custom_pipelines", "id2label", "label2id", "num_labels", "dtype", "torch_dtype", "return_dict")
# These make transformers load other packages or other repositories.
_UNSUPPORTED = ("quantization_config", "backbone", "backbone_config", "is_encoder_decoder")


class Architecture(BaseModel):
    """All that is needed to build the network again, apart from the number of classes."""

    config: dict[str, Any]
    bgr: bool = False

    @property
    def channels(self) -> int:
        return int((self.config.get("vision_config") or self.config).get("num_channels", 3))


def architecture_of(name: str) -> Architecture:
    require_extra("transformers", "hf", name)
    repository = Repository(name)
    config = _cleaned(repository.config())
    bgr = bool(repository.processor().get("do_flip_channel_order"))
    return Architecture(config=config, bgr=bgr)


def architecture_in(state: State, origin: str) -> Architecture:
    try:
        return Architecture.model_validate_json(state[ARCHITECTURE].numpy().tobytes())
    except ValidationError as error:
        raise RedistillError(f"{origin} is damaged: it does not say how to build its network") from error


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    """An `attn_implementation` may name a repository of kernels, which transformers would download and run."""
    return {
        key: _cleaned(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _DROPPED and not key.startswith("_") and not key.endswith("_implementation")
    }


def _class_and_config(architecture: Architecture, num_classes: int) -> tuple[Any, Any]:
    require_extra("transformers", "hf", "a Hugging Face model")
    import transformers

    settings = _cleaned(copy.deepcopy(architecture.config))
    kind = settings.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise RedistillError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and code from a repository is never "
            "run. Upgrade transformers, or build the model in a plug-in with register_model."
        )
    refusal = RedistillError(f"this {kind} model is not a plain image classifier or backbone. Choose another.")
    parts = [settings, *(value for value in settings.values() if isinstance(value, dict))]
    if any(part.get(key) for part in parts for key in _UNSUPPORTED):
        raise refusal
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    if is_classifier(architecture.config):
        config.num_labels = num_classes
        classes = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), ())
    else:
        config = getattr(config, "vision_config", config)  # CLIP and SigLIP also have a text tower.
        classes = transformers.MODEL_MAPPING.get(type(config), ())
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # A masked autoencoder would hide most of the image.
    classes = classes if isinstance(classes, tuple) else (classes,)
    named = [choice for choice in classes if choice.__name__ in (settings.get("architectures") or [])]
    chosen = next(iter(named or classes), None)
    if chosen is None or chosen.main_input_name != "pixel_values":
        raise refusal
    return chosen, config


class Network(nn.Module):
    """A classifier keeps its own head. A bare backbone gets a linear `head` on its pooled output."""

    has_unused_parameters = True  # Such as a mask token. DistributedDataParallel has to be told.

    def __init__(self, architecture: Architecture, num_classes: int) -> None:
        super().__init__()
        self.architecture = architecture
        model_class, config = _class_and_config(architecture, num_classes)
        self.network = model_class(config)
        self._options = {"interpolate_pos_encoding": True} if _can_interpolate(self.network) else {}
        self._has_class_token = any(name.endswith("cls_token") for name, _ in self.network.named_parameters())
        self.head: nn.Linear | None = None
        if not is_classifier(architecture.config):
            if hasattr(getattr(self.network, "pooler", None), "dense"):
                self.network.pooler = None  # ViT's pooler is a layer that many checkpoints never trained.
            self.head = nn.Linear(_width(config), num_classes)
        self.train()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.network(pixel_values=images.flip(1) if self.architecture.bgr else images, **self._options)
        logits: torch.Tensor = output.logits if self.head is None else self.head(self._pooled(output))
        return logits

    def _pooled(self, output: Any) -> torch.Tensor:
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def get_extra_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.architecture.model_dump_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """The architecture is only read before a network is built."""


def _can_interpolate(network: nn.Module) -> bool:
    """Whether `forward` takes the option that fits position embeddings to any size, or passes it on to a part."""

    def parameters(module: nn.Module) -> Any:
        return inspect.signature(module.forward).parameters

    option = "interpolate_pos_encoding"
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters(network).values())
    return option in parameters(network) or (passes_on and any(option in parameters(p) for p in network.modules()))


def _width(config: Any) -> int:
    for key in ("hidden_size", "hidden_sizes", "neck_hidden_sizes"):
        if width := getattr(config, key, None):
            return int(width if isinstance(width, int) else width[-1])
    raise RedistillError(f"a bare {config.model_type} does not state its width. Use a checkpoint with a classifier.")


def converted(name: str, state: State) -> State:
    """A checkpoint's tensors under a `Network`'s names, which transformers changes from release to release."""
    architecture = architecture_of(name)
    heads = [value for key, value in state.items() if "classifier" in key and value.ndim == 2]
    return _through_transformers(architecture, state, len(heads[-1]) if heads else 2)


def updated(state: State, num_classes: int, origin: str) -> State:
    """The same for a `Network`'s state dict that was stored under another release of transformers."""
    inner = {key.removeprefix("network."): value for key, value in state.items() if key.startswith("network.")}
    rest = {key: value for key, value in state.items() if not key.startswith("network.")}
    return _through_transformers(architecture_in(state, origin), inner, num_classes) | rest


def _through_transformers(architecture: Architecture, state: State, num_classes: int) -> State:
    model_class, config = _class_and_config(architecture, num_classes)
    with _quiet(), torch.random.fork_rng(devices=[]):
        network, report = model_class.from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, ignore_mismatched_sizes=True
        )
    # transformers fills these with random values. Left out, they are refused when the state is loaded.
    unfilled = set(report["missing_keys"]) | {
        key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]
    }
    return {
        f"network.{key}": value
        for key, value in network.state_dict().items()
        if key not in unfilled and not key.startswith("pooler.dense.")
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers prints a progress bar, and a table of every tensor that it did not need."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
