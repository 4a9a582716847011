"""Train's job: the student, its labelled batches, its identity and its files."""

import math
import statistics
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
from torch import nn

from redistill.batches.cache import capacity_bytes
from redistill.batches.views import Batch
from redistill.engine.training import Training
from redistill.errors import RedistillError
from redistill.jobs.freezing import FrozenNetwork
from redistill.jobs.images import PlannedImages
from redistill.jobs.job import Asked, Job, Products, Stage, Status, Work, status_of_files, with_own_labels
from redistill.jobs.label_sources import LABEL_SOURCES
from redistill.jobs.networks import initial_model, initial_weights, model_for_checks
from redistill.jobs.originals import require_whitenable
from redistill.jobs.scoring import validation_images, without_overlap
from redistill.jobs.student_batches import LabelSource
from redistill.jobs.teachers import MODEL
from redistill.methods.registry import declared_needs
from redistill.models import weights
from redistill.models.classes import Classes
from redistill.models.frozen import head_of
from redistill.models.info import ModelInfo, Preprocessing
from redistill.models.registry import input_channels, model_code, sample_answers, try_model
from redistill.models.whitening import Whitening
from redistill.recipe import schema
from redistill.recipe.parts import Part, checked_options
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import warn
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.memory import Memory
from redistill.sources.source import Source
from redistill.stages.train import Train
from redistill.store.files import pack_tensors
from redistill.store.manifest import Spec, manifest_of, require_manifest
from redistill.store.output import Output
from redistill.store.report import REPORT, ClassGroup, Growth, Report
from redistill.training.augmentations import AUGMENTATIONS
from redistill.training.learner import Learner, has_batchnorm, ranks_for_batchnorm
from redistill.training.losses import chosen_loss
from redistill.training.probe import EmbeddedBatches
from redistill.training.sizes import Resizer, growing_sizes
from redistill.training.validation import Scores, Validation, centre_share

_SAMPLED_VIEWS = 1024  # From which a head learns the mean and spread of its features.


