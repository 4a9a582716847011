"""Sheets of captioned images: for `inspect --picture`, for previews, and for a run's contact sheet."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageOps

from redistill.batches.views import Views, labelled_images
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.labels.store import LabelStore
from redistill.recipe.schema import Recipe
from redistill.runtime import quick_imports
from redistill.runtime.console import notice
from redistill.sources.class_list import open_set
from redistill.sources.source import Source
from redistill.sources.split import members_by_class
from redistill.store.manifest import manifest_of
from redistill.store.report import Report
from redistill.tools.outputs import is_replaceable, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL = 168
_CAPTION = 36
_GAP = 8
_IMAGES_A_CELL = 9

Cell = tuple[str, Sequence[np.ndarray]]
"""A caption of up to two lines, and the uint8 RGB images under it."""

_MOST_CLASSES = 100


def first_classes(images: Source) -> "Figure":
    classes = list(zip(images.classes, members_by_class(images), strict=True))
    return _class_sheet(images, [(name[:22], members) for name, members in classes[:10]])


def _class_sheet(images: Source, captioned: Sequence[tuple[str, np.ndarray]], remark: str = "") -> "Figure":
    """A cell for each of some classes, given as its caption and the indices of its images."""
    cells = [(caption, list(images.read(members[:_IMAGES_A_CELL], 3))) for caption, members in captioned]
    shown = sum(len(pixels) for _, pixels in cells)
    part = f"{shown:,} of the " if shown < len(images) else ""
    return sheet(f"{part}{len(images):,} images of {len(images.classes):,} classes{remark}", cells)


def first_batch(store: LabelStore, images: Path) -> "Figure":
    """A label store's first views, each under its two likeliest classes."""
    views = Views(labelled_images(store, images), store, store.preprocessing, torch.device("cpu"))
    batch, names = views[BatchKey(0, 0)], store.layout.class_names
    pixels = (255 * views.preprocessing.to_pixels(batch.images[:20])).round().clamp(0, 255).byte()
    top = batch.logits[:20].softmax(dim=1).topk(min(2, len(names)))
    cells: list[Cell] = []
    for view, shares, classes in zip(pixels, top.values.tolist(), top.indices.tolist(), strict=True):
        caption = "\n".join(f"{names[index][:18]} {share:.0%}" for share, index in zip(shares, classes, strict=True))
        cells.append((caption, [view.expand(3, -1, -1).permute(1, 2, 0).numpy()]))
    return sheet("the first batch", cells)


def sheet(title: str, cells: Sequence[Cell]) -> "Figure":
    with quick_imports():
        from matplotlib.figure import Figure  # It takes half a second, which `inspect` and `verify` seldom need.

    columns = 5 if len(cells) <= 25 else 10
    width = _GAP + columns * (_CELL + _GAP)
    height = _CAPTION + math.ceil(len(cells) / columns) * (_CAPTION + _CELL + _GAP)
    figure = Figure(figsize=(width / 100, height / 100), dpi=100)

    def write(text: str, x: float, y: float, size: int) -> None:
        text = text.encode(errors="replace").decode()
        figure.text(x / width, 1 - y / height, text, fontsize=size, ha="center", va="center", parse_math=False)

    write(title, width / 2, _CAPTION / 2, 11)
    for number, (caption, images) in enumerate(cells):
        row, column = divmod(number, columns)
        left = _GAP + column * (_CELL + _GAP)
        top = _CAPTION + row * (_CAPTION + _CELL + _GAP)
        write(caption, left + _CELL / 2, top + _CAPTION / 2, 9)
        figure.figimage(np.asarray(_tiled(images)), left, height - top - _CAPTION - _CELL)
    return figure


def _tiled(images: Sequence[np.ndarray]) -> Image.Image:
    tiles = math.ceil(math.sqrt(len(images)))
    size = _CELL // tiles
    cell = Image.new("RGB", (_CELL, _CELL), "white")
    for number, pixels in enumerate(images):
        row, column = divmod(number, tiles)
        cell.paste(ImageOps.fit(Image.fromarray(pixels), (size, size)), (column * size, row * size))
    return cell


def save(figure: "Figure", file: Path) -> None:
    if file.suffix.lower().removeprefix(".") not in figure.canvas.get_supported_filetypes():
        raise RedistillError(f"{file.name}: a picture's name must end in .png, .jpg, .pdf or .svg")
    file.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The default font has no CJK; boxes stand in.
        figure.savefig(file, dpi=100)


def write_contact_sheet(recipe: Recipe) -> Path | None:
    """Draws each class's distilled images, under its name and the student's score on it, into the run folder.

    Returns None if recover made no images, or if a file of the user's has the name.
    """
    file = recipe.run_dir / "contact-sheet.png"
    if manifest_of(recipe, "recover") is None:
        return None
    if not is_replaceable(file):
        notice(f"{file} is left as it is, and does not show this student")
        return None
    report = Report.read(recipe.folder("train"))
    source = open_set(recipe.folder("recover"))
    scores = report.per_class or {}
    classes = list(zip(source.classes, members_by_class(source), strict=True))
    remark = ""
    if report.balanced_top1 is not None:
        remark += f"; top-1 {report.top1:.1f} %, balanced {report.balanced_top1:.1f} %"
    if len(classes) > _MOST_CLASSES:
        classes = sorted(classes, key=lambda pair: scores.get(pair[0], math.inf))[:_MOST_CLASSES]
        remark += f"; the {'weakest' if scores else 'first'} {_MOST_CLASSES}"
    captions = {name: f"{score:.0f} %" for name, score in scores.items()}
    captioned = [(f"{name[:22]}\n{captions.get(name, 'no score')}", members) for name, members in classes]
    with replacing(file) as new:
        save(_class_sheet(source, captioned, remark), new)
    return file
