"""Reading the tensor files that other papers release, without executing their pickles.

DC, DSA, DM    a dict whose `data` lists one [images, labels] for each run
MTT, DATM      the images alone, with the labels in a file beside them. DATM's labels are logits.
IDC, NCFM      [images, labels]
others         named arrays, such as `images` and `labels`, in a .npz, .safetensors or .pt file
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch

from redistill.errors import RedistillError, listed
from redistill.models.files import load_plain
from redistill.runtime.console import say

Form = Literal["runs", "images", "pair"]

_MOST_CLASSES = 100_000
_IMAGE_KEYS = ("images", "x", "x_train", "data")
_LABEL_KEYS = ("labels", "y", "y_train", "targets")
_NAME_KEYS = ("classes", "class_names", "label_names")


class TensorSet(NamedTuple):
    form: Form
    images: torch.Tensor
    """float32 [n, 1 or 3, height, width], on the file's own scale. Bytes are divided by 255."""
    labels: torch.Tensor
    """As the file has them: float32 [n] or [n, classes]."""
    class_names: list[str]
    """The name of each label, if the file has them."""

    @property
    def class_count(self) -> int:
        return self.labels.shape[1] if self.labels.ndim == 2 else max(int(self.labels.max()) + 1, len(self.class_names))

    @property
    def logits(self) -> torch.Tensor | None:
        """float32 [n, classes]. None for classes, and for one-hot rows, however those were centred or smoothed."""
        labels = self.labels
        if labels.ndim == 1 or (len(labels.unique()) == 2 and ((labels == labels.max()).sum(dim=1) == 1).all()):
            return None
        are_probabilities = labels.min() >= 0 and (labels.sum(dim=1) - 1).abs().max() < 0.01
        return labels.clamp(min=1e-12).log() if are_probabilities else labels

    @property
    def targets(self) -> torch.Tensor:
        """int64 [n]. A learnt label may lean to another class, so a set in equal blocks of classes follows those."""
        if self.labels.ndim == 1:
            return self.labels.long()
        largest, (count, classes) = self.labels.argmax(dim=1), self.labels.shape
        blocks = torch.arange(count) * classes // count
        mostly_agree = (largest == blocks).float().mean() > (1 + 1 / classes) / 2  # Half way from chance to all.
        return blocks if count % classes == 0 and mostly_agree and self.logits is not None else largest


def read_tensor_set(file: Path, labels_file: Path | None, run: int | None) -> TensorSet:
    contents = _load(file)
    names = _member(contents, _NAME_KEYS)
    form: Form
    if isinstance(contents, Mapping) and isinstance(contents.get("data"), list | tuple):
        form = "runs"
        contents = _chosen_run(file, contents["data"], run)
    elif run is not None:
        raise RedistillError(f"--run is for a file of several runs, and {file} is not one. Leave it out.")
    else:
        form = "pair" if isinstance(contents, list | tuple) else "images"
    if torch.is_tensor(contents):
        images, labels = contents, None
    elif isinstance(contents, list | tuple) and len(contents) == 2:
        images, labels = contents
    elif (images := _member(contents, _IMAGE_KEYS)) is not None:
        labels = _member(contents, _LABEL_KEYS)
    else:
        raise RedistillError(
            f"{file} holds {_described(contents)}. `redistill import` reads a tensor of images, a list of [images, "
            "labels], a dict whose `data` lists those, or arrays named `images` and `labels`. Save it as one of them."
        )
    images = _checked_images(file, images)
    if labels is None and labels_file is None:
        labels_file = _labels_beside(file)
    if labels_file is not None:
        labels = _load(labels_file)
        names = _member(labels, _NAME_KEYS) if names is None else names
        if (named := _member(labels, _LABEL_KEYS)) is not None:
            labels = named
    return TensorSet(form, images, _checked_labels(labels_file or file, labels, len(images)), _as_names(names))


