"""Squeeze: train the teacher on the real images, from scratch or from pretrained weights."""

from functools import cached_property, partial

import numpy as np
from torch import nn

from redistill.batches.cache import ImageCache, decoded_bytes
from redistill.batches.planner import RandomPlanner
from redistill.batches.stream import stream
from redistill.batches.views import Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.models import weights
from redistill.models.card import Card, Classes
from redistill.models.registry import build_model, try_model
from redistill.recipe.schema import Network
from redistill.runtime.console import say
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.stages.stage import Needs, Stage
from redistill.stages.teacher_check import warn_if_near_chance
from redistill.stages.teachers import MODEL, TeacherDetails, choose_preprocessing, known_of, weights_identity
from redistill.store.files import pack_tensors
from redistill.store.manifest import Spec
from redistill.training.learner import Learner
from redistill.training.loop import Course, fit
from redistill.training.losses import hard_loss
from redistill.training.validation import Validation

_SHAPING = (
    "data.image_size",
    "data.channels",
    "data.mean",
    "data.std",
    "data.skip_unreadable",
    "teacher.model",
    "seed",
)


class Squeeze(Stage):
    name = "squeeze"

    def unneeded(self) -> str | None:
        recipe, inputs = self.recipe, self.inputs
        if recipe.teacher.weights is not None:
            return f"the teacher has weights ({recipe.teacher.weights})"
        if recipe.data.train is None and recipe.data.name is None and inputs.teachers.available:
            return f"the teacher in {self.folder} is used as it is"
        return None

    def spec(self) -> Spec:
        inputs = {"real images": self.inputs.data.train_identity("training a teacher")}
        if self.recipe.squeeze.init:
            inputs["initial weights"] = weights_identity(self.recipe.squeeze.init)
        settings = self.recipe.settings("squeeze", *_SHAPING, without=("squeeze.val_every", "squeeze.init"))
        return Spec(kind="teacher", settings=settings, inputs=inputs)

    @cached_property
    def card(self) -> Card:
        name, init, train = self.recipe.teacher.model, self.recipe.squeeze.init, self.inputs.data.train
        if len(train.classes) < 2:
            raise RedistillError(f"{train.where} has one class, {train.classes[0]}. A teacher needs at least two.")
        known = known_of(Network(model=name, weights=init))[0] if init else None
        preprocessing = choose_preprocessing(self.recipe, self.inputs.data, name, known)
        return Card(model=name, classes=Classes(names=tuple(train.classes)), preprocessing=preprocessing)

    @property
    def _epochs(self) -> int:
        """`auto` aims at 200,000 views from scratch, and 5,000 for fine-tuning."""
        settings = self.recipe.squeeze
        views, least, most = (5_000, 3, 30) if settings.init else (200_000, 10, 100)
        return (
            int(np.clip(views // len(self.inputs.data.train), least, most))
            if settings.epochs == "auto"
            else settings.epochs
        )

    def _model(self) -> nn.Module:
        card, init = self.card, self.recipe.squeeze.init
        size, channels = card.preprocessing.image_size, card.preprocessing.channels
        model = build_model(card.model, len(card.classes.names), channels, size)
        if init:
            head = weights.head_tensors(card.model, channels, size)
            weights.load_state(card.model, model, weights.fetch_state(card.model, init, size), init, fresh=head)
        return model

    def _planner(self) -> RandomPlanner:
        size = self.card.preprocessing.image_size
        return RandomPlanner(len(self.inputs.data.train), self.recipe.squeeze, size, self.recipe.seed, self.name)

    def prepare(self) -> Needs:
        card, train, plans, model = self.card, self.inputs.data.train, self._planner(), self._model()
        preprocessing, classes = card.preprocessing, len(card.classes.names)
        flops = try_model(card.model, model, classes, preprocessing.channels, preprocessing.image_size)
        self._val = self.inputs.validation_images(card.classes, tuple(range(classes)))
        self.inputs.teachers.expect(self.output.spec, card)
        return Needs(
            work=f"train {card.model} for {self._epochs} epochs on {len(train):,} images of {classes} classes, at "
            f"{preprocessing.image_size} px, with mean {list(preprocessing.mean)} and std {list(preprocessing.std)}",
            files=[MODEL],
            disk_bytes=7 * sum(tensor.nbytes for tensor in model.parameters()),  # With two checkpoints, for a moment.
            cache_bytes=decoded_bytes(train, preprocessing.channels),
            flops=3 * flops * plans.views * self._epochs,
            steps=plans.batches * self._epochs,
        )

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        recipe, settings, card, plans = self.recipe, self.recipe.squeeze, self.card, self._planner()
        preprocessing, train, capacity = card.preprocessing, self.inputs.data.train, self.inputs.cache_bytes
        cache = ImageCache(train, preprocessing.channels, capacity)
        views = Views(cache, train.targets, plans, preprocessing, runtime.device, runtime.ranks.part)
        spare = capacity - cache.bytes
        runtime.seed_torch(recipe.seed)
        loss = partial(hard_loss, smoothing=settings.label_smoothing)
        learner = Learner(self._model(), preprocessing.channels, settings, loss, plans.rows, runtime)
        course = Course(
            self.name,
            settings,
            recipe.seed,
            self._epochs,
            plans.batches,
            lambda steps: stream(views, (BatchKey(*divmod(step, plans.batches)) for step in steps), runtime),
            preprocessing,
            Validation(self._val, preprocessing, recipe.data.val_crop, spare, runtime) if self._val else None,
        )
        scores = fit(learner, course, self.output.checkpoint(), runtime, monitor)
        if runtime.ranks.first:
            data = pack_tensors(weights.plain_state(learner.result), card.model_dump(mode="json"))
            details = TeacherDetails(card=card, **scores._asdict())
            self.output.finish({MODEL: self.output.write(MODEL, data)}, details.model_dump(mode="json"))
        if scores.top1 is not None:
            warn_if_near_chance(scores.top1, len(card.classes.names))
            say(f"teacher: top-1 {scores.top1:.2f} % on {scores.val_images:,} validation images")
