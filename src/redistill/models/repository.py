"""The files of a Hugging Face model, in a folder or on the Hub, and what they say. They are only read as data."""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.models import wordnet
from redistill.models.card import Classes, Preprocessing
from redistill.models.files import State, read_state
from redistill.runtime.console import warn

PREFIX = "hf/"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Repository:
    def __init__(self, name: str) -> None:
        """`name` is `hf/FOLDER` or `hf/OWNER/NAME`. A folder that exists comes first."""
        self.name = name
        self._place = name.removeprefix(PREFIX)
        folder = Path(self._place).expanduser()
        self.folder = folder if self._place and folder.is_dir() else None
        if self.folder is None and not _HUB_NAME.fullmatch(self._place):
            raise RedistillError(f"{name}: there is no folder {self._place}. Give hf/FOLDER or hf/OWNER/NAME.")

    def file(self, name: str) -> Path | None:
        """Downloads it if need be. None if the model has no such file."""
        if self.folder is None:
            return _download(self._place, name)
        return self.folder / name if (self.folder / name).is_file() else None

    def _json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise RedistillError(f"{name} of {self.name} is damaged: {error}") from error
        if not isinstance(contents, dict):
            raise RedistillError(f"{name} of {self.name} is damaged: it holds no JSON object")
        return contents

    def config(self) -> dict[str, Any]:
        config = self._json("config.json")
        if config is None:
            raise RedistillError(f"{self.name} has no config.json. Write the folder with the model's save_pretrained.")
        if "model_type" not in config:
            raise RedistillError(f"{self.name} is not a transformers model. For one of timm's, use timm/NAME.")
        return config

    def processor(self) -> dict[str, Any]:
        """The image processor's settings. Empty if there are none."""
        alone = self._json("preprocessor_config.json")
        return alone or (self._json("processor_config.json") or {}).get("image_processor", {})

    def preprocessing(self) -> Preprocessing:
        config = self.config()
        config = config.get("vision_config") or config
        processor = self.processor()
        if not processor:
            _note_no_processor(self.name)
        try:
            mean, std = _normalisation(processor, config.get("num_channels", 3))
            return Preprocessing(image_size=_side(processor, config), mean=mean, std=std)
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise RedistillError(
                f"{self.name} has no usable size, mean or std in its image processor's file"
            ) from error

    def classes(self) -> Classes | None:
        """None for a backbone without a classifier."""
        config = self.config()
        if not is_classifier(config):
            return None
        labels = config.get("id2label") or {}
        # transformers leaves the labels out when they are its default two.
        count = len(labels) or config.get("num_labels", 2)
        names = [str(labels.get(str(index), f"LABEL_{index}")) for index in range(count)]
        if all(name == f"LABEL_{index}" for index, name in enumerate(names)):
            return Classes.numbered(count)
        return Classes(names=_distinct(names))

    def weight_files(self) -> list[Path]:
        for name in _WEIGHTS:
            if path := self.file(name):
                return [path]
            if index := self._json(f"{name}.index.json"):
                shards = sorted({Path(shard).name for shard in index.get("weight_map", {}).values()})
                return [self._shard(shard) for shard in shards]
        raise RedistillError(f"{self.name} has no weights: neither {' nor '.join(_WEIGHTS)}")

    def _shard(self, name: str) -> Path:
        if (path := self.file(name)) is None:
            raise RedistillError(f"{self.name} lacks {name}, a part of its weights. Copy the model again.")
        return path

    def state(self) -> State:
        """The weights, under the names that the files use."""
        return {key: value for path in self.weight_files() for key, value in read_state(path).items()}


def is_classifier(config: dict[str, Any]) -> bool:
    return any("ForImageClassification" in name for name in config.get("architectures") or [])


@cache  # Each call asks the Hub whether the file has changed.
def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # The Hub's client passes on the exceptions of its HTTP library.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise RedistillError(
            f"{PREFIX}{repository} is not a folder, and its {name} cannot be downloaded: {reason:.160}. Check the "
            f"name, or run `hf download {repository} --local-dir FOLDER` where there is a network, and use hf/FOLDER."
        ) from error


def _note_no_processor(name: str) -> None:
    warn(f"{name} has no preprocessor_config.json, so ImageNet's mean and std stand in for its own")


def _side(processor: dict[str, Any], config: dict[str, Any]) -> int:
    """Each source gives a number, a pair, or a dictionary with `height` or `shortest_edge`."""
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or config.get("image_size") or 224
    if isinstance(size, dict):
        return int(size.get("height") or size.get("shortest_edge") or 224)
    return int(size[0] if isinstance(size, list) else size)


def _normalisation(processor: dict[str, Any], channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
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


def _distinct(names: list[str]) -> tuple[str, ...]:
    """A name that two classes share gets its WordNet id, or else its index: ImageNet has two called `crane`."""
    uses = Counter(names)
    ids = wordnet.recognise(names)
    distinct = []
    for index, name in enumerate(names):
        if ids and (uses[name] > 1 or name not in wordnet.labels(ids[index])):
            name = next(iter(wordnet.labels(ids[index])), ids[index])
        elif uses[name] > 1:
            name = f"{name} ({index})"
        distinct.append(name)
    return tuple(distinct)
