"""Saved images that are mosaics. Starts and losses never see one: to them, each tile is an image."""

from typing import NamedTuple

import torch

from redistill.errors import RedistillError
from redistill.recipe.schema import Recover

_SMALLEST_TILE = 56
_SMALLEST_LEARNT_TILE = 16


class Mosaic(NamedTuple):
    image_size: int
    """Of a saved image."""
    across: int
    """The tiles along that side. With 1, the image is its own tile."""

    @staticmethod
    def of(settings: Recover, teacher_size: int) -> "Mosaic":
        image_size = settings.image_size or teacher_size
        if settings.mosaic == "auto" and settings.algorithm != "default":
            return Mosaic(image_size, 2 if image_size % 2 == 0 and image_size >= 2 * _SMALLEST_LEARNT_TILE else 1)
        if settings.mosaic == "auto":
            most = image_size // max(_SMALLEST_TILE, teacher_size // 2)
            return Mosaic(
                image_size, max((across for across in range(1, most + 1) if image_size % across == 0), default=1)
            )
        if spare := -image_size % settings.mosaic:
            raise RedistillError(
                f"recover.mosaic is {settings.mosaic}, which does not divide the images' side of {image_size} px. "
                f"Choose one that does, or set recover.image_size={image_size + spare}."
            )
        return Mosaic(image_size, settings.mosaic)

    @property
    def tiles(self) -> int:
        return self.across**2

    @property
    def tile_size(self) -> int:
        return self.image_size // self.across

    def settings_of_tiles(self, settings: Recover) -> Recover:
        """Those that would make the tiles as separate images."""
        return settings.model_copy(update={"mosaic": 1, "image_size": self.tile_size, "ipc": settings.ipc * self.tiles})

    def slots_of_tiles(self, slots: range) -> range:
        return range(slots.start * self.tiles, slots.stop * self.tiles)

    def assembled(self, tiles: torch.Tensor, classes: int) -> torch.Tensor:
        """A group's saved images from its tiles. The rows of both run through the classes, slot after slot."""
        grid = tiles.unflatten(0, (-1, self.across, self.across, classes))  # slot, row, column, class, channel, y, x
        return grid.permute(0, 3, 4, 1, 5, 2, 6).reshape(-1, tiles.shape[1], self.image_size, self.image_size)

    def labels_by_image(self, labels: torch.Tensor, classes: int) -> torch.Tensor:
        """[images, tiles, …] from the [tiles of all images, …] of a group, in the order of `assembled`."""
        return labels.unflatten(0, (-1, self.tiles, classes)).transpose(1, 2).flatten(0, 1)
