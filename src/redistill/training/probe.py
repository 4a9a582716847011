"""Training a linear head on a frozen backbone's features, each of which is computed once."""

from collections.abc import Generator, Hashable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from redistill.batches.planner import RandomPlanner, share_of
from redistill.batches.views import Batch
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.models.frozen import Backbone
from redistill.runtime.context import Runtime, to_device
from redistill.sources.source import Source
from redistill.training.learner import Batches
from redistill.training.validation import Validation

_LEAST_SPREAD = 1e-5
_VALIDATION_ROWS = 4096
_LENGTH = 16.0  # The root mean square length of standardised features.


class Probe(nn.Module):
    """A linear head on standardised features, so that one learning rate suits any backbone.

    It takes features as [n, width, 1, 1], which a `Learner` handles as it does images. It starts from zero.
    """

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, sample: torch.Tensor, classes: int) -> None:
        """`sample`: float32 [n, width] of the features that it will learn from."""
        super().__init__()
        self.linear = nn.Linear(sample.shape[1], classes)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        spread = sample.var(0, correction=0).sum().sqrt()
        self.register_buffer("centre", sample.mean(0))
        # Features that differ only by rounding must not be magnified into a signal.
        varies = spread > _LEAST_SPREAD * sample.mean(0).norm()
        self.register_buffer("scale", _LENGTH / spread if varies else torch.ones(()))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.linear((features.flatten(1) - self.centre) * self.scale)
        return logits

    @torch.no_grad()
    def copy_to(self, head: nn.Linear) -> None:
        """Make `head` give the same logits from raw features."""
        weight = self.linear.weight * self.scale
        head.weight.copy_(weight)
        head.bias.copy_(self.linear.bias - weight @ self.centre)


def gathered_features(features: torch.Tensor, batch: Batch, runtime: Runtime) -> torch.Tensor:
    """All ranks' features of one batch, on the CPU, without the spare view of a rank that had none of its own."""
    mine = features[: len(share_of(batch.total_views, runtime.ranks.part))]
    whole = torch.from_numpy(np.concatenate(runtime.ranks.gather(mine.cpu().numpy())))
    if not whole.isfinite().all():
        raise RedistillError("the backbone's features are NaN or infinite. Set runtime.precision=fp32.")
    return whole


def feature_batches(features: torch.Tensor, targets: torch.Tensor, plans: RandomPlanner, runtime: Runtime) -> Batches:
    """The rows of `features` in the order of `plans`, whose crops and mixes are left out."""

    def batches(steps: range) -> Generator[Batch, None, None]:
        for step in steps:
            key = BatchKey(*divmod(step, plans.batches))
            plan = plans.plan(key.epoch, key.batch, lambda indices: np.ones((len(indices), 2), np.int64))
            mine = torch.from_numpy(plan.indices[share_of(len(plan), runtime.ranks.part) or range(1)])
            classes = to_device(targets[mine], runtime.device)
            yield Batch(
                images=to_device(features[mine], runtime.device)[:, :, None, None],
                logits=torch.zeros(len(mine), 0, device=runtime.device),
                targets=classes,
                indices=to_device(mine, runtime.device),
                partner_targets=classes,
                own_share=1.0,
                key=key,
                plan=plan,
                total_views=len(plan),
            )

    return batches


class FeatureValidation(Validation):
    """Validation of a head, on the features of `source`'s images."""

    def __init__(self, source: Source, features: torch.Tensor, runtime: Runtime) -> None:
        self.source, self.runtime, self._features = source, runtime, features

    def _batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        device, ranks = self.runtime.device, self.runtime.ranks
        for rows in torch.arange(len(self.source))[ranks.rank :: ranks.size].split(_VALIDATION_ROWS):
            yield self._features[rows, :, None, None].to(device), self.source.targets[rows].to(device)


class EmbeddedBatches:
    """Batches whose images are replaced by their features. Up to `capacity` bytes of features are kept for reuse."""

    def __init__(self, batches: Batches, backbone: Backbone, capacity: int, runtime: Runtime) -> None:
        self._batches = batches
        self._backbone = backbone
        self._room = capacity
        self._runtime = runtime
        self._kept: dict[Hashable, torch.Tensor] = {}

    def __call__(self, steps: range) -> Generator[Batch, None, None]:
        with closing(self._batches(steps)) as batches:
            for batch in batches:
                yield replace(batch, images=self._features(batch)[:, :, None, None])

    def _features(self, batch: Batch) -> torch.Tensor:
        key = batch.key, batch.images.shape[-1]
        if key in self._kept:
            return to_device(self._kept[key], self._runtime.device)
        features = self._backbone(batch.images)
        if features.nbytes <= self._room:
            self._kept[key] = features.cpu()
            self._room -= features.nbytes
        return features

    def sample(self, steps: range) -> torch.Tensor:
        """float32 [rows, width] on the CPU: all ranks' features at these steps."""
        return torch.cat([gathered_features(batch.images.flatten(1), batch, self._runtime) for batch in self(steps)])
