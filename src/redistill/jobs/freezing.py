"""What squeeze and train share when they train only a head."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from redistill.batches.planner import CentrePlanner
from redistill.batches.stream import stream
from redistill.batches.views import Views
from redistill.engine.training import Training
from redistill.errors import Stopped
from redistill.jobs.job import Job
from redistill.jobs.networks import initial_weights
from redistill.models import weights
from redistill.models.frozen import Backbone, head_of
from redistill.models.info import Preprocessing
from redistill.models.registry import family
from redistill.recipe.schema import Optimisation, Squeeze, Train
from redistill.runtime.console import Progress
from redistill.runtime.context import Runtime
from redistill.sources.source import Source
from redistill.store.checkpoints import Checkpoint, load_checkpoint, write_checkpoint
from redistill.store.features import StoredFeatures
from redistill.store.files import digest_of_json
from redistill.training.learner import Batches, Learner
from redistill.training.probe import FeatureValidation, Probe, gathered_features
from redistill.training.validation import Scores, Validation, centre_share

Schedule = tuple[Optimisation, int, int, int]
"""The settings, seed, epochs and steps an epoch of a `Training`."""

_MOST_RECENT = 3
_recent: dict[tuple[str, torch.device, str], torch.Tensor] = {}
"""Validation features, which `compare` and `evaluate` would otherwise compute again for every seed."""


@dataclass(eq=False)
class FrozenNetwork:
    """A model of which only the head will change."""

    job: Job
    name: str
    model: nn.Module
    channels: int
    """The channels that the model takes, which may be more than the images have."""
    preprocessing: Preprocessing
    settings: Squeeze | Train
    runtime: Runtime

    def __post_init__(self) -> None:
        self.head = head_of(self.name, self.model, self.channels, self.preprocessing.image_size)
        self.backbone = Backbone(self.model, self.channels, self.preprocessing.image_size, self.runtime)
        self.features: dict[str, tuple[str, torch.Tensor]] = {}
        """Of the `train` and `val` images, each under a key that says what they were computed from."""

    def embed(self, source: Source, share: float, part: str) -> torch.Tensor:
        """float32 [images, width] on the CPU, for each image's centre. All ranks share the work, and get the whole.

        `share` is of the short side, and `part` names the checkpoint.
        """
        preprocessing, runtime, ranks = self.preprocessing, self.runtime, self.runtime.ranks
        saved = load_checkpoint(path := self.job.output.checkpoint(part))
        done, parts = (saved.step, [saved.tensors["features"]]) if saved else (0, [])
        if done == len(source):
            return parts[0]

        rest = source.subset(np.arange(done, len(source))).decoded_as(preprocessing.decoding)
        planner = CentrePlanner(len(rest), self.backbone.batch_size * ranks.size, share)
        batches = stream(Views(rest, planner, preprocessing, runtime.device, part=ranks.part), planner.keys, runtime)
        with closing(Progress("embed", len(source), done, "image")) as progress, closing(batches):
            for batch in batches:
                parts.append(gathered_features(self.backbone(batch.images), batch, runtime))
                done += batch.total_views
                progress.advance(batch.total_views)
                save, signal = runtime.watch.poll(ranks)
                if save or done == len(source):
                    parts = [torch.cat(parts)]
                    ranks.from_first(partial(write_checkpoint, path, Checkpoint(done, {"features": parts[0]}, {})))
                if signal:
                    raise Stopped(signal)
        return parts[0]

    def validation(self, val: Source | None) -> FeatureValidation | None:
        if val is None:
            return None
        job, preprocessing = self.job, self.preprocessing
        share = centre_share(job.recipe.data.val_crop, preprocessing)
        of_weights = weights.identity(self.name, str(initial_weights(self.settings)))
        backbone = [self.name, of_weights, preprocessing.model_dump()]
        key = digest_of_json([backbone, job.inputs.split.val_identity(), len(val), share])
        self.features["val"] = key, self._validation_features(val, share, key)
        return FeatureValidation(val, self.features["val"][1], self.runtime)

    def _validation_features(self, val: Source, share: float, key: str) -> torch.Tensor:
        """Reuses the features that the teacher stored under `key`, or that an earlier student here computed."""
        if stored := StoredFeatures.find(self.job.recipe.folder("squeeze"), key):
            return stored.rows(np.arange(len(val)))
        # A registered model's code may have changed, and ranks must not differ in what they skip.
        if family(self.name) == "registered" or self.runtime.ranks.size > 1:
            return self.embed(val, share, key)
        here = key, self.runtime.device, self.runtime.precision
        if here not in _recent:
            _recent[here] = self.embed(val, share, key)
            if len(_recent) > _MOST_RECENT:
                del _recent[next(iter(_recent))]
        return _recent[here]

    def training(
        self, sample: torch.Tensor, batch_size: int, schedule: Schedule, batches: Batches, val: Source | None
    ) -> "HeadTraining":
        """Trains the head on the features in `batches`. `sample` is some of those features."""
        exact = replace(self.runtime, precision="fp32", compile=False)  # One small matrix gains nothing from either.
        learner = Learner(Probe(sample, self.head.out_features), sample.shape[1], self.settings, batch_size, exact)
        checkpoint = self.job.output.checkpoint()
        return HeadTraining(learner, *schedule, batches, self.validation(val), checkpoint, None, self)

    def scores(self, validation: Validation | None) -> Scores:
        """The scores of the model's own head, as it is stored."""
        if validation is None:
            return Scores()
        return validation(lambda features: self.head(features.flatten(1).cpu()).to(features.device))


@dataclass
class HeadTraining(Training):
    network: FrozenNetwork

    def result(self) -> tuple[nn.Module, Scores]:
        probe = self.learner.result.cpu()
        assert isinstance(probe, Probe)
        probe.copy_to(self.network.head)
        return self.network.model, self.network.scores(self.validation)
