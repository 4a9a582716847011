"""What squeeze and train share when they train only a head."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from redistill.engine.training import Training
from redistill.jobs.job import Job
from redistill.jobs.networks import initial_weights
from redistill.models import weights
from redistill.models.frozen import Backbone, head_of
from redistill.models.info import Preprocessing
from redistill.models.registry import family
from redistill.recipe.schema import Optimisation, Squeeze, Train
from redistill.runtime.context import Runtime
from redistill.sources.source import Source
from redistill.store.features import StoredFeatures
from redistill.store.files import digest_of_json
from redistill.training.learner import Batches, Learner
from redistill.training.probe import FeatureValidation, Probe, embed
from redistill.training.validation import Scores, Validation, centre_share

_MOST_RECENT = 3
_recent: dict[tuple[str, torch.device, str], torch.Tensor] = {}
"""Validation features, which `compare` and `evaluate` would otherwise compute again for every seed."""


class FrozenNetwork:
    """A model of which only the head will change."""

    def __init__(
        self,
        job: Job,
        name: str,
        model: nn.Module,
        channels: int,
        preprocessing: Preprocessing,
        settings: Squeeze | Train,
        runtime: Runtime,
    ) -> None:
        """`channels`: those that the model takes."""
        self._job = job
        self._name = name
        self._preprocessing = preprocessing
        self._settings = settings
        self._runtime = runtime
        self.model = model
        self.head = head_of(name, model, channels, preprocessing.image_size)
        self.backbone = Backbone(model, channels, preprocessing.image_size, runtime)
        self.features: dict[str, tuple[str, torch.Tensor]] = {}
        """Of the `train` and `val` images, each under a key that says what they were computed from."""

    def embed(self, source: Source, share: float, part: str) -> torch.Tensor:
        """float32 [images, width] on the CPU. `part` names its checkpoint."""
        checkpoint = self._job.output.checkpoint(part)
        return embed(source, self.backbone, self._preprocessing, share, checkpoint, self._runtime)

    def validation(self, val: Source | None) -> FeatureValidation | None:
        if val is None:
            return None
        job, preprocessing = self._job, self._preprocessing
        share = centre_share(job.recipe.data.val_crop, preprocessing)
        of_weights = weights.identity(self._name, str(initial_weights(self._settings)))
        backbone = [self._name, of_weights, preprocessing.model_dump()]
        key = digest_of_json([backbone, job.inputs.split.val_identity(), len(val), share])
        self.features["val"] = key, self._validation_features(val, share, key)
        return FeatureValidation(val, self.features["val"][1], self._runtime)

    def _validation_features(self, val: Source, share: float, key: str) -> torch.Tensor:
        """The teacher's, if it has those of `key`, or those of an earlier student in this process."""
        if stored := StoredFeatures.find(self._job.recipe.folder("squeeze"), key):
            return stored.rows(np.arange(len(val)))
        # A registered model's code may have changed, and ranks must not differ in what they skip.
        if family(self._name) == "registered" or self._runtime.ranks.size > 1:
            return self.embed(val, share, key)
        here = key, self._runtime.device, self._runtime.precision
        if here not in _recent:
            _recent[here] = self.embed(val, share, key)
            if len(_recent) > _MOST_RECENT:
                del _recent[next(iter(_recent))]
        return _recent[here]

    def training(
        self,
        sample: torch.Tensor,
        batch_size: int,
        schedule: tuple[Optimisation, int, int, int],
        batches: Batches,
        val: Source | None,
    ) -> "HeadTraining":
        """Of the head, on the features in `batches`. `sample` is some of those, and `schedule` as `Training` has it."""
        exact = replace(self._runtime, precision="fp32", compile=False)  # One small matrix gains nothing from either.
        learner = Learner(Probe(sample, self.head.out_features), sample.shape[1], self._settings, batch_size, exact)
        checkpoint = self._job.output.checkpoint()
        return HeadTraining(learner, *schedule, batches, self.validation(val), checkpoint, None, self)

    def scores(self, validation: Validation | None) -> Scores:
        """Of the head as it is stored."""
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
