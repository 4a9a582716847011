"""An `.npz` of pixels and labels, as MedMNIST's (`train_images`, `train_labels`) or Keras's (`x_train`, `y_train`)."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources.archives import unpacked
from redistill.sources.cache import Facts, remembered, state_of
from redistill.sources.decode import thumbnail_of, windowed, with_channels
from redistill.sources.group_columns import is_candidate, numbered
from redistill.sources.labels import choose_column, classes_of, reading_settings
from redistill.sources.listing import split_in, without_split
from redistill.sources.source import Parts, Source, is_quick_to_read
from redistill.store.files import digest_of_json

_CLASS_NAMES = ("classes", "class_names", "label_names")


class NpzSource(Source):
    """Maps the unpacked arrays, so that memory does not grow with the data set."""

    def __init__(
        self, where: str, images: Path, labels: Path, names: Path | None, groups: dict[str, Path], data: Data
    ) -> None:
        def survey() -> Facts:
            tensors, notes = _survey(where, images, labels, names, data)
            cells = ((name, _values(file).ravel().tolist()) for name, file in groups.items())
            return tensors | numbered(cells, data), notes

        settings = [labels.name, *reading_settings(data)]
        tensors, self._notes = remembered("arrays", images, settings, state_of([images, labels]), survey)
        self.group_columns = {name: tensors[name] for name in groups if name in tensors}
        super().__init__(where, self._notes["classes"], tensors["targets"])
        self._images = images

    def fingerprint(self) -> str:
        return self._notes["fingerprint"]

    @property
    def is_small(self) -> bool:
        return is_quick_to_read(self._notes["shape"][0], math.prod(self._notes["shape"]))

    def deep_values(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        images = _channels_last(self._images, self.where)
        return (images[at, :, :, :3] for at in self.positions[indices].tolist() if self._notes["white"] > 255)

    def thumbnails(self) -> np.ndarray:
        if self._notes["white"] <= 255:
            return super().thumbnails()
        greys = (image.mean(2, dtype=np.float32) for image in _channels_last(self._images, self.where))
        return np.stack([np.frombuffer(thumbnail_of(Image.fromarray(grey)), np.uint8) for grey in greys])

    def _read(self, positions: list[int], channels: int) -> Iterator[np.ndarray]:
        images, white = _channels_last(self._images, self.where), self._notes["white"]
        if white > 255 and (window := self.decoding.range):
            return (with_channels(windowed(images[at, :, :, :3], *window), channels) for at in positions)
        return (with_channels(_eight_bit(images[at], white), channels) for at in positions)

    def _shapes(self, positions: list[int]) -> list[tuple[int, ...]]:
        return [tuple(self._notes["shape"][1:3])] * len(positions)


def npz_parts(path: Path, where: str, data: Data) -> Parts:
    files = sorted(unpacked(path, data.max_unpack_gb).rglob("*.npy"))
    names = next((file for file in files if file.stem.lower() in _CLASS_NAMES), None)
    shapes = {file: _shape(file) for file in files if file != names}
    splits: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in shapes:
        key = str(file.with_suffix("")).rpartition(path.name)[2][1:]
        splits[split_in(key) or ""][without_split(key) or key] = file

    def open_part(split: str) -> Source:
        shown = f"{where} ({split})" if split else where
        columns = splits[split]
        pixels = [name for name, file in columns.items() if len(shapes[file]) > 2]
        others = [name for name, file in columns.items() if 0 < len(shapes[file]) <= 2]
        image, label = (name and (without_split(name) or name) for name in (data.image_column, data.label_column))
        image = choose_column("image", image, list(columns), pixels, shown)
        label = choose_column("label", label, list(columns), others, shown)
        one_each = [name for name in others if math.prod(shapes[columns[name]]) == shapes[columns[image]][0]]
        groups = {name: columns[name] for name in one_each if name != label and is_candidate(name, data)}
        return NpzSource(shown, columns[image], columns[label], names, groups, data)

    with_images = [split for split, columns in splits.items() if any(len(shapes[f]) > 2 for f in columns.values())]
    if not with_images:
        found = ", ".join(f"{file.stem} {shape}" for file, shape in shapes.items())
        raise RedistillError(f"{where} has no array of images, [n, height, width] or with channels. It has: {found}.")
    return {split: partial(open_part, split) for split in with_images}


def _load(file: Path) -> np.ndarray:
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise RedistillError(f"{file} is damaged or pickled: {error} Save a plain array of numbers or text.") from None


def _shape(file: Path) -> tuple[int, ...]:
    try:
        return _load(file).shape
    except RedistillError:  # It is refused only if it is used.
        return (0,)


def _values(file: Path) -> np.ndarray:
    values = _load(file)
    return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values


def _channels_last(file: Path, where: str) -> np.ndarray:
    """[images, height, width, channels], of the file's own type."""
    array = _load(file)
    if array.size and array.dtype.kind in "biuf":
        if array.ndim == 3:
            return array[..., None]
        if array.ndim == 4 and array.shape[3] in (1, 3, 4):
            return array
        if array.ndim == 4 and array.shape[1] in (1, 3, 4):
            return array.transpose(0, 2, 3, 1)
    raise RedistillError(
        f"{where}: {file.stem} is {array.dtype} {array.shape}. Images must be numbers, [n, height, width], "
        "with 1, 3 or 4 channels or none. Volumes are not read."
    )


def _white(images: np.ndarray, where: str) -> int:
    """The value that becomes 255."""
    least, most = (0, 255) if images.dtype == np.uint8 else (float(images.min()), float(images.max()))
    if least > -1e-3 and most < 1.001 and images.dtype.kind in "fb":
        return 1
    if least >= 0 and most <= 255:
        return 255
    if images.dtype.kind == "u" and images.dtype.itemsize == 2:
        return 65535
    raise RedistillError(
        f"{where} has pixels from {least:.3g} to {most:.3g}. They must be from 0 to 1, or to 255. "
        "Undo any normalisation, and state data.mean and data.std in the recipe instead."
    )


def _eight_bit(pixels: np.ndarray, white: int) -> np.ndarray:
    if pixels.dtype != np.uint8:
        pixels = (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255)
    return np.array(pixels, np.uint8, order="C")


def _survey(where: str, images_file: Path, labels_file: Path, names: Path | None, data: Data) -> Facts:
    images, labels = _channels_last(images_file, where), _values(labels_file)
    if len(labels) != len(images):
        raise RedistillError(
            f"{where} has {len(images)} {images_file.stem}, but {labels_file.stem} is {labels.shape}. "
            "Set data.label_column."
        )
    class_names = [] if names is None else [str(name) for name in _values(names).ravel().tolist()]
    classes, targets = classes_of(labels.tolist(), where, data, class_names)
    white = _white(images, where)
    contents = xxhash.xxh3_64()
    for start in range(0, len(images), 256):
        contents.update(_eight_bit(images[start : start + 256], white).tobytes())
    identity = [classes, images.shape[1:], contents.hexdigest(), xxhash.xxh3_64_hexdigest(targets.numpy().data)]
    notes = {"classes": classes, "shape": list(images.shape), "white": white, "fingerprint": digest_of_json(identity)}
    return {"targets": targets}, notes
