"""`redistill import` of another paper's tensor file: undo how it was stored, and write an image folder."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from redistill.errors import RedistillError, listed
from redistill.methods.grouping import class_folders
from redistill.models.card import Classes
from redistill.recipe.schema import Recipe, Recover
from redistill.runtime.console import say, warn
from redistill.sources.decode import encode
from redistill.sources.opening import open_split
from redistill.sources.source import Source
from redistill.tools.imported_folder import earlier_import, write_folder
from redistill.tools.tensor_files import TensorSet, read_tensor_set
from redistill.tools.whitening import unwhiten

_CIFAR_10 = "--mean 0.4914 0.4822 0.4465 --std 0.2023 0.1994 0.2010"
_MUCH_CLIPPED = 0.25


class Convention(NamedTuple):
    """What the user says of how a file's images were stored."""

    mean: list[float]
    std: list[float]
    """Like `mean`: empty, or one value, or one for each channel."""
    zca: bool
    tiles: int | None


def import_tensors(
    file: Path,
    out: Path,
    recipe: Recipe,
    convention: Convention,
    labels_file: Path | None = None,
    run: int | None = None,
    overwrite: bool = False,
) -> None:
    earlier_import(out)
    tensors = read_tensor_set(file, labels_file, run)
    _check_convention(file, tensors, convention)
    real = open_split(recipe.data, "train")
    folders = _class_folders(file, tensors, real)

    images = tensors.images
    if convention.zca:
        if real is None:
            raise RedistillError(
                "--zca needs the training images that the file was whitened with. "
                "Add --set data.train=FOLDER, or a --config that names them."
            )
        images = unwhiten(images, real.readable(skip=True) if recipe.data.skip_unreadable else real)
    elif convention.mean:
        images = images * torch.tensor(convention.std)[:, None, None] + torch.tensor(convention.mean)[:, None, None]
    clipped = _report_clipping(images)
    _report_labels(tensors)

    origin = {"file": file.name, "run": run, **convention._asdict(), "share_clipped": round(clipped, 6)}
    write_folder(out, _files(images, tensors.targets, convention.tiles or 1, folders), origin, overwrite)


def _check_convention(file: Path, tensors: TensorSet, convention: Convention) -> None:
    _, channels, height, width = tensors.images.shape
    normalised = bool(convention.mean or convention.std)
    if normalised and convention.zca:
        raise RedistillError("images are either normalised or whitened. Give --mean and --std, or --zca.")
    if normalised:
        for flag, values in (("--mean", convention.mean), ("--std", convention.std)):
            if len(values) not in (1, channels):
                raise RedistillError(
                    f"{flag} has {len(values)} values, but the images in {file} have {channels} channels. "
                    "Give both --mean and --std, each with one value or with one for each channel."
                )
        if min(convention.std) <= 0:
            raise RedistillError(f"--std must be above 0, but has {min(convention.std):g}")
    elif not convention.zca and not _are_pixels(tensors):
        raise _unknown_scale(file, tensors)
    if (convention.tiles or 1) > min(height, width):
        raise RedistillError(f"--tiles is {convention.tiles}, but the images in {file} are only {height}x{width}")
    if convention.tiles is None and tensors.form == "pair":
        warn(
            f"{file} does not say whether each image holds smaller ones, as IDC's and NCFM's do, so they are kept "
            "whole. If the picture shows 2 x 2 tiles, import again with --tiles 2. --tiles 1 silences this."
        )


def _are_pixels(tensors: TensorSet) -> bool:
    """Whether the values run from 0 to 1 as they are. Normalised and whitened ones centre on 0."""
    images = tensors.images
    if tensors.form == "pair":  # IDC's and NCFM's are not clamped, so some stray.
        strays = ((images < -0.5) | (images > 1.5)).float().mean()
        return bool(strays < 0.05 and images.mean() > 0.05)
    return tensors.form == "images" and bool(images.min() >= 0 and images.max() <= 1)


