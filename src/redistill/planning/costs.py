"""What each job will cost on this machine, for `--dry-run`: each stage's own step, on stand-in inputs.

Nothing here writes or downloads.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from redistill.batches.cache import capacity_bytes
from redistill.batches.views import Batch
from redistill.fetcher import BatchKey
from redistill.jobs.experts import ExpertsJob
from redistill.jobs.job import Job
from redistill.jobs.recover import RecoverJob
from redistill.jobs.recover_plan import view_area
from redistill.jobs.relabel import RelabelJob
from redistill.jobs.squeeze import SqueezeJob
from redistill.jobs.teachers import TeacherInfo
from redistill.jobs.train import TrainJob, images_to_embed
from redistill.labels.plan import Plan
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.models.frozen import Backbone, Labeller, images_a_call
from redistill.models.registry import build_model, try_model
from redistill.planning.timing import Trial, estimate
from redistill.recipe.schema import Optimisation
from redistill.runtime.console import size_text
from redistill.runtime.context import Runtime
from redistill.runtime.failures import is_out_of_memory
from redistill.sources.split import members_by_class
from redistill.stages.recover import Recover
from redistill.stages.relabel import Relabel
from redistill.stages.squeeze import Squeeze
from redistill.stages.train import Train
from redistill.training.learner import Learner

Shape = tuple[int, int, int]
"""A network's classes, channels and image size."""

_FLOPS_OF_REAL_IMAGES = 3e10  # For each class. The teacher's passes over all of them are timed apart.
_MOST_REAL_IMAGES = 256


def cost_of(job: Job, runtime: Runtime) -> tuple[float, list[str]]:
    """The job's seconds, and lines that give its size, time and memory."""
    work, capacity = job.work, capacity_bytes(job.recipe.data.cache_mb)
    cache = size_text(work.cache_bytes)
    if work.cache_bytes > capacity:
        cache = f"{size_text(capacity)} of {cache} (the rest is read from disk)"
    flops = f", {work.flops / 1e12:,.1f} TFLOP" if work.flops else ""  # A plug-in may declare none.
    size = f"{work.steps:,} steps{flops}; disk {size_text(work.disk_bytes)}; cache {cache}"
    try:
        trials = [trial for trial in _trials(job, runtime) if trial.total_units]
        loaded = psutil.Process().memory_info().rss  # Python, torch and the networks.
        estimates = [estimate(trial, runtime) for trial in trials]
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return 0, [size, "it will not fit: a step ran out of memory"]
    if not estimates:
        return 0, [size, "no teacher or student runs, so its time is not estimated"]
    seconds = sum(seconds for seconds, _ in estimates)
    memory = max(memory for _, memory in estimates) + min(work.cache_bytes, capacity)
    if runtime.device.type == "cpu":
        memory += loaded
    where = runtime.device.type if runtime.ranks.size == 1 else f"each of {runtime.ranks.size} ranks"
    return seconds, [size, f"time about {duration_text(seconds)}; memory about {size_text(memory)} on {where}"]


def estimated_seconds(job: Job, runtime: Runtime) -> float:
    with runtime.tuned():
        return cost_of(job, runtime)[0]


def duration_text(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(1, round(seconds))} s"


def _trials(job: Job, runtime: Runtime) -> list[Trial]:
    """The kinds of step that the job repeats."""
    recipe = job.recipe
    if isinstance(job, RecoverJob):
        return _of_recover(job, runtime)
    if isinstance(job, RelabelJob):
        views = job.layout.views * job.layout.epochs
        group = recipe.relabel.teacher_group or job.layout.batch_size if recipe.relabel.teacher_mode == "train" else 0
        return [_labelling(job.inputs.require_teacher(recipe), job.layout.batch_size, views, runtime, group)]
    if isinstance(job, ExpertsJob):
        plans, model = job.plans(0), job.model_info.model
        views = plans.views * job.epochs * recipe.experts.runs
        return [replace(_training(Squeeze, model, job.shape, recipe.experts, plans.batch_size, views), shared=False)]
    if isinstance(job, SqueezeJob):
        model, shape = job.model_info.model, job.model_info.shape
        if recipe.squeeze.freeze:
            return [_embedding(model, shape, len(job.inputs.split.train) + len(job.val or ()), runtime)]
        return [_training(Squeeze, model, shape, recipe.squeeze, job.plans.batch_size, job.plans.views * job.epochs)]

    assert isinstance(job, TrainJob)
    settings, batch_size = recipe.train, job.labels.layout.batch_size
    views = job.labels.layout.views * job.labels.epochs
    if settings.freeze:
        images = images_to_embed(recipe, job.labels, job.val, job.preprocessing)
        found = [_embedding(settings.model, job.shape, images, runtime)]
    else:
        found = [_training(Train, settings.model, job.shape, settings, batch_size, views)]
    if settings.labels == "online":
        found.append(replace(_labelling(job.inputs.require_teacher(recipe), batch_size, views, runtime), shared=True))
    return found


