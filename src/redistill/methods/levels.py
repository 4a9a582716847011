"""Optimising images as a sum of levels, each with half the side of the last."""

import torch
import torch.nn.functional as F


class CoarseLevels:
    """The levels below the images' own. Adam gives each its own step, so broad changes keep pace with fine ones.

    Each step is added to the images at once. So the levels are zero between steps, and the images are all the state.
    """

    def __init__(self, images: torch.Tensor, count: int) -> None:
        """`count` includes the images themselves."""
        self._images = images
        sides = [images.shape[-1] >> level for level in range(1, count)]
        self.tensors = [images.new_zeros(*images.shape[:2], side, side, requires_grad=True) for side in sides if side]

    def _enlarged(self) -> list[torch.Tensor]:
        return [F.interpolate(level, self._images.shape[-2:], mode="bilinear") for level in self.tensors]

    def take_gradients(self) -> None:
        """Once the images have theirs."""
        for enlarged in self._enlarged():
            enlarged.backward(self._images.grad)

    @torch.no_grad()
    def add_to_images(self) -> None:
        for level, enlarged in zip(self.tensors, self._enlarged(), strict=True):
            self._images += enlarged
            level.zero_()
