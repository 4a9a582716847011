"""Reading the tensor files that other papers release, without executing their pickles.

DC, DSA, DM    a dict whose `data` lists one [images, labels] for each run
MTT, DATM      the images alone, with the labels in a file beside them. DATM's labels are logits.
IDC, NCFM      [images, labels]
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from redistill.errors import RedistillError, listed
from redistill.models.weights import load_plain
from redistill.runtime.console import say

Form = Literal["runs", "images", "pair"]

_MOST_CLASSES = 100_000


class TensorSet(NamedTuple):
    form: Form
    images: torch.Tensor
    """float32 [n, 1 or 3, height, width], on the file's own scale. Bytes are divided by 255."""
    targets: torch.Tensor
    """int64 [n]."""
    label_columns: int | None
    """The number of classes, if the labels were a vector for each image."""


def read_tensor_set(file: Path, labels_file: Path | None, run: int | None) -> TensorSet:
    contents = load_plain(file)
    form: Form
    if isinstance(contents, Mapping) and isinstance(contents.get("data"), list | tuple):
        form = "runs"
        contents = _chosen_run(file, contents["data"], run)
    elif run is not None:
        raise RedistillError(f"--run is for a file of several runs, and {file} is not one. Leave it out.")
    else:
        form = "images" if torch.is_tensor(contents) else "pair"
    if form == "images":
        images, labels = contents, None
    elif isinstance(contents, list | tuple) and len(contents) == 2:
        images, labels = contents
    else:
        raise RedistillError(
            f"{file} holds {_described(contents)}. `redistill import` reads a tensor of images, a list of "
            "[images, labels], or a dict whose `data` lists those. Save it as one of them, with torch.save."
        )
    images = _checked_images(file, images)
    if labels is None and labels_file is None:
        labels_file = _labels_beside(file)
    if labels_file is not None:
        labels = load_plain(labels_file)
    return TensorSet(form, images, *_targets(labels_file or file, labels, len(images)))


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


def _targets(file: Path, labels: Any, count: int) -> tuple[torch.Tensor, int | None]:
    """Each image's class, and the number of classes if the labels are vectors."""
    try:
        values = torch.as_tensor(labels).detach().double()
    except (TypeError, ValueError, RuntimeError):
        values = torch.zeros(0)
    if values.ndim not in (1, 2) or len(values) != count or not values.numel() or not values.isfinite().all():
        raise RedistillError(
            f"the labels in {file} are {_described(labels)}, but {count} images need finite numbers of shape "
            f"[{count}] or [{count}, classes]. Name the labels that belong to them, with --labels FILE."
        )
    if values.ndim == 2 and values.shape[1] > 1:
        return values.argmax(dim=1), values.shape[1]
    values = values.flatten()
    if (wrong := (values != values.round()) | (values < 0) | (values >= _MOST_CLASSES)).any():
        raise RedistillError(
            f"{file} has the label {values[wrong][0]:g}, but a class is a whole number from 0 to {_MOST_CLASSES - 1}. "
            "Name other labels, with --labels FILE."
        )
    return values.long(), None


def _described(value: Any) -> str:
    if torch.is_tensor(value):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {listed([str(key) for key in value])}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return f"of the type {type(value).__name__}"
