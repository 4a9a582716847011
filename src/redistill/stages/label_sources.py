"""Where a student's labels come from: relabel's store, the teacher as it goes, or the images' own classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from redistill.batches.cache import capacity_bytes
from redistill.batches.planner import rows_of
from redistill.batches.stored import labelled_images, stored_views
from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.labels.store import LabelStore, Layout
from redistill.models.card import Card, Classes
from redistill.recipe.schema import Augmentation, Network, Recipe
from redistill.runtime.context import Runtime
from redistill.runtime.randomness import random_state
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.stages.batching import labeller_for, layout_for, planned_views
from redistill.stages.origins import Origin
from redistill.stages.preprocessing import choose_preprocessing
from redistill.stages.products import Products
from redistill.stages.scoring import check_teacher
from redistill.store.files import digest_of_json


@dataclass(frozen=True)
class OpenLabels:
    batches: Callable[[range], Generator[Batch, None, None]]
    """Gives this rank's rows of the batches of the given steps."""
    cached_bytes: int


def replay_keys(steps: range, epochs: int, batches: int, seed: int) -> Iterator[BatchKey]:
    """The stored batches in order. Each further time round them has its own order."""
    order_of, order = 0, None
    for step in steps:
        lap, number = divmod(step, epochs * batches)
        if lap != order_of:
            order_of, order = lap, random_state(seed, "reuse", lap).permutation(epochs * batches)
        yield BatchKey(*divmod(number if order is None else int(order[number]), batches))


class LabelSource(ABC):
    layout: Layout

    def __init__(self, recipe: Recipe, before: Products) -> None:
        self._recipe = recipe
        self._before = before

    @property
    @abstractmethod
    def epochs(self) -> int:
        """The student's."""

    @abstractmethod
    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings and inputs that it adds to the student's spec."""

    @abstractmethod
    def open(self, runtime: Runtime) -> OpenLabels: ...

    @property
    def distinct_epochs(self) -> int:
        """Those whose views have not come before."""
        return self.epochs

    def check(self) -> float:
        """Refuse what cannot work. Returns the FLOPs that labelling one view takes during training."""
        return 0.0

    def downloads(self) -> list[Network]:
        return []

    def origins(self) -> list[Origin]:
        """The real images behind the images and the labels, as far as they are known."""
        teacher = self._before.teacher
        return [*self._before.require_images(self._recipe).origins(), *(teacher.origins() if teacher else [])]

    def given_images(self) -> list[Source]:
        return self._before.require_images(self._recipe).given()

    def _stream(self, views: Views, steps: range, epochs: int, runtime: Runtime) -> Generator[Batch, None, None]:
        return stream(views, replay_keys(steps, epochs, self.layout.batches, self._recipe.seed_of("train")), runtime)


class StoredLabels(LabelSource):
    def __init__(self, recipe: Recipe, before: Products) -> None:
        super().__init__(recipe, before)
        self._labels = before.require_labels(recipe)
        self.layout = self._labels.layout

    @property
    def epochs(self) -> int:
        return self._recipe.train.epochs or self.layout.epochs

    @property
    def distinct_epochs(self) -> int:
        return min(self.epochs, self.layout.epochs)

    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {}, {"labels": f"{self._labels.spec.lineage}, {self.distinct_epochs} epochs"}

    def check(self) -> float:
        if self.epochs > self.layout.epochs and not self._recipe.train.reuse_epochs:
            raise RedistillError(
                f"train.epochs is {self.epochs}, but the labels have {self.layout.epochs} epochs. "
                "Raise relabel.epochs, or set train.reuse_epochs=true."
            )
        return 0.0

    def given_images(self) -> list[Source]:
        return self._before.require_images(self._recipe).given(without=self.layout.skipped)

    def open(self, runtime: Runtime) -> OpenLabels:
        store = LabelStore(self._recipe.folder("relabel"))
        images = labelled_images(store, self._recipe.folder("recover"))
        capacity = capacity_bytes(self._recipe.data.cache_mb)
        views = stored_views(store, images, capacity, runtime.device, runtime.ranks.part)
        return OpenLabels(
            lambda steps: self._stream(views, steps, self.layout.epochs, runtime), views.fetch.cache.bytes
        )


