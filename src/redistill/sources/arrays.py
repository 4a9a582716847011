"""An `.npz` of pixels and labels, as MedMNIST's (`train_images`, `train_labels`) or Keras's (`x_train`, `y_train`)."""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources.cache import check_unpacked_size
from redistill.sources.columns import Unlabelled, choose_column, classes_of, one_label
from redistill.sources.decode import with_channels
from redistill.sources.index import Builder, indexed
from redistill.sources.members import members, refusing_damage
from redistill.sources.shards import split_in
from redistill.sources.source import Parts, Source, is_quick_to_read
from redistill.store.files import digest_of_json

_CLASS_NAMES = ("classes", "class_names", "label_names")
_BLOCK_BYTES = 1 << 22


class _Array(NamedTuple):
    """An array as its header describes it."""

    key: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    header_bytes: int
    offset: int | None
    """Where its values lie in the file, unless they are compressed."""


class NpzSource(Source):
    """Reads each image from the file when it is needed, so that memory does not grow with the data set."""

    def __init__(
        self, path: Path, where: str, data: Data, images: _Array, labels: _Array, names: _Array | None
    ) -> None:
        index = indexed([path], where, data, partial(_build, path, where, images, labels, names), images.key)
        super().__init__(where, index.notes["classes"], index.tensors["targets"])
        self._shape = tuple(index.notes["shape"])
        self._fingerprint = index.notes["fingerprint"]
        self._file = index.files[-1 if index.notes["offset"] is None else 0]
        self._offset = index.notes["offset"] or 0
        self._is_small = is_quick_to_read(len(self), len(self) * math.prod(self._shape))

    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def is_small(self) -> bool:
        return self._is_small

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        with open(self._file, "rb", buffering=0) as file:
            for position in positions:
                pixels = np.empty(self._shape, np.uint8)
                file.seek(self._offset + position * pixels.size)
                if file.readinto(pixels.data) != pixels.size:
                    raise RedistillError(f"{self._file} changed while it was read. Run the command again.")
                yield with_channels(pixels, channels)

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return [self._shape[:2]] * len(positions)


def npz_parts(path: Path, where: str, data: Data) -> Parts:
    arrays = _headers(path, data)
    names = next((array for array in arrays if array.key.lower() in _CLASS_NAMES), None)
    splits: dict[str, dict[str, _Array]] = defaultdict(dict)
    for array in arrays:
        if array is not names:
            splits[split_in(array.key) or ""][_column(array.key)] = array
    with_images = [split for split, columns in splits.items() if any(len(a.shape) > 2 for a in columns.values())]
    if not with_images:
        shapes = ", ".join(f"{array.key} {array.shape}" for array in arrays)
        raise RedistillError(f"{where} has no array of images, [n, height, width] or with channels. It has: {shapes}.")

    def open_part(split: str) -> Source:
        shown = f"{where} ({split})" if split else where
        columns = splits[split]
        pixels = [name for name, array in columns.items() if len(array.shape) > 2]
        others = [name for name, array in columns.items() if 0 < len(array.shape) <= 2]
        if not others:
            raise Unlabelled(f"{shown} has no array of labels. Add one, called labels.")
        image = choose_column("image", data.image_column and _column(data.image_column), list(columns), pixels, shown)
        label = choose_column("label", data.label_column and _column(data.label_column), list(columns), others, shown)
        return NpzSource(path, shown, data, columns[image], columns[label], names)

    return {split: partial(open_part, split) for split in with_images}


def _column(key: str) -> str:
    """`train_images` and `val_images` are one column, `images`."""
    split = split_in(key)
    if split is None:
        return key
    return re.sub(split, "", key, flags=re.IGNORECASE).strip("_-/. ") or key


def _headers(path: Path, data: Data) -> list[_Array]:
    found = [member for member in members(path) if member.name.endswith(".npy")]
    in_place = {member.name: member.span.offset for member in found if member.span and not member.span.deflated}
    check_unpacked_size(path, sum(member.size for member in found if member.name not in in_place), data.max_unpack_gb)
    arrays = []
    with refusing_damage(path), zipfile.ZipFile(path) as archive:
        for member in found:
            with archive.open(member.name) as stream:
                if np.lib.format.read_magic(stream) == (1, 0):
                    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
                else:
                    shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
                header_bytes = stream.tell()
            if not dtype.hasobject and header_bytes + math.prod(shape) * dtype.itemsize > member.size:
                raise EOFError(f"{member.name} is shorter than its shape")
            offset = in_place[member.name] + header_bytes if member.name in in_place else None
            arrays.append(_Array(member.name.removesuffix(".npy"), shape, fortran_order, dtype, header_bytes, offset))
    return arrays


