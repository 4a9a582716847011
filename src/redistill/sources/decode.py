"""The one place where an image file becomes pixels: what a viewer shows, in the model's channels."""

import io
import math
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageFile,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from redistill.errors import RedistillError
from redistill.recipe.types import PLAIN_DECODING, Decoding, Fit

MAX_PIXELS = 250_000_000
EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pbm", "avif"}
_HEIF = {"heic", "heif", "hif"}
_UNREAD = {"raw", "dng", "cr2", "cr3", "crw", "nef", "nrw", "arw", "orf", "rw2", "raf", "pef", "srw", "x3f"}
_UNREAD |= {"jxl", "jp2", "j2k", "jpf", "jpx", "jxr", "dcm", "dicom", "nii", "svs", "ndpi", "czi", "nd2", "fits", "exr"}
_UNREAD |= {"hdr", "psd", "xcf", "svg", "tga", "pcx", "ico", "qoi", "dds", "dib"}
OTHER_EXTENSIONS = {"pnm", "pfm", "apng", "mpo", *_HEIF, *_UNREAD}
"""The extensions of the image formats that version 1 of `data.listing` passes over."""
_HAS_HEIF = find_spec("pillow_heif") is not None

Image.init()
# Read by content, but only as these: some other formats hand the file to an outside program.
_FORMATS = tuple(name for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF") if name in Image.OPEN)
# Pillow refuses at twice this setting, which by default is short of our limit.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
# Pillow's default of 1 MB is less than some colour profiles and XMP packets.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, ArithmeticError, struct.error)
"""What Pillow raises on a damaged file."""
_BRIGHTEST_HIGHLIGHT = 16  # Floats that stay under this would be all but black on a scale of 255, so 1 is their white.
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_COLOURS = {0: 1, 1: 1, 3: 1, 5: 4}  # The bands of a photometric interpretation, where they are not 3.
_DEEP_COLOUR = re.compile(r"RGBA?;16[BLN]")  # Pillow's names for pixels of which it keeps only the high bytes.
_LARGEST_PADDED = 1024
# JPEG keeps Pillow's defaults, as upstream saves its images. AVIF's bytes depend on the encoder's thread count.
_BEST_EFFORT: dict[str, dict[str, Any]] = {"webp": {"method": 6}, "avif": {"speed": 0, "max_threads": 1}}


class Unreadable(RedistillError):
    pass


class _JpegWithoutExif(JpegImagePlugin.JpegImageFile):
    """Pillow looks for a JPEG's resolution in its EXIF while it opens it, and some mistyped tags make it give up."""

    def getexif(self) -> Image.Exif:
        return Image.Exif() if self.tile else super().getexif()  # `tile` is empty once it is loaded.


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def has_unread_format(name: str) -> bool:
    """Whether a file's name already says that it will be refused."""
    return _extension(name) in _UNREAD or (_extension(name) in _HEIF and not _HAS_HEIF)


def _open(file: IO[bytes], name: str) -> Image.Image:
    if _extension(name) in _UNREAD:  # By its content a raw photo is a TIFF, of which Pillow would give the preview.
        raise Unreadable(f"{name} is a {_extension(name).upper()} file, which must first be converted to PNG or JPEG")
    head = file.read(16)
    if head[:4] in TiffImagePlugin.PREFIXES:
        _require_known_bands(file, head, name)
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS:
            return _open_heif(file, name)
        with suppress(*_DAMAGE):
            return _JpegWithoutExif(file)
        raise


def _open_heif(file: IO[bytes], name: str) -> Image.Image:
    if not _HAS_HEIF:
        raise Unreadable(f'{name} is a HEIC file, which needs pillow-heif (pip install ".[heic]")')
    from pillow_heif import HeifImageFile

    image: Image.Image = HeifImageFile(file)
    return image


def _require_known_bands(file: IO[bytes], head: bytes, name: str) -> None:
    """Refuse a TIFF with a band that is neither a colour nor alpha. Pillow would drop it, or not open the file."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(head if head[2] == 43 else head[:8])  # 43 is BigTIFF.
    file.seek(tags.next)
    tags.load(file)
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    colours = _TIFF_COLOURS.get(tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 2), 3)
    has_alpha = tags.get(TiffImagePlugin.EXTRASAMPLES) != (0,)
    if bands > colours + has_alpha:
        raise Unreadable(f"{name} has {bands} bands, but only grey or colour images are read")


def _require_one_page(image: TiffImagePlugin.TiffImageFile, name: str) -> None:
    """A smaller page is a preview or a level of a pyramid, and shows nothing new."""
    width, pages = image.width, 1
    for page in range(1, image.n_frames):
        image.seek(page)
        pages += image.width >= width
    image.seek(0)
    if pages > 1:
        raise Unreadable(f"{name} has {pages} pages, but a file must hold one image")


@contextmanager
def _opened(file: io.BytesIO | str, name: str, draft_size: int | None = None) -> Iterator[Image.Image]:
    try:
        with open(file, "rb") if isinstance(file, str) else file as stream:
            image = _open(stream, name)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated:
                _require_one_page(image, name)
            if draft_size and isinstance(image, JpegImagePlugin.JpegImageFile):
                image.draft(None, (draft_size, draft_size))
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(f"{name} has over 250 megapixels") from None
    except UnidentifiedImageError:
        raise Unreadable(f"{name} is empty or not an image") from None
    except _DAMAGE as error:
        raise Unreadable(f"{name} cannot be read: {error}") from None


def _orientation(image: Image.Image) -> object:
    """The header's EXIF orientation, where PNG's own `getexif` would decode the image. Pillow turns a TIFF itself."""
    with suppress(*_DAMAGE):
        return None if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return None


def _upright(image: Image.Image) -> Image.Image:
    """Loads `image`, and turns it as its EXIF says."""
    is_turned = _orientation(image) in range(2, 9)
    image.load()
    if is_turned:
        with suppress(*_DAMAGE):  # Having turned the pixels, it may fail to write damaged tags back.
            ImageOps.exif_transpose(image, in_place=True)
    return image


def read_shape(file: io.BytesIO | str, name: str | None = None, draft_size: int | None = None) -> tuple[int, int]:
    """The height and width that `decode` will give, from the header."""
    with _opened(file, name or str(file), draft_size) as image:
        return image.size if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def decode(data: bytes, name: str, channels: int, decoding: Decoding = PLAIN_DECODING) -> np.ndarray:
    """uint8 [height, width, channels], not yet `fitted`."""
    if decoding.range and (values := deep_values(data, name)) is not None:
        return with_channels(windowed(values, *decoding.range), channels)
    with _opened(io.BytesIO(data), name, decoding.draft_size) as image:
        return from_pillow(_upright(image), channels)


def thumbnail(data: bytes, name: str) -> bytes:
    """A file's `thumbnail_of`. It raises what `decode` would, in less time."""
    with _opened(io.BytesIO(data), name, draft_size=64) as image:
        if _has_deep_colours(image) and (values := deep_values(data, name)) is not None:
            image = Image.fromarray(values.mean(2, dtype=np.float32))
        return thumbnail_of(image)


def thumbnail_of(image: Image.Image) -> bytes:
    """uint8 [8, 8, 3], for finding near copies. Stored splits depend on it, so it follows no setting."""
    if is_deep(image):  # It may use few of its bits.
        small = Image.fromarray(np.asarray(image, np.float32)).resize((8, 8), Image.Resampling.BOX)
        values = np.nan_to_num(np.asarray(small), posinf=0, neginf=0)
        image = Image.fromarray(windowed(values, values.min(), values.min() + (np.ptp(values) or 1)))
    elif image.mode not in ("RGB", "L"):
        image = Image.fromarray(from_pillow(image, 3))
    small = image.resize((8, 8), Image.Resampling.BOX)
    return (small if small.mode == "RGB" else small.convert("RGB")).tobytes()


def is_deep(image: Image.Image) -> bool:
    """Whether `image` is a grey image of more than 8 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def _has_deep_colours(image: Image.Image) -> bool:
    """Whether an opened file has 16-bit colours. Pillow tells that only until the file is loaded."""
    return any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(image, "tile", [])[:1])


def deep_values(data: bytes, name: str) -> np.ndarray | None:
    """[height, width, 1 or 3] in the file's own units, or None for a file of 8 bits, which is not decoded."""
    with _opened(io.BytesIO(data), name) as image:
        if is_deep(image):
            return np.asarray(_upright(image))[:, :, None]
        if not _has_deep_colours(image):
            return None
        high = np.asarray(_upright(image))
    with _opened(io.BytesIO(data), name) as image:  # Told the opposite byte order, Pillow keeps the low bytes.
        assert isinstance(image, ImageFile.ImageFile)
        image.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in image.tile]
        low = np.asarray(_upright(image))
    return (high.astype(np.uint16) << 8 | low)[:, :, :3]