def _unknown_scale(file: Path, tensors: TensorSet) -> RedistillError:
    images = tensors.images
    if images.shape[1:] == (3, 32, 32):
        normalised = f"{_CIFAR_10}  for CIFAR-10, and for CIFAR-100 in all but DC, DSA and DM"
    else:
        normalised = f"--mean M --std S  from the paper's data loader (for CIFAR-10, {_CIFAR_10})"
    likely = [normalised]
    if tensors.form != "runs":
        likely.append("--zca --set data.train=FOLDER  if they were whitened, as MTT's and DATM's often are")
    likely.append("--mean 0 --std 1  if they are pixels from 0 to 1 already")
    return RedistillError(
        f"{file} does not say how its images were normalised. Their values run from {images.min():.2f} to "
        f"{images.max():.2f}, with a standard deviation of {images.std():.2f}. The likely flags are:\n  "
        + "\n  ".join(likely)
    )


def _class_folders(file: Path, tensors: TensorSet, real: Source | None) -> list[str]:
    """The folder of each label: its class's name in the real data, or else its number."""
    count = tensors.label_columns or int(tensors.targets.max()) + 1
    if real is None:
        return list(Classes.numbered(count).names)
    names = real.classes
    if count > len(names) or tensors.label_columns not in (None, len(names)):
        raise RedistillError(
            f"{file} has labels for {count} classes, but {real.where} has {len(names)}. "
            "Set data.train to the data that it was distilled from."
        )
    if all(name.isdecimal() for name in names):
        names = sorted(names, key=int)  # As text, 10 would come before 2.
    present = set(tensors.targets.tolist())
    if absent := [name for label, name in enumerate(names) if label not in present]:
        warn(f"{file} has no images of {listed(absent)}. Check that it was distilled from {real.where}.")
    return class_folders(Recover(), Classes(names=tuple(names)))


def _report_clipping(images: torch.Tensor) -> float:
    """Returns the share of values that lie over half a grey level outside the range of an image file."""
    levels = (images * 255).round()
    share = float(((levels < 0) | (levels > 255)).sum() / images.numel())
    say(f"clipped {share:.2%} of the values to the range 0 to 1")
    if share > _MUCH_CLIPPED:
        warn("that is a large share. Look at the picture, and check --mean, --std and --zca.")
    return share


def _report_labels(tensors: TensorSet) -> None:
    if tensors.label_columns is None:
        return
    say(
        "the file's learnt labels are not kept: each image goes to the class of its largest one, "
        "and relabel replaces them with the teacher's"
    )
    counts = tensors.targets.bincount(minlength=tensors.label_columns)
    if counts.min() != counts.max():
        warn(f"by those labels, a class has from {counts.min()} to {counts.max()} images")


def _files(images: torch.Tensor, targets: torch.Tensor, tiles: int, folders: list[str]) -> Iterator[tuple[str, bytes]]:
    written: Counter[int] = Counter()
    for image, target in zip(images, targets.tolist(), strict=True):
        for tile in _enlarged_tiles(image, tiles):
            pixels = (tile * 255).round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0).numpy()
            yield f"{folders[target]}/class{target:03d}_id{written[target]:03d}.png", encode(pixels, "png", 100)
            written[target] += 1


def _enlarged_tiles(image: torch.Tensor, tiles: int) -> torch.Tensor:
    """[channels, height, width] to [tiles², channels, height, width], row by row, as IDC's student sees them.

    Where a side is no multiple of `tiles`, the last tiles are filled up with grey.
    """
    if tiles == 1:
        return image[None]
    channels, height, width = image.shape
    tall = math.ceil(height / tiles)
    wide = math.ceil(width / tiles)
    padded = F.pad(image, (0, wide * tiles - width, 0, tall * tiles - height), value=0.5)
    parts = padded.reshape(channels, tiles, tall, tiles, wide).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return F.interpolate(parts, (height, width), mode="bilinear")
