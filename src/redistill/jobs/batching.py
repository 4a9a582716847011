"""The batches that the `relabel` keys describe, whether their labels are stored, computed online, or hard."""

from typing import TypeVar

import numpy as np
import torch

from redistill.batches import planner
from redistill.batches.cache import capacity_bytes
from redistill.batches.views import Views
from redistill.jobs.images import ImagesInfo
from redistill.jobs.teachers import TeacherInfo
from redistill.labels.store import Layout
from redistill.models.classes import Classes
from redistill.models.frozen import Labeller
from redistill.models.info import ModelInfo
from redistill.recipe.schema import Recipe
from redistill.runtime.context import Runtime
from redistill.sources.source import Source

S = TypeVar("S", bound=Source)


def cropped_tiles(recipe: Recipe, images: ImagesInfo) -> int:
    """The tiles along an image's side that a crop stays within: `relabel.within_tiles`, or else recover's mosaic."""
    within = recipe.relabel.within_tiles
    return within if within > 1 else images.mosaic


def planner_for(recipe: Recipe, images: ImagesInfo, model_info: ModelInfo) -> planner.RandomPlanner:
    settings = recipe.relabel.model_copy(update={"within_tiles": cropped_tiles(recipe, images)})
    group = settings.teacher_group if settings.teacher_mode == "train" else None
    image_size = model_info.preprocessing.image_size
    return planner.RandomPlanner(images.count, settings, image_size, recipe.seed_of("relabel"), "relabel", group or 0)


def layout_for(recipe: Recipe, model_info: ModelInfo, images: ImagesInfo) -> Layout:
    settings = recipe.relabel
    classes, present = images.classes_for(model_info)
    plans = planner_for(recipe, images, model_info)
    return Layout(
        teacher=model_info.model_copy(update={"classes": classes}),
        columns=tuple(range(len(classes.names)) if settings.all_logits else sorted(set(present))),
        chosen_classes=images.chosen_classes,
        images=images.count,
        skipped=tuple(images.skipped),
        epochs=settings.epochs,
        batches=plans.batches,
        views=plans.views,
        batch_size=plans.batch_size,
        shard_batches=max(1, settings.shard_views // plans.batch_size),
        mix=settings.mix,
        planner=planner.VERSION,
        teacher_mode=settings.teacher_mode,
    )


def planned_views(
    recipe: Recipe, layout: Layout, images: ImagesInfo, device: torch.device, part: tuple[int, int] = (0, 1)
) -> Views:
    model_info = layout.model_info
    source = in_columns(images.open(), model_info.classes, layout.columns)
    plans = planner_for(recipe, images, model_info)
    return Views(source, plans, model_info.preprocessing, device, capacity_bytes(recipe.data.cache_mb), part)


def labeller_for(recipe: Recipe, layout: Layout, teacher: TeacherInfo, runtime: Runtime, ranks: int = 1) -> Labeller:
    """`ranks`: how many share the rows of each batch."""
    train_mode = layout.teacher_mode == "train"
    rows = -(-layout.batch_size // ranks)
    if train_mode:
        rows = min(recipe.relabel.teacher_group or rows, rows)
    return Labeller(teacher.load(), layout.model_info.preprocessing, runtime, layout.columns, rows, train_mode)


def in_columns(source: S, classes: Classes, columns: tuple[int, ...]) -> S:
    """The images whose class has a column of logits, with column numbers as their targets."""
    column_of = {index: column for column, index in enumerate(columns)}
    own_columns = [column_of.get(index, -1) for index in classes.indices(source.classes, source.where)]
    targets = torch.tensor(own_columns)[source.targets]
    kept = source.subset(np.flatnonzero(targets >= 0))
    kept.classes = [classes.names[index] for index in columns]
    kept.targets = targets[targets >= 0]
    return kept