class _FreshViews(LabelSource):
    """Views that are drawn as relabel would draw them, with no store."""

    @property
    @abstractmethod
    def _card(self) -> Card: ...

    @abstractmethod
    def _teacher_identity(self) -> str: ...

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return layout_for(self._recipe, self._card, self._before.require_images(self._recipe))

    @property
    def epochs(self) -> int:
        return self._recipe.train.epochs or self._recipe.relabel.epochs

    def identity(self) -> tuple[dict[str, Any], dict[str, str]]:
        recipe = self._recipe
        keys = [*Augmentation.model_fields, "all_logits", "teacher_mode", "teacher_group"]
        settings = recipe.settings(*(f"relabel.{key}" for key in keys), "data.skip_unreadable")
        if recipe.seed_of("relabel") != recipe.seed:
            settings["relabel.seed"] = recipe.relabel.seed
        return settings, {"teacher": self._teacher_identity(), "images": self._before.require_images(recipe).identity}

    def _views(self, runtime: Runtime, part: tuple[int, int]) -> Views:
        return planned_views(self._recipe, self.layout, self._before.require_images(self._recipe), runtime.device, part)


class OnlineLabels(_FreshViews):
    @property
    def _card(self) -> Card:
        return self._before.require_teacher(self._recipe).card

    def _teacher_identity(self) -> str:
        return self._before.require_teacher(self._recipe).identity

    def check(self) -> float:
        return sum(self._before.require_teacher(self._recipe).try_out()[1])

    def downloads(self) -> list[Network]:
        return self._before.require_teacher(self._recipe).downloads()

    def open(self, runtime: Runtime) -> OpenLabels:
        recipe, mine = self._recipe, runtime.ranks.part
        check_teacher(recipe, self._before, runtime)
        # A train-mode teacher's labels depend on the other rows, so each rank shows it the whole batch.
        shown = (0, 1) if self.layout.teacher_mode == "train" else mine
        views = self._views(runtime, shown)
        teacher = labeller_for(recipe, self.layout, self._before.require_teacher(recipe), runtime, ranks=shown[1])

        def batches(steps: range) -> Generator[Batch, None, None]:
            with closing(self._stream(views, steps, self.epochs, runtime)) as unlabelled:
                for batch in unlabelled:
                    batch = replace(batch, logits=teacher(batch.images, batch.plan.teacher_group))
                    yield batch if shown == mine else batch.rows(rows_of(len(batch), mine) or range(1))

        return OpenLabels(batches, views.fetch.cache.bytes)


class HardLabels(_FreshViews):
    @cached_property
    def _card(self) -> Card:
        """Only classes and preprocessing are needed, which a label store or the images can give too."""
        recipe, before = self._recipe, self._before
        if before.teacher:
            return before.teacher.card
        if before.labels:
            return before.labels.layout.card
        data = recipe.data.model_copy(update={"train": before.require_images(recipe).folder, "holdout": 0})
        images = Split(data, recipe.seed)
        preprocessing = choose_preprocessing(data, images, recipe.train.model, None)
        classes = Classes(names=tuple(images.require_train("training").classes))
        return Card(model="none", classes=classes, preprocessing=preprocessing)

    def _teacher_identity(self) -> str:
        return digest_of_json(self._card.model_dump())

    def open(self, runtime: Runtime) -> OpenLabels:
        views = self._views(runtime, runtime.ranks.part)
        return OpenLabels(lambda steps: self._stream(views, steps, self.epochs, runtime), views.fetch.cache.bytes)


LABEL_SOURCES: dict[str, type[LabelSource]] = {"stored": StoredLabels, "online": OnlineLabels, "hard": HardLabels}
