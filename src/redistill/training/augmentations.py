"""What changes the student's views after their crop and mix: an augmentation, and its own size and normalisation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from redistill.batches.render import resampled, resized, resizing
from redistill.batches.views import Batch
from redistill.errors import RedistillError
from redistill.models.info import Preprocessing
from redistill.recipe.parts import Registry


class Kind(NamedTuple):
    before_mix: bool = False
    choices: int = 1
    """How many changes it chooses among. Each compiles to a graph of its own."""
    resizes: bool = False
    """Whether it brings the images to `Draws.size` itself."""


AUGMENTATIONS: Registry[Kind] = Registry("train.augmentation", arguments=2)
"""A built-in one takes `Draws` in place of the generator."""


def register_augmentation(name: str, *, before_mix: bool = False) -> Callable[..., Any]:
    """A decorator that lets `train.augmentation` name a function of `(images, generator)`, which gives images.

    The generator is on the images' device, and is seeded for each step. Keywords are set by `train.options`.
    """
    return AUGMENTATIONS.decorator(name, Kind(before_mix))


class Draws(NamedTuple):
    """All the random numbers of one call of a built-in augmentation, which then only computes."""

    uniform: torch.Tensor
    """float32 [7, images, 1, 1, 1], from 0 to 1. If all the images share one draw, [7, 1, 1, 1, 1]."""
    number: int
    """Which of several changes to make. It follows from the seed, so that the host need not wait for the device."""
    mirror: bool
    """Whether an image may be mirrored."""
    size: int | None
    """The side to which `crop` resizes, if any."""

    def choice(self, *changes: "Change") -> "Change":
        return changes[self.number]

    def after(self, used: int) -> "Draws":
        return Draws(self.uniform[used:], self.number, self.mirror, self.size)


class Augment:
    """A named augmentation. Call it with images and a generator.

    With `shared`, every image gets the same draw. With a `size`, the images are first resized to that side.
    """

    def __init__(
        self, name: str, options: Mapping[str, Any], mirror: bool, shared: bool = False, size: int | None = None
    ) -> None:
        self.name, self.mirror, self.shared, self.size = name, mirror, shared, size
        self._is_plug_in = bool(AUGMENTATIONS[name].code)
        self._kind = AUGMENTATIONS[name].needs
        self._function = AUGMENTATIONS[name].with_options(options, "train")

    def __call__(self, images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return self.changed(images, self.draw(generator, len(images), images.device))

    def draw(self, generator: torch.Generator, images: int, device: torch.device) -> Draws | torch.Generator:
        """A plug-in draws for itself, from the generator."""
        if self._is_plug_in:
            return generator
        uniform = torch.rand(7, 1 if self.shared else images, 1, 1, 1, generator=generator, device=device)
        return Draws(uniform, generator.initial_seed() % self._kind.choices, self.mirror, self.size)

    def changed(self, images: torch.Tensor, draws: Any) -> torch.Tensor:
        if self.size and not self._kind.resizes:
            images = resized(images, self.size)
        if self._is_plug_in and self.shared:
            changed = torch.cat([self._seeded_alike(image, draws) for image in images.split(1)])
        else:
            changed = self._function(images, draws)
        if self._is_plug_in and getattr(changed, "shape", None) != images.shape:
            got = list(changed.shape) if torch.is_tensor(changed) else type(changed).__name__
            raise RedistillError(f"train.augmentation {self.name} must give images of {list(images.shape)}, not {got}")
        return changed.float().contiguous(memory_format=torch.channels_last)

    def _seeded_alike(self, image: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        with torch.random.fork_rng([image.device] if image.is_cuda else []):  # torchvision draws from the global one.
            torch.manual_seed(generator.initial_seed())
            changed: torch.Tensor = self._function(image, generator.manual_seed(generator.initial_seed()))
        return changed


@register_augmentation("none")
def unchanged(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    return images


@AUGMENTATIONS.decorator("dsa", Kind(choices=6))
def dsa(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """One of DSA's six changes (Zhao and Bilen, 2021) for the whole batch, at a strength of each image's own."""
    return draws.choice(_colour, _shift, _cutout, _flip, _scale, _rotate)(images, draws)


@AUGMENTATIONS.decorator("idc", Kind(before_mix=True, choices=3))
def idc(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """IDC's, for its student (Kim et al., 2022): a flip, the colour changes, and one of shift, scale and rotation."""
    return draws.choice(_shift, _scale, _rotate)(_colour(_flip(images, draws), draws.after(1)), draws.after(4))


