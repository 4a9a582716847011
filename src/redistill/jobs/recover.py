"""Recover's job: which groups of images each rank makes, and driving their steps."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from torch import nn

from redistill.batches.cache import capacity_bytes
from redistill.engine.driver import Driver
from redistill.engine.preview import Preview
from redistill.errors import RedistillError
from redistill.jobs.job import Job
from redistill.jobs.originals import zca_of
from redistill.jobs.results import Results
from redistill.jobs.scoring import CHECKED_IMAGES, teacher_scores
from redistill.jobs.teachers import TeacherInfo
from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey, groups_a_pass
from redistill.methods.parts import starting_images
from redistill.methods.real_images import RealImages
from redistill.methods.registry import Distilled, Needs
from redistill.models.whitening import Space, without_whitening
from redistill.runtime.console import say, warn
from redistill.runtime.context import Runtime
from redistill.runtime.hardware import room_for_images
from redistill.runtime.metrics import Monitor
from redistill.runtime.ranks import Ranks
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source
from redistill.stages.recover import Recover
from redistill.store.checkpoints import load_checkpoint
from redistill.store.files import background_writes


@dataclass(frozen=True)
class RecoverJob(Job):
    teacher: TeacherInfo | None
    """None for a method that needs none."""
    groups: list[GroupKey]
    needs: list[Needs]
    results: Results
    real_passes: int
    """How often a teacher is shown a real image."""

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        """Each rank makes its share of the groups. Then they meet, and the manifest is written."""
        context = self.context(runtime, self.teacher.loaders() if self.teacher else [])
        passes, preview = self._my_passes(runtime, monitor), Preview(partial(self._validation, context))
        with runtime.ranks.apart(), background_writes(), closing(context):
            for keys in passes:
                runtime.watch.stop_if_asked()
                made, chosen = self._make(keys, context, replace(runtime, ranks=Ranks()), monitor, preview)
                self.results.save(keys, made, chosen, context.space, self._checkpoint(keys))
                if self.needs[-1].student:  # An algorithm's networks hold cycles, and the next group makes its own.
                    gc.collect()
        if self.teacher and self.needs[-1].teacher_share == 1 and any(needs.has_parts for needs in self.needs):
            self._report_recognition(runtime)
        with runtime.ranks.apart():
            if runtime.ranks.first:
                self.results.finish(self.groups, context.space, self.inputs.split, runtime)

    def _make(
        self, keys: list[GroupKey], context: RecoverContext, runtime: Runtime, monitor: Monitor, preview: Preview
    ) -> tuple[Distilled, list[int]]:
        """Also the real images that were chosen, if the result is just those."""
        settings = self.recipe.recover
        if not settings.optimise:  # RDED, random images and the coresets choose real images, and stop.
            start = starting_images(group := Group(keys[0], context))
            monitor.advance(len(start))
            monitor.numbers()
            return Distilled(start), group.chosen

        total, (logs, pictures) = settings.iterations, (10, 2) if len(self.groups) > 10 else (50, 10)
        remedy = "Lower recover.lr or the loss's weights, such as recover.r_bn, or set runtime.precision=fp32."
        if not any(needs.has_parts for needs in self.needs):
            remedy = "Lower the algorithm's rates in recover.options, or set runtime.precision=fp32."
        driver = Driver(total, self._checkpoint(keys), runtime, monitor, max(1, total // logs), remedy)
        stage = Recover(Group(keys[0], context, keys[1:], driver.done))
        rows = context.mosaic.tiles * sum(key.rows for key in keys)

        def show() -> None:
            images = stage.result().images.detach()
            monitor.picture("images", context.space.to_pixels(images))
            if (top1 := preview.top1(images, stage.group)) is not None:
                monitor.numbers(estimated_top1=top1)

        looks = dict.fromkeys([*range(0, total, max(1, total // pictures)), total], show)
        driver.run(lambda number: (rows, stage.step(number)), stage.state, looks)
        if context.real_images:
            context.real_images.end_group()
        return stage.result(), []

    def _validation(self, context: RecoverContext) -> RealImages | None:
        with suppress(RedistillError):  # Train says what is wrong with them.
            if val := self.inputs.split.val:
                return RealImages(
                    val, self.results.model_info.classes.indices(val.classes, val.where), context.space, 0
                )
        return None

    def pass_size(self, runtime: Runtime) -> int:
        """The most images, or tiles, that the teacher sees at once."""
        rows = max((key.rows for key in self.groups), default=1)
        groups_a_rank = -(-len(self.groups) // runtime.ranks.size)
        together = min(groups_a_pass(self.recipe.recover, rows, runtime.device), groups_a_rank)
        return self.results.mosaic.tiles * rows * together

    def context(
        self, runtime: Runtime, teachers: Sequence[Callable[[], nn.Module]], train: Source | None = None
    ) -> RecoverContext:
        """A dry run gives stand-ins for the `teachers`, and a few of the real images as `train`."""
        recipe, model_info, split = self.recipe, self.results.model_info, self.inputs.split
        seed, is_real_run = recipe.seed_of("recover"), train is None
        zca = zca_of(recipe, split, model_info.preprocessing) if is_real_run else None
        space, real, stored = Space(model_info.preprocessing, runtime.device, zca), None, None
        if any(needs.real_images for needs in self.needs):
            train = split.train if train is None else train
            indices = model_info.classes.indices(train.classes, train.where)
            # On a CPU, the teacher takes far longer than decoding does, as if the images were cached.
            workers = runtime.workers(all_cached=True)
            room = min(capacity_bytes(recipe.data.cache_mb), room_for_images(runtime.device))
            real = RealImages(train, indices, space, seed, workers, room)
            stored = self.teacher.stored_features(split) if self.teacher and is_real_run else None
        experts = self.inputs.experts if self.needs[-1].experts and is_real_run else None
        return RecoverContext(
            recipe.recover,
            seed,
            [partial(without_whitening, load) for load in teachers],  # The images are whitened already.
            space,
            len(model_info.classes.names),
            real,
            self.pass_size(runtime),
            runtime if any(needs.has_parts for needs in self.needs) else runtime.without_fp16(),
            recipe.student,
            bool(recipe.data.mirror),
            experts.load(runtime.device) if experts else None,
            stored.rows if stored else None,
            self.teacher is not None and self.teacher.is_pretrained,
        )

    def _checkpoint(self, keys: Sequence[GroupKey]) -> Path:
        return self.output.checkpoint(keys[0].name + (f"x{len(keys)}" if len(keys) > 1 else ""))

    def _my_passes(self, runtime: Runtime, monitor: Monitor) -> list[list[GroupKey]]:
        """A run of the missing groups, so that few ranks need any one class. Starts the monitor at the right step.

        A pass is one group, or on a GPU a few small ones.
        """
        ranks, settings = runtime.ranks, self.recipe.recover

        def into_passes(keys: Sequence[GroupKey]) -> list[list[GroupKey]]:
            passes = []
            for (rows, begun), run in groupby(keys, lambda key: (key.rows, self._checkpoint([key]).exists())):
                alike, count = list(run), 1 if begun else groups_a_pass(settings, rows, runtime.device)
                passes += [alike[start : start + count] for start in range(0, len(alike), count)]
            return passes

        missing = ranks.from_first(lambda: [key for key in self.groups if not self.results.has(key)])
        passes = into_passes([missing[at] for at in np.array_split(np.arange(len(missing)), ranks.size)[ranks.rank]])
        steps = settings.iterations if settings.optimise else 1
        begun = sum(saved.step for keys in passes if (saved := load_checkpoint(self._checkpoint(keys))))
        total = max(len(passes), len(into_passes(ranks.share(self.groups)))) * steps
        monitor.start(total, total - len(passes) * steps + begun)
        return passes

    def _report_recognition(self, runtime: Runtime) -> None:
        """Images that their own teacher gets wrong teach a student nothing, though every loss may have fallen."""
        settings, classes = self.recipe.recover, tuple(range(len(self.results.model_info.classes.names)))
        saved = FolderSource(self.output.folder)
        sample, teacher = saved.subset(saved.spread(CHECKED_IMAGES)), self.inputs.require_teacher(self.recipe)
        scores = teacher_scores(teacher, sample, classes, 1.0, runtime, self.results.mosaic.across)
        top1, count = scores.top1 or 0.0, scores.val_images
        say(f"recover: the teacher gets {round(top1 * count / 100)} of {count} images right ({top1:.0f} %)")
        if top1 >= (100 + 100 / len(classes)) / 2:
            return
        remedy = "Raise recover.iterations, or change recover.lr."
        if settings.r_bn != "auto" and any("r_bn" in needs.keys for needs in self.needs):
            remedy = (
                f"The statistics may drown the class: recover.r_bn ({settings.r_bn}) must suit this "
                "teacher's scale. Set recover.r_bn=auto or lower it, or raise recover.iterations."
            )
        warn(
            f"the teacher gets only {top1:.0f} % of the recovered images right, so a student may learn little. {remedy}"
        )
