"""A setting is used, or the user is told that it has no effect.

A key says in the schema which other key turns it off, and each of recover's parts declares the keys that it reads.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from redistill.errors import RedistillError, listed
from redistill.methods.registry import ALGORITHMS, CANVASES, LOSSES, STARTS, chosen_parts, needs_of
from redistill.models.registry import input_channels
from redistill.planning.planner import RunPlan, Task
from redistill.recipe.schema import DEFAULTS, ENCODING_KEYS, Augmentation, Recipe, Recover
from redistill.recipe.types import Condition
from redistill.runtime.console import notice
from redistill.sources.folder import FolderSource
from redistill.training.losses import chosen_loss

Idle = Iterator[tuple[str, Iterable[str]]]
"""Reasons, each with the keys that have no effect for it."""


def tell_of_idle_keys(plan: RunPlan) -> None:
    """Names only keys that the user set, since a shipped recipe may hold keys for other methods."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    untold = set(plan.stated.anywhere)
    for reason, keys in [*(idle for task in plan.stages for idle in _of_stage(plan.recipe, task)), *_of_data(plan)]:
        by_reason[reason] += [key for key in keys if key in untold]
        untold -= set(keys)
    for reason, keys in by_reason.items():
        if keys:
            notice(f"no effect, as {reason}: {listed(keys, 12)}")


def _section(name: str, but: tuple[str, ...] = ()) -> list[str]:
    return [key for key in DEFAULTS if key.startswith(f"{name}.") and key.split(".")[1] not in but]


def _by_the_schema(recipe: Recipe, section: str) -> Idle:
    values = recipe.flat()
    for name, field in type(getattr(recipe, section)).model_fields.items():
        for condition in (mark for mark in field.metadata if isinstance(mark, Condition)):
            key = condition.key if "." in condition.key else f"{section}.{condition.key}"
            if not condition.holds(values[key]):
                yield f"{key} is {values[key]}", [f"{section}.{name}"]


def _of_stage(recipe: Recipe, task: Task) -> Idle:
    name, inputs, images = task.stage.name, task.inputs, task.outputs.images
    if name == "relabel" and recipe.train.labels != "stored":  # Its crop and mix keys still shape the views.
        yield f"train.labels is {recipe.train.labels}", [*ENCODING_KEYS, "relabel.shard_views", "relabel.dir"]
    elif task.output is None:
        if name == "squeeze" and recipe.teacher.weights:
            yield "the teacher has weights", _section(name)
        elif name == "squeeze" and task.outputs.teacher is None:
            yield "there is no teacher", _section(name) + _section("teacher", but=("model",))
        elif name == "experts" and task.outputs.experts is None:
            yield f"recover.method {recipe.recover.method} has no experts", _section(name)
        elif name == "recover" and images and images.spec is None:
            yield "recover.dir holds your own images", _section(name, but=("dir", "classes", "ipc_start"))
        return

    if name == "squeeze" and recipe.squeeze.freeze:
        yield "squeeze.freeze is true", [f"squeeze.{key}" for key in Augmentation.model_fields if key != "batch_size"]
    yield from _by_the_schema(recipe, name)
    if os.environ.get("WORLD_SIZE", "1") == "1" or name == "experts":
        yield "there is one rank", [f"{name}.sync_batchnorm"]
    if getattr(getattr(recipe, name), "within_tiles", 0) == (inputs.images.mosaic if inputs.images else 1) == 1:
        yield f"{name}.within_tiles is 1", [f"{name}.within_tiles_share", f"{name}.each_tile"]
    if name == "squeeze":
        yield "squeeze trains the teacher", ["teacher.classes"]
        if recipe.data.channels == 1 and input_channels(recipe.teacher.model, 1) != 1:
            yield f"{recipe.teacher.model} takes three channels", ["data.channels"]
    elif name == "recover":
        yield from _of_parts(
            recipe.recover, inputs.teacher.model_info.preprocessing.image_size if inputs.teacher else 224
        )
    elif name == "relabel":
        if recipe.relabel.codec == "auto" and not recipe.relabel.is_tuned:
            yield "relabel.codec is auto", ["relabel.exact_logits"]
        if task.output and not (recipe.recover.classes or recipe.recover.dir or recipe.teacher.weights):
            yield "the images cover all the teacher's classes", ["relabel.all_logits"]
    elif name == "train":
        if (loss := chosen_loss(recipe.train)) is None:
            yield "train.labels is hard", ["train.loss", "train.temperature", "train.hard_weight"]
        elif "temperature" not in loss.needs.keys:
            yield f"train.loss is {recipe.train.loss}", ["train.temperature"]
        if (recipe.train.epochs or 0) <= recipe.relabel.epochs:
            yield "no stored epoch is needed twice", ["train.reuse_epochs"]


def _of_parts(settings: Recover, image_size: int) -> Idle:
    """The keys that some part reads under some settings, and no chosen part does."""
    parts = [part for registry in (ALGORITHMS, STARTS, CANVASES, LOSSES) for part in registry.parts.values()]
    varied = Recover(), Recover(views="own", curriculum="cosine", rounds="auto")
    read = {key for part in parts for other in varied for key in part.needs(other, 224).keys}
    idle = read - {key for needs in needs_of(settings, image_size) for key in needs.keys}
    if not settings.optimise:
        yield "recover.optimise is false", [f"recover.{key}" for key in ("algorithm", "batch_size", "student")]
    names = ", ".join(part.name for part in chosen_parts(settings) if part.name != "default")
    yield f"recover's parts ({names}) do not read them under these settings", [f"recover.{key}" for key in sorted(idle)]
    if not any(part.code or part.needs(settings, 224).student for part in chosen_parts(settings)):
        yield f"recover.method {settings.method} suits any student", ["recover.student"]


def _of_data(plan: RunPlan) -> Idle:
    data, split = plan.recipe.data, plan.products.split
    if data.name is None or (data.train and data.val):
        yield "no named data set is read", ["data.root", "data.download"]
    if data.val is not None and not data.always_hold_out:
        yield "data.val is set", ["data.holdout", "data.split_seed", "data.group_column"]
    if data.val is None and data.name is None:
        yield "data.val is not set", ["data.always_hold_out"]
    of_tables = ["data.image_column", "data.label_column", "data.max_unpack_gb"]
    if plan.stated.anywhere & set(of_tables) and not data.name:
        with suppress(RedistillError):  # A stage that needs these images will say what is wrong with them.
            places = [place for place in (data.train, data.val) if place]
            sources = [source for source in (split.listed_train, split.listed_val) if source]
            if all(p.is_dir() for p in places) and all(isinstance(s, FolderSource) for s in sources):
                yield "the images are in folders", of_tables
