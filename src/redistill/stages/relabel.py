"""Relabel: show the teacher every batch that the student will see, and store its plan and logits."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count, islice

import numpy as np
import torch

from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.labels.codecs.choosing import Choice, Fitted, unpack_codec
from redistill.labels.plan import Plan
from redistill.labels.store import CODEC, Layout, catalog_bytes, read_catalog
from redistill.labels.writing import LabelWriter, choose_codec
from redistill.models.frozen import Labeller
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.stages.stage import Needs, Stage
from redistill.stages.teacher_check import check_teacher
from redistill.store.manifest import MANIFEST, Spec, read_manifest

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
        # Under a budget for the whole store, more epochs would change the earlier ones.
        growing = () if self.recipe.relabel.max_mb else ("relabel.epochs",)
        return Spec(
            kind="labels",
            settings=self.recipe.settings("relabel", "seed", "data.skip_unreadable", without=growing),
            inputs={"teacher": self.inputs.teachers.identity, "images": self.inputs.images_identity},
            extent=self.recipe.settings(*growing),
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
        self._choice = self._choose_codec()
        self.inputs.expected_labels = self.output.spec, layout
        return Needs(
            work=f"label {views:,} views ({layout.epochs} epochs of {layout.images:,} images) "
            f"with {len(layout.columns):,} logits each",
            files=layout.file_names(),
            disk_bytes=self._choice.disk_bytes,
            cache_bytes=self.inputs.image_cache_bytes(card),
            flops=flops * views,
            steps=layout.batches * layout.epochs,
            less_disk="Free some space, set relabel.bytes_per_view, lower relabel.epochs, or set train.labels=online.",
        )

    def _choose_codec(self) -> Choice:
        settings, layout, inputs = self.recipe.relabel, self.layout, self.inputs
        longest, name_bytes = layout.card.preprocessing.image_size, 30 * layout.images
        if not inputs.expected_images:
            name_bytes = len(inputs.images.names.text)
            if settings.bytes_per_view or settings.max_mb:  # Only a budget is worth opening every image for.
                longest = int(inputs.images.shapes(np.arange(layout.images)).max())
        plan_bytes = layout.epochs * inputs.planner(layout.images, layout.card).most_bytes(longest)
        return choose_codec(settings, self.output.spec, layout, plan_bytes, catalog_bytes(layout.images, name_bytes))

    def _fit_codec(self, views: Views, teacher: Labeller, runtime: Runtime) -> Fitted:
        """Fitted once, on the first views. A run that resumes or repairs the store finds it on disk."""
        path = self.folder / CODEC
        if path.exists() and (fitted := unpack_codec(path.read_bytes())):
            return fitted

        keys = (BatchKey(*divmod(number, self.layout.batches)) for number in count())
        with closing(stream(views, keys, runtime)) as batches:
            fitted = self._choice.fit((b.plan, teacher(b.images, b.plan.teacher_group).cpu().numpy()) for b in batches)
        self.output.write(CODEC, fitted.pack())
        return fitted

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        layout, ranks = self.layout, runtime.ranks
        check_teacher(self.inputs, runtime)
        teacher = self.inputs.labeller(layout, runtime)
        views = self.inputs.planned_views(layout, runtime.device)
        writer = LabelWriter(self.output, layout, ranks.from_first(lambda: self._fit_codec(views, teacher, runtime)))
        unsound = [shard for shard in ranks.share(layout.shards()) if not writer.keep_if_sound(shard)]
        mine = ranks.share(sorted((shard for part in ranks.gather(unsound) for shard in part), key=lambda s: s.start))
        left = sum(map(len, mine))
        total = max(left, sum(map(len, ranks.share(layout.shards()))))
        monitor.start(total, total - left)
        if total == left:
            monitor.picture("batch", layout.card.preprocessing.to_pixels(views[BatchKey(0, 0)].images))
        keys = (BatchKey(*divmod(number, layout.batches)) for shard in mine for number in shard)
        with ranks.apart(), writer, closing(stream(views, keys, runtime)) as batches:
            for shard in mine:
                writer.write(shard, label(islice(batches, len(shard)), teacher, runtime, monitor))
        shards = {name: entry for part in ranks.gather(writer.files) for name, entry in part.items()}
        if ranks.first:
            writer.finish(self.inputs.images.catalog(views.fetch.targets), shards)
