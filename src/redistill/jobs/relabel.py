"""Relabel's job: the batches to label, the codec, the store's identity and its files."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
import torch

from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.jobs.batching import labeller_for, layout_for, planned_views, planner_for
from redistill.jobs.job import Asked, Job, LabelsInfo, Products, Stage, Status, Work, needs_no_teacher, output_for
from redistill.labels.codecs import Choice, Fitted, unpack_codec
from redistill.labels.plan import Plan
from redistill.labels.store import CODEC, LabelStore, Layout, catalog_bytes
from redistill.labels.writing import LabelWriter, choose_codec
from redistill.models.frozen import Labeller
from redistill.recipe.schema import Recipe
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.store.manifest import MANIFEST, Spec, read_manifest

_ALWAYS_READ_BYTES = 250_000_000
_MOST_SHARDS = 200_000

WriteShard = Callable[[range, list[Plan], list[torch.Tensor]], None]
"""Takes a shard, and the plan and float32 [views, classes] logits of each of its batches."""


@dataclass(frozen=True)
class RelabelJob(Job):
    layout: Layout
    codec: Choice

    @property
    def uses_teacher(self) -> bool:
        return True

    def teacher(self, runtime: Runtime) -> Labeller:
        return labeller_for(self.recipe, self.layout, self.inputs.require_teacher(self.recipe), runtime)

    def batches(self, views: Views, numbers: Iterable[int], runtime: Runtime) -> Generator[Batch, None, None]:
        """Batches are numbered straight through the epochs."""
        return stream(views, (BatchKey(*divmod(number, self.layout.batches)) for number in numbers), runtime)

    @contextmanager
    def writing(
        self, teacher: Labeller, runtime: Runtime, monitor: Monitor
    ) -> Iterator[tuple[list[range], Iterator[Batch], WriteShard]]:
        """This rank's shards, their batches in order, and a function that stores a shard. At the end, the manifest."""
        layout, ranks, images = self.layout, runtime.ranks, self.inputs.require_images(self.recipe)
        views = planned_views(self.recipe, layout, images, runtime.device)
        writer = LabelWriter(self.output, layout, ranks.from_first(lambda: _fit_codec(self, views, teacher, runtime)))
        shards = _my_share(layout, writer, runtime, monitor)
        if monitor.step == 0:
            monitor.picture("batch", layout.model_info.preprocessing.to_pixels(views[BatchKey(0, 0)].images))

        def watched(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                runtime.watch.stop_if_asked()
                monitor.advance(len(batch))
                yield batch

        numbers = (number for shard in shards for number in shard)
        with ranks.apart(), writer, closing(self.batches(views, numbers, runtime)) as batches:
            yield shards, watched(batches), partial(write_shard, writer, monitor)

        files = {name: entry for part in ranks.gather(writer.files) for name, entry in part.items()}
        if ranks.first:
            writer.finish(images.open().catalog(views.fetch.targets), files)


def write_shard(
    writer: LabelWriter, monitor: Monitor, shard: range, plans: list[Plan], logits: list[torch.Tensor]
) -> None:
    """The logits stay on the device until here, so the host never waits within a shard."""
    together = _storable(torch.cat(logits))
    monitor.numbers(confidence=100 * together.softmax(dim=1).amax(dim=1).mean().item())
    parts = together.cpu().split([len(plan) for plan in plans])
    writer.write(shard, [(plan, part.numpy()) for plan, part in zip(plans, parts, strict=True)])


def _storable(logits: torch.Tensor) -> torch.Tensor:
    if not logits.abs().max() < torch.finfo(torch.float16).max:
        raise RedistillError(
            "relabel: the teacher's logits are NaN or huge. Check its weights, or set runtime.precision=fp32."
        )
    return logits


def _fit_codec(job: RelabelJob, views: Views, teacher: Labeller, runtime: Runtime) -> Fitted:
    """Fitted once, on the first views. A run that resumes or repairs the store finds it on disk."""
    path = job.output.folder / CODEC
    if path.exists() and (fitted := unpack_codec(path.read_bytes())):
        return fitted

    def labelled() -> Generator[tuple[Plan, np.ndarray], None, None]:
        with closing(job.batches(views, count(), runtime)) as batches:
            for batch in batches:
                runtime.watch.stop_if_asked()
                yield batch.plan, _storable(teacher(batch.images, batch.plan.teacher_group)).cpu().numpy()

    with closing(labelled()) as sample:
        fitted = job.codec.fit(sample)
    job.output.write(CODEC, fitted.pack())
    return fitted


def _my_share(layout: Layout, writer: LabelWriter, runtime: Runtime, monitor: Monitor) -> list[range]:
    """Of the shards that are missing or damaged. Starts the monitor at the right step."""
    ranks = runtime.ranks
    unsound = [shard for shard in ranks.share(layout.shards()) if not writer.keep_if_sound(shard)]
    everyones = sorted((shard for part in ranks.gather(unsound) for shard in part), key=lambda shard: shard.start)
    mine = list(ranks.share(everyones))
    left = sum(map(len, mine))
    total = max(left, sum(map(len, ranks.share(layout.shards()))))
    monitor.start(total, total - left)
    return mine


def plan(recipe: Recipe, inputs: Products) -> RelabelJob:
    settings = recipe.labelling
    teacher, images = inputs.require_teacher(recipe), inputs.require_images(recipe)
    output = output_for(recipe.folder("relabel"), spec(recipe, inputs))
    layout = layout_for(recipe, teacher.model_info, images)
    if (shards := layout.epochs * layout.batches // layout.shard_batches) > _MOST_SHARDS:
        raise RedistillError(
            f"relabel.epochs is {layout.epochs}, which needs {shards:,} files of labels, and the limit is "
            f"{_MOST_SHARDS:,}. Lower it, raise relabel.shard_views, or set train.labels=online."
        )
    has_budget = bool(settings.bytes_per_view or settings.max_mb)  # Only a budget is worth opening every image for.
    longest, name_bytes = images.extremes(layout.model_info.preprocessing.image_size, exact=has_budget)
    plan_bytes = layout.epochs * planner_for(recipe, images, layout.model_info).most_bytes(longest)
    codec = choose_codec(settings, output.spec, layout, plan_bytes, catalog_bytes(layout.images, name_bytes))

    views = layout.views * layout.epochs
    work = Work(
        summary=f"label {views:,} views ({layout.epochs} epochs of {layout.images:,} images) "
        f"with {len(layout.columns):,} logits each",
        files=layout.file_names,
        disk_bytes=codec.disk_bytes,
        cache_bytes=images.decoded_bytes(layout.model_info),
        flops=sum(teacher.try_out()[1]) * views,
        steps=layout.batches * layout.epochs,
        downloads=teacher.downloads(),
        less_disk="Free some space, set relabel.bytes_per_view, lower relabel.epochs, or set train.labels=online.",
    )
    outputs = replace(inputs, labels=LabelsInfo(output.spec, layout))
    return RelabelJob(recipe, inputs, output, work, outputs, layout, codec)


def spec(recipe: Recipe, inputs: Products) -> Spec:
    # Under a budget for the whole store, more epochs would change the earlier ones.
    growing = () if recipe.relabel.max_mb else ("relabel.epochs",)
    settings = recipe.stage_settings("relabel", "data.skip_unreadable", without=growing)
    if recipe.relabel.is_tuned:  # Other labels serve a student at any temperature.
        settings["relabel.temperature"] = recipe.labelling.temperature
    return Spec(
        kind="labels",
        settings=settings,
        inputs={"teacher": inputs.require_teacher(recipe).identity, "images": inputs.require_images(recipe).identity},
        extent=recipe.settings(*growing),
    )


def status(recipe: Recipe, inputs: Products, asked: Asked) -> Status:
    """A damaged shard is no difference: it is rebuilt."""
    output = output_for(recipe.folder("relabel"), spec(recipe, inputs))
    differences, manifest = output.differences(), output.manifest()
    if manifest is None or manifest.spec.kind != "labels":
        return Status(output, differences, done=False)
    differences += inputs.require_images(recipe).changes_since(output.folder, manifest)
    return Status(output, differences, output.is_finished(deep=asked.alone or manifest.bytes <= _ALWAYS_READ_BYTES))


def unneeded(recipe: Recipe, alone: bool) -> str | None:
    if alone:
        return None
    if reason := needs_no_teacher(recipe):
        return reason
    if recipe.train.labels != "stored":
        return f"train.labels is {recipe.train.labels}"
    folder = recipe.folder("relabel")
    manifest = read_manifest(folder / MANIFEST)
    if manifest and manifest.spec.kind == "labels" and "teacher" not in manifest.spec.inputs:
        return f"the imported or compressed labels in {folder} are used as they are"
    return None


def read(recipe: Recipe, inputs: Products) -> Products:
    folder = recipe.folder("relabel")
    manifest = read_manifest(folder / MANIFEST)
    if manifest is None or manifest.spec.kind != "labels":
        return inputs
    if recipe.train.labels == "stored":
        inputs.require_images(recipe).require_labelled_by(LabelStore(folder))
    return replace(inputs, labels=LabelsInfo(manifest.spec, manifest.details_as(Layout, folder)))


STAGE = Stage(
    name="relabel",
    spec=spec,
    status=status,
    plan=plan,
    unneeded=unneeded,
    is_read=lambda recipe: recipe.train.labels == "stored",
    read=read,
    reuse="To use those labels as they are, set recover.dir to their images, and run `redistill train` alone.",
)
