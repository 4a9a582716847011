"""Squeeze's job: the network, its batches, its identity and its files."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from redistill.batches.cache import capacity_bytes, decoded_bytes
from redistill.batches.planner import RandomPlanner
from redistill.batches.stream import in_order
from redistill.batches.views import Views
from redistill.engine.training import Training
from redistill.jobs.freezing import FrozenNetwork, HeadTraining
from redistill.jobs.images import are_given
from redistill.jobs.job import Job, Products, Stage, Work, needs_no_teacher
from redistill.jobs.networks import initial_model, initial_weights, model_for_checks, model_info_of_data
from redistill.jobs.originals import require_whitenable, whitening_of
from redistill.jobs.scoring import require_above_chance, validation_images, without_overlap
from redistill.jobs.teachers import MODEL, TeacherDetails, TeacherInfo, training_key
from redistill.methods.registry import chosen_parts, needs_teacher
from redistill.models import weights
from redistill.models.frozen import head_of
from redistill.models.info import ModelInfo
from redistill.models.registry import model_code, try_model
from redistill.models.whitening import Whitening
from redistill.recipe import schema
from redistill.recipe.schema import NO_TEACHER, Augmentation, Recipe, Supervised
from redistill.runtime.console import say
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.source import Source
from redistill.sources.split import members_by_class
from redistill.stages.squeeze import Squeeze
from redistill.store.features import FEATURES, pack_features
from redistill.store.files import pack_tensors
from redistill.store.manifest import Spec, manifest_of
from redistill.store.output import Output, is_output
from redistill.training.changing import changed_batches
from redistill.training.learner import Learner, has_batchnorm, ranks_for_batchnorm
from redistill.training.probe import feature_batches
from redistill.training.validation import Validation

_SHAPING = ("data.image_size", "data.channels", "data.mean", "data.std", "data.skip_unreadable", "teacher.model")


@dataclass(frozen=True)
class SqueezeJob(Job):
    model_info: ModelInfo
    epochs: int
    plans: RandomPlanner
    val: Source | None

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        whiten = whitening_of(self.recipe, self.inputs.split, self.model_info.preprocessing, runtime.device)
        training = self._begin(runtime, whiten)
        training.run(Squeeze, monitor)
        self._save(training, runtime, whiten)

    def _begin(self, runtime: Runtime, whiten: Whitening | None) -> Training:
        recipe, settings, model_info = self.recipe, self.recipe.squeeze, self.model_info
        preprocessing, train, seed = model_info.preprocessing, self.inputs.split.train, recipe.seed_of("squeeze")
        runtime.seed_torch(seed)
        model = initial_model(model_info.model, initial_weights(settings), *model_info.shape)
        schedule = settings, seed, self.epochs, self.plans.batches
        if settings.freeze:
            network = FrozenNetwork(
                self, model_info.model, model, preprocessing.channels, preprocessing, settings, runtime
            )
            features = network.embed(train, 1.0, "features")
            network.features["train"] = training_key(self.inputs.split), features
            batches = feature_batches(features, train.targets, self.plans, runtime)
            return network.training(features, self.plans.batch_size, schedule, batches, self.val)

        capacity = capacity_bytes(recipe.data.cache_mb)
        views = Views(train, self.plans, preprocessing, runtime.device, capacity, runtime.ranks.part)
        val, spare = self.val, capacity - views.fetch.cache.bytes
        return Training(
            Learner(model, preprocessing.channels, settings, self.plans.batch_size, runtime),
            *schedule,
            lambda steps: changed_batches(views, in_order(steps, self.plans.batches), steps, runtime, whiten),
            Validation(val, preprocessing, recipe.data.val_crop, spare, runtime, whiten=whiten) if val else None,
            self.output.checkpoint(),
            preprocessing,
        )

    def _save(self, training: Training, runtime: Runtime, whiten: Whitening | None) -> None:
        """A frozen backbone's features are kept too, for recover and for a student on the same backbone."""
        model, scores = training.result()
        if not runtime.ranks.first:
            return
        if scores.top1 is not None:
            require_above_chance(scores.top1, len(self.model_info.classes.names), scores.val_images)
        state = weights.plain_state(model) | (whiten.stored() if whiten else {})
        contents = {MODEL: pack_tensors(state, self.model_info.model_dump(mode="json"))}
        if isinstance(training, HeadTraining):
            contents[FEATURES] = pack_features(training.network.features)
        files = {name: self.output.write(name, data) for name, data in contents.items()}
        details = TeacherDetails(card=self.model_info, top1=scores.top1, top5=scores.top5, val_images=scores.val_images)
        self.output.finish(files, details.model_dump(mode="json"))
        if scores.top1 is not None:
            scores.tell_of_hidden_failures("teacher")
            say(
                f"teacher: top-1 {scores.top1:.2f} % on {scores.val_images:,} validation images, "
                f"balanced {scores.balanced_top1:.2f} %"
            )


