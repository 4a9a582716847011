"""From a recipe's `data` keys to its real images."""

from typing import Literal

from redistill.recipe.schema import Data
from redistill.sources.locations import open_location, open_own_val
from redistill.sources.registry import open_named
from redistill.sources.source import Source


def open_split(data: Data, split: Literal["train", "val"]) -> Source | None:
    """As it is listed, with any unreadable images. None if the recipe has no such split."""
    location = getattr(data, split)
    if location is not None:
        return open_location(location, data, split)
    if data.name:
        return open_named(data, split)
    if split == "val" and data.train is not None:
        return open_own_val(data.train, data)
    return None
