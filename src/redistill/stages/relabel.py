"""Relabel: show the teacher every batch that the student will see, and store its plan and logits."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.loading.stream import stream
from redistill.loading.views import Batch
from redistill.models.teacher import Labeller
from redistill.runtime.console import say, size_text
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.stages.stage import Needs, Stage
from redistill.stages.teacher_check import check_teacher
from redistill.store.codecs import plain_codec
from redistill.store.labels import LabelWriter, Layout, finish_store, read_catalog
from redistill.store.manifest import MANIFEST, Spec, read_manifest
from redistill.store.plan import Plan

_PLAN_BYTES = 10
_ALWAYS_READ_BYTES = 250_000_000


def label(
    batches: Iterator[Batch], teacher: Labeller, runtime: Runtime, monitor: Monitor
) -> list[tuple[Plan, np.ndarray]]:
    """One shard's plans and logits. The logits stay on the device until its end, so the host never waits between."""
    plans, logits = [], []
    for batch in batches:
        runtime.watch.stop_if_asked()
        plans.append(batch.plan)
        logits.append(teacher(batch.images, batch.plan.teacher_group))
        monitor.advance(len(batch))
    together = torch.cat(logits)
    if not together.abs().max() < torch.finfo(torch.float16).max:
        raise RedistillError(
            "relabel: the teacher's logits are NaN or huge. Check its weights, or set runtime.precision=fp32."
        )
    monitor.numbers(confidence=100 * together.softmax(dim=1).amax(dim=1).mean().item())
    return list(zip(plans, (part.numpy() for part in together.cpu().split([len(plan) for plan in plans])), strict=True))


class Relabel(Stage):
    name = "relabel"

    def unneeded(self) -> str | None:
        if self.recipe.train.labels != "stored":
            return f"train.labels is {self.recipe.train.labels}"
        manifest = read_manifest(self.folder / MANIFEST)
        converted = manifest and manifest.spec.kind == "labels" and "teacher" not in manifest.spec.inputs
        return f"the imported or compressed labels in {self.folder} are used as they are" if converted else None

    def spec(self) -> Spec:
        return Spec(
            kind="labels",
            settings=self.recipe.settings("relabel", "seed", "data.skip_unreadable", without=("relabel.epochs",)),
            inputs={"teacher": self.inputs.teachers.identity, "images": self.inputs.images_identity},
            extent={"relabel.epochs": self.recipe.relabel.epochs},
        )

    def differences(self) -> list[str]:
        """A damaged shard is no difference: it is rebuilt."""
        found, manifest = self.output.differences(), self.output.manifest()
        if manifest and manifest.spec.kind == "labels" and not self.inputs.expected_images:
            with suppress(RedistillError):
                images, skipped = self.inputs.listed_images, manifest.details_as(Layout, self.folder).skipped
                changes = images.changes(read_catalog(self.folder, manifest), skipped, deep=images.is_small)
                found += [f"in {images.root}, {change}" for change in changes]
        return found

    def is_done(self, thorough: bool) -> bool:
        manifest = self.output.manifest()
        if manifest is None or not self.output.is_finished():
            return False
        return not manifest.problems(self.folder, deep=thorough or manifest.bytes <= _ALWAYS_READ_BYTES)

    def prepare(self) -> Needs:
        card = self.inputs.teachers.card
        self.layout = layout = self.inputs.layout(card)
        flops, views = sum(self.inputs.teachers.try_out()[1]), layout.views * layout.epochs
        self.inputs.expected_labels = self.output.spec, layout
        return Needs(
            work=f"label {views:,} views ({layout.epochs} epochs of {layout.images:,} images) with {len(layout.columns):,} logits each",
            files=layout.file_names(),
            disk_bytes=round(views * (plain_codec(layout.codec, len(layout.columns)).view_bytes() + _PLAN_BYTES)),
            cache_bytes=self.inputs.image_cache_bytes(card),
            flops=flops * views,
            steps=layout.batches * layout.epochs,
            less_disk="Free some space, lower relabel.epochs, or set train.labels=online.",
        )

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        layout, ranks = self.layout, runtime.ranks
        check_teacher(self.inputs, runtime)
        teacher = self.inputs.labeller(layout, runtime)
        views = self.inputs.planned_views(layout, runtime.device)
        codec = plain_codec(layout.codec, len(layout.columns))
        writer = LabelWriter(self.output, layout)
        unsound = [shard for shard in ranks.share(layout.shards()) if not writer.keep_if_sound(shard)]
        mine = ranks.share(sorted((shard for part in ranks.gather(unsound) for shard in part), key=lambda s: s.start))
        left = sum(map(len, mine))
        total = max(left, sum(map(len, ranks.share(layout.shards()))))
        monitor.start(total, total - left)
        if total == left:
            monitor.picture("batch", layout.teacher.preprocessing.to_pixels(views[BatchKey(0, 0)].images))
        keys = (BatchKey(*divmod(number, layout.batches)) for shard in mine for number in shard)
        with ranks.apart(), writer, closing(stream(views, keys, runtime)) as batches:
            for shard in mine:
                writer.write(shard, label(islice(batches, len(shard)), teacher, runtime, monitor), codec)
        shards = {name: entry for part in ranks.gather(writer.files) for name, entry in part.items()}
        if ranks.first:
            finish_store(self.output, layout, self.inputs.images.catalog(views.fetch.targets), codec, shards)
        say(f"labels: {size_text(sum(entry.bytes for entry in shards.values()))} in {self.folder}")