def noise_batch(views: int, shape: Shape, device: torch.device, teacher_group: int = 0) -> Batch:
    images = torch.randn(views, shape[2], shape[2], shape[1], device=device).permute(0, 3, 1, 2)
    logits, zeros = torch.randn(views, shape[0], device=device), torch.zeros(views, dtype=torch.int64, device=device)
    plan = Plan(np.arange(views), np.zeros((views, 4), np.int64), np.zeros(views, bool), teacher_group=teacher_group)
    return Batch(images, logits, zeros, zeros, zeros, 0.5, BatchKey(0, 0), plan, views)


def _training(kind: type[Train], name: str, shape: Shape, settings: Optimisation, batch_size: int, views: int) -> Trial:
    model, settings = build_model(name, *shape), settings.model_copy(update={"lr": 1e-6})  # `own` has no number yet.

    def begin(runtime: Runtime, rows: int) -> Callable[[], object]:
        stage = kind(Learner(copy.deepcopy(model).train(), shape[1], settings, rows, runtime), settings, 1, 1)
        return partial(stage.step, 0, noise_batch(rows, shape, runtime.device))

    return Trial(begin, batch_size, views, 3 * try_model(name, model, *shape), shared=True)


def _labelling(teacher: TeacherInfo, batch_size: int, views: int, runtime: Runtime, group: int = 0) -> Trial:
    """`group`: the views that a train-mode teacher sees at once, or 0 in eval mode."""
    (models, flops), info = teacher.try_out(), teacher.model_info

    def stage(runtime: Runtime) -> Relabel:
        return Relabel(Labeller(copy.deepcopy(models), info.preprocessing, runtime, train_mode=bool(group)))

    def begin(runtime: Runtime, rows: int) -> Callable[[], object]:
        return partial(stage(runtime).step, noise_batch(rows, info.shape, runtime.device, group))

    return Trial(begin, batch_size, views, sum(flops), most_at_once=group or stage(runtime).teacher.chunk)


def _embedding(name: str, shape: Shape, images: int, runtime: Runtime) -> Trial:
    """Beside a frozen backbone's passes, the head takes no time."""
    model = build_model(name, *shape)

    def begin(runtime: Runtime, rows: int) -> Callable[[], object]:
        return partial(Backbone(model, *shape[1:], runtime), noise_batch(rows, shape, runtime.device).images)

    return Trial(begin, images_a_call(shape[2], runtime.device), images, try_model(name, model, *shape))


def _of_recover(job: RecoverJob, runtime: Runtime) -> list[Trial]:
    """The algorithm runs on some of the first group's classes, with a few real images, and untrained experts."""
    settings, info = job.recipe.recover, job.results.model_info
    models, flops = job.teacher.try_out() if job.teacher else ([], [0.0])
    found = []
    if settings.optimise and job.groups:
        key, area = job.groups[0], view_area(settings, models, info.preprocessing)
        by_class = len(key.classes) > 1
        rows_a_unit = len(key.slots) if by_class else 1

        def begin(runtime: Runtime, units: int) -> Callable[[], object]:
            few = key._replace(classes=key.classes[:units]) if by_class else key._replace(slots=key.slots[:units])
            stage, numbers = Recover(_stand_in_group(job, few, models, max(flops), runtime)), count()
            return lambda: stage.step(next(numbers) % settings.iterations)

        total = sum(group.rows for group in job.groups) / rows_a_unit * settings.iterations * area
        flops_a_unit = 2 * max(flops) * job.needs[-1].teacher_share * rows_a_unit * job.results.mosaic.tiles
        found.append(Trial(begin, key.rows // rows_a_unit, total, flops_a_unit))
    if job.teacher:
        found.append(_labelling(job.teacher, settings.batch_size, job.real_passes, runtime))
    return found


def _stand_in_group(
    job: RecoverJob, key: GroupKey, models: Sequence[nn.Module], flops: float, runtime: Runtime
) -> Group:
    train: Any = []
    if any(needs.real_images for needs in job.needs):
        each = int(np.clip(_FLOPS_OF_REAL_IMAGES / max(flops, 1), 2, _MOST_REAL_IMAGES))
        train = job.inputs.split.train
        train = train.subset(np.sort(np.concatenate([members[:each] for members in members_by_class(train)])))
    group = Group(key, job.context(runtime, [partial(copy.deepcopy, model) for model in models], train))
    if job.needs[-1].experts:
        states = [group.network().state_dict() for _ in range(min(job.recipe.experts.snapshots, 7))]
        run = [states[number % len(states)] for number in range(job.recipe.experts.snapshots)]
        group.context.experts = [run] * job.recipe.experts.runs
    return group
