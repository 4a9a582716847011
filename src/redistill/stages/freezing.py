"""What squeeze and train share when they train only a head."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from redistill.models import weights
from redistill.models.backbone import Backbone, head_of, rows_a_call
from redistill.models.card import Preprocessing
from redistill.models.registry import family
from redistill.recipe.schema import Squeeze, Train
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.source import Source
from redistill.stages.initial import initial_weights
from redistill.stages.stage import Job
from redistill.store.features import StoredFeatures
from redistill.store.files import digest_of_json
from redistill.training.learner import Learner
from redistill.training.loop import Course, fit
from redistill.training.losses import Loss
from redistill.training.probe import FeatureValidation, Probe, embed
from redistill.training.trials import Trial
from redistill.training.validation import Scores, centre_share

_MOST_RECENT = 3
_recent: dict[tuple[str, torch.device, str], torch.Tensor] = {}
"""Validation features, which `compare` and `evaluate` would otherwise compute again for every seed."""


def validation_key(job: Job, model: str, settings: Squeeze | Train, preprocessing: Preprocessing, val: Source) -> str:
    """Equal for a teacher and a student that would find the same features in the same validation images."""
    backbone = [model, weights.identity(model, str(initial_weights(settings))), preprocessing.model_dump()]
    share = centre_share(job.recipe.data.val_crop, preprocessing.image_size)
    return digest_of_json([backbone, job.before.split.val_identity(), len(val), share])


def embedding_trial(
    model: nn.Module, channels: int, preprocessing: Preprocessing, images: int, flops_an_image: float, runtime: Runtime
) -> Trial:
    """For `--dry-run`. Beside the backbone's passes, the head takes no time."""
    side = preprocessing.image_size
    begin = partial(Backbone, model, channels, side)
    return Trial(begin, preprocessing, rows_a_call(side, runtime.device), images, flops_an_image)


class FrozenNetwork:
    """A model of which only the head will change."""

    def __init__(
        self, job: Job, name: str, model: nn.Module, channels: int, preprocessing: Preprocessing, runtime: Runtime
    ) -> None:
        """`channels`: those that the model takes."""
        self._job = job
        self._name = name
        self._preprocessing = preprocessing
        self._runtime = runtime
        self.head = head_of(name, model, channels, preprocessing.image_size)
        self.backbone = Backbone(model, channels, preprocessing.image_size, runtime)

    def embed(self, source: Source, share: float, part: str) -> torch.Tensor:
        """float32 [images, width] on the CPU. `part` names its checkpoint."""
        checkpoint = self._job.output.checkpoint(part)
        return embed(source, self.backbone, self._preprocessing, share, checkpoint, self._runtime)

    def validation_features(self, val: Source, key: str) -> torch.Tensor:
        """The teacher's, if it has those of `key`, or those of an earlier student in this process."""
        if stored := StoredFeatures.find(self._job.recipe.folder("squeeze"), key):
            return stored.rows(np.arange(len(val)))
        share = centre_share(self._job.recipe.data.val_crop, self._preprocessing.image_size)
        # A registered model's code may have changed, and ranks must not differ in what they skip.
        if family(self._name) == "registered" or self._runtime.ranks.size > 1:
            return self.embed(val, share, key)
        here = key, self._runtime.device, self._runtime.precision
        if here not in _recent:
            _recent[here] = self.embed(val, share, key)
            if len(_recent) > _MOST_RECENT:
                del _recent[next(iter(_recent))]
        return _recent[here]

    def fit(self, sample: torch.Tensor, course: Course, loss: Loss, rows: int, monitor: Monitor) -> None:
        """Train the head on the features that `course` gives. `sample` is some of them, and `rows` a full batch."""
        exact = replace(self._runtime, precision="fp32", compile=False)  # One small matrix gains nothing from either.
        learner = Learner(Probe(sample, self.head.out_features), sample.shape[1], course.settings, loss, rows, exact)
        fit(learner, course, self._job.output.checkpoint(), exact, monitor)
        probe = learner.result.cpu()
        assert isinstance(probe, Probe)
        probe.copy_to(self.head)

    def scores(self, validation: FeatureValidation | None) -> Scores:
        """Of the head as it is stored."""
        if validation is None:
            return Scores()
        return validation(lambda features: self.head(features.flatten(1).cpu()).to(features.device))
