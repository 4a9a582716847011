"""A set's own values, which its PNG files clip and round, and the whitening that they were made in."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
import xxhash

from redistill.batches.crops import Cropper
from redistill.batches.planner import centre_crops
from redistill.errors import RedistillError, listed
from redistill.jobs.images import ImagesInfo, PlannedImages
from redistill.models.info import Preprocessing, State
from redistill.models.whitening import Space, Whitening, Zca
from redistill.recipe.schema import Recipe
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.store.files import pack_tensors
from redistill.store.output import is_same

ORIGINAL = "original.safetensors"
_IMAGES_A_STEP = 1024
_USE_THE_FILES = "To train on the PNG files, set train.original=null."


def pixel_digest(pixels: np.ndarray) -> str:
    """`pixels`: uint8 [height, width, 1 or 3]. The digest finds a file's values under any name, as in a pack."""
    return xxhash.xxh3_64_hexdigest(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).tobytes())


def enlarged_tiles(image: torch.Tensor, tiles: int) -> torch.Tensor:
    """[channels, height, width] to [tiles², channels, height, width], row by row, as IDC's student sees them.

    Where the height or width is no multiple of `tiles`, the last tiles are filled up with grey.
    """
    if tiles == 1:
        return image[None]
    channels, height, width = image.shape
    tall = math.ceil(height / tiles)
    wide = math.ceil(width / tiles)
    padded = F.pad(image, (0, wide * tiles - width, 0, tall * tiles - height), value=0.5)
    parts = padded.reshape(channels, tiles, tall, tiles, wide).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return F.interpolate(parts, (height, width), mode="bilinear")


def original_file(recipe: Recipe) -> Path | None:
    """The file of unclamped values that the student trains on. None if a teacher labels views of the PNG files."""
    chosen = recipe.train.original
    if chosen is None or recipe.train.labels not in ("hard", "image"):
        return None
    if chosen != "auto":
        return chosen
    beside = recipe.folder("recover") / ORIGINAL
    return beside if beside.is_file() else None


def imported_file(recipe: Recipe, images: ImagesInfo) -> Path | None:
    """`original_file`, unless recover writes that file, or may be about to delete it."""
    is_recovers = images.keeps_values or isinstance(images, PlannedImages)
    return None if is_recovers and recipe.train.original == "auto" else original_file(recipe)


