"""The reference renderer: a plan becomes pixels, in plain PyTorch. On a GPU, `fused.py` does the same in one kernel.

Its two resamplers and the kernel round differently, and agree within 3 grey levels.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.cache import ImageCache
from redistill.labels.plan import Plan
from redistill.runtime.context import to_device

_SMALL_SIZE = 64  # Up to here, a CPU resamples a whole batch faster than it does one image after another.
# With weights in 2048ths, every product and sum of `crop_batch` is exact, in float32 and in TF32.
_WEIGHT_STEPS = 2048
_PIXELS_A_CALL = {"cpu": 1 << 17, "cuda": 1 << 25}


def crop(cache: ImageCache, plan: Plan, image_size: int) -> torch.Tensor:
    """Each view cropped, resized and flipped on the CPU: uint8 [views, image_size, image_size, channels].

    How a view is resampled depends on its image's size alone, so the result does not depend on what is cached.
    """
    small = max(*cache.first_shape, image_size) <= _SMALL_SIZE
    if small and (pixels := cache.as_one_tensor()) is not None:
        return crop_batch(pixels, plan, image_size)
    views_of_image = defaultdict(list)
    for view, index in enumerate(plan.indices.tolist()):
        views_of_image[index].append(view)
    views = torch.empty(len(plan), image_size, image_size, cache.channels, dtype=torch.uint8)
    together: dict[int, np.ndarray] = {}
    for index, image in cache.images(plan.indices):
        for view in views_of_image[index]:
            if small and image.shape[:2] == cache.first_shape:
                together[view] = image
            else:
                tiles = None if plan.tiles is None else plan.tiles[view]
                views[view] = crop_one(image, plan.boxes[view], image_size, bool(plan.flips[view]), tiles)
    if together:
        chosen = np.array(list(together))
        tiles = None if plan.tiles is None else plan.tiles[chosen]
        part = Plan(np.arange(len(chosen)), plan.boxes[chosen], plan.flips[chosen], tiles=tiles)
        views[chosen] = crop_batch(torch.from_numpy(np.stack(list(together.values()))), part, image_size)
    return views


def crop_one(
    image: np.ndarray, box: np.ndarray, image_size: int, flip: bool = False, tiles: np.ndarray | None = None
) -> torch.Tensor:
    """uint8 [height, width, channels] to uint8 [image_size, image_size, channels]."""
    top, left, height, width = box.tolist()
    if tiles is not None:
        for axis in (0, 1):
            image = image.take(_tile_order(tiles[None, axis], image.shape[axis])[0], axis)
    if margin := max(0, -top, -left, top + height - image.shape[0], left + width - image.shape[1]):
        image = np.pad(image, ((margin, margin), (margin, margin), (0, 0)))
    part = torch.from_numpy(image[top + margin : top + margin + height, left + margin : left + margin + width])
    part = (part.flip(1) if flip else part.contiguous())[None].permute(0, 3, 1, 2)
    return F.interpolate(part, (image_size, image_size), mode="bilinear", antialias=True)[0].permute(1, 2, 0)


def crop_alone(image: np.ndarray, box: np.ndarray, image_size: int) -> torch.Tensor:
    """`crop_one`, by the resampler that `crop` uses for images of this size, so that the pixels are validation's."""
    if image.shape[:2] == (image_size, image_size) == tuple(box[2:]):
        return torch.from_numpy(image)
    if max(*image.shape[:2], image_size) > _SMALL_SIZE:
        return crop_one(image, box, image_size)
    plan = Plan(np.zeros(1, np.int64), box[None], np.zeros(1, bool))
    return crop_batch(torch.from_numpy(image)[None], plan, image_size)[0]


