"""How a student's batches are streamed, whatever their labels: replayed from a store, or drawn afresh."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from typing import Any

import torch

from redistill.batches.render import render_floats
from redistill.batches.views import Batch, Views
from redistill.fetcher import BatchKey
from redistill.jobs.batching import in_columns, layout_for, planned_views
from redistill.jobs.images import ImagesInfo
from redistill.jobs.job import Products
from redistill.jobs.originals import ORIGINAL, Original, whitening_of
from redistill.jobs.origins import Origin
from redistill.labels.image_labels import ImageLabels
from redistill.labels.plan import Plan
from redistill.labels.store import Layout
from redistill.models.info import ModelInfo
from redistill.models.whitening import Whitening
from redistill.recipe.schema import Augmentation, Network, Recipe
from redistill.runtime.context import Runtime, random_state
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source
from redistill.training.changing import changed_batches
from redistill.training.learner import Batches


def replay_keys(steps: range, epochs: int, batches: int, seed: int) -> Iterator[BatchKey]:
    """The stored batches in order. When they are reused, each further pass is shuffled."""
    order_of, order = 0, None
    for step in steps:
        lap, number = divmod(step, epochs * batches)
        if lap != order_of:
            order_of, order = lap, random_state(seed, "reuse", lap).permutation(epochs * batches)
        yield BatchKey(*divmod(number if order is None else int(order[number]), batches))


class LabelSource(ABC):
    layout: Layout
    original: Original | None = None
    whitens = False
    """Whether its batches come whitened already. Views that a teacher labels are whitened afterwards."""
    made_labels: ImageLabels | None = None
    """After `open`: the labels that the teacher gave to images with none of their own."""

    def __init__(self, recipe: Recipe, inputs: Products) -> None:
        self._recipe = recipe
        self._inputs = inputs

    @property
    def _images(self) -> ImagesInfo:
        return self._inputs.require_images(self._recipe)

    @property
    def epochs(self) -> int:
        """The student's epochs."""
        return self._recipe.train.epochs or self.layout.epochs

    @abstractmethod
    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings and inputs that it adds to the student's spec."""

    @abstractmethod
    def open(self, runtime: Runtime) -> tuple[Batches, Views]:
        """The labelled batches of any steps, and the views that they are drawn from."""

    @property
    def distinct_epochs(self) -> int:
        """The epochs whose views are no repeats of earlier ones."""
        return self.epochs

    @cached_property
    def whitening(self) -> Whitening | None:
        """The whitening of the student's inputs, if it has one."""
        recipe, preprocessing = self._recipe, self.layout.model_info.preprocessing
        if self.original:
            return self.original.whitening(preprocessing)
        if recipe.data.whiten != "none" and self._images.keeps_values:
            return Original.read(self._images.folder / ORIGINAL).whitening(preprocessing)
        return whitening_of(recipe, self._inputs.split, preprocessing, torch.device("cpu"))

    def check(self) -> float:
        """Refuse what cannot work. Returns the FLOPs that labelling one view takes during training."""
        return 0.0

    def downloads(self) -> list[Network]:
        return []

    def origins(self) -> list[Origin]:
        """The real images behind the images and the labels, as far as they are known."""
        teacher = self._inputs.teacher
        return [*self._images.origins(), *(teacher.origins() if teacher else [])]

    def given_images(self) -> list[Source]:
        return self._images.given()


class FreshViews(LabelSource):
    """Views that are drawn as relabel would draw them, with no store."""

    @property
    def _model_info(self) -> ModelInfo:
        return self._inputs.require_teacher(self._recipe).model_info

    def _teacher_identity(self) -> str:
        return self._inputs.require_teacher(self._recipe).identity

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return layout_for(self._recipe, self._model_info, self._images)

    @property
    def epochs(self) -> int:
        return self._recipe.train.epochs or self._recipe.relabel.epochs  # The layout would open the images.

    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        recipe = self._recipe
        keys = [*Augmentation.model_fields, "all_logits", "teacher_mode", "teacher_group"]
        settings = recipe.settings(*(f"relabel.{key}" for key in keys), "data.skip_unreadable")
        if recipe.seed_of("relabel") != recipe.seed:
            settings["relabel.seed"] = recipe.relabel.seed
        return settings, {"teacher": self._teacher_identity(), "images": self._images.identity}

    def _views(self, runtime: Runtime, part: tuple[int, int]) -> Views:
        return planned_views(self._recipe, self.layout, self._images, runtime.device, part)

    def _source(self) -> FolderSource:
        return in_columns(self._images.open(), self.layout.model_info.classes, self.layout.columns)

    def _augmented(self, views: Views, steps: range, runtime: Runtime) -> Generator[Batch, None, None]:
        train, seed = self._recipe.train, self._recipe.seed_of("train")
        keys = replay_keys(steps, self.epochs, self.layout.batches, seed)
        render = self._renderer_of_values(runtime.device)
        whiten = self.whitening.to(runtime.device) if self.whitening and self.whitens and not render else None
        augmentation = train.augmentation, train.options, bool(self._recipe.data.mirror)
        return changed_batches(views, keys, steps, runtime, whiten, augmentation, seed, render)

    def _renderer_of_values(self, device: torch.device) -> Callable[[Plan, int], torch.Tensor] | None:
        """Draws views of the set's own values, which the image files clip and round."""
        preprocessing = self.layout.model_info.preprocessing
        if self.original is None or (values := self.original.values_of(self._source(), self._images.folder)) is None:
            return None
        on_device = values.to(device).expand(-1, preprocessing.channels, -1, -1)
        mean, std = (0.0, 1.0) if self.original.is_whitened else preprocessing.tensors(device)
        return lambda plan, count: (render_floats(on_device, plan, count, preprocessing.image_size) - mean) / std
