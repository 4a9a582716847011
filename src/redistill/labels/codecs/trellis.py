"""Principal components under trellis-coded quantisation (Marcellin and Fischer, 1990).

A component of w bits has 2 ** (w + 1) levels, dealt in turn into four subsets. The lowest bits of its code and of the
three codes before it say which subset, and the other bits say which level of that. The encoder searches for the best
path through all components. At the same size, that leaves about a quarter less error than rounding each alone.
"""

from dataclasses import dataclass

import numpy as np

from redistill.labels.codecs.pca import Pca, first_levels, fit_levels

# A window holds four lowest bits, the newest in bit 0. This is Ungerboeck's code of eight states.
_WINDOWS = np.arange(16)
_SUBSETS = 2 * ((_WINDOWS ^ (_WINDOWS >> 1) ^ (_WINDOWS >> 3)) & 1) + ((_WINDOWS >> 2) & 1)
_STATES = 8

_NARROWING = 0.85  # Only half the levels are open at any step, so they are best a little closer together.
_TRAINING_VIEWS = 4096
_TRAINING_PASSES = 2
_LEAST_MEMBERS = 16


@dataclass(frozen=True, eq=False)
class TrellisPca(Pca):
    errors = np.array([1, 0.31, 0.088, 0.023, 0.006, 0.0015, 0.0004, 0.0001, 0.000025])
    levels_per_code = 2

    @classmethod
    def fit_all_levels(cls, values: np.ndarray, widths: np.ndarray) -> np.ndarray:
        values = values[:, :_TRAINING_VIEWS]
        first = first_levels(widths, cls.levels_per_code)
        pairs = zip(values, widths.tolist(), strict=True)
        levels = _NARROWING * np.concatenate([fit_levels(component, width + 1) for component, width in pairs])
        for _ in range(_TRAINING_PASSES):
            places = (_places(_best_codes(values, levels, first)) + first).T.ravel()
            members = np.bincount(places, minlength=len(levels))
            means = np.bincount(places, values.ravel(), len(levels)) / members.clip(min=1)
            levels = np.where(members >= _LEAST_MEMBERS, means, levels)
            levels = np.concatenate([np.sort(part) for part in np.split(levels, first[1:])])
        return levels

    def quantise(self, values: np.ndarray) -> np.ndarray:
        return _best_codes(values, self.levels, self.first_level)

    def places(self, codes: np.ndarray) -> np.ndarray:
        return _places(codes)


def _places(codes: np.ndarray) -> np.ndarray:
    """Each code's place among its component's levels. Both are [views, components]. It applies `_SUBSETS`."""
    codes = codes.astype(np.int16)
    lowest = np.zeros((len(codes), 3 + codes.shape[1]), np.int16)
    lowest[:, 3:] = codes & 1
    subsets = 2 * (lowest[:, 3:] ^ lowest[:, 2:-1] ^ lowest[:, :-3]) + lowest[:, 1:-2]
    return 4 * (codes >> 1) + subsets


def _best_codes(values: np.ndarray, levels: np.ndarray, first: np.ndarray) -> np.ndarray:
    """int64 [views, components] for [components, views] values, by Viterbi's algorithm on all views at once."""
    components, views = values.shape
    # The nearest level of each subset: four in a row, which move on as a value passes from level i to level i + 4.
    borders = [(part[:-4] + part[4:]) / 2 for part in np.split(levels, first[1:])]
    starts = np.array(list(map(np.searchsorted, borders, values)))[:, None]
    places = starts + ((np.arange(4)[:, None] - starts) & 3)
    errors = np.square(levels[places + first[:, None, None]] - values[:, None], dtype=np.float32)

    costs = np.full((_STATES, views), np.inf, np.float32)
    costs[0] = 0
    oldest_bits = np.empty((components, _STATES, views), bool)
    for component in range(components):
        totals = costs.repeat(2, axis=0) + errors[component, _SUBSETS]
        oldest_bits[component] = totals[_STATES:] < totals[:_STATES]
        costs = np.minimum(totals[:_STATES], totals[_STATES:])

    windows = np.empty((components, views), np.int64)
    states, every_view = costs.argmin(axis=0), np.arange(views)
    for component in reversed(range(components)):
        windows[component] = states + _STATES * oldest_bits[component, states, every_view]
        states = windows[component] >> 1
    chosen = np.take_along_axis(places, _SUBSETS[windows][:, None], axis=1)[:, 0]
    codes: np.ndarray = 2 * (chosen >> 2) + (windows & 1)
    return codes.T
