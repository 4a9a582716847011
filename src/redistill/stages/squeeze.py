"""Squeeze: train the teacher on the real images, from scratch or from pretrained weights."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import nn

from redistill.batches.cache import ImageCache, capacity_bytes, decoded_bytes
from redistill.batches.planner import RandomPlanner
from redistill.batches.stream import stream
from redistill.batches.views import Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.models import weights
from redistill.models.card import Card, Classes
from redistill.models.registry import build_model, try_model
from redistill.recipe.schema import Network, Recipe
from redistill.runtime.console import say
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.source import Source
from redistill.sources.split import Split, members_by_class
from redistill.stages.origins import REAL_IMAGES
from redistill.stages.preprocessing import choose_preprocessing
from redistill.stages.products import Products, needs_no_teacher
from redistill.stages.scoring import checked_overlap, validation_images, warn_if_near_chance
from redistill.stages.stage import Job, Stage, Status, Work, differences_of, output_for
from redistill.stages.teachers import MODEL, GivenTeacher, SqueezedTeacher, TeacherDetails
from redistill.store.files import pack_tensors
from redistill.store.manifest import MANIFEST, Spec, read_manifest
from redistill.store.output import Output
from redistill.training.learner import Learner, ranks_for_batch
from redistill.training.loop import Course, fit
from redistill.training.losses import hard_loss
from redistill.training.validation import Scores, Validation

_SHAPING = ("data.image_size", "data.channels", "data.mean", "data.std", "data.skip_unreadable", "teacher.model")


@dataclass(frozen=True)
class SqueezeJob(Job):
    card: Card
    epochs: int
    plans: RandomPlanner
    val: Source | None

    def on_its_ranks(self, runtime: Runtime) -> AbstractContextManager[Runtime | None]:
        return ranks_for_batch(self.plans.rows, self.recipe.squeeze, runtime)


def run(job: SqueezeJob, runtime: Runtime, monitor: Monitor) -> None:
    recipe, settings = job.recipe, job.recipe.squeeze
    preprocessing = job.card.preprocessing
    train = job.before.split.train
    capacity = capacity_bytes(recipe.data.cache_mb)
    cache = ImageCache(train, preprocessing.channels, capacity)
    views = Views(cache, train.targets, job.plans, preprocessing, runtime.device, runtime.ranks.part)
    spare = capacity - cache.bytes

    runtime.seed_torch(recipe.seed_of("squeeze"))
    loss = partial(hard_loss, smoothing=settings.label_smoothing)
    learner = Learner(_model(job.card, settings.init), preprocessing.channels, settings, loss, job.plans.rows, runtime)
    course = Course(
        settings,
        recipe.seed_of("squeeze"),
        job.epochs,
        job.plans.batches,
        lambda steps: stream(views, (BatchKey(*divmod(step, job.plans.batches)) for step in steps), runtime),
        preprocessing,
        Validation(job.val, preprocessing, recipe.data.val_crop, spare, runtime) if job.val else None,
    )
    scores = fit(learner, course, job.output.checkpoint(), runtime, monitor)
    if runtime.ranks.first:
        _save(job, learner.result, scores)


def _save(job: SqueezeJob, model: nn.Module, scores: Scores) -> None:
    data = pack_tensors(weights.plain_state(model), job.card.model_dump(mode="json"))
    details = TeacherDetails(card=job.card, top1=scores.top1, top5=scores.top5, val_images=scores.val_images)
    job.output.finish({MODEL: job.output.write(MODEL, data)}, details.model_dump(mode="json"))
    if scores.top1 is not None:
        warn_if_near_chance(scores.top1, len(job.card.classes.names))
        scores.warn_of_hidden_failures("teacher")
        say(
            f"teacher: top-1 {scores.top1:.2f} % on {scores.val_images:,} validation images, "
            f"balanced {scores.balanced_top1:.2f} %"
        )


def plan(recipe: Recipe, before: Products) -> SqueezeJob:
    settings, train = recipe.squeeze, before.split.train
    output = _output(recipe, before)
    card = _card(recipe, before.split)
    preprocessing, classes = card.preprocessing, len(card.classes.names)
    teacher = SqueezedTeacher(recipe, output.spec, card)
    epochs = _epochs(recipe, len(train))
    balance = members_by_class(train) if settings.balance else None
    seed = recipe.seed_of("squeeze")
    plans = RandomPlanner(len(train), settings, preprocessing.image_size, seed, "squeeze", balance=balance)

    downloads = []
    if settings.init and weights.is_download(card.model, settings.init):
        downloads.append(Network(model=card.model, weights=settings.init))
    model = _model(card, None if downloads else settings.init)
    flops = try_model(card.model, model, classes, preprocessing.channels, preprocessing.image_size)
    val = validation_images(before.split, card.classes, tuple(range(classes)))
    checked_overlap(val, teacher.origins(), [], before.split, recipe.run_dir)
    work = Work(
        summary=f"train {card.model} for {epochs} epochs on {len(train):,} images of {classes} classes, at "
        f"{preprocessing.image_size} px, with mean {list(preprocessing.mean)} and std {list(preprocessing.std)}",
        files=lambda: [MODEL],
        disk_bytes=7 * sum(tensor.nbytes for tensor in model.parameters()),  # With two checkpoints, for a moment.
        cache_bytes=decoded_bytes(train, preprocessing.channels),
        flops=3 * flops * plans.views * epochs,
        steps=plans.batches * epochs,
        downloads=downloads,
    )
    return SqueezeJob(recipe, before, output, work, replace(before, teacher=teacher), card, epochs, plans, val)


def _card(recipe: Recipe, split: Split) -> Card:
    name, init, train = recipe.teacher.model, recipe.squeeze.init, split.train
    if len(train.classes) < 2:
        raise RedistillError(f"{train.where} has one class, {train.classes[0]}. A teacher needs at least two.")
    known = weights.known_of(name, init)[0] if init else None
    preprocessing = choose_preprocessing(recipe.data, split, name, known)
    return Card(model=name, classes=Classes(names=tuple(train.classes)), preprocessing=preprocessing)


def _epochs(recipe: Recipe, images: int) -> int:
    if recipe.squeeze.epochs != "auto":
        return recipe.squeeze.epochs
    if recipe.squeeze.init:
        return int(np.clip(5_000 // images, 3, 30))
    return int(np.clip(200_000 // images, 10, 100))


def _model(card: Card, init: str | None) -> nn.Module:
    side, channels = card.preprocessing.image_size, card.preprocessing.channels
    model = build_model(card.model, len(card.classes.names), channels, side)
    if init:
        head = weights.head_tensors(card.model, channels, side)
        weights.load_state(card.model, model, weights.fetch_state(card.model, init, side), init, fresh=head)
    return model


def _output(recipe: Recipe, before: Products) -> Output:
    inputs = {REAL_IMAGES: before.split.train_identity("training a teacher", recipe.seed_of("squeeze"))}
    if recipe.squeeze.init:
        inputs["initial weights"] = weights.identity(recipe.teacher.model, recipe.squeeze.init)
    settings = recipe.stage_settings("squeeze", *_SHAPING, without=("squeeze.val_every", "squeeze.init"))
    return output_for(recipe.folder("squeeze"), Spec(kind="teacher", settings=settings, inputs=inputs))


def status(recipe: Recipe, before: Products, alone: bool) -> Status:
    output = _output(recipe, before)
    return Status(output, differences_of(output), output.is_finished())


def unneeded(recipe: Recipe, before: Products, alone: bool) -> str | None:
    if recipe.teacher.weights is not None:
        return f"the teacher has weights ({recipe.teacher.weights})"
    folder = recipe.folder("squeeze")
    if recipe.data.train is None and recipe.data.name is None and read_manifest(folder / MANIFEST):
        return f"the teacher in {folder} is used as it is"
    return None if alone else needs_no_teacher(recipe, before)


def read(recipe: Recipe, before: Products) -> Products:
    if recipe.teacher.weights is not None:
        network = Network(model=recipe.teacher.model, weights=recipe.teacher.weights)
        return replace(before, teacher=GivenTeacher(recipe, network, before.split))
    folder = recipe.folder("squeeze")
    manifest = read_manifest(folder / MANIFEST)
    if manifest is None or manifest.spec.kind != "teacher":
        return before
    card = manifest.details_as(TeacherDetails, folder).card
    return replace(before, teacher=SqueezedTeacher(recipe, manifest.spec, card))


STAGE = Stage(
    "squeeze",
    unneeded,
    lambda recipe: recipe.teacher.weights is None,
    status,
    plan,
    run,
    read,
    reuse=f"To use that teacher as it is, leave out squeeze.dir, and set teacher.weights to its {MODEL}.",
)
