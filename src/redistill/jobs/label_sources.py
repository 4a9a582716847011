"""Where a student's labels come from: relabel's store, the teacher as it goes, or the images' own labels or classes."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from redistill.batches.cache import capacity_bytes
from redistill.batches.planner import share_of
from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views, labelled_images
from redistill.errors import RedistillError
from redistill.jobs.batching import cropped_tiles, labeller_for
from redistill.jobs.images import PlannedImages
from redistill.jobs.job import Products
from redistill.jobs.networks import choose_preprocessing, initial_weights
from redistill.jobs.originals import ORIGINAL, Original, imported_file
from redistill.jobs.student_batches import FreshViews, LabelSource, replay_keys
from redistill.jobs.teacher_labels import VIEWS, teacher_labels
from redistill.jobs.teachers import TeacherInfo
from redistill.labels.image_labels import read_image_labels
from redistill.labels.store import LabelStore
from redistill.models.info import ModelInfo
from redistill.recipe.schema import Network, Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.context import Runtime, to_device
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.store.files import digest_of_file, digest_of_json
from redistill.training.learner import Batches


class StoredLabels(LabelSource):
    def __init__(self, recipe: Recipe, inputs: Products) -> None:
        super().__init__(recipe, inputs)
        self._labels = inputs.require_labels(recipe)
        self.layout = self._labels.layout

    @property
    def distinct_epochs(self) -> int:
        return min(self.epochs, self.layout.epochs)

    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {}, {"labels": f"{self._labels.spec.lineage}, {self.distinct_epochs} epochs"}

    def check(self) -> float:
        if (augmentation := self._recipe.train.augmentation) != "none":
            raise RedistillError(
                f"train.augmentation is {augmentation}, but stored labels belong to the views as the teacher saw them. "
                "Set train.labels to online, image or hard."
            )
        if self.epochs > self.layout.epochs and not self._recipe.train.reuse_epochs:
            raise RedistillError(
                f"train.epochs is {self.epochs}, but the labels have {self.layout.epochs} epochs. "
                "Raise relabel.epochs, or set train.reuse_epochs=true."
            )
        return 0.0

    def given_images(self) -> list[Source]:
        return self._images.given(without=self.layout.skipped)

    def open(self, runtime: Runtime) -> tuple[Batches, Views]:
        store = LabelStore(self._recipe.folder("relabel"))
        images = labelled_images(store, self._recipe.folder("recover"))
        capacity = capacity_bytes(self._recipe.data.cache_mb)
        views = Views(images, store, store.preprocessing, runtime.device, capacity, runtime.ranks.part)
        order = self.layout.epochs, self.layout.batches, self._recipe.seed_of("train")
        return (lambda steps: stream(views, replay_keys(steps, *order), runtime)), views


class OnlineLabels(FreshViews):
    def check(self) -> float:
        return sum(self._inputs.require_teacher(self._recipe).try_out()[1])

    def downloads(self) -> list[Network]:
        return self._inputs.require_teacher(self._recipe).downloads()

    def open(self, runtime: Runtime) -> tuple[Batches, Views]:
        recipe, mine = self._recipe, runtime.ranks.part
        # A train-mode teacher's labels depend on the other rows, so each rank shows it the whole batch.
        shown = (0, 1) if self.layout.teacher_mode == "train" else mine
        views = self._views(runtime, shown)
        teacher = labeller_for(recipe, self.layout, self._inputs.require_teacher(recipe), runtime, ranks=shown[1])

        def batches(steps: range) -> Generator[Batch, None, None]:
            with closing(self._augmented(views, steps, runtime)) as unlabelled:
                for batch in unlabelled:
                    batch = replace(batch, logits=teacher(batch.images, batch.plan.teacher_group))
                    yield batch if shown == mine else batch.sliced(share_of(len(batch), mine) or range(1))

        return batches, views


class HardLabels(FreshViews):
    whitens = True

    @cached_property
    def _model_info(self) -> ModelInfo:
        """Only classes and preprocessing are needed, which a label store or the images can give too."""
        recipe, inputs = self._recipe, self._inputs
        if inputs.teacher:
            return inputs.teacher.model_info
        if inputs.labels:
            return inputs.labels.layout.model_info
        images = self._images
        if images.model_info:
            return images.model_info.model_copy(update={"classes": images.classes})
        data = recipe.data.model_copy(update={"train": images.folder, "holdout": 0})
        preprocessing = choose_preprocessing(data, Split(data, recipe.seed), recipe.train.model, None)
        return ModelInfo(model="none", classes=images.classes, preprocessing=preprocessing)

    def _teacher_identity(self) -> str:
        return digest_of_json(self._model_info.model_dump(exclude={"classes": {"synonyms"}}))

    @cached_property
    def _imported(self) -> Original | None:
        file = imported_file(self._recipe, self._images)
        return Original.read(file) if file else None

    @property
    def _has_own_values(self) -> bool:
        return self._recipe.train.original == "auto" and self._images.keeps_values

    @cached_property
    def original(self) -> Original | None:  # type: ignore[override]
        return Original.read(self._recipe.folder("recover") / ORIGINAL) if self._has_own_values else self._imported

    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        settings, identities = super().identity()
        if self._has_own_values:
            identities["unclamped values"] = identities["images"]
        elif self._imported:
            identities["imported values"] = digest_of_file(self._imported.path)
        return settings, identities

    def check(self) -> float:
        if original := self._imported:
            settings, images = self._recipe.train, self._images
            preprocessing = self.layout.model_info.preprocessing
            resizes = {settings.image_size, settings.first_image_size} - {None, preprocessing.image_size}
            original.require_fit(preprocessing, not resizes and not initial_weights(settings))
            if not isinstance(images, PlannedImages):
                original.values_of(self._source(), images.folder)
        return 0.0

    def open(self, runtime: Runtime) -> tuple[Batches, Views]:
        views = self._views(runtime, runtime.ranks.part)
        return partial(self._augmented, views, runtime=runtime), views


class OwnLabels(HardLabels):
    """One soft label for each image or tile, which a view mixes as it does pixels.

    They are in the file beside the images. For images that have none, the teacher makes them before the first step.
    """

    @cached_property
    def _asks_teacher(self) -> bool:
        is_there = not isinstance(self._images, PlannedImages) and (self._images.folder / IMAGE_LABELS).is_file()
        return not self._images.made_with_labels and not is_there

    @property
    def _teacher(self) -> TeacherInfo:
        if self._inputs.teacher is None:
            raise RedistillError(
                f"train.labels is image, but the images in {self._recipe.folder('recover')} have no labels of their "
                "own, and there is no teacher to make them. Run `redistill squeeze` first, or set train.labels=hard."
            )
        return self._inputs.teacher

    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        settings, identities = super().identity()
        if self._asks_teacher:
            identities["labels of the images"] = self._teacher.identity
        elif not self._images.made_with_labels:
            identities["labels of the images"] = digest_of_file(self._images.folder / IMAGE_LABELS)
        return settings, identities

    def check(self) -> float:
        super().check()
        if self._asks_teacher:
            tiles = cropped_tiles(self._recipe, self._images) ** 2
            return sum(self._teacher.try_out()[1]) * VIEWS * tiles / self.epochs
        if not isinstance(self._images, PlannedImages):
            self._logits()
        return 0.0

    def downloads(self) -> list[Network]:
        return self._teacher.downloads() if self._asks_teacher else []

    def _logits(self) -> torch.Tensor:
        """float32 [images, tiles, classes], in the order of the views' images and of the student's classes."""
        folder = self._images.folder
        if (labels := self.made_labels or read_image_labels(folder)) is None:
            raise RedistillError(
                f"train.labels is image, but the images in {folder} have no labels of their own. Those come from a "
                "teacher, from `redistill import`, or from a recover.loss that learns them. Set train.labels=hard."
            )
        logits = labels.table(self._source(), self.layout.model_info.classes, self.layout.columns)
        return logits.mean(1, keepdim=True) if self._recipe.relabel.shuffle_tiles > 1 else logits

    def open(self, runtime: Runtime) -> tuple[Batches, Views]:
        views, temperature = self._views(runtime, runtime.ranks.part), self._recipe.train.temperature
        if self._asks_teacher:
            across, mirror = cropped_tiles(self._recipe, self._images), bool(self._recipe.data.mirror)
            classes = dict(zip(self.layout.columns, self.layout.class_names, strict=True))
            self.made_labels = teacher_labels(self._source(), across, self._teacher, classes, mirror, runtime)
        logs = (self._logits() / temperature).log_softmax(2)
        across = math.isqrt(logs.shape[1])

        def batches(steps: range) -> Generator[Batch, None, None]:
            with closing(self._augmented(views, steps, runtime)) as unlabelled:
                for batch in unlabelled:
                    plan = batch.plan
                    shares = _shares_of_tiles(plan.boxes, views.fetch.cache.shapes(plan.indices), across)
                    mixed = (logs[plan.indices] + shares.log()[:, :, None]).logsumexp(1)
                    if plan.partners is not None:
                        own, partner = torch.tensor([batch.own_share, 1 - batch.own_share]).log()
                        mixed = torch.logaddexp(mixed + own, mixed[plan.partners] + partner)
                    logits = temperature * (mixed - mixed.mean(1, keepdim=True))[: len(batch)]
                    yield replace(batch, logits=to_device(logits, runtime.device))

        return batches, views


def _shares_of_tiles(boxes: np.ndarray, shapes: np.ndarray, across: int) -> torch.Tensor:
    """float32 [views, across²]: how much of each box lies in each tile of its image."""
    edges = shapes[:, :, None] * np.arange(across + 1) // across  # view, axis, edge
    first, last = boxes[:, :2, None], (boxes[:, :2] + boxes[:, 2:])[:, :, None]
    lengths = np.diff(edges.clip(first, last))
    areas = (lengths[:, 0, :, None] * lengths[:, 1, None, :]).reshape(len(boxes), -1) + 1e-30
    return torch.from_numpy(areas / areas.sum(1, keepdims=True)).float()


LABEL_SOURCES: dict[str, type[LabelSource]] = {
    "stored": StoredLabels,
    "online": OnlineLabels,
    "image": OwnLabels,
    "hard": HardLabels,
}
