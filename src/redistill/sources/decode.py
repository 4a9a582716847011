"""The one place where an image file becomes pixels: what a viewer shows, in the model's channels."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from redistill.errors import RedistillError

MAX_PIXELS = 250_000_000
EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pbm", "avif"}

Image.init()
# Read by content, but only as these: some other formats hand the file to an outside program.
_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF") if name in Image.OPEN
]
# Pillow refuses at twice this setting, which by default is short of our limit.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
# Pillow's default of 1 MB is less than some colour profiles and XMP packets.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, ArithmeticError, struct.error)
"""What Pillow raises on a damaged file."""
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What undoes each EXIF orientation."""
_BRIGHTEST_HIGHLIGHT = 16  # Floats that stay under this would be all but black on a scale of 255, so 1 is their white.
_BEST_EFFORT: dict[str, dict[str, Any]] = {
    "jpeg": {},  # Pillow's defaults, as upstream saves its images.
    "webp": {"method": 6},
    "avif": {"speed": 0, "max_threads": 1},  # The encoder's bytes depend on its thread count.
}


class Unreadable(RedistillError):
    pass


class _JpegWithoutExif(JpegImagePlugin.JpegImageFile):
    """Pillow looks for a JPEG's resolution in its EXIF while it opens it, and some mistyped tags make it give up."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


def _open(file: io.BytesIO | str) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if isinstance(file, io.BytesIO):
            file.seek(0)
        with suppress(*_DAMAGE):
            return _JpegWithoutExif(file)
        raise


@contextmanager
def _opened(file: io.BytesIO | str, name: str) -> Iterator[Image.Image]:
    try:
        with _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"{name} has over 250 megapixels") from None
    except UnidentifiedImageError:
        raise Unreadable(f"{name} is empty or not an image") from None
    except _DAMAGE as error:
        raise Unreadable(f"{name} cannot be read: {error}") from None


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, or 1 (upright) if it cannot be read."""
    if image.format == "TIFF":  # Pillow turns a TIFF by itself.
        return 1
    with suppress(*_DAMAGE):
        # From the header alone, where PNG's own `getexif` would decode the image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _UPRIGHT:
            return int(orientation)
    return 1


def read_shape(file: io.BytesIO | str, name: str | None = None) -> tuple[int, int]:
    """The height and width that `decode` will give, from the header."""
    with _opened(file, name or str(file)) as image:
        if _orientation(image) in (5, 6, 7, 8):
            return image.width, image.height
        return image.height, image.width


def is_turned(path: str) -> bool:
    """Whether `decode` rotates or mirrors this file, which a plain `PIL.Image.open` does not."""
    with _opened(path, path) as image:
        return _orientation(image) != 1


def decode(data: bytes, name: str, channels: int) -> np.ndarray:
    """uint8 [height, width, channels]."""
    with _opened(io.BytesIO(data), name) as image:
        orientation = _orientation(image)
        image.load()
        if orientation != 1:
            return from_pillow(image.transpose(_UPRIGHT[orientation]), channels)
        return from_pillow(image, channels)


def _eight_bit(image: Image.Image) -> Image.Image:
    """A 16-bit or float grey image, scaled."""
    values = np.asarray(image, np.float32)
    if image.mode != "F":
        white = 65535
    elif values.max(where=np.isfinite(values), initial=0) < _BRIGHTEST_HIGHLIGHT:
        white = 1
    else:
        white = 255
    values = np.nan_to_num(values).clip(0, white)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def from_pillow(image: Image.Image, channels: int) -> np.ndarray:
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bit(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(image.height, image.width, channels)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """uint8 [height, width, 1, 3 or 4] as `channels` channels."""
    if pixels.shape[2] == channels:
        return pixels
    return from_pillow(Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels), channels)


def require_encoder(format: str) -> None:
    """Refuse a `recover.format` that this Pillow cannot write."""
    if format.upper() not in Image.SAVE:
        raise RedistillError(
            f'this Pillow cannot write {format}. Run `pip install -U "pillow>=11.3"`, or choose another recover.format.'
        )


def encode(pixels: np.ndarray, format: str, quality: int) -> bytes:
    """A file with no metadata, from uint8 [height, width, 1 or 3]. PNG is lossless, and ignores `quality`."""
    require_encoder(format)
    file = io.BytesIO()
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    if format == "png":
        image.save(file, format)
    else:
        image.save(file, format, quality=quality, **_BEST_EFFORT[format])
    return file.getvalue()
