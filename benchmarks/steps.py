"""One step of each stage, three ways: upstream's (baseline), ours, and the network alone (floor). For `speed.py`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import baseline
import numpy as np
import torch
from baseline import Step
from PIL import Image

from redistill.batches.stream import stream
from redistill.batches.views import Batch, Views, labelled_images
from redistill.cli.main import main
from redistill.fetcher import BatchKey
from redistill.jobs.batching import planned_views
from redistill.labels.codecs import unpack_codec
from redistill.labels.store import CODEC, LabelStore
from redistill.labels.writing import LabelWriter
from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.models.cpu_layers import use_cpu_layers
from redistill.models.folding import fold_norms
from redistill.models.frozen import example_for, frozen, place
from redistill.models.registry import build_model
from redistill.models.whitening import Space
from redistill.planning.planner import Planner
from redistill.recipe import schema
from redistill.recipe.loading import load_recipe
from redistill.runtime import hardware
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import metrics_file, read_rows
from redistill.stages.recover import Recover
from redistill.stages.train import Train
from redistill.store.files import background_writes
from redistill.training.learner import Learner, forward

RECIPE = "imagenet1k-sre2l"
BATCHES_AN_EPOCH = 2


@dataclass(frozen=True)
class Case:
    model: str
    side: int
    classes: int
    recover_rows: int
    rows: int
    """Of a batch in the other stages."""
    steps: int
    """In one timed run. On a CPU, small batches are made in bursts, and a run must hold whole ones: 7 for Conv3."""
    jobs: dict[str, tuple[float, int]]
    """The FLOPs and steps of each stage in the shipped recipe, from which `compile: auto` decides."""


@contextmanager
def quietly() -> Iterator[StringIO]:
    with redirect_stdout(printed := StringIO()), redirect_stderr(printed):
        yield printed


def recover_step(group: Group) -> Step:
    """The stage's own step, one a call."""
    stage, numbers = Recover(group), count()
    return lambda: stage.step(next(numbers) % group.settings.iterations)


def train_step(learner: Learner, settings: schema.Train, next_batch: Callable[[], Batch]) -> Step:
    stage = Train(learner, settings, 1, 1)
    return lambda: stage.step(0, next_batch())


