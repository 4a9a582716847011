"""What stages read: real data, the teacher, the images and the labels. Each is opened when first needed.

Before a run starts, a stage that will run says what to `expect` of it, so that the later stages can be checked too.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from redistill.batches import planner
from redistill.batches.cache import ImageCache, capacity_bytes, decoded_bytes
from redistill.batches.views import Views
from redistill.errors import RedistillError, listed
from redistill.labels.store import Layout
from redistill.models.card import Card, Classes
from redistill.models.frozen import Labeller
from redistill.recipe.schema import Recipe
from redistill.runtime.console import warn
from redistill.runtime.context import Runtime
from redistill.sources.folder import FolderSource
from redistill.sources.listing import has_images
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.stages.teachers import Teachers
from redistill.store.manifest import MANIFEST, Spec, read_manifest
from redistill.store.output import is_claimed


class ExpectedImages(NamedTuple):
    spec: Spec
    classes: list[int]
    total: int


class Inputs:
    def __init__(self, recipe: Recipe, earlier: "Inputs | None" = None) -> None:
        """The real data, and what the user has been told, carry over from an `earlier` stage of the same command."""
        self.recipe = recipe
        self.data: Split = earlier.data if earlier else Split(recipe.data, recipe.seed)
        self._told: set[str] = earlier._told if earlier else set()
        self.teachers = Teachers(recipe, self.data)
        self.expected_images: ExpectedImages | None = None
        self.expected_labels: tuple[Spec, Layout] | None = None
        self.cache_bytes = capacity_bytes(recipe.data.cache_mb)

    @property
    def images_are_given(self) -> bool:
        """Whether `recover.dir` is an image folder of the user's, which is only read."""
        folder = self.recipe.folder("recover")
        return not is_claimed(folder) and read_manifest(folder / MANIFEST) is None and has_images(folder)

    @cached_property
    def listed_images(self) -> FolderSource:
        folder = self.recipe.folder("recover")
        if is_claimed(folder) or (not self.recipe.recover.dir and not has_images(folder)) or not folder.exists():
            raise RedistillError(
                f"{folder} holds no finished images. Run `redistill recover` first, "
                "or set recover.dir to an image folder."
            )
        return FolderSource(folder)

    @cached_property
    def images(self) -> FolderSource:
        return self.listed_images.readable(self.recipe.data.skip_unreadable)

    @cached_property
    def images_identity(self) -> str:
        """Recover's identity while its folder is as it left it; otherwise the folder's contents."""
        if self.expected_images:
            return self.expected_images.spec.identity
        images = self.listed_images
        manifest = read_manifest(images.root / MANIFEST)
        as_left = manifest and manifest.spec.extent and set(images.names) == set(manifest.files)
        if manifest and as_left and not manifest.problems(images.root, deep=images.is_small):
            return manifest.spec.identity
        return images.fingerprint()

    def image_cache_bytes(self, card: Card) -> int:
        preprocessing = card.preprocessing
        if self.expected_images:
            return self.expected_images.total * preprocessing.channels * preprocessing.image_size**2
        return decoded_bytes(self.listed_images, preprocessing.channels)

    def planner(self, images: int, card: Card) -> planner.RandomPlanner:
        settings = self.recipe.relabel
        group = (settings.teacher_group or 0) if settings.teacher_mode == "train" else 0
        return planner.RandomPlanner(
            images, settings, card.preprocessing.image_size, self.recipe.seed, "relabel", group
        )

    def layout(self, card: Card) -> Layout:
        """The batches that the `relabel` keys describe, whether or not their labels are stored."""
        settings, skipped = self.recipe.relabel, []
        if self.expected_images:
            spec, present, count = self.expected_images
        else:
            present, count = card.classes.indices(self.images.classes, self.images.where), len(self.images)
            manifest, skipped = read_manifest(self.images.root / MANIFEST), self.images.left_out()
            spec = manifest.spec if manifest else Spec(kind="images", settings={}, inputs={})
            if not card.classes.named and len(present) == len(card.classes.names):
                card = card.model_copy(update={"classes": card.classes.adopt(self.images.classes)})
        plans = self.planner(count, card)
        return Layout(
            teacher=card,
            columns=tuple(range(len(card.classes.names)) if settings.all_logits else sorted(set(present))),
            chosen_classes=spec.settings.get("recover.classes") is not None,
            images=count,
            skipped=tuple(skipped),
            epochs=settings.epochs,
            batches=plans.batches,
            views=plans.views,
            batch_size=plans.rows,
            shard_batches=max(1, settings.shard_views // plans.rows),
            mix=settings.mix,
            planner=planner.VERSION,
            teacher_mode=settings.teacher_mode,
        )

    def planned_views(self, layout: Layout, device: torch.device, part: tuple[int, int] = (0, 1)) -> Views:
        card = layout.card
        images = in_columns(self.images, card.classes, layout.columns)
        cache = ImageCache(images, card.preprocessing.channels, self.cache_bytes)
        return Views(cache, images.targets, self.planner(len(images), card), card.preprocessing, device, part)

    def labeller(self, layout: Layout, runtime: Runtime, ranks: int = 1) -> Labeller:
        """`ranks`: how many share the rows of each batch."""
        train_mode, rows = layout.teacher_mode == "train", -(-layout.batch_size // ranks)
        rows = min(self.recipe.relabel.teacher_group or rows, rows) if train_mode else rows
        return Labeller(self.teachers.load(), layout.card.preprocessing, runtime, layout.columns, rows, train_mode)

    def validation_images(self, classes: Classes, columns: tuple[int, ...], chosen: bool = False) -> Source | None:
        """Matched to the columns by name. Classes outside the columns are refused, unless the columns were `chosen`."""
        if (source := self.data.val) is None:
            return None
        try:
            indices = classes.indices(source.classes, source.where)
        except RedistillError as error:
            raise RedistillError(f"validation: {error} To validate on other images, set data.val.") from None
        extra = [name for name, index in zip(source.classes, indices, strict=True) if index not in set(columns)]
        if extra and (not chosen or len(extra) == len(indices)):
            raise RedistillError(
                f"the validation images in {source.where} have classes that training lacks: {listed(extra)}. "
                "Remove those folders, or set data.val to others."
            )
        source = in_columns(source, classes, columns)
        if absent := sorted(set(range(len(columns))) - set(source.targets.tolist())):
            self.warn_once(f"validation has no images of {listed([source.classes[column] for column in absent])}")
        return source

    def first_time(self, topic: str) -> bool:
        is_new = topic not in self._told
        self._told.add(topic)
        return is_new

    def warn_once(self, text: str) -> None:
        if self.first_time(text):
            warn(text)


def in_columns(source: Source, classes: Classes, columns: tuple[int, ...]) -> Source:
    """The images whose class has a column, with column numbers as their targets."""
    column_of = {index: column for column, index in enumerate(columns)}
    targets = torch.tensor([column_of.get(index, -1) for index in classes.indices(source.classes, source.where)])[
        source.targets
    ]
    kept = source.subset(np.flatnonzero(targets >= 0))
    kept.classes, kept.targets = [classes.names[index] for index in columns], targets[targets >= 0]
    return kept
