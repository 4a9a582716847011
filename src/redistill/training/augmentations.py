"""Augmentations, which change a student's views after their crop and mix.

A built-in one only draws a `Change`, on the host. Making that change then takes a few operators on the device, whose
shapes never vary.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.render import resampled, resized, resizing
from redistill.errors import RedistillError
from redistill.recipe.parts import Registry
from redistill.runtime.context import to_device


class Kind(NamedTuple):
    before_mix: bool = False


AUGMENTATIONS: Registry[Kind] = Registry("train.augmentation", arguments=2)
"""A built-in one takes `Draws` and a `Request`, and gives a `Change`."""


def register_augmentation(name: str, *, before_mix: bool = False) -> Callable[..., Any]:
    """A decorator that lets `train.augmentation` name a function of `(images, generator)`, which gives images.

    The generator is on the images' device, and is seeded for each step. Keywords are set by `train.options`.
    """
    return AUGMENTATIONS.decorator(name, Kind(before_mix))


Draws = np.ndarray
"""float32 [numbers, images], uniform from 0 to 1. If all the images share one draw, [numbers, 1]."""


class Request(NamedTuple):
    seed: int
    """It chooses among an augmentation's kinds of change."""
    mirror: bool
    """Whether an image may be mirrored."""
    shape: Sequence[int]
    """Of the images as they come."""
    size: int
    """Their side afterwards."""
    device: torch.device

    def change(self, **parts: np.ndarray) -> "Change":
        """Of these parts, which reach the device in one copy."""
        sent = to_device(np.concatenate([*parts.values()], None, dtype=np.float32), self.device)
        pieces = zip(parts.items(), sent.split([part.size for part in parts.values()]), strict=True)
        return Change(**{name: piece.view(part.shape) for (name, part), piece in pieces})


class Change(NamedTuple):
    """The parts that are not None are made in this order. Below, n is the number of images, or 1 if they share it."""

    crop: torch.Tensor | None = None
    """[2, n, size, side]: the matrices that crop and resize the rows, and the columns."""
    colour: torch.Tensor | None = None
    """[4, n, 1, 1, 1]: the weights of a value, of its pixel's sum and of its image's sum, and a constant."""
    warp: torch.Tensor | None = None
    """[n, 2, 3]: affine maps. What comes from outside the image is zero."""
    hole: torch.Tensor | None = None
    """[2, n, 1, size, 1]: 1 for the rows of the box that becomes zero, and for its columns."""

    def made(self, images: torch.Tensor, size: int) -> torch.Tensor:
        images = resized(images, size) if self.crop is None else resampled(images, *self.crop.unbind())
        if self.colour is not None:
            of_value, of_pixel, of_image, constant = self.colour.unbind()
            pixels = images.sum(1, keepdim=True)
            added = constant.addcmul(pixels.sum((2, 3), keepdim=True), of_image).addcmul(pixels, of_pixel)
            images = added.addcmul(images, of_value)
        if self.warp is not None:
            grid = F.affine_grid(self.warp, [len(self.warp), *images.shape[1:]], align_corners=False)
            images = F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False)
        if self.hole is not None:
            images = images * (1 - self.hole[0] * self.hole[1].mT)
        return images