@dataclass(frozen=True)
class TrainJob(Job):
    labels: LabelSource
    preprocessing: Preprocessing
    """The student's size, mean and std, with one channel for grey images, even if the model repeats it."""
    channels: int
    """The channels that the model takes."""
    val: Source | None
    val_overlap: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """The student's classes, channels and image size."""
        return len(self.labels.layout.columns), self.channels, self.preprocessing.image_size

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        if self.output.manifest():  # A finished student comes here only if the validation images have changed.
            self._score_again(runtime)
            return
        training = self._begin(runtime)
        training.run(Train, monitor)
        self._save(*training.result(), runtime)

    def _begin(self, runtime: Runtime) -> Training:
        settings, layout, seed = _with_own_rate(self.recipe), self.labels.layout, self.recipe.seed_of("train")
        labelled_batches, views = self.labels.open(runtime)
        runtime.seed_torch(seed, 1)
        model = initial_model(settings.model, initial_weights(settings), *self.shape)
        sizes = growing_sizes(settings.first_image_size, self.preprocessing.image_size)
        resize = Resizer(layout.model_info.preprocessing, self.preprocessing, sizes, runtime.device)
        whiten = None if self.labels.whitens else self._whitening(runtime)

        def batches(steps: range) -> Generator[Batch, None, None]:
            with closing(labelled_batches(steps)) as labelled:
                for step, batch in zip(steps, labelled, strict=True):
                    yield resize(
                        replace(batch, images=whiten(batch.images)) if whiten else batch, step / self.work.steps
                    )

        schedule = settings, seed, self.labels.epochs, layout.batches
        spare = capacity_bytes(self.recipe.data.cache_mb) - views.fetch.cache.bytes
        if settings.freeze:
            network = self._frozen(model, runtime)
            features = EmbeddedBatches(batches, network.backbone, spare, runtime)
            sample = features.sample(range(min(self.work.steps, math.ceil(_SAMPLED_VIEWS / layout.batch_size))))
            return network.training(sample, layout.batch_size, schedule, features, self.val)
        learner = Learner(model, self.channels, settings, layout.batch_size, runtime)
        validation = self._validation(spare, runtime)
        return Training(learner, *schedule, batches, validation, self.output.checkpoint(), self.preprocessing)

    def _frozen(self, model: nn.Module, runtime: Runtime) -> FrozenNetwork:
        settings = _with_own_rate(self.recipe)
        return FrozenNetwork(self, settings.model, model, self.channels, self.preprocessing, settings, runtime)

    def _validation(self, cache_bytes: int, runtime: Runtime) -> Validation | None:
        if self.val is None:
            return None
        whiten = self._whitening(runtime)
        return Validation(self.val, self.preprocessing, self.recipe.data.val_crop, cache_bytes, runtime, whiten=whiten)

    def _whitening(self, runtime: Runtime) -> Whitening | None:
        return self.labels.whitening and self.labels.whitening.to(runtime.device)

    def _score_again(self, runtime: Runtime) -> None:
        settings, folder = _with_own_rate(self.recipe), self.output.folder
        state = safetensors.torch.load(require_manifest(folder, "student", "train").read_file(folder, MODEL))
        Whitening.taken_from(state)
        model = weights.restore(settings.model, state, *self.shape, str(folder / MODEL))
        if settings.freeze:
            network = self._frozen(model, runtime)
            scores = network.scores(network.validation(self.val))
        else:
            scores = Learner(model, self.channels, settings, 0, runtime).validate(self._validation(0, runtime))
        self._save(model, scores, runtime)

    def _save(self, model: nn.Module, scores: Scores, runtime: Runtime) -> None:
        if not runtime.ranks.first:
            return
        scores.tell_of_hidden_failures("student")
        recipe, layout, output = self.recipe, self.labels.layout, self.output
        repeats = self.channels // self.preprocessing.channels
        repeated = {"mean": self.preprocessing.mean * repeats, "std": self.preprocessing.std * repeats}
        preprocessing = self.preprocessing.model_copy(update=repeated)
        classes = Classes(names=tuple(layout.class_names), synonyms=layout.model_info.classes.synonyms)
        model_info = ModelInfo(model=recipe.train.model, classes=classes, preprocessing=preprocessing)
        report = Report(
            top1=scores.top1,
            top5=scores.top5,
            val_images=scores.val_images,
            per_class=scores.per_class,
            balanced_top1=scores.balanced_top1,
            val_overlap=self.val_overlap,
            overlap_left_out=True,
            model=model_info.model,
            classes=layout.class_names,
            **preprocessing.model_dump(),
            grey=repeats > 1,
            val_crop=centre_share(recipe.data.val_crop, preprocessing),
            labels=recipe.train.labels,
            epochs=self.labels.epochs,
            views=self.labels.epochs * layout.views,
            growth=_growth(scores, layout.class_names, self.inputs.split.memory),
        )
        state = weights.plain_state(model)
        if self.labels.whitening:
            state |= self.labels.whitening.stored()
        files = dict(earlier.files) if (earlier := output.manifest()) else {}
        files[MODEL] = output.write(MODEL, pack_tensors(state, model_info.model_dump(mode="json")))
        files[REPORT] = output.write(REPORT, report.as_json().encode())
        if self.labels.made_labels:  # The images' folder is another stage's, and may be the user's own.
            files[IMAGE_LABELS] = output.write(IMAGE_LABELS, self.labels.made_labels.pack())
        details: dict[str, Any] = {"validation": _validation_identity(recipe, self.inputs)}
        if model_code(model_info.model):
            on_cpu = weights.restore(model_info.model, weights.plain_state(model), *self.shape, MODEL)
            details["sample answers"] = sample_answers(on_cpu, *self.shape[1:])
        output.finish(files, details)