def _load(file: Path) -> Any:
    try:
        match file.suffix.lower():
            case ".safetensors":
                return safetensors.torch.load_file(file)
            case ".npy":
                return torch.as_tensor(np.load(file, allow_pickle=False))
            case ".npz":
                with np.load(file, allow_pickle=False) as arrays:
                    wanted = _IMAGE_KEYS + _LABEL_KEYS + _NAME_KEYS
                    return {name: arrays[name] if name.lower() in wanted else None for name in arrays}
    except Exception as error:  # A damaged file can raise nearly anything.
        raise RedistillError(f"{file} is damaged, or holds more than arrays of numbers: {error!s:.120}") from None
    return load_plain(file)


def _member(contents: Any, keys: tuple[str, ...]) -> Any:
    members = {str(key).lower(): value for key, value in contents.items()} if isinstance(contents, Mapping) else {}
    return next((members[key] for key in keys if key in members), None)


def _as_names(names: Any) -> list[str]:
    """Empty for no names, and for a lone number, which is a count of classes."""
    values = np.asarray([] if names is None else names)
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    return [str(name) for name in values.ravel().tolist()] if values.ndim else []


def _chosen_run(file: Path, runs: Any, run: int | None) -> Any:
    if (run or 0) >= len(runs):
        raise RedistillError(f"{file} holds {len(runs)} runs, counted from 0, so it has no --run {run or 0}.")
    if run is None and len(runs) > 1:
        say(f"{file} holds {len(runs)} runs. This is run 0; --run chooses another.")
    return runs[run or 0]


def _labels_beside(file: Path) -> Path:
    """`labels_best.pt` for `images_best.pt`, and for MTT's `images_zca_best.pt`."""
    beside = file.with_name(file.name.replace("images_zca", "images").replace("images", "labels"))
    if beside == file or not beside.is_file():
        raise RedistillError(f"{file} holds images but no labels. Name their file, with --labels FILE.")
    say(f"the labels are those of {beside}; --labels names another file")
    return beside


def _checked_images(file: Path, images: Any) -> torch.Tensor:
    if isinstance(images, np.ndarray) and images.dtype.kind in "uif":
        images = torch.as_tensor(images)
    if torch.is_tensor(images) and images.ndim == 4 and images.shape[1] not in (1, 3) and images.shape[3] in (1, 3):
        images = images.permute(0, 3, 1, 2).contiguous()
    if not torch.is_tensor(images) or images.ndim != 4 or images.shape[1] not in (1, 3) or not images.numel():
        raise RedistillError(
            f"the images in {file} are {_described(images)}, where a tensor of [images, 1 or 3, height, width] is "
            "needed. Name the file of images, and give one of labels with --labels."
        )
    if images.dtype == torch.uint8:
        return images / 255
    images = images.detach().float()
    if broken := int((~images.isfinite()).flatten(1).any(dim=1).sum()):
        raise RedistillError(f"{broken} of the images in {file} hold NaN or infinity. Use an earlier checkpoint.")
    return images


def _checked_labels(file: Path, labels: Any, count: int) -> torch.Tensor:
    try:
        values = torch.as_tensor(labels).detach().float()
    except (TypeError, ValueError, RuntimeError):
        values = torch.zeros(0)
    if values.ndim not in (1, 2) or len(values) != count or not values.numel() or not values.isfinite().all():
        raise RedistillError(
            f"the labels in {file} are {_described(labels)}, but {count} images need finite numbers of shape "
            f"[{count}] or [{count}, classes]. Name the labels that belong to them, with --labels FILE."
        )
    if values.ndim == 2 and values.shape[1] > 1:
        return values
    values = values.flatten()
    if (wrong := (values != values.round()) | (values < 0) | (values >= _MOST_CLASSES)).any():
        raise RedistillError(
            f"{file} has the label {values[wrong][0]:g}, but a class is a whole number from 0 to {_MOST_CLASSES - 1}. "
            "Name other labels, with --labels FILE."
        )
    return values


def _described(value: Any) -> str:
    if torch.is_tensor(value):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {listed([str(key) for key in value])}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return f"of the type {type(value).__name__}"