def pack_original(by_name: State, space: Space, images: FolderSource) -> bytes:
    """`by_name`: what networks see of each of the saved `images`."""
    names = [images.names[at] for at in images.positions.tolist()]
    values = torch.stack([by_name[name] for name in names])
    digests = [pixel_digest(pixels) for pixels in images.read(np.arange(len(images)), 3)]
    tensors = {"images": values, "mean": space.mean.flatten().cpu(), "std": space.std.flatten().cpu()}
    if space.zca:
        tensors = {"images": values, "zca_mean": space.zca.mean, "zca_matrix": space.zca.matrix}
    notes = {"files": [[name] for name in names], "pixel_digests": digests}
    return pack_tensors({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, notes)


def require_whitenable(recipe: Recipe) -> None:
    settings, train = recipe.recover, recipe.train
    obstacles = {
        "teacher.weights": recipe.teacher.weights or recipe.teacher.ensemble,
        "squeeze.init": recipe.squeeze.init or recipe.squeeze.freeze,
        "train.init": train.init or train.freeze,
        "train.image_size": train.image_size or train.first_image_size or recipe.student.image_size,
        "recover.image_size": settings.image_size,
        "recover.mosaic": settings.mosaic != 1,
        "recover.rounds": settings.rounds != (1.0,),
        "recover.tiles": settings.tiles not in (1, "auto"),
    }
    if recipe.data.whiten != "none" and (keys := [key for key, is_set in obstacles.items() if is_set]):
        raise RedistillError(
            f"data.whiten is {recipe.data.whiten}, which suits only networks that start from scratch, and whole images "
            f"of one size. Set data.whiten=none, or leave out {listed(keys)}."
        )


def zca_of(recipe: Recipe, split: Split, preprocessing: Preprocessing) -> Zca | None:
    """The ZCA of the training images' centre crops, or None without `data.whiten`."""
    return None if recipe.data.whiten == "none" else _fitted(split, preprocessing)


def whitening_of(recipe: Recipe, split: Split, preprocessing: Preprocessing, device: torch.device) -> Whitening | None:
    zca = zca_of(recipe, split, preprocessing)
    return zca.after(preprocessing).to(device) if zca else None


@lru_cache(maxsize=1)  # Every stage of a command needs it.
def _fitted(split: Split, preprocessing: Preprocessing) -> Zca:
    split.require_train("data.whiten")
    size = preprocessing.image_size
    Zca.require_memory((preprocessing.channels, size, size), "Lower data.image_size, or set data.whiten=none.")
    numbers = np.arange(len(split.train))
    crops = np.hstack([numbers[:, None], centre_crops(split.train.shapes(numbers))])
    batches = Cropper(split.train, preprocessing, torch.device("cpu")).in_batches(crops, size, _IMAGES_A_STEP)
    return Zca.fit((preprocessing.to_pixels(batch) * 255).round().byte() for batch in batches)


def zca_of_files(real: Source, shape: tuple[int, ...]) -> Zca:
    """For an import, whose images have `shape`, as the real images that they were whitened with must."""
    Zca.require_memory(shape, "If they were only normalised, give --mean and --std instead.")
    if len(real) < 2:
        raise RedistillError(f"--zca needs the whole training set, but {real.where} has {len(real)} image.")

    def batches() -> Iterator[torch.Tensor]:
        images = real.read(np.arange(len(real)), shape[0])
        while chunk := list(islice(images, _IMAGES_A_STEP)):
            if other := next((image.shape for image in chunk if image.shape[:2] != shape[1:]), None):
                raise RedistillError(
                    f"the file's images are {shape[1]}x{shape[2]}, but {real.where} has one of {other[0]}x{other[1]}. "
                    "Set data.train to the images that they were whitened with, at their size."
                )
            yield torch.from_numpy(np.stack(chunk)).permute(0, 3, 1, 2)

    return Zca.fit(batches())


@dataclass(frozen=True)
class Original:
    path: Path
    tensors: State
    digests: list[str]
    """The `pixel_digest` of each tile of each image."""

    @staticmethod
    def read(path: Path) -> "Original":
        try:
            with safetensors.safe_open(path, "pt") as file:
                digests = json.loads(file.metadata()["redistill"])["pixel_digests"]
            return Original(path, safetensors.torch.load_file(path), digests)
        except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise RedistillError(
                f"{path} is damaged, or is not what redistill wrote: {error!s:.100}. {_USE_THE_FILES}"
            ) from None

    @property
    def is_whitened(self) -> bool:
        return "zca_matrix" in self.tensors

    def require_fit(self, preprocessing: Preprocessing, is_plain_student: bool) -> None:
        """`is_plain_student`: whether it starts from scratch, and sees the views at their own size."""
        shape = list(self.tensors["images"].shape[1:])
        seen = [preprocessing.channels, preprocessing.image_size, preprocessing.image_size]
        if shape[0] > seen[0] or (self.is_whitened and (shape != seen or not is_plain_student)):
            kind = "whitened images" if self.is_whitened else "images"
            raise RedistillError(
                f"{self.path} holds {kind} of {shape}, which suit only a student from scratch that sees that shape. "
                f"This one's views are {seen}. {_USE_THE_FILES}"
            )

    def whitening(self, preprocessing: Preprocessing) -> Whitening | None:
        return (
            Zca(self.tensors["zca_mean"], self.tensors["zca_matrix"]).after(preprocessing) if self.is_whitened else None
        )

    def values_of(self, images: Source, folder: Path) -> torch.Tensor | None:
        """float32 [images, channels, height, width]: whitened, or else on the scale of 0 to 1.

        None for images that lie elsewhere, such as a baseline's, which only share the whitening.
        """
        if not is_same(self.path.parent, folder):
            return None
        rows_of = defaultdict(list)
        for row, digest in enumerate(self.digests):
            rows_of[digest].append(row)
        next_row = {digest: cycle(rows) for digest, rows in rows_of.items()}  # Clipping can make two files alike.
        found = map(pixel_digest, images.read(np.arange(len(images)), 3))
        rows = [next(next_row[digest]) if digest in next_row else -1 for digest in found]
        if -1 in rows:
            raise RedistillError(
                f"{rows.count(-1)} of the images in {folder} were added or edited after the import, so {ORIGINAL} "
                f"lacks their values. {_USE_THE_FILES}"
            )
        values = self.tensors["images"]
        if "std" in self.tensors:
            values = values * self.tensors["std"][:, None, None] + self.tensors["mean"][:, None, None]
        tiles = math.isqrt(len(self.digests) // len(values))
        return torch.cat([enlarged_tiles(image, tiles) for image in values])[rows]
