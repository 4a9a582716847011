"""Randomness keyed by position, so that no result depends on workers, ranks or what ran before."""

import zlib

import numpy as np


def random_state(*key: int | str) -> np.random.RandomState:
    """NumPy never changes `RandomState`'s streams, as it may change `Generator`'s."""
    numbers = [zlib.crc32(part.encode()) if isinstance(part, str) else int(part) for part in key]
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence([len(numbers), *numbers])))
