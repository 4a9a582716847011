"""A transformers vision model, `hf/FOLDER` or `hf/OWNER/NAME`, as a plain classifier: normalised images in, logits out.

The model's class comes from transformers' own tables and its configuration is cleaned, so no repository's code runs.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import nn

from redistill.errors import RedistillError, require_extra
from redistill.models.classes import Classes, recognise_imagenet, wordnet_names
from redistill.models.info import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, Published, State
from redistill.runtime.console import notice

PREFIX = "hf/"
ARCHITECTURE = "_extra_state"
"""The tensor of a `Network`'s state dict that holds its `Architecture`, as UTF-8 JSON."""

# Keys of a configuration that name code to load, or that we decide ourselves.
_DROPPED = ("auto_map", "custom_pipelines", "id2label", "label2id", "num_labels", "dtype", "torch_dtype", "return_dict")
# Keys that make transformers load other packages or other repositories.
_UNSUPPORTED = ("quantization_config", "backbone", "backbone_config", "is_encoder_decoder")
_WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")

Settings = dict[str, Any]


def folder_of(name: str) -> Path | None:
    """The model's folder, or None for a model on the Hub. A folder wins over a Hub model of the same name."""
    folder = Path(name.removeprefix(PREFIX)).expanduser()
    return folder if name != PREFIX and folder.is_dir() else None


