"""What the teacher is shown of the images at each step of recover.

`draw_views` takes all of a step's random numbers, on the host. `views_of` then only computes, differentiably, on
tensors whose shapes never change. Only large images on a CPU are sliced instead.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.planner import resized_crops
from redistill.batches.render import resampled, resized, resizing
from redistill.methods import schedules
from redistill.methods.group import Group
from redistill.runtime.context import random_state, to_device

_CPU = torch.device("cpu")
_SMALL_SIZE = 64


class _Shared(NamedTuple):
    """SRe2L's view: one resized crop, flip and roll for all the images."""

    box: list[int]
    flip: bool
    shifts: list[int]

    def matrices(self, side: int, size: int) -> torch.Tensor:
        """[1, 2, size, side]: what it does to the rows, and to the columns."""
        down, across = (
            F.pad(resizing(length, size, _CPU), (start, side - start - length))
            for start, length in (self.box[::2], self.box[1::2])
        )
        across = across.flip(0) if self.flip else across
        return torch.stack([down.roll(self.shifts[0], 0), across.roll(self.shifts[1], 0)])[None]

    def sliced(self, images: torch.Tensor, size: int) -> torch.Tensor:
        """The same as those matrices give. For large images, a CPU does this in less than half the time."""
        top, left, height, width = self.box
        crop = images[:, :, top : top + height, left : left + width]
        return resized(crop.flip(3) if self.flip else crop, size).roll(self.shifts, (2, 3))


class ViewDraws(NamedTuple):
    changes: list[torch.Tensor | _Shared]
    """For each group in the pass: its images' own affine maps, [images, 2, 3], or their shared view."""
    size: int
    """The side of a view."""
    shown_size: int
    """The side at which the teacher gets it."""


def draw_views(side: int, group: Group) -> ViewDraws:
    """For images of that side. Groups that share a pass each draw views of their own."""
    settings, size = group.settings, max(1, round(side * group.view_size / group.shape[-1]))
    scale = schedules.crop_scale(settings, group.step)
    changes: list[torch.Tensor | _Shared] = []
    for one in group.together:
        random = random_state(group.context.seed, "recover", *one.position, group.step)
        count = one.shape[0] if settings.views == "own" else 1
        boxes = resized_crops(random, np.full((count, 2), side), scale) if scale else np.array([[0, 0, side, side]])
        flips = (random.random_sample(count) < 0.5) & bool(settings.flip)
        if settings.views == "own":
            changes.append(to_device(own_maps(boxes, flips, side), group.device))
            continue
        least, most = schedules.jitter(settings, group.view_size)
        view = _Shared(boxes[0].tolist(), bool(flips[0]), random.randint(least, most + 1, 2, np.int64).tolist())
        by_slices = group.device.type == "cpu" and side > _SMALL_SIZE
        changes.append(view if by_slices else to_device(view.matrices(side, size), group.device))
    return ViewDraws(changes, size, size if group.context.takes(size) else group.view_size)


def views_of(images: torch.Tensor, draws: ViewDraws) -> torch.Tensor:
    """`images`: float32 [n, channels, side, side]."""
    if len(draws.changes) == 1:
        views = _changed(images, draws.changes[0], draws.size)
    else:
        parts = zip(images.chunk(len(draws.changes)), draws.changes, strict=True)
        views = torch.cat([_changed(part, change, draws.size) for part, change in parts])
    return resized(views, draws.shown_size).contiguous(memory_format=torch.channels_last)


def _changed(images: torch.Tensor, change: torch.Tensor | _Shared, size: int) -> torch.Tensor:
    if isinstance(change, _Shared):
        return change.sliced(images, size)
    if change.ndim == 4:
        return resampled(images, *change.unbind(1))
    side = max(size, images.shape[-1])  # Sampling does not antialias, so it never shrinks.
    grid = F.affine_grid(change, [*images.shape[:2], side, side], align_corners=False)
    return resized(F.grid_sample(images, grid, padding_mode="border", align_corners=False), size)


def own_maps(boxes: np.ndarray, flips: np.ndarray, side: int) -> torch.Tensor:
    """The affine maps that give each square image's own box, and flip."""
    top, left, height, width = boxes.T / side
    zero = np.zeros(len(boxes))
    maps = [[np.where(flips, -width, width), zero, 2 * left + width - 1], [zero, height, 2 * top + height - 1]]
    return torch.from_numpy(np.array(maps, np.float32).transpose(2, 0, 1).copy())
