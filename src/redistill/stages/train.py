"""Train: a student learns from exactly the batches that the teacher labelled."""

from collections.abc import Generator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import safetensors.torch
from torch import nn

from redistill.batches.cache import capacity_bytes
from redistill.batches.views import Batch
from redistill.models import weights
from redistill.models.card import Card, Classes, Preprocessing
from redistill.models.registry import build_model, input_channels, try_model
from redistill.recipe.parts import checked_options
from redistill.recipe.schema import Recipe
from redistill.runtime.console import warn
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.source import Source
from redistill.stages.label_sources import LABEL_SOURCES, LabelSource, OpenLabels
from redistill.stages.products import Products
from redistill.stages.scoring import checked_overlap, validation_images
from redistill.stages.stage import Job, Stage, Status, Work, differences_of, output_for
from redistill.stages.teachers import MODEL
from redistill.store.files import pack_tensors
from redistill.store.manifest import Spec
from redistill.store.output import Output
from redistill.store.report import REPORT, Report
from redistill.training.learner import Learner, ranks_for_batch
from redistill.training.loop import Course, fit, validate
from redistill.training.losses import chosen_loss, student_loss
from redistill.training.resizing import Resizer, growing_sides
from redistill.training.validation import Scores, Validation, centre_share


@dataclass(frozen=True)
class TrainJob(Job):
    labels: LabelSource
    preprocessing: Preprocessing
    """The student's own. It has one channel for grey images, even if the model repeats that for three."""
    val: Source | None
    val_overlap: int

    def on_its_ranks(self, runtime: Runtime) -> AbstractContextManager[Runtime | None]:
        return ranks_for_batch(self.labels.layout.batch_size, self.recipe.train, runtime)


def run(job: TrainJob, runtime: Runtime, monitor: Monitor) -> None:
    recipe, settings, layout = job.recipe, job.recipe.train, job.labels.layout
    labels = job.labels.open(runtime)
    spare = capacity_bytes(recipe.data.cache_mb) - labels.cached_bytes
    validation = Validation(job.val, job.preprocessing, recipe.data.val_crop, spare, runtime) if job.val else None

    runtime.seed_torch(recipe.seed_of("train"), 1)
    model, channels = _model(recipe, len(layout.columns), job.preprocessing)
    learner = Learner(model, channels, settings, student_loss(settings), layout.batch_size, runtime)
    if (trained := job.output.manifest()) is not None:  # Only the validation images have changed.
        state = safetensors.torch.load(trained.read_file(job.output.folder, MODEL))
        weights.load_state(settings.model, learner.result, state, str(job.output.folder / MODEL))
        scores = validate(learner, validation, runtime)
    else:
        course = Course(
            settings,
            recipe.seed_of("train"),
            job.labels.epochs,
            layout.batches,
            lambda steps: _as_the_student_sees(job, labels, steps, runtime),
            job.preprocessing,
            validation,
        )
        scores = fit(learner, course, job.output.checkpoint(), runtime, monitor)
    scores.warn_of_hidden_failures("student")
    if runtime.ranks.first:
        _save(job, learner, scores)


def _as_the_student_sees(
    job: TrainJob, labels: OpenLabels, steps: range, runtime: Runtime
) -> Generator[Batch, None, None]:
    sides = growing_sides(job.recipe.train.first_image_size, job.preprocessing.image_size)
    resize = Resizer(job.labels.layout.card.preprocessing, job.preprocessing, sides, runtime.device)
    with closing(labels.batches(steps)) as batches:
        for step, batch in zip(steps, batches, strict=True):
            yield resize(batch, step / job.work.steps)


