"""Recover: make a few images a class, by optimising them against the teacher or by selecting real ones."""

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.methods import schedules
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.methods.real_images import RealImages
from redistill.methods.synthesis import Synthesis, starting_images
from redistill.methods.workbench import Workbench
from redistill.runtime.console import say, warn
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.decode import encode
from redistill.sources.folder import FolderSource
from redistill.stages.recover_plan import RecoverJob, plan, read, status, unneeded
from redistill.stages.scoring import check_teacher, teacher_top1
from redistill.stages.stage import Stage
from redistill.store.background import background_writes, in_background
from redistill.store.checkpoints import checkpoint_step
from redistill.store.files import locked
from redistill.store.manifest import FileEntry
from redistill.training.driver import Steps


def run(job: RecoverJob, runtime: Runtime, monitor: Monitor) -> None:
    check_teacher(job.recipe, job.before, runtime)
    bench = workbench(job, runtime)
    make = _optimised if job.recipe.recover.optimise else _selected
    mine = _my_share(job, runtime, monitor)
    with runtime.ranks.apart(), background_writes():
        for key in mine:
            runtime.watch.stop_if_asked()
            images = make(job, Group(key, bench), monitor)
            _save(job, key, job.card.preprocessing.to_pixels(images))
    if job.recipe.recover.optimise:
        _report_recognition(job, runtime)
    if runtime.ranks.first:
        _finish(job)


def _optimised(job: RecoverJob, group: Group, monitor: Monitor) -> torch.Tensor:
    settings = group.settings
    logs, pictures = (10, 2) if len(job.groups) > 10 else (50, 10)
    synthesis = Synthesis(group)
    checkpoint = job.output.checkpoint(GroupKey(group.classes, group.slots).name)
    log_every = max(1, settings.iterations // logs)
    remedy = "Lower recover.lr or the loss's weights, such as recover.r_bn, or set runtime.precision=fp32."
    for step in Steps(synthesis, settings.iterations, checkpoint, group.bench.runtime, monitor, log_every, remedy):
        step.record(synthesis.step(step.number), len(group.targets), schedules.learning_rate(settings, step.number))
        if step.ends(max(1, settings.iterations // pictures)):
            monitor.picture("images", job.card.preprocessing.to_pixels(synthesis.result()))
    return synthesis.result()


def _selected(job: RecoverJob, group: Group, monitor: Monitor) -> torch.Tensor:
    images = starting_images(group)
    if not images.isfinite().all():
        raise RedistillError(f"recover.start {group.settings.start} gave images that are NaN or infinite")
    monitor.advance(len(images))
    monitor.numbers()
    monitor.picture("images", job.card.preprocessing.to_pixels(images))
    return images


def workbench(job: RecoverJob, runtime: Runtime) -> Workbench:
    recipe, preprocessing = job.recipe, job.card.preprocessing
    seed = recipe.seed_of("recover")
    real = None
    if any(needs.real_images for needs in job.needs):
        train = job.before.split.train
        indices = job.card.classes.indices(train.classes, train.where)
        real = RealImages(train, indices, preprocessing, seed, runtime.device)
    teachers = job.before.require_teacher(recipe).loaders()
    return Workbench(recipe.recover, seed, teachers, preprocessing, real, max(key.rows for key in job.groups), runtime)


def _my_share(job: RecoverJob, runtime: Runtime, monitor: Monitor) -> list[GroupKey]:
    """A run of the missing groups, so that few ranks need any one class. Starts the monitor at the right step."""
    ranks, settings = runtime.ranks, job.recipe.recover
    missing = ranks.from_first(lambda: [key for key in job.groups if not job.is_saved(key)])
    mine = [missing[at] for at in np.array_split(np.arange(len(missing)), ranks.size)[ranks.rank]]
    steps = settings.iterations if settings.optimise else 1
    total = max(len(mine), len(ranks.share(job.groups))) * steps
    resumed = sum(checkpoint_step(job.output.checkpoint(key.name)) for key in mine)
    monitor.start(total, total - len(mine) * steps + resumed)
    return mine


def _save(job: RecoverJob, key: GroupKey, images: torch.Tensor) -> None:
    """`images`: from 0 to 1."""
    settings = job.recipe.recover
    quality = settings.jpeg_quality if settings.format == "jpeg" else settings.quality
    pixels = (images * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()

    def write() -> None:
        for name, image in zip(job.files_of(key), pixels, strict=True):
            if not (job.output.folder / name).exists():
                job.output.write(name, encode(image, settings.format, quality))
        job.output.checkpoint(key.name).unlink(missing_ok=True)

    in_background(write)


def _report_recognition(job: RecoverJob, runtime: Runtime) -> None:
    """Images that their own teacher gets wrong teach a student nothing, though every loss may have fallen."""
    columns = tuple(range(len(job.card.classes.names)))
    top1, count = teacher_top1(job.recipe, job.before, FolderSource(job.output.folder), columns, 1.0, runtime)
    say(f"recover: the teacher gets {round(top1 * count / 100)} of {count} images right ({top1:.0f} %)")
    if top1 < (100 + 100 / len(columns)) / 2:
        remedy = "Raise recover.iterations, or change recover.lr."
        if any("r_bn" in needs.keys for needs in job.needs):
            remedy = (
                f"The statistics may drown the class: recover.r_bn ({job.recipe.recover.r_bn}) must suit this "
                "teacher's scale. Set recover.r_bn=auto or lower it, or raise recover.iterations."
            )
        warn(
            f"the teacher gets only {top1:.0f} % of the recovered images right, so a student may learn little. {remedy}"
        )


def _finish(job: RecoverJob) -> None:
    folder = job.output.folder
    files = {name: FileEntry.of((folder / name).read_bytes()) for name in job.work.files()}
    with locked(folder, ".lock-manifest", wait_seconds=600):  # Other jobs may be finishing too.
        if earlier := job.output.manifest():
            files |= earlier.files
        job.output.finish(files, {"teacher": job.card.model})


STAGE = Stage(
    "recover",
    unneeded,
    lambda recipe: True,
    status,
    plan,
    run,
    read,
    reuse="To use those images as they are, run `redistill relabel` and `redistill train` alone.",
)
