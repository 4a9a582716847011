"""Principal components of a sample, and quantisers for single numbers."""

from typing import NamedTuple

import numpy as np
import torch

_SAMPLES_A_LEVEL = 32
_SPARE_DIRECTIONS = 16


class Components(NamedTuple):
    """The strongest come first."""

    variances: np.ndarray
    """[components]"""
    directions: np.ndarray
    """[components, columns], orthonormal."""


def all_components(centred: torch.Tensor) -> Components:
    """Of [rows, columns]. Time is cubic in the columns, and memory quadratic."""
    variances, vectors = torch.linalg.eigh(centred.T @ centred / len(centred))
    return Components(variances.flip(-1).numpy(), vectors.flip(-1).numpy().T)


def leading_components(centred: torch.Tensor, count: int) -> Components:
    """The first `count`, by randomised subspace iteration (Halko et al., 2011), which is linear in the columns."""
    rows, columns = centred.shape
    searched = min(count + _SPARE_DIRECTIONS, rows, columns)
    # torch.svd_lowrank would draw from the global generator, and would factorise at the full width of the columns.
    blends = torch.randn(rows, searched, generator=torch.Generator().manual_seed(0), dtype=centred.dtype)
    blends = torch.linalg.qr(centred @ (centred.T @ blends)).Q
    space = torch.linalg.qr(centred.T @ blends).Q
    variances, turns = all_components((centred @ space).double())
    return Components(variances[:count], (torch.from_numpy(turns[:count]).to(space.dtype) @ space.T).numpy())


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each value's place among the rising `levels`."""
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def fit_levels(values: np.ndarray, width: int) -> np.ndarray:
    """2 ** `width` levels: a Gaussian's best spacing, refined by Lloyd's algorithm if there are enough values."""
    count = 1 << width
    quantiles = torch.special.ndtri((torch.arange(count).double() + 0.5) / count).numpy()
    levels: np.ndarray = values.std() * np.sqrt(3) * quantiles
    if len(values) < _SAMPLES_A_LEVEL * count:
        return levels
    for _ in range(12):
        cells = nearest(levels, values)
        members = np.bincount(cells, minlength=count)
        levels = np.where(members, np.bincount(cells, values, count) / members.clip(min=1), levels)
    return levels
