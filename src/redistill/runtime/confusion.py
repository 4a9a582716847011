"""A confusion matrix as a picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_MOST_NAMED_CLASSES = 30
_CELL, _MARGIN, _UNNAMED_SIDE = 26, 110, 600
_WHITE, _BLUE = np.array([255, 255, 255]), np.array([8, 69, 148])


def confusion_picture(counts: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """uint8 [height, width, 3], from int64 [true class, predicted class]. Each row is in percent of its true class."""
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    named = len(classes) <= _MOST_NAMED_CLASSES
    cell = _CELL if named else max(1, _UNNAMED_SIDE // len(classes))
    colours = (_WHITE + shares[:, :, None] * (_BLUE - _WHITE)).astype(np.uint8)
    matrix = Image.fromarray(colours.repeat(cell, axis=0).repeat(cell, axis=1))

    picture = Image.new("RGB", (_MARGIN + matrix.width, _MARGIN + matrix.height), "white")
    picture.paste(matrix, (_MARGIN, _MARGIN))
    draw = ImageDraw.Draw(picture)
    draw.text((4, 4), "rows: true class\ncolumns: predicted\n% of each row", "gray")
    if named:
        names = Image.new("RGB", (_MARGIN, matrix.height), "white")
        for row, name in enumerate(classes):
            text = name[:18].replace("\n", " ").encode(errors="replace").decode()
            ImageDraw.Draw(names).text((4, row * cell + 7), text, "black")
        picture.paste(names, (0, _MARGIN))
        picture.paste(names.rotate(90, expand=True), (_MARGIN, 0))
        for row, column in np.argwhere(counts):
            corner = (_MARGIN + column * cell + 4, _MARGIN + row * cell + 7)
            draw.text(corner, f"{100 * shares[row, column]:.0f}", "white" if shares[row, column] > 0.5 else "black")
    return np.asarray(picture)
