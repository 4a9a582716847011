"""One picture of a finished run: each class's distilled images, under its name and the student's score on it."""

import io
import math
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from redistill.models.card import Classes
from redistill.recipe.schema import Recipe
from redistill.sources.folder import FolderSource
from redistill.sources.split import members_by_class
from redistill.store.files import write_whole
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.report import Report

SHEET = "contact-sheet.png"

_MOST_CLASSES = 100
_MOST_TILES = 3  # Along each side of a class's cell.
_CELL = 168
_CAPTION = 36
_GAP = 8
_OURS = {"Software": "redistill"}


def write_contact_sheet(recipe: Recipe) -> Path | None:
    """Into the run folder. None if recover made no images, or if a file of the user's has the name."""
    file = recipe.run_dir / SHEET
    if read_manifest(recipe.folder("recover") / MANIFEST) is None or (file.exists() and not _is_ours(file)):
        return None
    report = Report.read(recipe.folder("train"))
    source = FolderSource(recipe.folder("recover"))
    scores = report.per_class or {}
    classes = list(zip(_names(source, report), members_by_class(source), strict=True))
    title = f"{len(source):,} images of {len(classes):,} classes"
    if report.balanced_top1 is not None:
        title += f"; top-1 {report.top1:.1f} %, balanced {report.balanced_top1:.1f} %"
    if len(classes) > _MOST_CLASSES:
        classes = sorted(classes, key=lambda pair: scores.get(pair[0], math.inf))[:_MOST_CLASSES]
        title += f"; the {'weakest' if scores else 'first'} {_MOST_CLASSES}"
    cells = []
    for name, members in classes:
        score = f"{scores[name]:.0f} %" if name in scores else "no score"
        cells.append((f"{name[:22]}\n{score}", _cell(list(source.read(members[: _MOST_TILES**2], 3)))))
    write_whole(file, _drawn(title, cells))
    return file


def _is_ours(file: Path) -> bool:
    with suppress(OSError), Image.open(file, formats=["PNG"]) as image:
        return image.info.get("Software") == _OURS["Software"]
    return False


def _names(source: FolderSource, report: Report) -> list[str]:
    """The class of each folder. Folders that are not named after the classes are numbered in their order."""
    columns = Classes(names=tuple(report.classes)).named_by(source.classes)
    if columns is not None:
        return [report.classes[column] for column in columns]
    if len(source.classes) != len(report.classes):
        return source.classes
    in_order = sorted(source.classes, key=lambda folder: (len(folder), folder))
    name_of = dict(zip(in_order, report.classes, strict=True))
    return [name_of[folder] for folder in source.classes]


def _cell(images: list[np.ndarray]) -> Image.Image:
    tiles = math.ceil(math.sqrt(len(images)))
    side = _CELL // tiles
    cell = Image.new("RGB", (_CELL, _CELL), "white")
    for number, pixels in enumerate(images):
        row, column = divmod(number, tiles)
        cell.paste(ImageOps.fit(Image.fromarray(pixels), (side, side)), (column * side, row * side))
    return cell


def _drawn(title: str, cells: list[tuple[str, Image.Image]]) -> bytes:
    columns = 5 if len(cells) <= 25 else 10
    width = _GAP + columns * (_CELL + _GAP)
    height = _CAPTION + math.ceil(len(cells) / columns) * (_CAPTION + _CELL + _GAP)
    figure = Figure(figsize=(width / 100, height / 100), dpi=100)

    def write(text: str, x: float, y: float, size: int) -> None:
        text = text.encode(errors="replace").decode()
        figure.text(x / width, 1 - y / height, text, fontsize=size, ha="center", va="center", parse_math=False)

    write(title, width / 2, _CAPTION / 2, 11)
    for number, (caption, cell) in enumerate(cells):
        row, column = divmod(number, columns)
        left = _GAP + column * (_CELL + _GAP)
        top = _CAPTION + row * (_CAPTION + _CELL + _GAP)
        write(caption, left + _CELL / 2, top + _CAPTION / 2, 9)
        figure.figimage(np.asarray(cell), left, height - top - _CAPTION - _CELL)
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The default font has no CJK; boxes stand in.
        figure.savefig(data, format="png", metadata=_OURS)
    return data.getvalue()
