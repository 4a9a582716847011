"""A setting is used, or the user is told: the keys that other settings leave with no effect."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from redistill.errors import RedistillError, listed
from redistill.jobs.job import Products
from redistill.methods import schedules
from redistill.methods.registry import CANVASES, LOSSES, STARTS, needs_of
from redistill.models.registry import input_channels
from redistill.planning.planner import RunPlan
from redistill.recipe.schema import DEFAULTS, ENCODING_KEYS, Augmentation, Optimisation, Recipe, Recover
from redistill.runtime.console import notice
from redistill.sources.folder import FolderSource
from redistill.training.losses import chosen_loss

Idle = tuple[str, list[str]]
"""A reason, and the keys that have no effect for it."""

_OF_THE_LOOP = """iterations batch_size lr lr_scale loss views crop_scale own_crop_scale flip jitter curriculum
milestone rounds residual canvas"""


def tell_of_idle_keys(decisions: RunPlan) -> None:
    """Of the keys that the user set, since a shipped recipe may hold some for other methods."""
    by_reason = defaultdict(list)
    told: set[str] = set()
    for reason, keys in _idle(decisions):
        for key in keys:
            if key in decisions.stated.anywhere and key not in told:
                told.add(key)
                by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        notice(f"no effect, as {reason}: {listed(keys, 12)}")


def _idle(decisions: RunPlan) -> Iterator[Idle]:
    recipe = decisions.recipe
    for decision in decisions.stages:
        name = decision.stage.name
        if decision.output:
            yield from _RULES[name](recipe, decision.inputs)
        elif name == "relabel" and recipe.train.labels != "stored":
            yield from _views(name, recipe.relabel, decision.inputs.require_images(recipe).mosaic)
            yield from _teacher_mode(recipe)
            yield f"train.labels is {recipe.train.labels}", [*ENCODING_KEYS, "relabel.shard_views", "relabel.dir"]
        elif name == "squeeze" and recipe.teacher.weights:
            yield "the teacher has weights", _section(name)
        elif name == "squeeze" and decision.outputs.teacher is None:
            yield "there is no teacher", _section(name) + _section("teacher")
        elif name == "recover" and decision.outputs.images and decision.outputs.images.spec is None:
            yield "recover.dir holds your own images", _section(name, but=("dir", "classes", "ipc_start"))
    yield from _data(decisions)


def _section(name: str, but: tuple[str, ...] = ()) -> list[str]:
    return [key for key in DEFAULTS if key.startswith(f"{name}.") and key.split(".")[1] not in but]


def _keys(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


def _data(decisions: RunPlan) -> Iterator[Idle]:
    data = decisions.recipe.data
    if data.name is None or (data.train and data.val):
        yield "no named data set is read", _keys("data", "root download")
    if data.val is not None and not data.always_hold_out:
        yield "data.val is set", _keys("data", "holdout split_seed")
    if data.val is None and data.name is None:
        yield "data.val is not set", ["data.always_hold_out"]
    of_tables = _keys("data", "image_column label_column max_unpack_gb")
    if decisions.stated.anywhere & set(of_tables) and not data.name:
        split = decisions.stages[0].inputs.split
        with suppress(RedistillError):  # A stage that needs these images will say what is wrong with them.
            places = [place for place in (data.train, data.val) if place]
            sources = [source for source in (split.listed_train, split.listed_val) if source]
            if all(p.is_dir() for p in places) and all(isinstance(s, FolderSource) for s in sources):
                yield "the images are in folders", of_tables


def _views(section: str, settings: Augmentation, mosaic: int = 1) -> Iterator[Idle]:
    if settings.crop != "resized":
        yield f"{section}.crop is {settings.crop}", _keys(section, "crop_scale")
    if settings.crop != "pad":
        yield f"{section}.crop is {settings.crop}", _keys(section, "padding")
    if settings.mix == "none":
        yield f"{section}.mix is none", _keys(section, "mix_alpha input_repetition")
    if settings.within_tiles == mosaic == 1:
        yield f"{section}.within_tiles is 1", _keys(section, "within_tiles_share")


def _optimisation(section: str, settings: Optimisation) -> Iterator[Idle]:
    if settings.optimizer == "adamw":
        yield f"{section}.optimizer is adamw", _keys(section, "momentum")
    if not settings.weight_decay:
        yield f"{section}.weight_decay is 0", _keys(section, "decay_norms")
    if settings.schedule == "constant":
        yield f"{section}.schedule is constant", _keys(section, "schedule_unit slowdown")
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield "there is one rank", _keys(section, "sync_batchnorm")


def _squeeze(recipe: Recipe, inputs: Products) -> Iterator[Idle]:
    yield "squeeze trains the teacher", ["teacher.classes"]
    if recipe.data.channels == 1 and input_channels(recipe.teacher.model, 1) != 1:
        yield f"{recipe.teacher.model} takes three channels", ["data.channels"]
    if recipe.squeeze.freeze:
        yield "squeeze.freeze is true", [f"squeeze.{key}" for key in Augmentation.model_fields if key != "batch_size"]
    yield from _views("squeeze", recipe.squeeze)
    yield from _optimisation("squeeze", recipe.squeeze)


def _recover(recipe: Recipe, inputs: Products) -> Iterator[Idle]:
    settings = recipe.recover
    image_size = inputs.teacher.model_info.preprocessing.image_size if inputs.teacher else settings.image_size or 224
    if settings.format == "png":
        yield "recover.format is png", ["recover.quality"]
    parts = [*STARTS.parts.values(), *CANVASES.parts.values(), *LOSSES.parts.values()]
    of_any_part = {key for part in parts for key in part.needs(Recover(), 224).keys}
    used = {key for needs in needs_of(settings, image_size) for key in needs.keys}
    chosen = f"the start {settings.start}" + (
        f", the canvas {settings.canvas} and the loss {settings.loss}" if settings.optimise else ""
    )
    yield f"recover uses {chosen}", _keys("recover", " ".join(sorted(of_any_part - used)))
    if not settings.optimise:
        yield "recover.optimise is false", _keys("recover", _OF_THE_LOOP)
        return
    unused_views = "crop_scale jitter" if settings.views == "own" else "own_crop_scale"
    yield f"recover.views is {settings.views}", _keys("recover", unused_views)
    if settings.r_bn == 0:
        yield "recover.r_bn is 0", _keys("recover", "first_bn_multiplier")
    if len(schedules.rounds(settings, image_size)) == 1:
        yield "there is one round", ["recover.residual"]
    if settings.curriculum == "none":
        yield "recover.curriculum is none", ["recover.milestone"]


def _teacher_mode(recipe: Recipe) -> Iterator[Idle]:
    if recipe.train.labels in ("hard", "image"):
        yield f"train.labels is {recipe.train.labels}", _keys("relabel", "teacher_mode teacher_group")
    if recipe.relabel.teacher_mode == "eval":
        yield "relabel.teacher_mode is eval", ["relabel.teacher_group"]


def _relabel(recipe: Recipe, inputs: Products) -> Iterator[Idle]:
    settings = recipe.relabel
    yield from _views("relabel", settings, inputs.require_images(recipe).mosaic)
    yield from _teacher_mode(recipe)
    codec = settings.codec
    if codec == "auto":
        codec = "pca" if settings.bytes_per_view or settings.max_mb else "fp16"
    reason = f"relabel.codec is {settings.codec}"
    if codec != "topk":
        yield reason, _keys("relabel", "topk topk_rest")
    if codec not in ("pca", "predicted"):
        yield reason, ["relabel.exact_logits"]
    if recipe.recover.classes is None and recipe.recover.dir is None and recipe.teacher.weights is None:
        yield "the images cover all the teacher's classes", ["relabel.all_logits"]


def _train(recipe: Recipe, inputs: Products) -> Iterator[Idle]:
    settings = recipe.train
    yield from _optimisation("train", settings)
    loss = chosen_loss(settings)
    if loss is None:
        yield "train.labels is hard", _keys("train", "loss temperature hard_weight")
    elif "temperature" not in loss.needs.keys:
        yield f"train.loss is {settings.loss}", ["train.temperature"]
    if settings.labels in ("stored", "online"):
        yield f"train.labels is {settings.labels}", ["train.original"]
    if settings.labels != "stored" or (settings.epochs or 0) <= recipe.relabel.epochs:
        yield "no stored epoch is needed twice", ["train.reuse_epochs"]


_RULES = {"squeeze": _squeeze, "recover": _recover, "relabel": _relabel, "train": _train}
