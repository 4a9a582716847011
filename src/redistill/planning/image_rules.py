"""What `auto` chooses for `data.fit`, `data.range` and `data.mirror`, from training images, and why."""

import math
from typing import Any, NamedTuple

import numpy as np

from redistill.sources.handedness import SIDE, Handedness
from redistill.sources.sample import SAMPLED_IMAGES, sample_of
from redistill.sources.source import Source

VERSION = 1
"""Raise it when the same images would get another choice, so that no cached choice is used."""

_HEADERS = 250  # Enough to show the shapes and bit depths of a set.
_LONG = 1.9  # Times the short side. 16:9 is 1.78.
_MANY = 0.25
_VALUES_AN_IMAGE = 4096
_MARKS = (-32768, 65535)  # The ends of 16 bits, which padding and burnt-in text may take in any number of pixels.
_ONE_HANDED = 0.3  # Fashion-MNIST, in which three classes of ten face one way, has 0.15.


class Choice(NamedTuple):
    value: Any
    """In JSON's types."""
    reason: str


def choose_fit(source: Source) -> Choice:
    """`source` gives its images in their own shapes."""
    indices = source.spread(_HEADERS)
    heights, widths = source.shapes(indices).T
    aspects = np.log(widths / heights)
    long = np.mean(np.abs(aspects) >= math.log(_LONG))
    if long < _MANY:
        return Choice("crop", "most images lose little to a square crop")
    reason = f"a square crop would lose half or more of {100 * long:.0f} % of the images"
    if _share_explained(aspects, source.targets.numpy()[indices]) >= _MANY:
        return Choice("pad", f"{reason}, and the classes differ in their proportions")
    return Choice("stretch", reason)


def _share_explained(values: np.ndarray, targets: np.ndarray) -> float:
    """The share of the values' variance that lies between classes, less what chance gives (adjusted R²)."""
    _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
    if len(counts) == len(values) or values.std() < 0.05:
        return 0.0
    residuals = values - (np.bincount(classes, values) / counts)[classes]
    return float(1 - np.square(residuals).sum() / (len(values) - len(counts)) / values.var(ddof=1))


def has_deep_images(source: Source) -> bool:
    """Whether some have more than 8 bits."""
    return next(source.deep_values(source.spread(_HEADERS)), None) is not None


def choose_range(source: Source) -> Choice:
    """One window for the whole set, from the darkest value to the brightest, but for far outliers."""
    if not has_deep_images(source):
        return Choice(None, "the images have 8 bits")
    random, found = np.random.RandomState(0), []
    for image in source.deep_values(source.spread(SAMPLED_IMAGES)):
        if (finite := image[np.isfinite(image)]).size:
            found += [finite[random.randint(finite.size, size=_VALUES_AN_IMAGE)], [finite.min(), finite.max()]]
    values = np.concatenate(found or [[0]], dtype=np.float64)
    if len(usual := values[~np.isin(values, _MARKS)]):
        low, high = np.quantile(usual, [0.001, 0.999])
        reach = 2 * (high - low) or np.inf
        values = values[(values >= low - reach) & (values <= high + reach)]
    black, white = (float(f"{value:.7g}") for value in (values.min(), values.max()))
    if black == white:
        return Choice(None, "the images have one value")
    return Choice([black, white], "the images have more than 8 bits, and their values lie in that range")


def choose_mirror(source: Source) -> Choice:
    handedness = _handedness(source)
    if swap := _swap(source, handedness):
        return swap
    if handedness.agreement() >= _ONE_HANDED:
        return Choice(False, "the images of most classes face one way, as letters and digits do")
    return Choice(True, "mirrored images keep their classes")


def swapped_classes(source: Source) -> Choice | None:
    """The choice not to mirror, if two classes are each other's mirror images."""
    return _swap(source, _handedness(source))


def _handedness(source: Source) -> Handedness:
    sample = sample_of(source)
    return Handedness(sample.at_size(SIDE), sample.targets)


def _swap(source: Source, handedness: Handedness) -> Choice | None:
    if (pair := handedness.swapped_classes()) is None:
        return None
    first, second = (source.classes[index] for index in pair)
    return Choice(False, f"mirrored images of {first} look like {second}, and the reverse")
