"""Streams batches whose views are changed after they are drawn: whitened, replaced by float values, or augmented."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from redistill.batches.render import mixed
from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views
from redistill.fetcher import BatchKey
from redistill.labels.plan import Plan
from redistill.runtime.context import Runtime
from redistill.training.augmentations import AUGMENTATIONS, Augment

Chosen = tuple[str, Mapping[str, Any], bool]
"""An augmentation's name and options, and whether it may mirror."""


def changed_batches(
    views: Views,
    keys: Iterable[BatchKey],
    steps: range,
    runtime: Runtime,
    whiten: Callable[[torch.Tensor], torch.Tensor] | None = None,
    augmentation: Chosen = ("none", {}, False),
    seed: int = 0,
    render: Callable[[Plan, int], torch.Tensor] | None = None,
) -> Generator[Batch, None, None]:
    """`render` draws a plan's first so many views anew."""
    name, augment = augmentation[0], Augment(*augmentation)
    generator = torch.Generator()
    views.mixes = not AUGMENTATIONS[name].needs.before_mix
    with closing(stream(views, keys, runtime)) as batches:
        for step, batch in zip(steps, batches, strict=True):
            images = render(batch.plan if views.mixes else batch.plan.unmixed(), len(batch)) if render else batch.images
            if whiten:
                images = whiten(images)
            if name != "none":
                key = seed, step, views.fetch.part[0], 1
                generator.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
                runtime.seed_torch(*key, 1)  # For one that draws from the global generator, as torchvision's do.
                images = augment(images, generator)
            if not views.mixes:
                images = mixed(images.permute(0, 2, 3, 1), batch.plan, len(batch.targets)).permute(0, 3, 1, 2)
            yield batch if images is batch.images else replace(batch, images=images)
