"""`redistill import` of another paper's tensor file: undo how it was stored, and write an image folder."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch

from redistill.errors import RedistillError, listed
from redistill.jobs.originals import ORIGINAL, enlarged_tiles, pixel_digest, zca_of_files
from redistill.labels.image_labels import ImageLabels
from redistill.methods.grouping import class_folders
from redistill.recipe.schema import Recipe, Recover
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import notice, say
from redistill.sources.class_list import CLASS_LIST, ClassList
from redistill.sources.decode import encode
from redistill.sources.source import Source
from redistill.tools.imported_folder import earlier_import, write_folder
from redistill.tools.label_order import possible_orders
from redistill.tools.likeness import Likeness, real_images, require_agreement
from redistill.tools.tensor_files import TensorSet, read_tensor_set

_CIFAR_10 = "--mean 0.4914 0.4822 0.4465 --std 0.2023 0.1994 0.2010"
_MUCH_CLIPPED = 0.25


class Convention(NamedTuple):
    """What the user says of how a file's images were stored."""

    mean: list[float]
    std: list[float]
    """Each of the two is empty, or has one value, or one for each channel."""
    zca: bool
    tiles: int | None
    classes: list[str]
    """Empty, or the class of each label, or the name of one of the papers' subsets."""


def import_tensors(
    file: Path,
    out: Path,
    recipe: Recipe,
    convention: Convention,
    labels_file: Path | None,
    run: int | None,
    overwrite: bool,
) -> None:
    earlier_import(out)
    tensors = read_tensor_set(file, labels_file, run)
    _check_convention(file, tensors, convention)
    real = real_images(recipe)
    stated = convention.classes or tensors.class_names
    classes, orders = possible_orders(file, tensors.class_count, real, stated)

    original = {"images": tensors.images, "labels": tensors.labels}
    images = tensors.images
    if convention.zca:
        if real is None:
            raise RedistillError(
                "--zca needs the training images that the file was whitened with. "
                "Add --set data.train=FOLDER, or a --config that names them."
            )
        zca = zca_of_files(real, tuple(images.shape[1:]))
        images, original["zca_mean"], original["zca_matrix"] = zca.undone(images), zca.mean, zca.matrix
    elif convention.mean:
        original |= {"mean": torch.tensor(convention.mean), "std": torch.tensor(convention.std)}
        images = images * original["std"][:, None, None] + original["mean"][:, None, None]
    clipped = _report_clipping(images, convention.zca)

    tiles, whose = convention.tiles or 1, next(iter(orders))
    enlarged = (tile for image in images for tile in enlarged_tiles(image, tiles))
    pixels = [(tile * 255).round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0).numpy() for tile in enlarged]
    if real is not None:
        in_real = {key: [real.classes.index(classes.names[at]) for at in order] for key, order in orders.items()}
        labels = tensors.targets.repeat_interleave(tiles**2).tolist()
        whose = _order_that_fits(file, pixels, labels, in_real, real, convention.zca)
    order, folders = orders[whose], class_folders(Recover(), classes)
    label_names = [classes.names[index] for index in order]
    names = _file_names([order[target] for target in tensors.targets.tolist()], tiles**2, folders)
    say(f"classes, {whose}: " + listed([f"{label} is {name}" for label, name in enumerate(label_names)], 10))

    def files() -> Iterator[tuple[str, bytes]]:
        yield from zip(chain(*names), (encode(tile, "png", 100) for tile in pixels), strict=True)
        if classes.named:
            yield CLASS_LIST, ClassList(classes=classes, folders={folders[index]: index for index in order}).pack()
        if (logits := tensors.logits) is not None:
            say(f"the learnt labels are kept in {out / IMAGE_LABELS}")
            by_file = {name: label[None] for label, own_names in zip(logits, names, strict=True) for name in own_names}
            yield IMAGE_LABELS, ImageLabels(label_names, by_file).pack()
        digests = list(map(pixel_digest, pixels))
        notes = {"redistill": json.dumps({"classes": label_names, "files": names, "pixel_digests": digests})}
        yield ORIGINAL, safetensors.torch.save({key: value.contiguous() for key, value in original.items()}, notes)

    origin = {"file": file.name, "run": run, **convention._asdict(), "share_clipped": round(clipped, 6)}
    write_folder(out, files(), origin, overwrite)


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
        notice(
            f"{file} does not say whether each image holds smaller ones, as IDC's and NCFM's do. They are kept "
            "whole. If the picture shows 2 x 2 tiles, import again with --tiles 2."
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


def _order_that_fits(
    file: Path, pixels: list[np.ndarray], labels: list[int], orders: dict[str, list[int]], real: Source, whitened: bool
) -> str:
    """The first of `orders` that the real images do not contradict. Each maps labels to `real.classes`."""
    channels = pixels[0].shape[2]
    found = {whose: Likeness(pixels, [order[at] for at in labels], real, channels) for whose, order in orders.items()}
    whose = next((whose for whose, likeness in found.items() if not likeness.misfiled()), next(iter(found)))
    require_agreement(found[whose], real, file, "Name each label's class, in the labels' order, with --classes.")
    if whitened and found[whose].is_unrelated():
        raise RedistillError(
            f"with the whitening of {real.where} undone, the images of {file} look nothing like its classes. "
            "Set data.train to the images that they were whitened with, and check --classes."
        )
    return whose


def _report_clipping(images: torch.Tensor, whitened: bool) -> float:
    """Returns the share of values that lie over half a grey level outside the range of an image file."""
    levels = (images * 255).round()
    share = float(((levels < 0) | (levels > 255)).sum() / images.numel())
    say(f"the PNG files clip {share:.2%} of the values. {ORIGINAL} keeps them all, for students to train on.")
    if share > _MUCH_CLIPPED and not whitened:  # DATM's own set has 40 %.
        notice("that is a large share. Look at the picture, and check --mean, --std and --zca.")
    return share


def _file_names(targets: list[int], tiles: int, folders: list[str]) -> list[list[str]]:
    """For each released image, the files that its `tiles` tiles become."""
    names = []
    written: Counter[int] = Counter()
    for target in targets:
        slots = range(written[target], written[target] + tiles)
        names.append([f"{folders[target]}/class{target:03d}_id{slot:03d}.png" for slot in slots])
        written[target] += tiles
    return names
