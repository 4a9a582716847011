"""What recover optimises. A canvas is a module that is built from the start's images, and whose call gives images."""

import torch
import torch.nn.functional as F
from torch import nn

from redistill.methods.group import Group
from redistill.methods.registry import Needs, register_canvas


@register_canvas("pixels", needs=lambda settings, image_size: Needs(teacher=False, shares_passes=True))
class Pixels(nn.Module):
    def __init__(self, start: torch.Tensor) -> None:
        super().__init__()
        self.images = nn.Parameter(start.clone(memory_format=torch.contiguous_format))

    def forward(self) -> torch.Tensor:
        return self.images

    def clamp_(self, black: torch.Tensor, white: torch.Tensor) -> None:
        self.images.clamp_min_(black).clamp_max_(white)  # On a CPU, one `clamp_` by tensors is several times slower.


@register_canvas("levels", needs=lambda settings, image_size: Needs(teacher=False, keys=("levels",)))
class Levels(Pixels):
    """The pixels, plus coarser levels of half the side each. Adam steps each alike, so broad changes keep pace."""

    def __init__(self, start: torch.Tensor, group: Group) -> None:
        super().__init__(start)
        sizes = [start.shape[-1] >> level for level in range(1, group.settings.levels)]
        self.coarse = nn.ParameterList(start.new_zeros(*start.shape[:2], size, size) for size in sizes if size)

    def forward(self) -> torch.Tensor:
        images: torch.Tensor = self.images
        for level in self.coarse:
            images = images + F.interpolate(level, images.shape[-2:], mode="bilinear")
        return images

    def clamp_(self, black: torch.Tensor, white: torch.Tensor) -> None:
        """The coarse levels move into the pixels, since only those can be clamped."""
        self.images.copy_(self().clamp(black, white))
        for level in self.coarse:
            level.zero_()


# Each column is a colour: grey, and two far weaker ones, about as photos vary (Olah et al., 2017).
_COLOURS = torch.tensor([[0.563, 0.195, 0.043], [0.584, 0.0, -0.108], [0.584, -0.195, 0.065]])
_GREY = 2.8  # Grey images often lie on plain black, where the sigmoid is flat, and gain from larger steps.
_MARGIN = 0.02  # From black and white, where the sigmoid would be too flat to leave.
_DARK = 0.25  # If no pixel is brighter, the margin from black shrinks with the images' range.


@register_canvas("smooth")
class Smooth(nn.Module):
    """sigmoid(logit(start) + a sum of residuals, from full size down to 2 px, in decorrelated colours)

    Broad changes of brightness come easiest, and fine coloured noise, which suits only one network, hardest.
    """

    takes_pixels = True
    logits: torch.Tensor
    colours: torch.Tensor

    def __init__(self, start: torch.Tensor) -> None:
        super().__init__()
        count, channels, image_size, _ = start.shape
        sizes = [image_size >> level for level in range(max(1, image_size.bit_length() - 1))]
        self.residuals = nn.ParameterList(start.new_zeros(count, channels, size, size) for size in reversed(sizes))
        darkest = _MARGIN * torch.where(start.amax() < _DARK, start.amax().clamp(min=1 / 255), 1.0)
        self.register_buffer("logits", start.maximum(darkest).clamp(max=1 - _MARGIN).logit().contiguous())
        self.register_buffer("colours", _COLOURS.clone() if channels == 3 else torch.tensor([[_GREY]]))

    def forward(self) -> torch.Tensor:
        total, *finer = self.residuals
        for residual in finer:
            total = residual + F.interpolate(total, residual.shape[-1], mode="bilinear")
        logits = torch.baddbmm(self.logits.flatten(2), self.colours.expand(len(total), -1, -1), total.flatten(2))
        return logits.sigmoid().view_as(total)
