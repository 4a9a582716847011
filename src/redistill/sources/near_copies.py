"""Finds the images that are near copies of one another, such as a video's frames or a burst of photos.

Images are compared as 8 x 8 thumbnails. A distance is measured as a share of the images' own contrast, or of the usual
distance within their class if that is less. So a class of look-alikes, such as scans of one organ, has no copies.

Every distance is a whole number that float32 holds exactly, so all machines find the same groups. A stored run
records their digest, so a change to these rules needs a new version of `data.listing`.
"""

from collections.abc import Iterator, Sequence

import numpy as np

_LEVELS = (0.45, 0.32, 0.18, 0.1)
"""The distances at which clusters are sought. Copies form a cluster that is much the same at the next level. A crowd of
similar images, such as Fashion-MNIST's trousers, grows at a wider level and falls apart at a closer one."""
_CLOSE_MEMBERS = 0.75
"""The share of a cluster that must have a neighbour at the next closer level."""
_FEWEST_APART = 5
"""The size from which a cluster also counts if it gains nothing at the next wider level."""
_MOST_OF_A_CLASS = 0.75
"""A larger cluster only shows that the images of its class look alike."""
_NEXT_FRAME = 0.6
"""The distance between neighbours in an unbroken run of files. A camera may move that much from frame to frame."""
_CHANCE_OF_A_FALSE_RUN = 0.001
_ROUNDING = 32  # The squared distance that comes of rounding 192 values twice.
_SAMPLED_PAIRS = 1000  # In each class.
_TREES, _LEAF = 4, 64
_ALL_PAIRS_UP_TO = 2048
_CHUNK = 4096

Links = np.ndarray
"""int64 [2, pairs]: images that belong together."""


def joined(groups: np.ndarray, links: Links) -> np.ndarray:
    """`groups`, with those of linked images merged. Groups are int64 [images]: the first image of each one's group."""
    groups = groups.copy()
    while (links := groups[links[:, groups[links[0]] != groups[links[1]]]]).size:
        np.minimum.at(groups, links.max(0), links.min(0))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups


def near_copies(thumbnails: np.ndarray, classes: Sequence[np.ndarray], orders: Sequence[np.ndarray]) -> np.ndarray:
    """The groups of near copies, from `thumbnails`, uint8 [images, 192].

    `classes` holds each class's images, and `orders` the orders in which a video's frames may follow one another.
    """
    vectors = thumbnails.astype(np.int16)
    vectors -= (vectors.sum(1, keepdims=True) // vectors.shape[1]).astype(np.int16)  # Exposure may vary.
    random = np.random.RandomState(0)
    scales, least_runs = _scales(vectors, classes, random)
    alone = np.arange(len(vectors))
    runs = joined(alone, np.hstack([_runs(vectors, scales, least_runs, order) for order in orders]))
    groups = np.where(fills_a_class(runs, classes, _MOST_OF_A_CLASS), alone, runs)

    clusters = [alone] * len(_LEVELS)
    for _ in range(_TREES if len(vectors) > _ALL_PAIRS_UP_TO else 1):
        found = zip(*_near_pairs(vectors, scales, _leaves(vectors, random)), strict=True)
        clusters = [joined(known, np.hstack(links)) for known, links in zip(clusters, found, strict=True)]
    for wider, cluster, closer in zip(clusters, clusters[1:], [*clusters[2:], clusters[-1]], strict=False):
        sizes = _sizes(cluster)
        holds_together = np.bincount(cluster, _sizes(closer) > 1)[cluster] >= _CLOSE_MEMBERS * sizes
        stands_apart = (sizes == _sizes(wider)) & (sizes >= _FEWEST_APART)
        are_copies = (holds_together | stands_apart) & ~fills_a_class(cluster, classes, _MOST_OF_A_CLASS)
        groups = joined(groups, np.stack([alone, cluster])[:, are_copies])
    return groups


def _sizes(groups: np.ndarray) -> np.ndarray:
    """The size of each image's group."""
    return np.bincount(groups)[groups]


def fills_a_class(groups: np.ndarray, classes: Sequence[np.ndarray], share: float) -> np.ndarray:
    """bool [images]: whether an image's group holds over `share` of the image's class."""
    fills = np.zeros(len(groups), bool)
    for members in classes:
        _, places, counts = np.unique(groups[members], return_inverse=True, return_counts=True)
        fills[members] = counts[places] > share * len(members)
    return fills


def _scales(
    vectors: np.ndarray, classes: Sequence[np.ndarray], random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """For each image: the squared distance that counts as 1, and the length from which a run is not chance."""
    scales = np.einsum("ij,ij->i", vectors, vectors, dtype=np.int32).astype(np.float32)
    least_runs = np.full(len(vectors), np.inf)
    for members in (members for members in classes if len(members) > 1):
        first = random.randint(len(members), size=min(_SAMPLED_PAIRS, 8 * len(members)))
        pairs = members[[first, (first + random.randint(1, len(members), len(first))) % len(members)]]
        distances = _distances(vectors, pairs)
        # The upper quartile lies between two videos even in a class that has only two.
        scales[members] = np.minimum(scales[members], np.quantile(distances, 0.75, method="lower"))
        chance = (_are_near(distances, scales[pairs].min(0), _NEXT_FRAME).sum() + 1) / (len(distances) + 2)
        least_runs[members] = np.log(_CHANCE_OF_A_FALSE_RUN / len(vectors)) / np.log(chance)
    return scales, least_runs


def _distances(vectors: np.ndarray, pairs: Links) -> np.ndarray:
    """The squared distance of each pair."""
    chunks = (pairs[:, start : start + _CHUNK] for start in range(0, pairs.shape[1] or 1, _CHUNK))
    differences = (vectors[first] - vectors[second] for first, second in chunks)
    return np.concatenate([np.einsum("ij,ij->i", part, part, dtype=np.int32) for part in differences])


def _are_near(distances: np.ndarray, scales: np.ndarray, share: float) -> np.ndarray:
    return distances < np.float32(share**2) * scales - _ROUNDING


def _runs(vectors: np.ndarray, scales: np.ndarray, least_runs: np.ndarray, order: np.ndarray) -> Links:
    """Neighbours in `order` that are alike, in runs too long to be chance."""
    pairs = np.stack([order[:-1], order[1:]])
    is_alike = _are_near(_distances(vectors, pairs), scales[pairs].min(0), _NEXT_FRAME)
    runs = np.cumsum(~is_alike)
    return pairs[:, is_alike & (np.bincount(runs, is_alike)[runs] >= least_runs[pairs].max(0))]


def _leaves(vectors: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """int64 [leaves, images]: a random projection tree, whose leaves each hold similar images. A few are repeated."""
    levels = int(np.ceil(np.log2(len(vectors) / _LEAF))) if len(vectors) > _ALL_PAIRS_UP_TO else 0
    leaves = np.resize(np.arange(len(vectors)), (1, -(-len(vectors) // 2**levels) * 2**levels))
    # Along the difference of two images, pictures vary much and noise little.
    directions = np.subtract(*vectors[random.randint(len(vectors), size=(2, levels))]).astype(np.float32)
    chunks = (vectors[start : start + _CHUNK].astype(np.float32) for start in range(0, len(vectors), _CHUNK))
    for places in np.concatenate([chunk @ directions.T for chunk in chunks]).T.astype(np.int64):
        keys = np.sort(places[leaves] * len(vectors) + leaves)
        leaves = (keys % len(vectors)).reshape(2 * len(leaves), -1)
    return leaves


def _near_pairs(vectors: np.ndarray, scales: np.ndarray, leaves: np.ndarray) -> Iterator[list[Links]]:
    """For a few leaves at a time: the pairs within a leaf that are near, at each level."""
    step = max(1, _CHUNK // leaves.shape[1])
    for chunk in (leaves[start : start + step] for start in range(0, len(leaves), step)):
        images = vectors[chunk].astype(np.float32)
        products = images @ images.transpose(0, 2, 1)
        norms = np.einsum("lii->li", products)
        distances = norms[:, :, None] + norms[:, None] - 2 * products
        leaf, first, second = np.nonzero(np.triu(_are_near(distances, scales[chunk][:, None], _LEVELS[0]), 1))
        pairs = np.stack([chunk[leaf, first], chunk[leaf, second]])
        yield [pairs[:, _are_near(distances[leaf, first, second], scales[pairs].min(0), level)] for level in _LEVELS]