def _whole(path: Path, array: _Array) -> np.ndarray:
    if array.dtype.hasobject:
        raise RedistillError(f"{path}: {array.key} holds pickled objects, which are never loaded. Save a plain array.")
    with refusing_damage(path, array.key), np.load(path, allow_pickle=False) as file:
        values = file[array.key]
    return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values


def _blocks(path: Path, array: _Array) -> Iterator[np.ndarray]:
    """Its rows, a few at a time."""
    if array.fortran_order:
        yield _whole(path, array)
        return
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    with refusing_damage(path, array.key), zipfile.ZipFile(path) as archive, archive.open(f"{array.key}.npy") as stream:
        stream.read(array.header_bytes)
        while block := stream.read(max(1, _BLOCK_BYTES // row_bytes) * row_bytes):
            yield np.frombuffer(block, array.dtype).reshape(-1, *array.shape[1:])


def _image_shape(array: _Array, where: str) -> tuple[tuple[int, ...], bool]:
    """Height, width and channels, and whether the array has its channels first."""
    shape = array.shape[1:]
    if all(array.shape) and array.dtype.kind in "biuf":
        if len(shape) == 2:
            return (*shape, 1), False
        if len(shape) == 3 and shape[2] in (1, 3, 4):
            return shape, False
        if len(shape) == 3 and shape[0] in (1, 3, 4):
            return (*shape[1:], shape[0]), True
    raise RedistillError(
        f"{where}: {array.key} is {array.dtype} {array.shape}. Images must be numbers, [n, height, width], "
        "with 1, 3 or 4 channels or none. Volumes are not read."
    )


def _white(path: Path, array: _Array, where: str) -> int:
    """The value that becomes 255."""
    if array.dtype == np.uint8:
        return 255
    extremes = np.array([(block.min(), block.max()) for block in _blocks(path, array)], np.float64)
    least = extremes.min()
    most = extremes.max()
    if least > -1e-3 and most < 1.001 and array.dtype.kind in "fb":
        return 1
    if least >= 0 and most <= 255:
        return 255
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return 65535
    raise RedistillError(
        f"{where}: {array.key} has pixels from {least:.3g} to {most:.3g}. They must be from 0 to 1, or to 255. "
        "Undo any normalisation, and state data.mean and data.std in the recipe instead."
    )


def _build(path: Path, where: str, images: _Array, labels: _Array, names: _Array | None, builder: Builder) -> None:
    shape, channels_first = _image_shape(images, where)
    if labels.shape[:1] != images.shape[:1]:
        raise RedistillError(
            f"{where} has {images.shape[0]} {images.key}, but {labels.key} is {labels.shape}. Set data.label_column."
        )
    given = [one_label(label, f"{where}, row {row}") for row, label in enumerate(_whole(path, labels).tolist())]
    class_names = [] if names is None else [str(name) for name in _whole(path, names).ravel().tolist()]
    classes, targets = classes_of(given, where, class_names)
    white = _white(path, images, where)
    contents = xxhash.xxh3_64()

    def pixels() -> Iterator[bytes]:
        for block in _blocks(path, images):
            if channels_first:
                block = block.transpose(0, 2, 3, 1)
            if block.dtype != np.uint8:
                block = (block.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
            chunk = block.tobytes()
            contents.update(chunk)
            yield chunk

    as_needed = images.dtype == np.uint8 and not channels_first and not images.fortran_order
    offset = images.offset if as_needed else None
    if offset is None:
        builder.copied(0, pixels())
    else:
        for _ in pixels():  # For the digest.
            pass
    builder.tensors["targets"] = targets
    fingerprint = digest_of_json([classes, shape, contents.hexdigest(), xxhash.xxh3_64_hexdigest(targets.numpy().data)])
    builder.notes |= {"classes": classes, "shape": list(shape), "offset": offset, "fingerprint": fingerprint}