def _other_byte_order(arguments: Any) -> Any:
    """`arguments` are a decoder's: the name of a pixel layout, or a tuple that starts with one."""
    if not isinstance(arguments, str):
        return (_other_byte_order(arguments[0]), *arguments[1:])
    is_big = arguments.endswith("B") or (arguments.endswith("N") and sys.byteorder == "big")
    return arguments[:-1] + ("L" if is_big else "B")


def windowed(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """uint8 of the same shape. NaN is black."""
    values = np.nan_to_num(values.astype(np.float32), nan=black).clip(black, white)
    return ((values - black) * (255 / (white - black))).round().astype(np.uint8)


def _nominal_window(values: np.ndarray) -> tuple[int, int]:
    if values.dtype.kind != "f":
        return 0, 65535
    return 0, 1 if values.max(where=np.isfinite(values), initial=0) < _BRIGHTEST_HIGHLIGHT else 255


def from_pillow(image: Image.Image, channels: int, window: tuple[float, float] | None = None) -> np.ndarray:
    """uint8 [height, width, channels]. `window` is the black and white of an image that `is_deep`."""
    if is_deep(image):
        values = np.asarray(image)
        image = Image.fromarray(windowed(values, *(window or _nominal_window(values))))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(image.height, image.width, channels)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """From uint8 [height, width, 1, 3 or 4]."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def fitted_shape(height: int, width: int, fit: Fit) -> tuple[int, int]:
    """A stretched image keeps its number of pixels. Under `crop`, each view cuts its own square later."""
    if fit == "crop" or height == width:
        return height, width
    side = round(math.sqrt(height * width)) if fit == "stretch" else min(max(height, width), _LARGEST_PADDED)
    return side, side


def fitted(pixels: np.ndarray, fit: Fit) -> np.ndarray:
    """uint8 [height, width, channels] in its `fitted_shape`."""
    height, width, channels = pixels.shape
    if (shape := fitted_shape(height, width, fit)) == (height, width):
        return pixels
    side, longest = shape[0], max(height, width)
    size = shape if fit == "stretch" else (math.ceil(width * side / longest), math.ceil(height * side / longest))
    left, top = (size[0] - side) // 2, (size[1] - side) // 2  # What a crop takes from outside the image is black.
    resized = to_pillow(pixels).resize(size, Image.Resampling.BILINEAR)
    return from_pillow(resized.crop((left, top, left + side, top + side)), channels)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """uint8 [height, width, 1, 3 or 4] as `channels` channels."""
    if pixels.shape[2] == channels:
        return pixels
    return from_pillow(to_pillow(pixels), channels)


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
    to_pillow(pixels).save(file, format, quality=quality, **_BEST_EFFORT.get(format, {}))
    return file.getvalue()
