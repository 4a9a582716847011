"""A plan becomes a batch in one GPU kernel, once that kernel has shown that it agrees with `render.py`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from redistill.batches.cache import Packed
from redistill.batches.render import crop_one, mix_and_normalise
from redistill.labels.plan import Plan
from redistill.runtime.compiling import first_line
from redistill.runtime.console import say
from redistill.runtime.context import to_device

KERNEL_DEVICES = ("cuda",)
BLOCK = {"LINES": 32, "VALUES": 32}  # Views of 32 and 224 px are whole blocks, and a line of a block is 128 bytes.

_WORST_LEVELS = 3.01
_MEAN_LEVELS = 0.5


def render_fused(
    images: Packed, plan: Plan, count: int, image_size: int, mean: torch.Tensor, std: torch.Tensor
) -> torch.Tensor:
    """The plan's first `count` views, mixed and normalised: float32 [count, channels, size, size], channels-last.

    `images`, `mean` and `std` are on one device. The last two hold one float32 for each channel.
    """
    device = images.pixels.device
    partners = np.arange(len(plan)) if plan.partners is None else plan.partners
    columns = [images.offsets[plan.indices], images.shapes[plan.indices], plan.boxes, plan.flips, partners]
    tiles = 0
    if plan.tiles is not None:
        tiles = plan.tiles.shape[2]
        columns.append(plan.tiles.reshape(len(plan), -1))
    table = to_device(np.ascontiguousarray(np.column_stack(columns), np.int64), device)
    shape = (count, images.channels, image_size, image_size)
    views = torch.empty(shape, dtype=torch.float32, device=device, memory_format=torch.channels_last)
    blocks = -(-image_size // BLOCK["LINES"]) * -(-image_size * images.channels // BLOCK["VALUES"])
    mix = plan.partner_region(image_size)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # Triton uses the current GPU.
        load_kernel()[(count * blocks,)](
            images.pixels, table, mean, std, views, image_size, tiles, *mix, CHANNELS=images.channels, **BLOCK
        )
    return views


def load_kernel() -> Any:
    from redistill.batches.kernel import render  # Only torch's GPU builds for Linux bring Triton.

    return render


def uses_kernel(device: torch.device, channels: int) -> bool:
    return device.type in KERNEL_DEVICES and kernel_works(device, channels)


@cache
def kernel_works(device: torch.device, channels: int) -> bool:
    """One compiled kernel serves every batch of `channels`, so one check covers them all."""
    try:
        errors = _levels_from_reference(device, channels)
    except Exception as error:  # No Triton, no C compiler, or a GPU that Triton does not support.
        problem = first_line(error)
    else:
        if errors.max() <= _WORST_LEVELS and errors.mean() <= _MEAN_LEVELS:
            return True
        problem = f"its pixels are off by up to {errors.max():.0f} grey levels"
    say(f"the Triton kernel does not work here, so the slower reference renders the views: {problem}")
    return False


def _levels_from_reference(device: torch.device, channels: int) -> torch.Tensor:
    """The errors on noise, with mixed sizes, enlarging, shrinking, padding, flips, tiles and both mixes."""
    random, image_size = np.random.RandomState(0), 20
    images = [random.randint(0, 256, (*shape, channels), np.uint8) for shape in ((47, 33), (16, 16), (9, 25))]
    plain = Plan(
        indices=np.array([2, 0, 1]),
        boxes=np.array([[1, 3, 7, 20], [2, 0, 44, 31], [-2, 3, 16, 16]]),
        flips=np.array([True, False, True]),
        partners=np.array([1, 2, 0]),
        lam=0.25,
    )
    tiled = replace(plain, mix_box=(3, 5, 17, 14), tiles=random.random_sample((3, 2, 2)).argsort(axis=2))
    mean, std = torch.linspace(0.4, 0.5, channels), torch.linspace(0.2, 0.3, channels)
    packed, errors = Packed.of(images).to(device), []
    for plan in (plain, tiled):
        crops = []
        for view, index in enumerate(plan.indices):
            tiles = None if plan.tiles is None else plan.tiles[view]
            crops.append(crop_one(images[index], plan.boxes[view], image_size, bool(plan.flips[view]), tiles))
        expected = mix_and_normalise(torch.stack(crops), plan, len(plan), mean, std)
        found = render_fused(packed, plan, len(plan), image_size, mean.to(device), std.to(device)).cpu()
        errors.append((found - expected).abs() * 255 * std[:, None, None])
    return torch.cat(errors)
