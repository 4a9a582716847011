"""Relabel's job: the batches to label, the codec, the store's identity and its files."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count

import numpy as np
import torch

from redistill.batches.stream import in_order, stream
from redistill.batches.views import Batch, Views
from redistill.engine.driver import Driver
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey
from redistill.jobs.batching import labeller_for, layout_for, planned_views, planner_for
from redistill.jobs.job import Asked, Job, LabelsInfo, Products, Stage, Status, Work, needs_no_teacher
from redistill.labels.codecs import Choice, Fitted, unpack_codec
from redistill.labels.plan import Plan
from redistill.labels.store import CODEC, LabelStore, Layout, catalog_bytes
from redistill.labels.writing import LabelWriter, choose_codec
from redistill.recipe.schema import Recipe
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.runtime.ranks import Ranks
from redistill.stages.relabel import Relabel
from redistill.store.files import background_writes
from redistill.store.manifest import Spec, manifest_of
from redistill.store.output import Output
from redistill.training.learner import Scalars

_ALWAYS_READ_BYTES = 250_000_000
_MOST_SHARDS = 200_000


@dataclass(frozen=True)
class RelabelJob(Job):
    layout: Layout
    codec: Choice

    def stage(self, runtime: Runtime) -> Relabel:
        return Relabel(labeller_for(self.recipe, self.layout, self.inputs.require_teacher(self.recipe), runtime))

    def batches(self, views: Views, numbers: Iterable[int], runtime: Runtime) -> Generator[Batch, None, None]:
        return stream(views, in_order(numbers, self.layout.batches), runtime)

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        """Each rank labels its share of the shards that are missing. A shard is a range of batches, in one file."""
        layout, ranks, images = self.layout, runtime.ranks, self.inputs.require_images(self.recipe)
        stage, views = self.stage(runtime), planned_views(self.recipe, layout, images, runtime.device)
        writer = LabelWriter(self.output, layout, ranks.from_first(lambda: _fit_codec(self, views, stage, runtime)))
        shards = _my_share(layout, writer, runtime, monitor)
        if monitor.step == 0:
            monitor.picture("batch", layout.model_info.preprocessing.to_pixels(views[BatchKey(0, 0)].images))

        def step(number: int) -> tuple[int, Scalars]:
            stage.step(batch := next(batches))
            return len(batch), {}

        def write(shard: range) -> None:
            labelled = stage.collect()
            logits = torch.from_numpy(np.concatenate([logits for _, logits in labelled]))
            monitor.numbers(confidence=100 * logits.softmax(dim=1).amax(dim=1).mean().item())
            writer.write(shard, labelled)

        numbers = [number for shard in shards for number in shard]
        writes = {end: partial(write, shard) for end, shard in zip(accumulate(map(len, shards)), shards, strict=True)}
        with ranks.apart(), background_writes(), closing(self.batches(views, numbers, runtime)) as batches:
            Driver(len(numbers), self.output.checkpoint(), replace(runtime, ranks=Ranks()), monitor).run(
                step, looks=writes
            )

        files = {name: entry for part in ranks.gather(writer.files) for name, entry in part.items()}
        if ranks.first:
            writer.finish(images.open().catalog(views.fetch.cache.source.targets), files)


def _fit_codec(job: RelabelJob, views: Views, stage: Relabel, runtime: Runtime) -> Fitted:
    """Fitted once, on the first views. A run that resumes or repairs the store finds it on disk."""
    path = job.output.folder / CODEC
    if path.exists() and (fitted := unpack_codec(path.read_bytes())):
        return fitted

    def labelled() -> Generator[tuple[Plan, np.ndarray], None, None]:
        with closing(job.batches(views, count(), runtime)) as batches:
            for batch in batches:
                runtime.watch.stop_if_asked()
                stage.step(batch)
                yield from stage.collect()

    with closing(labelled()) as sample:
        fitted = job.codec.fit(sample)
    job.output.write(CODEC, fitted.pack())
    return fitted


def _my_share(layout: Layout, writer: LabelWriter, runtime: Runtime, monitor: Monitor) -> list[range]:
    """This rank's share of the shards that are missing or damaged. Starts the monitor at the right step."""
    ranks = runtime.ranks
    unsound = [shard for shard in ranks.share(layout.shards()) if not writer.keep_if_sound(shard)]
    everyones = sorted((shard for part in ranks.gather(unsound) for shard in part), key=lambda shard: shard.start)
    mine = list(ranks.share(everyones))
    left = sum(map(len, mine))
    total = max(left, sum(map(len, ranks.share(layout.shards()))))
    monitor.start(total, total - left)
    return mine


def plan(recipe: Recipe, inputs: Products, output: Output) -> RelabelJob:
    settings = recipe.labelling
    teacher, images = inputs.require_teacher(recipe), inputs.require_images(recipe)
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
        uses_teacher=True,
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


def compare(recipe: Recipe, inputs: Products, output: Output, asked: Asked) -> Status:
    """A damaged shard is no difference: it is rebuilt."""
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
    if (manifest := manifest_of(recipe, "relabel")) and "teacher" not in manifest.spec.inputs:
        return f"the imported or compressed labels in {recipe.folder('relabel')} are used as they are"
    return None


def read(recipe: Recipe, inputs: Products) -> Products:
    folder = recipe.folder("relabel")
    if (manifest := manifest_of(recipe, "relabel")) is None:
        return inputs
    if recipe.train.labels == "stored":
        inputs.require_images(recipe).require_labelled_by(LabelStore(folder))
    return replace(inputs, labels=LabelsInfo(manifest.spec, manifest.details_as(Layout, folder)))


STAGE = Stage(
    name="relabel",
    spec=spec,
    compare=compare,
    plan=plan,
    unneeded=unneeded,
    is_read=lambda recipe: recipe.train.labels == "stored",
    read=read,
    reuse="To use those labels as they are, set recover.dir to their images, and run `redistill train` alone.",
)
