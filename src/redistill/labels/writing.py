"""Writing a label store."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from redistill.errors import RedistillError
from redistill.labels.codecs import Choice, Fitted
from redistill.labels.codecs.base import Budget, Labelled, Shape
from redistill.labels.store import CATALOG, CODEC, Catalog, Layout, Shard, pack_shard, seal_of, shard_name
from redistill.recipe.schema import Encoding
from redistill.runtime.console import Progress, say, size_text
from redistill.store.files import background_writes, digest_of_file, in_background, require_space
from redistill.store.manifest import FileEntry, Spec
from redistill.store.output import Output

# Upper bounds, for budgets.
_RECORD_BYTES = 17  # Its offset, its digest, and the rest of its last byte.
_SHARD_BYTES = 480  # Its header, and its line in the manifest.
_MANIFEST_BYTES = 1000  # Beyond the spec and the layout.


def choose_codec(settings: Encoding, spec: Spec, layout: Layout, plan_bytes: int, catalog_bytes: int) -> Choice:
    """The codec for a store whose plans and catalog take at most so many bytes."""
    records = layout.epochs * layout.batches
    shards = records / layout.shard_batches + 1  # Unrounded, so that a store keeps its budget when it is extended.
    growing = plan_bytes + records * _RECORD_BYTES + round(shards * _SHARD_BYTES)
    manifest = len(json.dumps([spec.model_dump(), layout.model_dump()])) + _MANIFEST_BYTES
    shape = Shape(
        classes=len(layout.columns),
        images=layout.images,
        image_size=layout.model_info.preprocessing.image_size,
        epochs=layout.epochs,
        epoch_views=layout.views,
        epoch_batches=layout.batches,
    )
    return Choice(Budget(settings, shape, growing, manifest + catalog_bytes))


class LabelWriter:
    """Inside `background_writes`, each shard is encoded and written while the next is computed."""

    def __init__(self, output: Output, layout: Layout, fitted: Fitted) -> None:
        self._output, self._layout, self._fitted = output, layout, fitted
        self._seal = seal_of(output.spec, fitted.codec.name, fitted.pack())
        self._listed = manifest.files if (manifest := output.manifest()) else {}
        self.files: dict[str, FileEntry] = {}

    def keep_if_sound(self, batches: range) -> bool:
        """Whether an earlier run left this shard, whole."""
        name = shard_name(batches)
        path = self._output.folder / name
        with suppress(RedistillError):
            shard = Shard(path, batches, self._seal)
            for batch in batches:
                shard.read(batch)
            entry = FileEntry(path.stat().st_size, digest_of_file(path))
            if self._listed.get(name, entry) == entry:
                self.files[name] = entry
        return name in self.files

    def write(self, batches: range, labelled: Sequence[Labelled]) -> None:
        def work() -> None:
            records = [plan.pack() + self._fitted.codec.encode(plan, logits) for plan, logits in labelled]
            name = shard_name(batches)
            self.files[name] = self._output.write(name, pack_shard(records, batches, self._seal))

        in_background(work)

    def finish(self, catalog: Catalog, shards: dict[str, FileEntry]) -> None:
        """`shards`: the files that all the ranks wrote or kept."""
        output, layout = self._output, self._layout
        fixed = {CATALOG: output.write(CATALOG, catalog.pack()), CODEC: output.write(CODEC, self._fitted.pack())}
        output.finish(fixed | shards, layout.model_dump(mode="json"))
        growing = sum(entry.bytes for entry in shards.values())
        once = sum(entry.bytes for entry in fixed.values())
        summary = (
            f"labels: {size_text(growing + once)} in {output.folder}, as {self._fitted.codec.name}: "
            f"{growing / (layout.epochs * layout.views):.1f} bytes a view and {size_text(once)} once"
        )
        if self._fitted.signal_lost is not None:
            summary += f", {self._fitted.signal_lost:.1%} of the signal lost"
        say(summary)


def write_store(
    output: Output,
    layout: Layout,
    catalog: Catalog,
    fitted: Fitted,
    batches: Iterator[Labelled],
    overwrite: bool,
) -> None:
    """Write a whole store from labels that exist already, given in order."""
    if (differences := output.differences()) and output.manifest() and not overwrite:
        raise output.refusal(differences)
    output.check_free(layout.file_names())
    if output.is_finished(deep=True):
        return
    logit_bytes = layout.epochs * layout.views * fitted.codec.bits // 8
    require_space(output.folder, logit_bytes, "Choose a folder on another disk.")
    with output.locked():
        output.clear()
        output.begin(layout.file_names(), {})
        progress = Progress("writing labels", layout.epochs * layout.batches, unit="batch")
        writer = LabelWriter(output, layout, fitted)
        with background_writes():
            for shard in layout.shards():
                writer.write(shard, list(islice(batches, len(shard))))
                progress.advance(len(shard))
        progress.close()
        writer.finish(catalog, writer.files)
