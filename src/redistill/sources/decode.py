"""The one place where an image file becomes pixels: what a viewer shows, in the model's channels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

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


class Unreadable(RedistillError):
    pass


@contextmanager
def _opened(file: io.BytesIO | str, name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"{name} has over 250 megapixels") from None
    except UnidentifiedImageError:
        raise Unreadable(f"{name} is empty or not an image") from None
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError) as error:
        raise Unreadable(f"{name} cannot be read: {error}") from None


def _orientation(image: Image.Image) -> object:
    """From the header alone, where PNG's own `getexif` would decode the image. Pillow turns a TIFF by itself."""
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def read_shape(path: str) -> tuple[int, int]:
    """The height and width that `decode` will give, from the header."""
    with _opened(path, path) as image:
        turned = _orientation(image) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def decode(data: bytes, name: str, channels: int) -> np.ndarray:
    """uint8 [height, width, channels]."""
    with _opened(io.BytesIO(data), name) as image:
        if _orientation(image) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return from_pillow(image, channels)


def from_pillow(image: Image.Image, channels: int) -> np.ndarray:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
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


def encode(pixels: np.ndarray, format: str, jpeg_quality: int) -> bytes:
    file = io.BytesIO()
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    image.save(file, format, **({"quality": jpeg_quality} if format == "jpeg" else {}))
    return file.getvalue()
