"""The label store: for every batch of every epoch, its plan and the teacher's logits."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator

from redistill.errors import RedistillError
from redistill.models.card import Card
from redistill.recipe.schema import Count, Mix
from redistill.runtime.console import Progress
from redistill.store.codecs import Codec, open_codec
from redistill.store.files import digest_of_file, pack_tensors, require_space
from redistill.store.manifest import FileEntry, Manifest, require_manifest
from redistill.store.names import Names
from redistill.store.output import Output
from redistill.store.plan import Plan
from redistill.store.shards import Shard, damaged_shard, pack_shard, shard_name

CATALOG = "catalog.safetensors"
CODEC = "codec.safetensors"
_OPEN_SHARDS = 64


class Layout(BaseModel):
    """All that a later stage needs to know of a store, so that the user need not say it again."""

    model_config = ConfigDict(frozen=True)

    teacher: Card
    columns: Annotated[tuple[int, ...], Field(min_length=1)]
    """The teacher's class index of each logit column."""
    chosen_classes: bool = False
    """Whether `recover.classes` picked the classes, so that validation may have others."""
    images: Count
    skipped: tuple[str, ...] = ()
    epochs: Count
    batches: Count
    """In one epoch."""
    views: Count
    """In one epoch."""
    batch_size: Count
    shard_batches: Count
    mix: Mix
    planner: str
    teacher_mode: str = "eval"
    codec: str
    signal_lost: float | None = None

    @model_validator(mode="after")
    def _columns_are_classes(self) -> Self:
        if not all(0 <= column < len(self.teacher.classes.names) for column in self.columns):
            raise ValueError("a column is not one of the teacher's classes")
        return self

    @property
    def class_names(self) -> list[str]:
        return [self.teacher.classes.names[column] for column in self.columns]

    def shard_of(self, number: int) -> range:
        """Batches are numbered straight through the epochs."""
        start = number - number % self.shard_batches
        return range(start, min(start + self.shard_batches, self.epochs * self.batches))

    def shards(self) -> list[range]:
        return [self.shard_of(start) for start in range(0, self.epochs * self.batches, self.shard_batches)]

    def file_names(self) -> list[str]:
        return [CATALOG, CODEC, *map(shard_name, self.shards())]


class Catalog(NamedTuple):
    """The images that the labels belong to, in the order that plans index them."""

    names: Names
    sizes: torch.Tensor
    digests: torch.Tensor
    targets: torch.Tensor
    """Column numbers. Like the sizes and digests, int64 [images]."""

    def pack(self) -> bytes:
        return pack_tensors({**self._asdict(), "names": self.names.text})


def read_catalog(folder: Path, manifest: Manifest) -> Catalog:
    tensors = safetensors.torch.load(manifest.read_file(folder, CATALOG))
    return Catalog(Names.from_text(tensors["names"]), tensors["sizes"], tensors["digests"], tensors["targets"])


class LabelStore:
    """Opening checks names and sizes. A record's digest is checked whenever it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = require_manifest(folder, "labels", "relabel")
        self.layout = self.manifest.details_as(Layout, folder)
        self.lineage = self.manifest.spec.lineage
        for name, problem in self.manifest.problems(folder, deep=False).items():
            if name not in (CATALOG, CODEC):
                raise damaged_shard(folder / name, problem)
        self.codec = open_codec(self.layout.codec, len(self.layout.columns), self.manifest.read_file(folder, CODEC))
        self._shards: dict[int, Shard] = {}

    def catalog(self) -> Catalog:
        return read_catalog(self.folder, self.manifest)

    def read(self, epoch: int, batch: int) -> tuple[Plan, np.ndarray]:
        """The plan and the float32 [rows, columns] logits of one batch."""
        if not (0 <= epoch < self.layout.epochs and 0 <= batch < self.layout.batches):
            raise RedistillError(
                f"{self.folder} has {self.layout.epochs} epochs of {self.layout.batches} batches, "
                f"so no batch {batch} of epoch {epoch}"
            )
        number = epoch * self.layout.batches + batch
        plan, rest = Plan.unpack(self.shard(self.layout.shard_of(number)).read(number))
        return plan, self.codec.decode(rest, len(plan))

    def shard(self, batches: range) -> Shard:
        if batches.start not in self._shards:
            if len(self._shards) >= _OPEN_SHARDS:
                self._shards.clear()
            path = self.folder / shard_name(batches)
            self._shards[batches.start] = Shard(path, batches, self.lineage, self.layout.codec)
        return self._shards[batches.start]

    def __iter__(self) -> Iterator[tuple[Plan, np.ndarray]]:
        return (self.read(*divmod(n, self.layout.batches)) for n in range(self.layout.epochs * self.layout.batches))


class LabelWriter:
    """Encodes and writes each shard in the background, while the next is computed."""

    def __init__(self, output: Output, layout: Layout) -> None:
        self._output, self._layout = output, layout
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._listed = manifest.files if (manifest := output.manifest()) else {}
        self.files: dict[str, FileEntry] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._thread.shutdown()
        if not isinstance(error[1], Exception):
            self._wait()

    def keep_if_sound(self, batches: range) -> bool:
        """Whether an earlier run left this shard, whole."""
        name = shard_name(batches)
        path = self._output.folder / name
        with suppress(RedistillError):
            for _ in Shard(path, batches, self._output.spec.lineage, self._layout.codec):
                pass
            entry = FileEntry(path.stat().st_size, digest_of_file(path))
            if self._listed.get(name, entry) == entry:
                self.files[name] = entry
        return name in self.files

    def write(self, batches: range, labelled: Sequence[tuple[Plan, np.ndarray]], codec: Codec) -> None:
        def work() -> None:
            records = [codec.record(plan.pack(), logits) for plan, logits in labelled]
            data = pack_shard(records, batches, self._output.spec.lineage, self._layout.codec)
            self.files[shard_name(batches)] = self._output.write(shard_name(batches), data)

        self._wait()
        self._pending = self._thread.submit(work)

    def _wait(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.result()


def finish_store(output: Output, layout: Layout, catalog: Catalog, codec: Codec, shards: dict[str, FileEntry]) -> None:
    files = {CATALOG: output.write(CATALOG, catalog.pack()), CODEC: output.write(CODEC, codec.pack()), **shards}
    output.finish(files, layout.model_dump(mode="json"))


def write_store(
    output: Output,
    layout: Layout,
    catalog: Catalog,
    codec: Codec,
    batches: Iterator[tuple[Plan, np.ndarray]],
    overwrite: bool,
) -> None:
    """Write a whole store from labels that exist already, given in order."""
    if (differences := output.differences()) and output.manifest() and not overwrite:
        raise output.refusal(differences)
    output.check_free(layout.file_names())
    if output.is_finished():
        return
    views = layout.epochs * layout.views
    require_space(output.folder, round(views * codec.view_bytes()), "Choose a folder on another disk.")
    with output.locked():
        output.clear()
        output.begin(layout.file_names(), {})
        progress = Progress("writing labels", layout.epochs * layout.batches, unit="batch")
        with LabelWriter(output, layout) as writer:
            for shard in layout.shards():
                writer.write(shard, list(islice(batches, len(shard))), codec)
                progress.advance(len(shard))
        progress.close()
        finish_store(output, layout, catalog, codec, writer.files)
