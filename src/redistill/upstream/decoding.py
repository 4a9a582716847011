"""Upstream reads a file's stored colours, and we read what a viewer shows. Its labels hold only where the two agree."""

import numpy as np
from PIL import Image

from redistill.errors import RedistillError, listed
from redistill.sources.folder import FolderSource

# What Pillow finds in the header of an image that both read alike. Any other image is decoded both ways.
_PLAIN_HEADER = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression"}


def require_same_pixels(folder: FolderSource) -> None:
    if differing := [folder.names[index] for index in range(len(folder)) if not _read_alike(folder, index)]:
        raise RedistillError(
            f"in {folder.where}, upstream's teacher saw other pixels than a student would see here: "
            f"{listed(differing)}. Upstream ignores EXIF rotation and transparency, and clips 16-bit values. "
            "Import a copy of the folder without those tags (exiftool -Orientation= -r COPY), or with those files "
            'saved losslessly from Image.open(file).convert("RGB"). Or make new labels, with `redistill relabel`.'
        )


def _read_alike(folder: FolderSource, index: int) -> bool:
    try:
        with Image.open(folder.path(index)) as image:
            if image.mode in ("RGB", "L") and image.info.keys() <= _PLAIN_HEADER:
                return True
            theirs = np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError):
        theirs = None  # Our own reader says what is wrong with the file.
    (ours,) = folder.read(np.array([index]), 3)
    return theirs is not None and np.array_equal(ours, theirs)