def _with_own_rate(recipe: Recipe) -> schema.Train:
    if recipe.train.lr != "own":
        return recipe.train
    manifest = manifest_of(recipe, "recover")
    if manifest is None or not manifest.details.get("student_lr", 0) > 0:
        raise _no_own_rate(recipe)
    return recipe.train.model_copy(update={"lr": manifest.details["student_lr"]})


def _no_own_rate(recipe: Recipe) -> RedistillError:
    return RedistillError(
        f"train.lr is own, but the images in {recipe.folder('recover')} come with no learning rate above 0. Only an "
        "algorithm such as mtt learns one. Set train.lr to a number."
    )


def _growth(scores: Scores, class_names: list[str], memory: Memory | None) -> Growth | None:
    if memory is None:
        return None

    def group(names: list[str]) -> ClassGroup:
        own = np.isin(scores.targets, [class_names.index(name) for name in names])
        top1 = round(100 * float(np.mean((scores.predictions == scores.targets)[own])), 4) if own.any() else None
        unscored = [name for name in names if name not in (scores.per_class or {})]
        return ClassGroup(classes=names, top1=top1, val_images=int(own.sum()), without_val_images=unscored)

    old = [name for name in class_names if name in memory.classes]
    old_group = group(old).model_copy(update={"unchecked": memory.photos_unknown})
    return Growth(old=old_group, new=group([name for name in class_names if name not in old]))


def plan(recipe: Recipe, inputs: Products, output: Output) -> TrainJob:
    recipe = with_own_labels(recipe, inputs)
    settings = recipe.train
    labels = LABEL_SOURCES[settings.labels](recipe, inputs)
    layout, columns = labels.layout, len(labels.layout.columns)
    labelling_flops = labels.check()
    if not isinstance(inputs.images, PlannedImages):
        _with_own_rate(recipe)
    elif settings.lr == "own" and not declared_needs(recipe.recover)[-1].student:
        raise _no_own_rate(recipe)
    preprocessing = _own_preprocessing(recipe, layout.model_info)
    channels = input_channels(settings.model, preprocessing.channels)

    chosen = layout.chosen_classes or recipe.recover.classes is not None
    val = validation_images(inputs.split, layout.model_info.classes, layout.columns, chosen)
    if val is None:
        warn("there are no validation images, so the student gets no score. Set data.val.")
    val, overlap = without_overlap(val, labels.origins(), labels.given_images(), inputs.split, recipe.run_dir)

    shape = columns, channels, preprocessing.image_size
    model, downloads = model_for_checks(settings.model, initial_weights(settings), *shape)
    sizes = growing_sizes(settings.first_image_size, preprocessing.image_size)
    forward_flops = statistics.fmean(try_model(settings.model, model, columns, channels, size) for size in sizes)
    views = layout.views * labels.epochs
    what = settings.model
    passes = 3 * views
    copies = 7  # With the optimiser's state, in two checkpoints, for a moment.
    if settings.freeze:
        head_of(settings.model, model, channels, preprocessing.image_size)
        what = f"a head on {settings.model}"
        passes = images_to_embed(recipe, labels, val, preprocessing)
        copies = 1
    work = Work(
        summary=f"train {what} for {labels.epochs} epochs ({views:,} views) on {settings.labels} labels",
        files=lambda: [MODEL, REPORT, IMAGE_LABELS] if settings.labels == "image" else [MODEL, REPORT],
        disk_bytes=copies * sum(tensor.nbytes for tensor in model.parameters()),
        cache_bytes=inputs.require_images(recipe).decoded_bytes(layout.model_info),
        flops=forward_flops * passes + labelling_flops * views,
        steps=layout.batches * labels.epochs,
        downloads=[*labels.downloads(), *downloads],
        uses_teacher=settings.labels == "online",
    )
    if has_batchnorm(model) and not settings.freeze:
        on_its_ranks = partial(ranks_for_batchnorm, layout.batch_size, settings)
        work = replace(work, on_its_ranks=on_its_ranks, eager_cpu_flops=work.flops)
    return TrainJob(recipe, inputs, output, work, inputs, labels, preprocessing, channels, val, overlap)


