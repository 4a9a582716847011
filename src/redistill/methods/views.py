"""What the teacher is shown of the images at each step of recover. It is differentiable, and is not compiled."""

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.planner import resized_crops
from redistill.methods import schedules
from redistill.methods.group import Group
from redistill.methods.real_images import resized
from redistill.runtime.context import random_state, to_device


def draw_views(images: torch.Tensor, group: Group) -> torch.Tensor:
    """`images`: float32 [n, channels, size, size]. Groups that share a pass each draw views of their own."""
    if len(group.together) == 1:
        return _views_of(images, group, group.step)
    parts = zip(images.chunk(len(group.together)), group.together, strict=True)
    return torch.cat([_views_of(part, one, group.step) for part, one in parts])


def _views_of(images: torch.Tensor, group: Group, step: int) -> torch.Tensor:
    random = random_state(group.context.seed, "recover", *group.position, step)
    size = max(1, round(images.shape[-1] * group.view_size / group.shape[-1]))  # A smaller round has smaller views.
    draw = _own_views if group.settings.views == "own" else _shared_view
    views = draw(images, group, random, schedules.crop_scale(group.settings, step), size)
    if not group.context.takes(size):
        views = resized(views, group.view_size)
    return views.contiguous(memory_format=torch.channels_last)


def _shared_view(
    images: torch.Tensor, group: Group, random: np.random.RandomState, scale: tuple[float, float] | None, size: int
) -> torch.Tensor:
    """SRe2L's: one resized crop, flip and roll for all the images."""
    if scale is not None:
        top, left, height, width = resized_crops(random, np.array([images.shape[-2:]]), scale)[0].tolist()
        images = images[:, :, top : top + height, left : left + width]
    images = resized(images, size)
    if random.random_sample() < 0.5 and group.settings.flip:
        images = images.flip(3)
    least, most = schedules.jitter(group.settings, group.view_size)
    shifts = random.randint(least, most + 1, 2, np.int64).tolist()
    return images.permute(0, 2, 3, 1).roll(shifts, (1, 2)).permute(0, 3, 1, 2)


def _own_views(
    images: torch.Tensor, group: Group, random: np.random.RandomState, scale: tuple[float, float] | None, size: int
) -> torch.Tensor:
    """A resized crop and flip for each image."""
    assert scale is not None
    boxes = resized_crops(random, np.full((len(images), 2), images.shape[-1]), scale)
    flips = (random.random_sample(len(images)) < 0.5) & bool(group.settings.flip)
    return resized(own_crops(images, boxes, flips, size), size)


def own_crops(images: torch.Tensor, boxes: np.ndarray, flips: np.ndarray, image_size: int = 0) -> torch.Tensor:
    """Each square image's own box, enlarged to its size or to a larger `side`, in one differentiable call."""
    image_size = max(image_size, images.shape[-1])
    top, left, height, width = boxes.T / images.shape[-1]
    zero = np.zeros(len(boxes))
    maps = [[np.where(flips, -width, width), zero, 2 * left + width - 1], [zero, height, 2 * top + height - 1]]
    affine = to_device(np.array(maps, np.float32).transpose(2, 0, 1).copy(), images.device)
    grid = F.affine_grid(affine, [*images.shape[:2], image_size, image_size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
