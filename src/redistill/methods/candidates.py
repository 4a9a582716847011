"""Some real images of each class, as the teachers see them."""

from collections.abc import Sequence

import numpy as np
import torch

from redistill.methods.starts import RealImages
from redistill.models.features import Embedder, Embedding
from redistill.recipe.schema import Recover
from redistill.runtime.context import Runtime


def spanning_order(features: torch.Tensor, count: int) -> list[int]:
    """`count` rows, each explaining most of what the earlier ones leave of all rows. If too few, they repeat."""
    left = features.cpu().double()
    left = left @ left.T
    floor, order = 1e-9 * left.diagonal().max().item() + 1e-30, list[int]()
    for _ in range(min(count, len(left))):
        lengths = left.diagonal().clamp(min=floor)
        gains = left.square().sum(0) / lengths
        gains[order] = -1
        order.append(best := int(gains.argmax()))
        left = left - torch.outer(left[best], left[best]) / lengths[best]
    return [order[slot % len(order)] for slot in range(count)]


class Candidates:
    """Only one group's classes are kept, so memory does not grow with the data set."""

    def __init__(self, real: RealImages, teachers: Sequence[Embedder], settings: Recover, runtime: Runtime) -> None:
        self._real, self._teachers, self._settings, self._runtime = real, teachers, settings, runtime
        self._kept: dict[int, list[Embedding]] = {}

    def _crops(self, index: int) -> np.ndarray:
        return self._real.centres(self._real.shuffled(index)[: self._settings.candidates])

    @torch.no_grad()
    def _embed(self, index: int) -> list[Embedding]:
        self._runtime.watch.stop_if_asked()
        batches = self._real.in_batches(
            self._crops(index), self._real.preprocessing.image_size, self._settings.batch_size
        )
        with self._runtime.autocast():
            seen = [[teacher(images) for teacher in self._teachers] for images in batches]
        return [Embedding.joined(parts) for parts in zip(*seen, strict=True)]

    def _keep(self, classes: Sequence[int]) -> None:
        self._kept = {index: self._kept.get(index) or self._embed(index) for index in classes}

    def embeddings(self, classes: Sequence[int]) -> list[Embedding]:
        """For each teacher, the candidates of all `classes`."""
        self._keep(classes)
        return [Embedding.joined(parts) for parts in zip(*self._kept.values(), strict=True)]

    def spanning(self, classes: Sequence[int], count: int) -> dict[int, np.ndarray]:
        """Each class's `count` crops that best span its features. A larger count keeps the earlier ones."""
        self._keep(classes)
        return {
            index: self._crops(index)[spanning_order(torch.cat([one.features for one in seen], 1), count)]
            for index, seen in self._kept.items()
        }
