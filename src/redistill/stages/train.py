"""Train: a student learns from exactly the batches that the teacher labelled."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial

import safetensors.torch
from torch import nn

from redistill.batches.planner import rows_of
from redistill.batches.stored import labelled_images, stored_views
from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.labels.store import LabelStore, Layout
from redistill.models.card import Card, Classes
from redistill.models.frozen import Labeller
from redistill.models.registry import build_model, input_channels, try_model
from redistill.models.weights import plain_state
from redistill.recipe.schema import Augmentation
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.runtime.randomness import random_state
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.stages.stage import Needs, Stage
from redistill.stages.teacher_check import check_teacher
from redistill.stages.teachers import MODEL, choose_preprocessing
from redistill.store.files import digest_of_json, pack_tensors
from redistill.store.manifest import MANIFEST, Spec
from redistill.store.report import REPORT, Report
from redistill.training.learner import Learner
from redistill.training.loop import Course, fit, validate
from redistill.training.losses import student_loss
from redistill.training.validation import Scores, Validation, centre_share


def replay_keys(steps: range, epochs: int, batches: int, seed: int) -> Iterator[BatchKey]:
    """The stored batches in order. Each further time round them has its own order."""
    order_of, order = 0, None
    for step in steps:
        lap, number = divmod(step, epochs * batches)
        if lap != order_of:
            order_of, order = lap, random_state(seed, "reuse", lap).permutation(epochs * batches)
        yield BatchKey(*divmod(number if order is None else int(order[number]), batches))


class Train(Stage):
    name = "train"

    @cached_property
    def _store(self) -> LabelStore:
        return LabelStore(self.recipe.folder("relabel"))

    @cached_property
    def _card(self) -> Card:
        """Hard labels need only classes and preprocessing, which a label store or the images can give too."""
        if self.recipe.train.labels == "online" or self.inputs.teachers.available:
            return self.inputs.teachers.card
        if (self.recipe.folder("relabel") / MANIFEST).exists():
            return self._store.layout.card
        images = self.inputs.listed_images
        data = Split(self.recipe.data.model_copy(update={"train": images.root, "holdout": 0}), self.recipe.seed)
        preprocessing = choose_preprocessing(self.recipe, data, self.recipe.train.model, None)
        return Card(model="none", classes=Classes(names=tuple(images.classes)), preprocessing=preprocessing)

    @cached_property
    def layout(self) -> Layout:
        if self.recipe.train.labels != "stored":
            return self.inputs.layout(self._card)
        return self.inputs.expected_labels[1] if self.inputs.expected_labels else self._store.layout

    @property
    def epochs(self) -> int:
        stored = self.recipe.train.labels == "stored"
        return self.recipe.train.epochs or (self.layout.epochs if stored else self.recipe.relabel.epochs)

    @property
    def seed(self) -> int:
        return self.recipe.seed if self.recipe.train.seed is None else self.recipe.train.seed

    def spec(self) -> Spec:
        recipe, inputs = self.recipe, self.inputs
        settings = recipe.settings("train", "seed", without=("train.val_every",)) | {"train.epochs": self.epochs}
        if recipe.train.labels == "stored":
            labels = inputs.expected_labels[0] if inputs.expected_labels else self._store.manifest.spec
            used = {"labels": f"{labels.lineage}, {min(self.epochs, self.layout.epochs)} epochs"}
            return Spec(kind="student", settings=settings, inputs=used)
        keys = [*Augmentation.model_fields, "all_logits", "teacher_mode", "teacher_group"]
        settings |= recipe.settings(*(f"relabel.{key}" for key in keys), "data.skip_unreadable")
        teacher = (
            inputs.teachers.identity if recipe.train.labels == "online" else digest_of_json(self._card.model_dump())
        )
        return Spec(kind="student", settings=settings, inputs={"teacher": teacher, "images": inputs.images_identity})

    @cached_property
    def _leaks(self) -> bool:
        """Whether the student trains on the very folder that validation would be held out of."""
        train = self.recipe.data.train
        return (
            self.inputs.data.holds_out
            and train is not None
            and train.resolve() == self.recipe.folder("recover").resolve()
        )

    def _validation_identity(self) -> str:
        return "none" if self._leaks else f"{self.inputs.data.val_identity()}, crop {self.recipe.data.val_crop}"

    def is_done(self, thorough: bool) -> bool:
        """With other validation images, a finished student is only validated again."""
        manifest = self.output.manifest()
        if self.recipe.train.labels == "stored" and not self.inputs.expected_labels:
            images, store = self.inputs.listed_images, self._store
            images.as_labelled(store.catalog(), store.layout.skipped, store.folder, deep=images.is_small)
        return bool(
            manifest and self.output.is_finished() and manifest.details.get("validation") == self._validation_identity()
        )

    def _model(self) -> tuple[nn.Module, int]:
        name, preprocessing = self.recipe.train.model, self.layout.card.preprocessing
        channels = input_channels(name, preprocessing.channels)
        return build_model(name, len(self.layout.columns), channels, preprocessing.image_size), channels

    def _validation_images(self) -> Source | None:
        layout = self.layout
        chosen = layout.chosen_classes or self.recipe.recover.classes is not None
        source = None if self._leaks else self.inputs.validation_images(layout.card.classes, layout.columns, chosen)
        if source is None:
            self.inputs.warn_once("there are no validation images, so the student gets no score. Set data.val.")
        return source

    def prepare(self) -> Needs:
        settings, layout = self.recipe.train, self.layout
        if settings.labels == "stored" and self.epochs > layout.epochs and not settings.reuse_epochs:
            raise RedistillError(
                f"train.epochs is {self.epochs}, but the labels have {layout.epochs} epochs. "
                "Raise relabel.epochs, or set train.reuse_epochs=true."
            )
        self._val = self._validation_images()
        model, channels = self._model()
        flops = 3 * try_model(
            settings.model, model, len(layout.columns), channels, layout.card.preprocessing.image_size
        )
        flops += sum(self.inputs.teachers.try_out()[1]) if settings.labels == "online" else 0
        return Needs(
            work=f"train {settings.model} for {self.epochs} epochs "
            f"({layout.views * self.epochs:,} views) on {settings.labels} labels",
            files=[MODEL, REPORT],
            disk_bytes=7 * sum(tensor.nbytes for tensor in model.parameters()),  # With two checkpoints, for a moment.
            cache_bytes=self.inputs.image_cache_bytes(layout.card),
            flops=flops * layout.views * self.epochs,
            steps=layout.batches * self.epochs,
        )

    def _views(self, runtime: Runtime) -> tuple[Views, Labeller | None]:
        labels, ranks = self.recipe.train.labels, runtime.ranks
        if labels == "stored":
            images = labelled_images(self._store, self.recipe.folder("recover"))
            return stored_views(self._store, images, self.inputs.cache_bytes, runtime.device, ranks.part), None
        if labels == "hard":
            return self.inputs.planned_views(self.layout, runtime.device, ranks.part), None
        check_teacher(self.inputs, runtime)
        # A train-mode teacher's labels depend on the other rows, so each rank shows it the whole batch.
        part = (0, 1) if self.layout.teacher_mode == "train" else ranks.part
        return self.inputs.planned_views(self.layout, runtime.device, part), self.inputs.labeller(
            self.layout, runtime, part[1]
        )

    def _batches(
        self, steps: range, views: Views, teacher: Labeller | None, runtime: Runtime
    ) -> Generator[Batch, None, None]:
        stored = self.layout.epochs if self.recipe.train.labels == "stored" else self.epochs
        with closing(stream(views, replay_keys(steps, stored, self.layout.batches, self.seed), runtime)) as batches:
            for batch in batches:
                if teacher is not None:
                    batch = replace(batch, logits=teacher(batch.images, batch.plan.teacher_group))
                yield (
                    batch
                    if views.fetch.part == runtime.ranks.part
                    else batch.rows(rows_of(len(batch), runtime.ranks.part) or range(1))
                )

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        settings, layout, preprocessing = self.recipe.train, self.layout, self.layout.card.preprocessing
        views, teacher = self._views(runtime)
        spare = self.inputs.cache_bytes - views.fetch.cache.bytes
        validation = (
            Validation(self._val, preprocessing, self.recipe.data.val_crop, spare, runtime) if self._val else None
        )
        runtime.seed_torch(self.seed, 1)
        learner = Learner(*self._model(), settings, student_loss(settings), layout.batch_size, runtime)
        if (trained := self.output.manifest()) is not None:
            learner.result.load_state_dict(safetensors.torch.load(trained.read_file(self.folder, MODEL)))
            scores = validate(learner, validation, runtime)
        else:
            batches = partial(self._batches, views=views, teacher=teacher, runtime=runtime)
            course = Course(
                self.name, settings, self.seed, self.epochs, layout.batches, batches, preprocessing, validation
            )
            scores = fit(learner, course, self.output.checkpoint(), runtime, monitor)
        if runtime.ranks.first:
            self._save(learner, scores)

    def _save(self, learner: Learner, scores: Scores) -> None:
        settings, layout, preprocessing = self.recipe.train, self.layout, self.layout.card.preprocessing
        repeats = learner.channels // preprocessing.channels
        preprocessing = preprocessing.model_copy(
            update={"mean": preprocessing.mean * repeats, "std": preprocessing.std * repeats}
        )
        card = Card(model=settings.model, classes=Classes(names=tuple(layout.class_names)), preprocessing=preprocessing)
        report = Report(
            **scores._asdict(),
            **preprocessing.model_dump(),
            model=settings.model,
            classes=layout.class_names,
            val_crop=centre_share(self.recipe.data.val_crop, preprocessing.image_size),
            labels=settings.labels,
            epochs=self.epochs,
            views=self.epochs * layout.views,
        )
        files = {
            MODEL: self.output.write(MODEL, pack_tensors(plain_state(learner.result), card.model_dump(mode="json"))),
            REPORT: self.output.write(REPORT, (report.model_dump_json(indent=1) + "\n").encode()),
        }
        self.output.finish(files, {"validation": self._validation_identity()})