def files_in(folder: Path) -> list[Path]:
    """The files that `from_pretrained` reads."""
    found = (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    return [*folder.glob("config.json"), *next(filter(None, found), [])]


def _place(name: str) -> str:
    return str(folder_of(name) or name.removeprefix(PREFIX))


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives transformers, without its progress bars and tables, and makes one message of whatever it raises."""
    require_extra("transformers", "hf", name)
    import transformers
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # It passes on the exceptions of the HTTP library and of each file format.
        reason = str(error).strip().partition("\n")[0]
        remedy = "Write the folder again with save_pretrained."
        if folder_of(name) is None:
            remedy = (
                f"There is no folder {_place(name)} either. Check the name, or run `hf download OWNER/NAME "
                "--local-dir FOLDER` where there is a network, and use hf/FOLDER."
            )
        raise RedistillError(f"cannot load {name}: {reason:.200}. {remedy}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _settings(name: str) -> tuple[Settings, Settings]:
    """The model's configuration and its image processor's, which is empty if it has none."""
    config, processor = _read_settings(name) if folder_of(name) else _settings_on_hub(name)
    if "model_type" not in config:
        raise RedistillError(f"{name} has no config.json of a transformers model. For one of timm's, use timm/NAME.")
    return config, processor


def _read_settings(name: str) -> tuple[Settings, Settings]:
    from huggingface_hub import try_to_load_from_cache

    with _loading(name) as transformers:
        config = transformers.PretrainedConfig.get_config_dict(_place(name))[0]
        try:
            return config, transformers.ImageProcessingMixin.get_image_processor_dict(_place(name))[0]
        except OSError:  # Raised alike for a file that is absent, damaged or out of reach. The cache records absence.
            folder, file = folder_of(name), "preprocessor_config.json"
            if folder and (folder / file).exists():
                raise
            if not folder and isinstance(try_to_load_from_cache(_place(name), file), str | None):
                raise
            return config, {}


_settings_on_hub = cache(_read_settings)  # Each reading asks the Hub whether the files have changed.


def published(name: str) -> Published:
    """The preprocessing and classes that the model's configuration states. Downloads no weights."""
    config, processor = _settings(name)
    if not processor:
        notice(f"{name} has no preprocessor_config.json, so data.mean and data.std are ImageNet's unless you set them")
    vision = config.get("vision_config") or config
    try:
        mean, std = _normalisation(processor, vision.get("num_channels", 3))
        image_size, crop_pct, crop_mode = _geometry(processor, vision)
        preprocessing = Preprocessing(image_size=image_size, mean=mean, std=std)
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise RedistillError(f"{name} has no usable size, mean or std in its image processor's file") from error
    interpolation = {0: "nearest", 1: "lanczos", 3: "bicubic"}.get(processor.get("resample", 2), "bilinear")
    return Published(preprocessing, _classes(config), crop_pct, crop_mode, interpolation)


def _geometry(processor: Settings, config: Settings) -> tuple[int, float, str]:
    """The image size, and the processor's resize and crop as timm's `crop_pct` and `crop_mode`."""

    def pixels(size: Any) -> int:
        if isinstance(size, dict):
            return int(size.get("height") or size.get("shortest_edge") or 224)
        return int(size[0] if isinstance(size, list) else size)

    size = processor.get("size") or config.get("image_size") or 224
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    image_size = pixels(crop or size)
    if "crop_pct" in processor:  # ConvNeXt's processor, which ResNets use too, crops only under 384 px.
        return (image_size, processor["crop_pct"] or 0.875, "center") if image_size < 384 else (image_size, 1, "squash")
    keeps_aspect = "shortest_edge" in size if isinstance(size, dict) else bool(crop) or _is_levits(processor)
    resized = int(256 / 224 * pixels(size)) if keeps_aspect and _is_levits(processor) else pixels(size)
    return image_size, image_size / resized, "center" if keeps_aspect else "squash"


def _is_levits(processor: Settings) -> bool:
    """LeViT's processor resizes to 256/224 of the size that it states."""
    return str(processor.get("image_processor_type") or processor.get("feature_extractor_type")).startswith("Levit")


def _normalisation(processor: Settings, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std that do to pixels from 0 to 1 what the processor does to pixels from 0 to 255."""

    def per_channel(values: Any) -> list[float]:
        values = list(values) if isinstance(values, (list, tuple)) else [values]
        return (values * channels)[:channels]

    # MobileViT's processors, which are the ones that flip channels, do not normalise.
    normalises = processor.get("do_normalize", "do_flip_channel_order" not in processor)
    means = per_channel(processor.get("image_mean", IMAGENET_MEAN) if normalises else 0)
    stds = per_channel(processor.get("image_std", IMAGENET_STD) if normalises else 1)
    if processor.get("rescale_offset"):  # EfficientNet's processors have this and `include_top`.
        means = [mean + 1 for mean in means]
    if processor.get("include_top"):
        stds = [std * std for std in stds]
    white = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    return tuple(round(mean / white, 9) for mean in means), tuple(round(std / white, 9) for std in stds)


def _is_classifier(config: Settings) -> bool:
    return any("ForImageClassification" in name for name in config.get("architectures") or [])


def _label_count(config: Settings) -> int:
    """transformers leaves out its default two labels."""
    return int(len(config.get("id2label") or {}) or config.get("num_labels", 2))


def _classes(config: Settings) -> Classes | None:
    """A name that two classes share gets its WordNet id, or else its index: ImageNet has two called `crane`."""
    if not _is_classifier(config):
        return None
    labels, count = config.get("id2label") or {}, _label_count(config)
    if count == 1:  # A sigmoid's logit, which stands for two classes.
        return Classes.numbered(2)
    names = [str(labels.get(str(index), f"LABEL_{index}")) for index in range(count)]
    if all(name == f"LABEL_{index}" for index, name in enumerate(names)):
        return Classes.numbered(count)
    uses, ids = Counter(names), recognise_imagenet(names)
    for index, name in enumerate(names):
        if ids and (uses[name] > 1 or name not in wordnet_names(ids[index])):
            names[index] = next(iter(wordnet_names(ids[index])), ids[index])
        elif uses[name] > 1:
            names[index] = f"{name} ({index})"
    return Classes(names=tuple(names), synonyms=True)


class Architecture(BaseModel):
    """All that is needed to build the network again, apart from the number of classes."""

    config: Settings
    bgr: bool = False

    @property
    def channels(self) -> int:
        return int((self.config.get("vision_config") or self.config).get("num_channels", 3))


def architecture_of(name: str) -> Architecture:
    config, processor = _settings(name)
    return Architecture(config=_cleaned(config), bgr=bool(processor.get("do_flip_channel_order")))


def _cleaned(config: Settings) -> Settings:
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
    if _is_classifier(architecture.config):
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
        if not _is_classifier(architecture.config):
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


def pretrained_state(name: str, state: State | None = None) -> State:
    """The model's own weights, or a checkpoint's `state`, under a `Network`'s names."""
    heads = [value for key, value in (state or {}).items() if "classifier" in key and value.ndim == 2]
    num_classes = len(heads[-1]) if heads else _label_count(_settings(name)[0])
    return _from_pretrained(name, architecture_of(name), num_classes, state)


def restore(name: str, state: State, num_classes: int, origin: str) -> tuple[Network, State]:
    """A new `Network` for a stored state dict, and that under its names, which transformers changes over releases."""
    try:
        architecture = Architecture.model_validate_json(state[ARCHITECTURE].numpy().tobytes())
    except ValidationError as error:
        raise RedistillError(f"{origin} is damaged: it does not say how to build its network") from error
    network = Network(architecture, num_classes)
    if state.keys() == network.state_dict().keys():
        return network, state
    inner = {key.removeprefix("network."): value for key, value in state.items() if key.startswith("network.")}
    rest = {key: value for key, value in state.items() if not key.startswith("network.")}
    return network, _from_pretrained(name, architecture, num_classes, inner) | rest


def _from_pretrained(name: str, architecture: Architecture, num_classes: int, state: State | None) -> State:
    model_class, config = _class_and_config(architecture, num_classes)
    with _loading(name), torch.random.fork_rng(devices=[]):
        network, report = model_class.from_pretrained(
            _place(name) if state is None else None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers fills these with random values. Left out, they are refused when the state is loaded.
    unfilled = {
        key if isinstance(key, str) else key[0] for key in (*report["missing_keys"], *report["mismatched_keys"])
    }
    return {
        f"network.{key}": value
        for key, value in network.state_dict().items()
        if key not in unfilled and not key.startswith("pooler.dense.")
    }
