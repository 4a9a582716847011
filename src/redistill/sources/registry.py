"""Data sets that `data.name` selects: the embedded one, public ones in `data.root`, and the user's own."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from redistill.errors import RedistillError, nearest
from redistill.recipe.schema import Data
from redistill.runtime.console import say
from redistill.sources.archives import SUFFIXES
from redistill.sources.foreign import ForeignSource
from redistill.sources.locations import open_location
from redistill.sources.source import ArraySource, Source
from redistill.store.files import locked


class Download(NamedTuple):
    url: str
    md5: str
    stems: tuple[str, ...]
    """What its folder or archive may be called in `data.root`, in order of preference."""


DOWNLOADS = {
    "imagenette": Download(
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",
        "3df6f0d01a2c9592104656642f5e78a3",
        ("imagenette2-320", "imagenette2", "imagenette2-160", "imagenette"),
    ),
    "imagewoof": Download(
        "https://s3.amazonaws.com/fast-ai-imageclas/imagewoof2-320.tgz",
        "0f46d997ec2264e97609196c95897a44",
        ("imagewoof2-320", "imagewoof2", "imagewoof2-160", "imagewoof"),
    ),
    "tiny-imagenet": Download(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        ("tiny-imagenet-200", "tiny-imagenet"),
    ),
}
EMBEDDED = "fashion-mnist-subset"
_TORCHVISION = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}
PUBLIC_NAMES = (*_TORCHVISION, *DOWNLOADS)
_REGISTERED: dict[str, dict[str, Callable[[Data], Source]]] = {}


def register_dataset(
    name: str,
    train: Any = None,
    val: Any = None,
    loader_class: Callable[..., Any] | None = None,
    dims: Sequence[int | None] | None = None,
    classes: Sequence[str] | None = None,
) -> None:
    """Let `data.name` select your own map-style data sets, or functions that return them.

    Samples, or `loader_class`'s batches, are `(image, label)` pairs, or dicts with `image` and `label`. An image is a
    Pillow image, or an array or tensor of uint8, or of floats from 0 to 1. `dims` is (channels, height, width), with
    None for a size that varies. `classes` defaults to the data set's own attribute of that name.
    """
    if name == EMBEDDED or name in _TORCHVISION:
        raise RedistillError(f"the data set name {name!r} is taken. Register yours under another.")
    if train is None and val is None:
        raise RedistillError(f"register_dataset({name!r}) needs train=, val= or both")
    if dims is not None and len(dims) != 3:
        raise RedistillError(f"register_dataset({name!r}): dims is (channels, height, width), but got {tuple(dims)}")
    _REGISTERED[name] = {
        split: partial(ForeignSource, f"{name} ({split})", dataset, loader_class, dims, classes)
        for split, dataset in (("train", train), ("val", val))
        if dataset is not None
    }


def open_named(data: Data, split: str) -> Source | None:
    """The `train` or `val` split of `data.name`."""
    assert data.name is not None
    if parts := _REGISTERED.get(data.name):
        return parts[split](data).labelled() if split in parts else None
    if data.name == EMBEDDED:
        with np.load(Path(__file__).parent / "embedded" / "fashion-mnist-subset.npz") as file:
            return ArraySource(
                f"{EMBEDDED} ({split})", file["classes"].tolist(), file[f"{split}_images"], file[f"{split}_labels"]
            )
    if data.name in _TORCHVISION:
        return _open_torchvision(_TORCHVISION[data.name], data, split)
    if data.name in DOWNLOADS:
        return open_location(_find_download(data.name, data), data, split)
    meant = nearest(data.name, [EMBEDDED, *PUBLIC_NAMES, *_REGISTERED])
    raise RedistillError(
        f"data.name: unknown data set {data.name!r}. The nearest is {meant}. "
        "For your own, pass the module that calls register_dataset as --plugin."
    )


def _find_download(name: str, data: Data) -> Path:
    """The folder or archive of one of DOWNLOADS."""
    download = DOWNLOADS[name]
    for stem in download.stems:
        for suffix in ("", *SUFFIXES):
            if (place := data.root / f"{stem}{suffix}").exists():
                return place
    archive = data.root / download.url.rpartition("/")[2]
    if not data.download:
        raise RedistillError(
            f"cannot find {name} in {data.root}. Set data.root to the folder that holds {download.stems[0]} or "
            f"{archive.name}, or data.download=true to fetch {download.url}."
        )
    with locked(data.root, ".lock-download", wait_seconds=3600):  # Every rank comes here.
        if not archive.exists():
            _fetch(download, archive)
    return archive


def _fetch(download: Download, archive: Path) -> None:
    from torchvision.datasets.utils import download_url

    say(f"downloading {download.url} to {archive}")
    unfinished = archive.with_name(f".{archive.name}.partial")
    try:
        download_url(download.url, archive.parent, unfinished.name, download.md5)
        unfinished.rename(archive)
    except (OSError, RuntimeError, HTTPException) as error:
        raise RedistillError(
            f"cannot download {download.url}: {str(error).rstrip('.'):.160}. "
            f"Try again, or fetch it on another machine and put it in {archive.parent}."
        ) from None
    finally:
        unfinished.unlink(missing_ok=True)


def _open_torchvision(class_name: str, data: Data, split: str) -> ArraySource:
    """CIFAR-10, CIFAR-100 or Fashion-MNIST."""
    import torchvision

    # torchvision unpickles CIFAR's files only after they match its checksums.
    dataset_class = getattr(torchvision.datasets, class_name)
    try:
        with locked(data.root, ".lock-download", wait_seconds=3600) if data.download else nullcontext():
            dataset = dataset_class(data.root, train=split == "train", download=data.download)
    except (OSError, RuntimeError) as error:
        raise RedistillError(
            f"cannot {'download' if data.download else 'find'} {data.name} in {data.root}: "
            f"{str(error).split('. ')[0]:.160}. "
            "Set data.root to the folder that torchvision keeps it in, data.download=true on a machine with a network, "
            "or data.train and data.val to image folders."
        ) from error
    return ArraySource(f"{data.name} ({split})", dataset.classes, np.asarray(dataset.data), np.asarray(dataset.targets))