class Augment:
    """A named augmentation. Call it with square images and a generator on the host.

    With `shared`, every image gets the same draw. With a `size`, the images are first resized to that side.
    """

    def __init__(
        self, name: str, options: Mapping[str, Any], mirror: bool, shared: bool = False, size: int | None = None
    ) -> None:
        self.name, self.mirror, self.shared, self.size = name, mirror, shared, size
        self._is_plug_in = bool(AUGMENTATIONS[name].code)
        self._function = AUGMENTATIONS[name].with_options(options, "train")

    def __call__(self, images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return self.changed(images, self.draw(generator, images.shape, images.device))

    def draw(self, generator: torch.Generator, shape: Sequence[int], device: torch.device) -> Change | torch.Generator:
        """For images of that shape. A plug-in draws for itself, from a generator of that seed on the device."""
        seed = generator.initial_seed()
        if self._is_plug_in:
            return torch.Generator(device).manual_seed(seed)
        draws = torch.rand(7, 1 if self.shared else shape[0], generator=generator)
        request = Request(seed, self.mirror, shape, self.size or shape[-1], device)
        change: Change = self._function(draws.numpy(), request)
        return change

    def changed(self, images: torch.Tensor, drawn: Change | torch.Generator) -> torch.Tensor:
        size = self.size or images.shape[-1]
        if isinstance(drawn, Change):
            images = drawn.made(images, size)
        else:
            images = self._by_plug_in(resized(images, size), drawn)
        return images.float().contiguous(memory_format=torch.channels_last)

    def _by_plug_in(self, images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if self.shared:
            changed = torch.cat([self._seeded_alike(image, generator) for image in images.split(1)])
        else:
            changed = self._function(images, generator)
        if getattr(changed, "shape", None) != images.shape:
            got = list(changed.shape) if torch.is_tensor(changed) else type(changed).__name__
            raise RedistillError(f"train.augmentation {self.name} must give images of {list(images.shape)}, not {got}")
        return changed

    def _seeded_alike(self, image: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        with torch.random.fork_rng([image.device] if image.is_cuda else []):  # torchvision draws from the global one.
            torch.manual_seed(generator.initial_seed())
            changed: torch.Tensor = self._function(image, generator.manual_seed(generator.initial_seed()))
        return changed


@register_augmentation("none")
def unchanged(draws: Draws, request: Request) -> Change:
    return Change()


@register_augmentation("dsa")
def dsa(draws: Draws, request: Request) -> Change:
    """One of DSA's six changes (Zhao and Bilen, 2021) for the whole batch, at a strength of each image's own."""
    part, drawn = (
        ("colour", _colour),
        ("warp", _shift),
        ("hole", _cutout),
        ("warp", _flip),
        ("warp", _scale),
        ("warp", _rotate),
    )[request.seed % 6]
    return request.change(**{part: drawn(draws, request)})


@register_augmentation("idc", before_mix=True)
def idc(draws: Draws, request: Request) -> Change:
    """IDC's, for its student (Kim et al., 2022): a flip, the colour changes, and one of shift, scale and rotation."""
    warp = _flip(draws, request)[:, :, :2] @ (_shift, _scale, _rotate)[request.seed % 3](draws[4:], request)
    return request.change(colour=_colour(draws[1:], request), warp=warp)


@register_augmentation("idc-matching")
def idc_matching(draws: Draws, request: Request) -> Change:
    """What IDC and DANCE use while they make images."""
    colour, warp, hole = _colour(draws, request), _shift(draws[3:], request), _cutout(draws[5:], request)
    return request.change(colour=colour, warp=warp, hole=hole)


@register_augmentation("crop")
def crop(draws: Draws, request: Request) -> Change:
    """A random resized crop of half to all of the area, and a flip, of the images as they would be at the new size."""
    (area, aspect, y, x, flip), size = draws[[0, 1, 3, 2, 4], :, None], request.size
    sides = np.sqrt((1 + area) / 2 * (4 / 3) ** np.stack([1 - 2 * aspect, 2 * aspect - 1])).clip(max=1)
    centres = ((1 - sides) * np.stack([y, x]) * size + sides * (np.arange(size) + 0.5) - 0.5).clip(0, size - 1)
    centres[1] = np.where((flip < 0.5) & request.mirror, centres[1, :, ::-1], centres[1])

    # Each new pixel lies between two others, so its row of the matrix is a blend of two rows of the plain resize.
    beyond, before = np.modf(centres.ravel())
    neighbours = to_device(np.stack([before, (before + 1).clip(max=size - 1)], 1).astype(np.int64), request.device)
    shares = to_device(np.stack([1 - beyond, beyond], 1, dtype=np.float32), request.device)
    rows = F.embedding_bag(
        neighbours, _resizing(request.shape[-1], size, request.device), None, mode="sum", per_sample_weights=shares
    )
    return Change(crop=rows.view(2, -1, size, request.shape[-1]))


_resizing = lru_cache(maxsize=8)(resizing)


def _colour(draws: Draws, request: Request) -> np.ndarray:
    """Adds a brightness, and then scales the distance from the pixel's mean, and from the image's."""
    brightness, saturation, contrast, channels = draws[0] - 0.5, 2 * draws[1], draws[2] + 0.5, request.shape[1]
    of_pixel, of_image = contrast * (1 - saturation) / channels, (1 - contrast) / (channels * request.size**2)
    return np.reshape([contrast * saturation, of_pixel, of_image, brightness], (4, -1, 1, 1, 1))


def _cutout(draws: Draws, request: Request) -> np.ndarray:
    """A square of half the side, around any point."""
    width, at = round(request.size / 2), np.arange(request.size)[:, None]
    first = np.floor(draws[:2, :, None, None, None] * (request.size + 1 - width % 2)) - width // 2
    return (at >= first) & (at < first + width)


def _flip(draws: Draws, request: Request) -> np.ndarray:
    return _maps(np.where((draws[0] < 0.5) & request.mirror, -1, 1), 0, 0, 0, 1, 0)


def _shift(draws: Draws, request: Request) -> np.ndarray:
    """By whole pixels, up to an eighth of the side."""
    most = int(request.size / 8 + 0.5)
    x, y = (np.floor(draws[:2] * (2 * most + 1)) - most) * 2 / request.size
    return _maps(1, 0, x, 0, 1, y)


def _scale(draws: Draws, request: Request) -> np.ndarray:
    """Each axis by 1 / 1.2 to 1.2."""
    x, y = 1 / 1.2 + draws[:2] * (1.2 - 1 / 1.2)
    return _maps(x, 0, 0, 0, y, 0)


def _rotate(draws: Draws, request: Request) -> np.ndarray:
    angle = np.radians(15 * (2 * draws[0] - 1))
    return _maps(np.cos(angle), -np.sin(angle), 0, np.sin(angle), np.cos(angle), 0)


def _maps(*entries: np.ndarray | float) -> np.ndarray:
    """[n, 2, 3], from the six entries in reading order."""
    return np.stack(np.broadcast_arrays(*entries), 1).reshape(-1, 2, 3)
