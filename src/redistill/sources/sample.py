"""The training images from which mean, std and mirroring are decided. They are decoded once for all of those."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F

from redistill.sources.source import Source

SAMPLED_IMAGES = 1000
_LARGEST_THUMBNAIL = 64
_LUMA = np.array([[0.299], [0.587], [0.114]])


@dataclass(frozen=True)
class Sample:
    thumbnails: list[torch.Tensor]
    """uint8 [side, side, 3]: each image's centre square, at up to 64 px."""
    targets: torch.Tensor
    typical_side: int
    """The median short side."""
    is_grey: bool

    def moment(self, name: str, channels: int) -> tuple[float, ...]:
        """The `mean` or `std` of each channel, for pixels from 0 to 1."""
        pixels = torch.cat([thumbnail.reshape(-1, 3) for thumbnail in self.thumbnails]).numpy() / 255
        if channels == 1:
            pixels = pixels @ _LUMA
        values = pixels.mean(0) if name == "mean" else pixels.std(0).clip(0.01)
        return tuple(values.round(4).tolist())

    def at_size(self, side: int) -> torch.Tensor:
        """float32 [images, 3, side, side], from 0 to 1."""
        return torch.stack([_resized(thumbnail, side) for thumbnail in self.thumbnails]).permute(0, 3, 1, 2) / 255


def _resized(image: torch.Tensor, side: int) -> torch.Tensor:
    if len(image) == side:
        return image
    return F.interpolate(image[None].permute(0, 3, 1, 2), side, mode="bilinear", antialias=True)[0].permute(1, 2, 0)


@lru_cache(maxsize=1)
def sample_of(source: Source) -> Sample:
    indices = source.spread(SAMPLED_IMAGES)
    sides, thumbnails, is_grey = [], [], True
    for image in source.read(indices, 3):
        side = min(image.shape[:2])
        top, left = (round((length - side) / 2) for length in image.shape[:2])
        centre = torch.from_numpy(image[top : top + side, left : left + side].copy())
        sides.append(side)
        thumbnails.append(_resized(centre, min(side, _LARGEST_THUMBNAIL)))
        is_grey = is_grey and bool((image == image[:, :, :1]).all())
    return Sample(thumbnails, source.targets[indices], int(np.median(sides)), is_grey)