def _save(job: TrainJob, learner: Learner, scores: Scores) -> None:
    recipe, layout, output = job.recipe, job.labels.layout, job.output
    repeats = learner.channels // job.preprocessing.channels
    repeated = {"mean": job.preprocessing.mean * repeats, "std": job.preprocessing.std * repeats}
    preprocessing = job.preprocessing.model_copy(update=repeated)
    card = Card(model=recipe.train.model, classes=Classes(names=tuple(layout.class_names)), preprocessing=preprocessing)
    report = Report(
        top1=scores.top1,
        top5=scores.top5,
        val_images=scores.val_images,
        per_class=scores.per_class,
        balanced_top1=scores.balanced_top1,
        val_overlap=job.val_overlap,
        model=card.model,
        classes=layout.class_names,
        **preprocessing.model_dump(),
        grey=repeats > 1,
        val_crop=centre_share(recipe.data.val_crop, preprocessing.image_size),
        labels=recipe.train.labels,
        epochs=job.labels.epochs,
        views=job.labels.epochs * layout.views,
    )
    files = {
        MODEL: output.write(MODEL, pack_tensors(weights.plain_state(learner.result), card.model_dump(mode="json"))),
        REPORT: output.write(REPORT, (report.model_dump_json(indent=1) + "\n").encode()),
    }
    output.finish(files, {"validation": _validation_identity(recipe, job.before)})


def plan(recipe: Recipe, before: Products) -> TrainJob:
    settings = recipe.train
    labels = LABEL_SOURCES[settings.labels](recipe, before)
    layout, columns = labels.layout, len(labels.layout.columns)
    labelling_flops = labels.check()
    preprocessing = layout.card.preprocessing
    preprocessing = preprocessing.model_copy(update={"image_size": settings.image_size or preprocessing.image_size})

    chosen = layout.chosen_classes or recipe.recover.classes is not None
    val = validation_images(before.split, layout.card.classes, layout.columns, chosen)
    if val is None:
        warn("there are no validation images, so the student gets no score. Set data.val.")
    overlap = checked_overlap(val, labels.origins(), labels.given_images(), before.split, recipe.run_dir) if val else 0

    model, channels = _model(recipe, columns, preprocessing)
    sides = growing_sides(settings.first_image_size, preprocessing.image_size)
    flops = sum(3 * try_model(settings.model, model, columns, channels, side) for side in sides) / len(sides)
    views = layout.views * labels.epochs
    work = Work(
        summary=f"train {settings.model} for {labels.epochs} epochs ({views:,} views) on {settings.labels} labels",
        files=lambda: [MODEL, REPORT],
        disk_bytes=7 * sum(tensor.nbytes for tensor in model.parameters()),  # With two checkpoints, for a moment.
        cache_bytes=before.require_images(recipe).decoded_bytes(layout.card),
        flops=(flops + labelling_flops) * views,
        steps=layout.batches * labels.epochs,
        downloads=labels.downloads(),
    )
    return TrainJob(recipe, before, _output(recipe, labels), work, before, labels, preprocessing, val, overlap)


def _model(recipe: Recipe, columns: int, preprocessing: Preprocessing) -> tuple[nn.Module, int]:
    """A new student, and the channels that it takes."""
    channels = input_channels(recipe.train.model, preprocessing.channels)
    return build_model(recipe.train.model, columns, channels, preprocessing.image_size), channels


def _output(recipe: Recipe, labels: LabelSource) -> Output:
    of_labels, inputs = labels.identity()
    settings = recipe.settings("train", "seed", without=("train.val_every", "train.options"))
    settings |= {"train.epochs": labels.epochs} | of_labels
    if (loss := chosen_loss(recipe.train)) is not None:
        given = recipe.train.options
        options = checked_options([loss], given, "train")
        if own := {key: value for key, value in options.items() if key in given or key not in loss.needs.keys}:
            settings["train.options"] = own
        inputs |= loss.code
    return output_for(recipe.folder("train"), Spec(kind="student", settings=settings, inputs=inputs))


def _validation_identity(recipe: Recipe, before: Products) -> str:
    return f"{before.split.val_identity()}, crop {recipe.data.val_crop}"


def status(recipe: Recipe, before: Products, alone: bool) -> Status:
    """With other validation images, a finished student is only validated again."""
    output = _output(recipe, LABEL_SOURCES[recipe.train.labels](recipe, before))
    manifest = output.manifest()
    validated = manifest is not None and manifest.details.get("validation") == _validation_identity(recipe, before)
    return Status(output, differences_of(output), validated and output.is_finished())


STAGE = Stage(
    "train",
    lambda recipe, before, alone: None,
    lambda recipe: False,
    status,
    plan,
    run,
    lambda recipe, before: before,
    reuse="Leave out train.dir, or choose another.",
)
