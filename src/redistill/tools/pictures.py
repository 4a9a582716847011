"""`redistill inspect --picture`."""

import warnings
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from redistill.batches.stored import labelled_images, stored_views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.labels.store import LabelStore
from redistill.sources.folder import FolderSource
from redistill.sources.split import members_by_class
from redistill.tools.run_folder import RunFolder

_MOST = 10
Cell = tuple[np.ndarray, str]


def draw(outputs: RunFolder, file: Path) -> None:
    """A label store is drawn as its first batch; a run or an image set as its images."""
    if "images" in outputs.finished or (outputs.is_run and outputs.images.is_dir()):
        rows = image_rows(outputs.images)
    elif "labels" in outputs.finished:
        rows = _batch_rows(LabelStore(outputs.finished["labels"][0]), outputs.images)
    else:
        raise RedistillError("--picture draws a run, its images or its labels, and this folder is none of those")
    save(grid(rows), file)


def image_rows(folder: Path) -> list[list[Cell]]:
    """A column for each class."""
    source = FolderSource(folder)
    classes = members_by_class(source)[:_MOST]
    columns = [list(source.read(members[:_MOST], 3)) for members in classes]
    blank = np.full((1, 1, 3), 255, np.uint8)
    return [
        [
            (column[row] if row < len(column) else blank, "" if row else name[:14])
            for column, name in zip(columns, source.classes, strict=False)
        ]
        for row in range(max(map(len, columns)))
    ]


def _batch_rows(store: LabelStore, images: Path) -> list[list[Cell]]:
    views = stored_views(store, labelled_images(store, images), 0, torch.device("cpu"))
    batch, names = views[BatchKey(0, 0)], store.layout.class_names
    pixels = views.preprocessing.to_pixels(batch.images[:20]).clamp(0, 1).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    shares, columns = batch.logits[:20].softmax(dim=1).topk(min(2, len(names)))
    cells = [
        (image.numpy(), "\n".join(f"{names[column][:12]} {share:.0%}" for share, column in zip(*top, strict=True)))
        for image, *top in zip(pixels, shares.tolist(), columns.tolist(), strict=True)
    ]
    return [cells[start : start + 5] for start in range(0, len(cells), 5)]


def grid(rows: list[list[Cell]]) -> Figure:
    captioned = sum(any(text for _, text in row) for row in rows)
    figure = Figure(figsize=(1.05 * len(rows[0]), 1.05 * len(rows) + 0.3 * captioned), layout="constrained")
    for line, row in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True):
        for axes in line:
            axes.set_axis_off()
        for axes, (image, text) in zip(line, row, strict=False):
            axes.imshow(image)
            if text:
                axes.set_title(text.encode(errors="replace").decode(), fontsize=8, parse_math=False)  # `$` stays text.
    return figure


def save(figure: Figure, file: Path) -> None:
    if file.suffix.lower().removeprefix(".") not in figure.canvas.get_supported_filetypes():
        raise RedistillError(f"{file}: a picture's name must end in .png, .jpg, .pdf or .svg")
    file.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The default font has no CJK; boxes stand in.
        figure.savefig(file, dpi=100)
