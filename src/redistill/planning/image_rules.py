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
    random, found, extremes = np.random.RandomState(0), [], []
    for image in source.deep_values(source.spread(SAMPLED_IMAGES)):
        # The ends of 16 bits mark hot pixels, padding and burnt-in text.
        if (values := image[np.isfinite(image) & (image != 65535) & (image > -32768)]).size:
            found.append(values[random.randint(values.size, size=_VALUES_AN_IMAGE)])
            extremes += [values.min(), values.max()]
    if not found:
        return Choice(None, "the images are white")
    values = np.concatenate([*found, extremes], dtype=np.float64)
    low, high = np.quantile(values, [0.001, 0.999])
    if high > low:
        values = values[(values >= low - 2 * (high - low)) & (values <= high + 2 * (high - low))]
    black, white = (float(f"{value:.7g}") for value in (values.min(), values.max()))
    reason = f"the images have more than 8 bits, and values from {black:g} to {white:g}"
    for full in (2**bits - 1 for bits in (1, *range(8, 17))):
        if 0 <= black <= white <= full and white - black >= 0.75 * full:
            return Choice([0, full], reason)
    return Choice([black, white] if black < white else None, reason)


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