def plan(recipe: Recipe, inputs: Products, output: Output) -> SqueezeJob:
    settings, train = recipe.squeeze, inputs.split.train
    model_info = model_info_of_data(recipe, inputs.split, recipe.teacher.model, initial_weights(settings))
    preprocessing, classes = model_info.preprocessing, len(model_info.classes.names)
    teacher = TeacherInfo(recipe, inputs.split, output.spec, model_info)
    epochs = epochs_of(settings, len(train))
    balance = members_by_class(train) if settings.balance else None
    seed = recipe.seed_of("squeeze")
    views = Augmentation(batch_size=settings.batch_size, crop="none", mix="none") if settings.freeze else settings
    plans = RandomPlanner(len(train), views, preprocessing.image_size, seed, "squeeze", balance=balance)

    model, downloads = model_for_checks(model_info.model, initial_weights(settings), *model_info.shape)
    flops = try_model(model_info.model, model, *model_info.shape)
    val = validation_images(inputs.split, model_info.classes, tuple(range(classes)))
    val, _ = without_overlap(val, teacher.origins(), [], inputs.split, recipe.run_dir)
    what = f"a head on {model_info.model}" if settings.freeze else model_info.model
    work = Work(
        summary=f"train {what} for {epochs} epochs on {len(train):,} images of {classes} classes, at "
        f"{preprocessing.image_size} px, with mean {list(preprocessing.mean)} and std {list(preprocessing.std)}",
        files=lambda: [MODEL],
        disk_bytes=7 * sum(tensor.nbytes for tensor in model.parameters()),  # With two checkpoints, for a moment.
        cache_bytes=decoded_bytes(train, preprocessing.channels),
        flops=3 * flops * plans.views * epochs,
        steps=plans.batches * epochs,
        downloads=downloads,
    )
    if settings.freeze:
        images = len(train) + len(val or ())
        width = head_of(model_info.model, model, preprocessing.channels, preprocessing.image_size).in_features
        disk_bytes = sum(tensor.nbytes for tensor in model.parameters()) + 2 * 4 * width * images  # With checkpoints.
        work = replace(
            work, files=lambda: [MODEL, FEATURES], disk_bytes=disk_bytes, cache_bytes=0, flops=flops * images
        )
    elif has_batchnorm(model):
        on_its_ranks = partial(ranks_for_batchnorm, plans.batch_size, settings)
        work = replace(work, on_its_ranks=on_its_ranks, eager_cpu_flops=work.flops)
    return SqueezeJob(recipe, inputs, output, work, replace(inputs, teacher=teacher), model_info, epochs, plans, val)


def epochs_of(settings: Supervised, images: int) -> int:
    if settings.epochs != "auto":
        return settings.epochs
    if not isinstance(settings, schema.Squeeze):
        return int(np.clip(80_000 // images, 3, 50))
    if settings.freeze:
        return int(np.clip(200_000 // images, 10, 300))
    if settings.init:
        return int(np.clip(5_000 // images, 3, 30))
    return int(np.clip(200_000 // images, 10, 100))


def spec(recipe: Recipe, inputs: Products) -> Spec:
    require_whitenable(recipe)
    identities = inputs.split.train_inputs("training a teacher", recipe.seed_of("squeeze"))
    if init := initial_weights(recipe.squeeze):
        identities["initial weights"] = weights.identity(recipe.teacher.model, init)
    settings = recipe.stage_settings("squeeze", *_SHAPING, without=("squeeze.val_every", "squeeze.init"))
    identities |= model_code(recipe.teacher.model)
    return Spec(kind="teacher", settings=settings, inputs=identities)


def unneeded(recipe: Recipe, alone: bool) -> str | None:
    if recipe.teacher.weights is not None:
        return f"the teacher has weights ({recipe.teacher.weights})"
    if recipe.teacher.model == NO_TEACHER:
        return f"teacher.model is {NO_TEACHER}"
    folder = recipe.folder("squeeze")
    if recipe.data.train is None and recipe.data.name is None and manifest_of(recipe, "squeeze"):
        return f"the teacher in {folder} is used as it is"
    if alone:
        return None
    if reason := needs_no_teacher(recipe):
        return reason
    is_new = not is_output(folder) and recipe.train.labels in ("hard", "image", "own")
    if is_new and not are_given(recipe.folder("recover")) and not needs_teacher(recipe):
        return f"{chosen_parts(recipe.recover)[-1].name} and {recipe.train.labels} labels need no teacher"
    return None


def read(recipe: Recipe, inputs: Products) -> Products:
    if recipe.teacher.weights is not None:
        return replace(inputs, teacher=TeacherInfo(recipe, inputs.split))
    if (manifest := manifest_of(recipe, "squeeze")) is None or recipe.teacher.model == NO_TEACHER:
        return inputs
    model_info = manifest.details_as(TeacherDetails, recipe.folder("squeeze")).model_info
    return replace(inputs, teacher=TeacherInfo(recipe, inputs.split, manifest.spec, model_info))


STAGE = Stage(
    name="squeeze",
    spec=spec,
    plan=plan,
    unneeded=unneeded,
    is_read=lambda recipe: recipe.teacher.weights is None and recipe.teacher.model != NO_TEACHER,
    read=read,
    reuse=f"To use that teacher as it is, leave out squeeze.dir, and set teacher.weights to its {MODEL}.",
)
