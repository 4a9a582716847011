"""Time and memory at ImageNet's scale: listing 1.3 million files, and replaying 300 epochs of 50,000 images.

python benchmarks/scale.py    Each figure comes from a fresh process, after its imports. Linux only.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import numpy as np
import psutil
from PIL import Image
from torch.utils.data import DataLoader

from redistill import replay
from redistill.batches.planner import VERSION, RandomPlanner
from redistill.labels.codecs import Fitted
from redistill.labels.codecs.plain import Fp16
from redistill.labels.store import Layout
from redistill.labels.writing import write_store
from redistill.models.classes import Classes
from redistill.models.info import ModelInfo, Preprocessing
from redistill.recipe.schema import Augmentation
from redistill.sources.folder import FolderSource
from redistill.store.manifest import Spec
from redistill.store.output import Output


def linked_images(root: Path, classes: int, each: int) -> Path:
    for label in range(classes):
        (folder := root / f"n{label:08d}").mkdir(parents=True)
        Image.new("RGB", (8, 8), label).save(first := folder / f"n{label:08d}_0.JPEG")
        for number in range(1, each):
            os.link(first, f"{folder}/n{label:08d}_{number}.JPEG")
    return root


def peak_mb() -> float:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class WorkerMemory:
    """Reads every name in a worker, and gives how much memory of its own that took."""

    def __init__(self, source: FolderSource) -> None:
        self.source = source

    def __getitem__(self, index: int) -> float:
        before = psutil.Process().memory_full_info().uss
        for position in range(len(self.source)):
            self.source.path(position)
        return (psutil.Process().memory_full_info().uss - before) / 1e6


def listing(root: Path) -> str:
    before, start = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    source = FolderSource(root)
    listed = time.perf_counter()
    source.sizes  # noqa: B018 (a stage's identity needs every file's size)
    line = f"{len(source):,} files: listed in {listed - start:.1f} s, sizes in {time.perf_counter() - listed:.1f} s"
    line += f", memory +{peak_mb() - before:.0f} MB"
    (own,) = DataLoader(
        WorkerMemory(source), batch_size=None, sampler=[0], num_workers=1, multiprocessing_context="fork"
    )
    return f"{line}; a worker that reads every name: +{own:.1f} MB"


def make_store(images: Path, labels: Path, epochs: int) -> None:
    """Real plans for one epoch, repeated with made-up logits: what is measured is the reading."""
    source = FolderSource(images)
    planner, columns = RandomPlanner(len(source), Augmentation(batch_size=1024), 8, 0, "relabel"), len(source.classes)
    plans = [planner.plan(0, batch, lambda indices: np.full((len(indices), 2), 8)) for batch in range(planner.batches)]
    preprocessing = Preprocessing(image_size=8, mean=(0.5,) * 3, std=(0.25,) * 3)
    layout = Layout(
        teacher=ModelInfo(model="none", classes=Classes(names=tuple(source.classes)), preprocessing=preprocessing),
        columns=tuple(range(columns)),
        images=len(source),
        epochs=epochs,
        batches=planner.batches,
        views=planner.views,
        batch_size=1024,
        shard_batches=32,
        mix="cutmix",
        planner=VERSION,
    )
    batches = ((plan, np.ones((len(plan), columns), np.float32)) for _ in range(epochs) for plan in plans)
    output = Output(labels, Spec(kind="labels", settings={}, inputs={}))
    write_store(output, layout, source.catalog(source.targets), Fitted(Fp16(columns)), batches, overwrite=False)


def replaying(images: Path, labels: Path) -> str:
    start = time.perf_counter()
    loader = replay(images, labels)
    next(iter(loader))
    first, views = time.perf_counter() - start, 0
    for epoch in range(loader.epochs):
        loader.set_epoch(epoch)
        views += sum(map(len, loader))
    return (
        f"{loader.epochs} epochs: first batch after {first:.1f} s; after all {views:,} views, "
        f"peak memory {peak_mb():.0f} MB and {psutil.Process().num_fds()} open files"
    )


def fresh(function, *arguments) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(function, *arguments).result(), flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for each in (130, 1300):
        with tempfile.TemporaryDirectory() as scratch:
            fresh(listing, linked_images(Path(scratch), 1000, each))
    with tempfile.TemporaryDirectory() as scratch:
        images = linked_images(Path(scratch, "images"), 10, 5000)
        for epochs in (30, 300):
            make_store(images, Path(scratch, f"labels-{epochs}"), epochs)
            fresh(replaying, images, Path(scratch, f"labels-{epochs}"))


if __name__ == "__main__":
    main()