@register_augmentation("idc-matching")
def idc_matching(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """What IDC and DANCE use while they make images."""
    return _cutout(_shift(_colour(images, draws), draws.after(3)), draws.after(5))


@AUGMENTATIONS.decorator("crop", Kind(resizes=True))
def crop(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """A random resized crop of half to all of the area, and a flip. Its matrices also resize, which saves a pass."""
    area, aspect, x, y, flip = draws.uniform[:5, :, 0]
    sides = ((1 + area) / 2 * (4 / 3) ** torch.stack([2 * aspect - 1, 1 - 2 * aspect])).sqrt().clamp(max=1)
    size, starts = draws.size or images.shape[-1], (1 - sides) * torch.stack([x, y])
    pixels = torch.arange(size, device=images.device)
    centres = (starts * size - 0.5 + sides * (pixels[:, None] + 0.5)).clamp(0, size - 1)
    across, down = (1 - (centres - pixels).abs()).clamp(min=0) @ resizing(images.shape[-1], size, images.device)
    return resampled(images, down, torch.where(flip < 0.5, across.flip(1), across) if draws.mirror else across)


Change = Callable[[torch.Tensor, Draws], torch.Tensor]


def _colour(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    brightness, saturation, contrast = draws.uniform[:3]
    images = images + (brightness - 0.5)
    images = torch.lerp(images.mean(1, keepdim=True), images, 2 * saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast + 0.5)


def _flip(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    return torch.where(draws.uniform[0] < 0.5, images.flip(3), images) if draws.mirror else images


def _cutout(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """A square of half the side, around any point."""
    size = images.shape[2]
    width, at = round(size / 2), torch.arange(size, device=images.device)
    top, left = (draws.uniform[:2] * (size + 1 - width % 2)).floor() - width // 2
    in_rows, in_columns = (at[:, None] >= top) & (at[:, None] < top + width), (at >= left) & (at < left + width)
    return images * ~(in_rows & in_columns)


def _shift(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """By whole pixels, up to an eighth of the side."""
    size = images.shape[2]
    most = int(size / 8 + 0.5)
    x, y = ((draws.uniform[:2] * (2 * most + 1)).floor() - most) * 2 / size
    return _warped(images, [0 * x + 1, 0 * x, x, 0 * x, 0 * x + 1, y])


def _scale(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Each axis by 1 / 1.2 to 1.2."""
    x, y = 1 / 1.2 + draws.uniform[:2] * (1.2 - 1 / 1.2)
    return _warped(images, [x, 0 * x, 0 * x, 0 * x, y, 0 * x])


def _rotate(images: torch.Tensor, draws: Draws) -> torch.Tensor:
    angle = (2 * draws.uniform[0] - 1) * math.radians(15)
    return _warped(images, [angle.cos(), -angle.sin(), 0 * angle, angle.sin(), angle.cos(), 0 * angle])


def _warped(images: torch.Tensor, matrix: list[torch.Tensor]) -> torch.Tensor:
    maps = torch.stack(matrix, 1).view(-1, 2, 3)
    grid = F.affine_grid(maps, [len(maps), *images.shape[1:]], align_corners=False)
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False)


_PHASES = 4


def growing_sizes(first: int | None, last: int) -> list[int]:
    """The side in each equal part of the training. Between the ends they are multiples of 8, which kernels favour."""
    if first is None or first == last:
        return [last]
    between = [first + (last - first) * phase / (_PHASES - 1) for phase in range(1, _PHASES - 1)]
    low, high = sorted((first, last))
    return [first, *(min(max(8 * round(image_size / 8), low), high) for image_size in between), last]


class Resizer:
    """A label belongs to its crop and mix, so it holds at any side."""

    def __init__(self, labelled: Preprocessing, own: Preprocessing, sizes: list[int], device: torch.device) -> None:
        self._sizes = sizes
        self._affine = None
        if (labelled.mean, labelled.std) != (own.mean, own.std):
            mean, std = labelled.tensors(device)
            own_mean, own_std = own.tensors(device)
            self._affine = std / own_std, (mean - own_mean) / own_std

    def __call__(self, batch: Batch, progress: float) -> Batch:
        """`progress`: the share of the steps that are done, from 0 to below 1."""
        images = resized(batch.images, self._sizes[int(progress * len(self._sizes))])
        if self._affine is not None:
            scale, shift = self._affine
            images = images * scale + shift
        if images is batch.images:
            return batch
        return replace(batch, images=images.contiguous(memory_format=torch.channels_last))