class Crops(NamedTuple):
    """A plan's crops as tensors whose shapes never change. Box, padding, tile order and flip are in the matrices."""

    indices: torch.Tensor
    down: torch.Tensor
    """float32 [views, a view's side, the images' height]."""
    across: torch.Tensor

    @classmethod
    def of(cls, plan: Plan, chosen: slice, sides: Sequence[int], image_size: int, device: torch.device) -> "Crops":
        down, across = (_weights(plan, chosen, axis, sides[axis], image_size, device) for axis in (0, 1))
        return cls(to_device(plan.indices[chosen], device), down, across)

    def cut(self, images: torch.Tensor) -> torch.Tensor:
        """From uint8 [images, height, width, channels], to whole grey levels [views, side, side, channels]."""
        _, height, _, channels = images.shape
        side, originals = self.down.shape[1], images.index_select(0, self.indices)
        planes = originals.permute(0, 1, 3, 2).to(torch.float32, memory_format=torch.contiguous_format)
        # Like Pillow: across first, rounding after each pass.
        narrow = torch.bmm(planes.flatten(1, 2), self.across.mT).round_().view(-1, height, channels * side)
        done = torch.bmm(self.down, narrow).round_().clamp_(max=255)
        return done.view(-1, side, channels, side).permute(0, 1, 3, 2)


