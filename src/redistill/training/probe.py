"""Training a linear head on a frozen backbone's features, each of which is computed once."""

from collections.abc import Generator, Hashable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from redistill.batches.cache import ImageCache
from redistill.batches.planner import CentrePlanner, RandomPlanner, share_of
from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError, Stopped
from redistill.fetcher import BatchKey
from redistill.models.frozen import Backbone
from redistill.models.info import Preprocessing
from redistill.runtime.console import Progress
from redistill.runtime.context import Runtime, to_device
from redistill.sources.source import Source
from redistill.store.checkpoints import Checkpoint, load_checkpoint, write_checkpoint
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


def embed(
    source: Source,
    backbone: Backbone,
    preprocessing: Preprocessing,
    share: float,
    checkpoint: Path,
    runtime: Runtime,
) -> torch.Tensor:
    """float32 [images, width] on the CPU, for each image's centre. All ranks share the work, and get the whole."""
    ranks = runtime.ranks
    saved = load_checkpoint(checkpoint)
    parts = [saved.tensors["features"]] if saved else []
    done = saved.step if saved else 0
    if done == len(source):
        return parts[0]

    rest = source.subset(np.arange(done, len(source))).decoded_as(preprocessing.decoding)
    planner = CentrePlanner(len(rest), backbone.batch_size * ranks.size, share)
    cache = ImageCache(rest, preprocessing.channels, 0)
    views = Views(cache, rest.targets, planner, preprocessing, runtime.device, ranks.part)
    keys = [BatchKey(0, number) for number in range(planner.batches)]
    with (
        closing(Progress("embed", len(source), done, "image")) as progress,
        closing(stream(views, keys, runtime)) as batches,
    ):
        for batch in batches:
            parts.append(_whole_batch(backbone(batch.images), batch, runtime))
            done += batch.total_views
            progress.advance(batch.total_views)
            save, signal = runtime.watch.poll(ranks)
            if save or done == len(source):
                parts = [torch.cat(parts)]
                ranks.from_first(partial(write_checkpoint, checkpoint, Checkpoint(done, {"features": parts[0]}, {})))
            if signal:
                raise Stopped(signal)
    return parts[0]


def _whole_batch(features: torch.Tensor, batch: Batch, runtime: Runtime) -> torch.Tensor:
    """Every rank's rows, on the CPU. A rank that the batch has no row for was given a spare one."""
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
        mine = slice(runtime.ranks.rank, None, runtime.ranks.size)
        self._runtime = runtime
        self._classes = source.classes
        self._features = features[mine, :, None, None]
        self._targets = source.targets[mine]

    def _batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for start in range(0, len(self._targets), _VALIDATION_ROWS):
            rows = slice(start, start + _VALIDATION_ROWS)
            yield self._features[rows].to(self._runtime.device), self._targets[rows].to(self._runtime.device)


class EmbeddedBatches:
    """Batches whose images are replaced by their features. Those of a batch that comes again are kept, if they fit."""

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
        return torch.cat([_whole_batch(batch.images.flatten(1), batch, self._runtime) for batch in self(steps)])
