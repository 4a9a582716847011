"""`redistill import` of another paper's tensor file: undo how it was stored, and write an image folder."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from redistill.errors import RedistillError, listed
from redistill.jobs.originals import ORIGINAL, enlarged_tiles, pixel_digest
from redistill.labels.image_labels import ImageLabels
from redistill.methods.grouping import class_folders
from redistill.models.classes import Classes, wordnet_ids
from redistill.recipe.schema import Recipe, Recover
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import notice, say
from redistill.sources.decode import encode
from redistill.sources.source import Source
from redistill.sources.split import open_split
from redistill.tools.imported_folder import earlier_import, write_folder
from redistill.tools.tensor_files import TensorSet, read_tensor_set
from redistill.tools.whitening import unwhiten

_CIFAR_10 = "--mean 0.4914 0.4822 0.4465 --std 0.2023 0.1994 0.2010"
_MUCH_CLIPPED = 0.25
_IMAGENET_SUBSETS = {
    "imagenette": (0, 217, 482, 491, 497, 566, 569, 571, 574, 701),
    "imagewoof": (193, 182, 258, 162, 155, 167, 159, 273, 207, 229),
    "imagemeow": (281, 282, 283, 284, 285, 291, 292, 290, 289, 287),
    "imagesquawk": (84, 130, 88, 144, 145, 22, 96, 9, 100, 89),
    "imagefruit": (953, 954, 949, 950, 951, 957, 952, 945, 943, 948),
    "imageyellow": (309, 986, 954, 951, 987, 779, 599, 291, 72, 11),
}
"""The ImageNet-1K index of each label, in the order that MTT chose and later papers keep."""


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
    real = open_split(recipe.data, "train")
    classes, order = _classes(file, tensors.class_count, real, convention.classes)

    original = {"images": tensors.images, "labels": tensors.labels}
    images = tensors.images
    if convention.zca:
        if real is None:
            raise RedistillError(
                "--zca needs the training images that the file was whitened with. "
                "Add --set data.train=FOLDER, or a --config that names them."
            )
        readable = real.readable(skip=True) if recipe.data.skip_unreadable else real
        images, original["zca_mean"], original["zca_matrix"] = unwhiten(images, readable)
    elif convention.mean:
        original |= {"mean": torch.tensor(convention.mean), "std": torch.tensor(convention.std)}
        images = images * original["std"][:, None, None] + original["mean"][:, None, None]
    clipped = _report_clipping(images, convention.zca)

    tiles, label_names = convention.tiles or 1, [classes.names[index] for index in order]
    names = _file_names([order[target] for target in tensors.targets.tolist()], tiles**2, classes)
    say("classes: " + listed([f"{label} is {name}" for label, name in enumerate(label_names)], 10))

    def files() -> Iterator[tuple[str, bytes]]:
        digests = []
        for image, own_names in zip(images, names, strict=True):
            for tile, name in zip(enlarged_tiles(image, tiles), own_names, strict=True):
                pixels = (tile * 255).round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0).numpy()
                digests.append(pixel_digest(pixels))
                yield name, encode(pixels, "png", 100)
        if (logits := tensors.logits) is not None:
            say(f"the learnt labels are kept in {out / IMAGE_LABELS}")
            by_file = {name: label[None] for label, own_names in zip(logits, names, strict=True) for name in own_names}
            yield IMAGE_LABELS, ImageLabels(label_names, by_file).pack()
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


def _classes(file: Path, count: int, real: Source | None, stated: Sequence[str]) -> tuple[Classes, list[int]]:
    """The classes that the folders are named after, and the index among them of each of the `count` labels."""
    if len(stated) == 1 and stated[0].lower() in _IMAGENET_SUBSETS:
        stated = _wordnet_ids(stated[0].lower())
    if stated and not len(stated) == len(set(stated)) == count:
        raise RedistillError(f"{file} has labels for {count} classes, so --classes needs {count} different names.")
    if real is None:
        return Classes(names=tuple(stated)) if stated else Classes.numbered(count), list(range(count))

    # As text, 10 would come before 2.
    names = sorted(real.classes, key=int) if all(name.isdecimal() for name in real.classes) else real.classes
    classes = Classes(names=tuple(names))
    if stated:
        if (order := classes.named_by(stated)) is None:
            unknown = [name for name in stated if classes.named_by([name]) is None]
            raise RedistillError(f"--classes names {listed(unknown)}, but {real.where} has {listed(names)}.")
        return classes, order
    if count != len(names):
        raise RedistillError(
            f"{file} has labels for {count} classes, but {real.where} has {len(names)}. Set data.train to the data "
            "that it was distilled from, or name each label's class with --classes."
        )
    for subset in _IMAGENET_SUBSETS if count == 10 else ():
        if (order := classes.named_by(_wordnet_ids(subset))) is not None:
            say(f"these are {subset}'s classes, so the labels are taken in the papers' order; --classes gives another")
            return classes, order
    return classes, list(range(count))


def _wordnet_ids(subset: str) -> list[str]:
    return [wordnet_ids(1000)[index] for index in _IMAGENET_SUBSETS[subset]]


def _report_clipping(images: torch.Tensor, whitened: bool) -> float:
    """Returns the share of values that lie over half a grey level outside the range of an image file."""
    levels = (images * 255).round()
    share = float(((levels < 0) | (levels > 255)).sum() / images.numel())
    say(f"the PNG files clip {share:.2%} of the values. {ORIGINAL} keeps them all, for students to train on.")
    if share > _MUCH_CLIPPED and not whitened:  # DATM's own set has 40 %.
        notice("that is a large share. Look at the picture, and check --mean, --std and --zca.")
    return share


def _file_names(targets: list[int], tiles: int, classes: Classes) -> list[list[str]]:
    """For each released image, the files that its `tiles` tiles become."""
    folders, names = class_folders(Recover(), classes), []
    written: Counter[int] = Counter()
    for target in targets:
        slots = range(written[target], written[target] + tiles)
        names.append([f"{folders[target]}/class{target:03d}_id{slot:03d}.png" for slot in slots])
        written[target] += tiles
    return names