def crop_batch(images: torch.Tensor, plan: Plan, image_size: int) -> torch.Tensor:
    """`crop_one` for uint8 [images, height, width, channels] on any device, as two matrix products a view."""
    _, height, width, channels = images.shape
    at_once = max(1, _PIXELS_A_CALL.get(images.device.type, 1 << 25) // max(height * width, image_size * image_size))
    views = torch.empty(len(plan), image_size, image_size, channels, dtype=torch.uint8, device=images.device)
    for start in range(0, len(plan), at_once):
        chosen = slice(start, start + at_once)
        views[chosen] = Crops.of(plan, chosen, (height, width), image_size, images.device).cut(images)
    return views


def render_floats(images: torch.Tensor, plan: Plan, count: int, image_size: int) -> torch.Tensor:
    """The first `count` views, cropped and mixed, of float32 [images, channels, height, width]. Nothing is rounded."""
    indices, down, across = Crops.of(plan, slice(None), images.shape[2:], image_size, images.device)
    return mixed(resampled(images[indices], down, across).permute(0, 2, 3, 1), plan, count).permute(0, 3, 1, 2)


def resampled(images: torch.Tensor, down: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
    """down · image · acrossᵀ, for each channel. Each matrix is [images or 1, new side, old side].

    Any crop, resize, flip and roll is such a product. Its shapes are fixed, and its gradient is as fast as it is.
    """
    count, channels, height, width = images.shape
    # Each product also transposes, which turns planes into channels-last images with no copy.
    columns = torch.bmm(across.expand(count, -1, -1), images.reshape(count, channels * height, width).mT)
    rows = torch.bmm(down.expand(count, -1, -1), columns.view(count, -1, height).mT)
    return rows.unflatten(2, (-1, channels)).permute(0, 3, 1, 2)


def resizing(side: int, new_side: int, device: torch.device) -> torch.Tensor:
    """float32 [new_side, side]: the matrix of a bilinear resize, with antialiasing if it shrinks."""
    identity = torch.eye(side, device=device)[None, None]
    return F.interpolate(identity, (new_side, side), mode="bilinear", antialias=new_side < side)[0, 0]


def resized(images: torch.Tensor, image_size: int) -> torch.Tensor:
    if images.shape[-2:] == (image_size, image_size):
        return images
    shrinks = image_size < max(images.shape[-2:])
    return F.interpolate(images, (image_size, image_size), mode="bilinear", antialias=shrinks)


def _weights(plan: Plan, chosen: slice, axis: int, size: int, view_size: int, device: torch.device) -> torch.Tensor:
    """float32 [views, view_size, size]: the share that each of an axis's `size` pixels has in each of the view's."""
    start, length, flips = plan.boxes[chosen, axis], plan.boxes[chosen, 2 + axis], plan.flips[chosen] & (axis == 1)
    if max(size, view_size) <= _SMALL_SIZE and length.max() <= size and np.abs(start).max() <= size:
        windows = _filter_table(size, view_size, device).unfold(0, size, 1).mT
        firsts = np.ravel_multi_index((flips, length - 1, size - start), (2, size, 3 * size))
        weights = windows.index_select(0, to_device(firsts, device)).mT
    else:
        starts, lengths, flipped = to_device(np.stack([start, length, flips]), device)
        weights = _filter(starts, lengths, flipped, size, view_size)
    if plan.tiles is not None:
        shown_at = to_device(_tile_order(plan.tiles[chosen, axis], size).argsort(axis=1), device)
        weights = weights.gather(2, shown_at[:, None].expand_as(weights))
    return weights


def _filter(start: torch.Tensor, length: torch.Tensor, flips: torch.Tensor, size: int, view_size: int) -> torch.Tensor:
    """Pillow's bilinear filter, which widens as it shrinks, over the box and no further."""
    start, length, flips = start[:, None, None], length[:, None, None], flips[:, None, None]
    output = torch.arange(view_size, device=start.device)[:, None]
    centres = (2 * torch.where(flips.bool(), view_size - 1 - output, output) + 1) * length

    def triangle(places: torch.Tensor) -> torch.Tensor:  # In whole units of 1 / (2 * view_size) pixels.
        heights = 2 * length.clamp(min=view_size) - ((2 * places + 1) * view_size - centres).abs()
        return heights.clamp(min=0) * ((places >= 0) & (places < length))

    pixels = torch.arange(size, device=start.device)
    total = triangle(pixels).sum(2, keepdim=True)  # No box is larger than its image.
    return ((2 * _WEIGHT_STEPS * triangle(pixels - start) + total) // (2 * total)) / _WEIGHT_STEPS


@lru_cache(maxsize=8)
def _filter_table(size: int, view_size: int, device: torch.device) -> torch.Tensor:
    """[flip · length · 3 size, view_size]: the filter of every box length, with room to slide it either way."""
    lengths = torch.arange(1, size + 1, device=device)
    plain = _filter(lengths * 0, lengths, lengths * 0, size, view_size)
    return F.pad(torch.stack([plain, plain.flip(1)]), (size, size)).mT.reshape(-1, view_size)


def _tile_order(tiles: np.ndarray, size: int) -> np.ndarray:
    """int64 [views, size]: the pixel that each place shows, for [views, f] orders of tiles. A remainder stays put."""
    tile = size // tiles.shape[1]
    order = np.tile(np.arange(size), (len(tiles), 1))
    order[:, : tile * tiles.shape[1]] = (tiles[:, :, None] * tile + np.arange(tile)).reshape(len(tiles), -1)
    return order


class Mix(NamedTuple):
    """A plan's CutMix or Mixup, as tensors whose shapes never change."""

    partners: torch.Tensor
    shares: torch.Tensor
    """float32 [side, side, channels]: the partner's share of each value."""

    @classmethod
    def of(cls, plan: Plan, count: int, shape: Sequence[int], device: torch.device) -> "Mix":
        assert plan.partners is not None
        top, left, bottom, right, share = plan.partner_region(shape[0])
        shares = torch.zeros(shape, device=device)
        shares[top:bottom, left:right] = share
        return cls(to_device(plan.partners[:count], device), shares)

    def blend(self, views: torch.Tensor) -> torch.Tensor:
        """It may overwrite float32 `views`."""
        others = views.index_select(0, self.partners).float()
        return views[: len(others)].float().lerp_(others, self.shares)


def mixed(views: torch.Tensor, plan: Plan, count: int) -> torch.Tensor:
    """The first `count` of [views, size, size, channels], each mixed with its partner, as float32."""
    views = views.contiguous()
    if plan.partners is None:
        return views[:count].float()
    return Mix.of(plan, count, views.shape[1:], views.device).blend(views)


def normalised(levels: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Turns float32 grey levels, [views, size, size, channels], into channels-last images. It overwrites them."""
    # A whole line's worth of factors at once: three would be too few for the CPU's vector units.
    scale, shift = ((1 / (255 * std)).flatten(), (mean / std).flatten())
    lines = levels.flatten(2).mul_(scale.repeat(levels.shape[2])).sub_(shift.repeat(levels.shape[2]))
    return lines.view(levels.shape).permute(0, 3, 1, 2)


def mix_and_normalise(
    views: torch.Tensor, plan: Plan, count: int, mean: torch.Tensor, std: torch.Tensor
) -> torch.Tensor:
    """The first `count` of uint8 [views, size, size, channels], as channels-last float32 images."""
    return normalised(mixed(views, plan, count), mean, std)