class Bench:
    """Each stage's method gives its ways by name. A call of one runs `case.steps` batches."""

    def __init__(self, case: Case, runtime_settings: dict, folder: Path) -> None:
        self.case = case
        self.folder = folder
        self.settings = {
            "teacher.model": case.model,
            "teacher.weights": folder / "teacher.pth",
            "data.image_size": case.side,
            "data.mean": list(baseline.MEAN),
            "data.std": list(baseline.STD),
            "recover.jitter": "auto",
            "relabel.batch_size": case.rows,
            "relabel.all_logits": True,
            "relabel.epochs": 1,
            "train.model": case.model,
            **runtime_settings,
        }
        self.recipe = load_recipe(RECIPE, folder, self.settings)
        self.runtime = Runtime.start(self.recipe.runtime)
        self.device = self.runtime.device
        self.workers = 0 if self.device.type == "cpu" else min(16, hardware.cores() - 1)  # The baseline's.
        torch.save(self.network().state_dict(), folder / "teacher.pth")
        _write_images(folder / "images", BATCHES_AN_EPOCH * case.rows, case.side)
        self.run_command("relabel", folder, {"runtime.compile": False})
        self.store = LabelStore(folder / "labels")
        self.preprocessing = self.store.layout.model_info.preprocessing
        write = baseline.relabel(self.network(), self.upstream_batches(None, 0), folder / "upstream", self.device)
        for _ in range(BATCHES_AN_EPOCH):
            write()

    def network(self) -> torch.nn.Module:
        return build_model(self.case.model, self.case.classes, 3, self.case.side)

    def repeated(self, step: Step) -> Step:
        def run() -> None:
            for _ in range(self.case.steps):
                step()

        return run

    def upstream_batches(self, labels: Path | None, workers: int) -> Iterator[tuple]:
        return baseline.Batches(self.folder / "images", self.case.rows, self.case.side, labels).endless(workers)

    def ready(self, rows: int) -> torch.Tensor:
        return torch.randn(rows, self.case.side, self.case.side, 3, device=self.device).permute(0, 3, 1, 2)

    def baselines(self, make: Callable[..., Step]) -> dict[str, Step]:
        """Upstream's own fp32, and the same code at our precision if that differs."""
        ways = {"baseline": self.repeated(make())}
        if self.runtime.precision != "fp32":
            ways["equal_baseline"] = self.repeated(make(precision=self.runtime.autocast))
        return ways

    def floors(self, model: torch.nn.Module, rows: int, run: Callable[[Compiled], object]) -> dict[str, Step]:
        """Eager, and compiled too if ours is. The faster of them is the floor."""
        call = partial(forward, place(model, self.device), channels=3, runtime=self.runtime)
        ways = {"floor": self.repeated(partial(run, Compiled(call, [rows], False)))}
        if self.runtime.compile:
            ways["compiled_floor"] = self.repeated(partial(run, Compiled(call, [rows], True)))
        return ways

    def folded(self) -> torch.nn.Module:
        model = frozen(self.network())
        fold_norms(model, example_for(self.preprocessing))
        return model

    def replayed(self) -> Iterator:
        images = labelled_images(self.store, self.folder / "images")
        views = Views(images, self.store, self.store.preprocessing, self.device, 2**32)
        return stream(views, (BatchKey(0, number % BATCHES_AN_EPOCH) for number in count()), self.runtime)

    def recover(self) -> dict[str, Step]:
        rows, side = self.case.recover_rows, self.case.side
        space = Space(self.preprocessing, self.device)
        context = RecoverContext(
            self.recipe.recover, 0, [self.network], space, self.case.classes, None, rows, self.runtime
        )
        group = Group(GroupKey(tuple(number % 10 for number in range(rows)), range(1)), context)
        alone = self.folded()
        if self.device.type == "cpu":
            use_cpu_layers(alone)
        x = self.ready(rows).requires_grad_()
        return {
            **self.baselines(lambda **more: baseline.recover(self.network(), rows, side, self.device, **more)),
            "ours": self.repeated(recover_step(group)),
            **self.floors(alone, rows, lambda network: torch.autograd.grad(network(x).sum(), x)),
        }

    def relabel(self) -> dict[str, Step]:
        runtime, steps = self.runtime, self.case.steps
        recipe = load_recipe(RECIPE, self.folder / "timed", self.settings | {"recover.dir": self.folder / "images"})
        with quietly():
            ((_, job),) = Planner(overwrite=False).plan(recipe, names=["relabel"]).jobs
        stage = job.stage(runtime)
        views = planned_views(recipe, job.layout, job.inputs.require_images(recipe), self.device)
        batches = job.batches(views, count(), runtime)
        codec = unpack_codec((self.store.folder / CODEC).read_bytes())

        def ours() -> None:  # A whole shard, waiting for it to reach the disk.
            writer = LabelWriter(job.output, job.layout, codec)
            with background_writes():
                for batch in islice(batches, steps):
                    stage.step(batch)
                writer.write(range(steps), stage.collect())

        def theirs(**more: object) -> Step:
            inputs = self.upstream_batches(None, self.workers)
            return baseline.relabel(self.network(), inputs, self.folder / "theirs", self.device, **more)

        parts = self.ready(self.case.rows).split(stage.teacher.chunk)
        alone = torch.no_grad()(lambda network: [network(x) for x in parts])
        return {**self.baselines(theirs), "ours": ours, **self.floors(self.folded(), len(parts[0]), alone)}

    def train(self) -> dict[str, Step]:
        settings, rows = self.recipe.train, self.case.rows
        learner = Learner(self.network(), 3, settings, rows, self.runtime)
        batches = self.replayed()

        def theirs(**more: object) -> Step:
            inputs = self.upstream_batches(self.folder / "upstream", self.workers)
            return baseline.train(self.network(), inputs, self.device, **more)

        alone = self.network()
        x = self.ready(rows)
        return {
            **self.baselines(theirs),
            "ours": self.repeated(train_step(learner, settings, lambda: next(batches))),
            **self.floors(alone, rows, lambda network: torch.autograd.grad(network(x).sum(), [*alone.parameters()])),
        }

    def replay(self) -> dict[str, Step]:
        theirs = baseline.replay(self.upstream_batches(self.folder / "upstream", 0), self.device)
        return {"baseline": self.repeated(theirs), "ours": self.repeated(partial(next, self.replayed()))}

    def run_command(self, stage: str, run_dir: Path, changes: dict) -> None:
        values = [f"{key}={value}" for key, value in (self.settings | changes).items()]
        # The teacher has random weights, so a real run would refuse it.
        with quietly() as printed, patch("redistill.pipeline.check_teacher"):
            status = main([stage, "--config", RECIPE, "--run-dir", str(run_dir), "--set", *values])
        if status:
            raise SystemExit(printed.getvalue())

    def command(self, stage: str) -> dict[str, float]:
        """The real command for a few batches: its seconds in all, and those of a batch, by its own log."""
        epochs = 2 * self.case.steps
        steps = epochs * BATCHES_AN_EPOCH
        changes = {"runtime.compile": self.runtime.compile}
        if stage == "recover":
            rows = self.case.recover_rows
            classes = min(rows, self.case.classes)
            changes |= {"recover.classes": list(range(classes)), "recover.ipc": rows // classes}
            changes |= {"recover.batch_size": rows, "recover.iterations": steps}
        else:
            rows = self.case.rows
            changes |= {"recover.dir": self.folder / "images"}
        if stage == "relabel":
            changes |= {"relabel.epochs": epochs, "relabel.shard_views": self.case.steps * rows}
        if stage == "train":
            changes |= {"relabel.dir": self.store.folder, "train.epochs": epochs, "train.reuse_epochs": True}
        run_dir = self.folder / f"command-{stage}"
        start = time.perf_counter()
        self.run_command(stage, run_dir, changes)
        seconds = time.perf_counter() - start
        logged = read_rows(metrics_file(run_dir, stage))
        rates = [row["images_per_second"] for row in logged if "images_per_second" in row]
        return {"command_s": rows / np.median(rates[1:]), "command_total_s": seconds, "command_batches": steps}


def _write_images(folder: Path, total: int, side: int) -> None:
    """JPEG files, as upstream's recover saves them. Smooth colour with grain stands in for recovered images."""
    random = np.random.default_rng(0)
    for number in range(total):
        smooth = np.asarray(Image.fromarray(random.integers(20, 235, (8, 8, 3), np.uint8)).resize((side, side)))
        (folder / f"new{number % 10:03d}").mkdir(parents=True, exist_ok=True)
        pixels = (smooth + random.normal(0, 10, smooth.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"new{number % 10:03d}/{number}.jpg")