def images_to_embed(recipe: Recipe, labels: LabelSource, val: Source | None, preprocessing: Preprocessing) -> int:
    """A frozen student embeds each distinct view, and the validation images unless its teacher has their features."""
    views = labels.layout.views * labels.distinct_epochs
    teacher = labels.layout.model_info
    ours = recipe.train.model, initial_weights(recipe.train), preprocessing
    theirs = teacher.model, initial_weights(recipe.squeeze), teacher.preprocessing
    shares_features = recipe.squeeze.freeze and recipe.teacher.weights is None and ours == theirs
    return views if shares_features else views + len(val or ())


def _own_preprocessing(recipe: Recipe, labelled: ModelInfo) -> Preprocessing:
    """The labels' size, mean and std, unless the student has a size of its own, or weights with their own."""
    settings, teachers = recipe.train, labelled.preprocessing
    image_size = settings.image_size or teachers.image_size
    init = initial_weights(settings)
    of_teacher = labelled.model, recipe.teacher.weights or initial_weights(recipe.squeeze)
    # data.mean and data.std may correct what the teacher's weights say, and then they hold for the same weights here.
    if init and (settings.model, init) != of_teacher:
        known = weights.known_of(settings.model, init)[0]
        if known and known.channels == input_channels(settings.model, teachers.channels):
            return teachers.model_copy(update={"image_size": image_size, "mean": known.mean, "std": known.std})
    return teachers.model_copy(update={"image_size": image_size})


def spec(recipe: Recipe, inputs: Products) -> Spec:
    recipe = with_own_labels(recipe, inputs)
    labels = LABEL_SOURCES[recipe.train.labels](recipe, inputs)
    of_labels, identities = labels.identity()
    settings = recipe.settings("train", "seed", without=("train.val_every", "train.init", "train.original"))
    if init := initial_weights(recipe.train):
        identities["initial weights"] = weights.identity(recipe.train.model, init)
    loss, given = chosen_loss(recipe.train), recipe.train.options
    parts: list[Part[Any]] = [AUGMENTATIONS[recipe.train.augmentation]]
    if loss is not None:
        parts.append(loss)
    options = checked_options(parts, given, "train") if loss or recipe.train.augmentation != "none" else {}
    from_keys = loss.needs.keys if loss else ()
    own_options = {key: value for key, value in options.items() if key in given or key not in from_keys}
    settings |= {"train.epochs": labels.epochs, "train.options": own_options} | of_labels
    for code in (model_code(recipe.train.model), *(part.inputs(given, "train") for part in parts if part.code)):
        identities |= code
    require_whitenable(recipe)
    if recipe.data.whiten != "none" and not inputs.require_images(recipe).keeps_values:
        identities["whitening"] = inputs.split.train_identity("data.whiten", recipe.split_seed)
    return Spec(kind="student", settings=settings, inputs=identities)


def _validation_identity(recipe: Recipe, inputs: Products) -> str:
    return f"{inputs.split.val_identity()}, crop {recipe.data.val_crop}"


def compare(recipe: Recipe, inputs: Products, output: Output, asked: Asked) -> Status:
    """With other validation images, a finished student is only validated again."""
    manifest = output.manifest()
    validated = manifest is not None and manifest.details.get("validation") == _validation_identity(recipe, inputs)
    status = status_of_files(recipe, inputs, output, asked)
    return replace(status, done=status.done and validated)


STAGE = Stage(
    name="train",
    spec=spec,
    compare=compare,
    plan=plan,
    scored_on=lambda recipe, inputs: [inputs.split.val_identity(), recipe.settings("data.val_crop")],
    reuse="Leave out train.dir, or choose another.",
)
