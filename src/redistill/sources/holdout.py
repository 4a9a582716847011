"""Which training images are held out for validation."""

from collections import Counter, defaultdict

import numpy as np

from redistill.runtime.context import random_state


def held_out(
    classes: list[np.ndarray], targets: np.ndarray, numbers: np.ndarray, share: float, seed: int
) -> np.ndarray:
    """bool [images]: as near to `share` of each class as whole groups allow, but at least one image, and never all.

    `classes` holds the indices of each class's images, and `numbers` each image's group. A class that is all one group
    has none held out.
    """
    sizes = [len(members) for members in classes]
    wanted = [min(max(1, round(size * share)), size - 1) for size in sizes]
    shared = _classes_of_groups(numbers, targets)
    held: set[int] = set()
    counts: Counter[int] = Counter()

    def comes_closer(parts: dict[int, int]) -> bool:
        gain = sum(abs(wanted[at] - counts[at]) - abs(wanted[at] - counts[at] - part) for at, part in parts.items())
        return gain > 0 and all(counts[at] + part < sizes[at] for at, part in parts.items())

    def leaves_a_third(parts: dict[int, int]) -> bool:
        return all(3 * (counts[at] + part) <= 2 * sizes[at] for at, part in parts.items())

    for label in np.argsort(sizes, kind="stable").tolist():  # A group may span classes, so the rarest chooses first.
        order = numbers[random_state(seed, "holdout", label).permutation(classes[label])].tolist()
        for group in order:
            if counts[label] >= wanted[label]:
                break
            if group not in shared:
                held.add(group)
                counts[label] += 1
            elif group not in held and comes_closer(shared[group]):
                held.add(group)
                counts.update(shared[group])
        if wanted[label] > 0 and not counts[label] and (fitting := [g for g in order if leaves_a_third(shared[g])]):
            smallest = min(fitting, key=lambda group: shared[group].total())
            held.add(smallest)
            counts.update(shared[smallest])
    return np.isin(numbers, list(held))


def _classes_of_groups(numbers: np.ndarray, targets: np.ndarray) -> dict[int, Counter[int]]:
    """For each group of several images: how many it has of each class."""
    is_shared = np.bincount(numbers)[numbers] > 1
    found: dict[int, Counter[int]] = defaultdict(Counter)
    for group, target in zip(numbers[is_shared].tolist(), targets[is_shared].tolist(), strict=True):
        found[group][target] += 1
    return dict(found)
