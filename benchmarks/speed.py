"""Each stage beside upstream's way (baseline) and the network alone (floor), interleaved in one process.

python benchmarks/speed.py [--json FILE]    Times are seconds for one batch. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import count, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import baseline
import numpy as np
import torch
from baseline import Step
from PIL import Image

from redistill.batches.stored import labelled_images, stored_views
from redistill.batches.stream import stream
from redistill.fetcher import BatchKey
from redistill.labels.codecs.choosing import Fitted
from redistill.labels.store import LabelStore
from redistill.labels.writing import LabelWriter
from redistill.methods.groups import Group
from redistill.methods.method import Method
from redistill.models.folding import fold_norms
from redistill.models.frozen import example_for, frozen, place
from redistill.models.registry import build_model
from redistill.pipeline import execute
from redistill.recipe.loading import changed, load_recipe
from redistill.recipe.schema import Recipe
from redistill.runtime import hardware
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.stages.inputs import Inputs
from redistill.stages.relabel import Relabel, label
from redistill.training.learner import Learner, forward
from redistill.training.losses import student_loss

STAGES = ("recover", "relabel", "train", "replay")


@dataclass(frozen=True)
class Case:
    model: str
    side: int
    classes: int
    rows: dict[str, tuple[int, int]]
    """For each kind of device: the rows of a batch in recover, and in the other stages."""
    steps: dict[str, int]
    """In one timed run."""
    job: tuple[float, int]
    """The FLOPs and steps of the shipped recipe's train stage, from which `compile: auto` decides."""


CASES = [
    Case("resnet18", 224, 1000, {"cpu": (16, 32), "cuda": (100, 256)}, {"cpu": 2, "cuda": 10}, (3.3e16, 3000)),
    Case("conv3", 32, 10, {"cpu": (100, 100), "cuda": (100, 100)}, {"cpu": 4, "cuda": 100}, (9.2e12, 1500)),
]


class Bench:
    """Makes the baseline, ours and the floor of each stage. A timed call runs `steps` batches."""

    def __init__(self, case: Case, recipe: Recipe, folder: Path) -> None:
        self.case, self.folder = case, folder
        self.runtime = Runtime.start(recipe.runtime)
        self.device, kind = self.runtime.device, self.runtime.device.type
        (self.recover_rows, self.rows), self.steps = case.rows[kind], case.steps[kind]
        self.workers = 0 if kind == "cpu" else min(16, hardware.cores() - 1)  # The baseline's.
        torch.save(self.network().state_dict(), folder / "teacher.pth")
        _write_images(folder / "images", 2 * self.rows, case.side)
        changes = {"teacher.model": case.model, "teacher.weights": folder / "teacher.pth", "data.image_size": case.side}
        changes |= {"data.mean": baseline.MEAN, "data.std": baseline.STD, "run_dir": folder, "recover.jitter": "auto"}
        self.recipe = changed(
            recipe, {**changes, "relabel.batch_size": self.rows, "relabel.all_logits": True, "relabel.epochs": 2}
        )
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            execute(changed(self.recipe, {"runtime.compile": False}), ["relabel"])
        self.inputs = Inputs(self.recipe)
        self.preprocessing = self.inputs.teachers.card.preprocessing
        write = baseline.relabel(self.network(), self.upstream_batches(None, 0), folder / "upstream", self.device)
        for _ in range(2):
            write()

    def network(self) -> torch.nn.Module:
        return build_model(self.case.model, self.case.classes, 3, self.case.side)

    def repeat(self, step: Step) -> Step:
        return lambda: [step() is None for _ in range(self.steps)]

    def upstream_batches(self, labels: Path | None, workers: int) -> Iterator[tuple]:
        return baseline.Batches(self.folder / "images", self.rows, self.case.side, labels).endless(workers)

    def ready(self, rows: int) -> torch.Tensor:
        return torch.randn(rows, 3, self.case.side, self.case.side, device=self.device).contiguous(
            memory_format=torch.channels_last
        )

    def floors(self, rows: int, folded: bool, run: Callable[[Compiled, torch.nn.Module], object]) -> list[Step]:
        """The network alone: eager, and compiled too if ours is. The faster of them is the floor."""
        model = self.network()
        if folded:
            fold_norms(frozen(model), example_for(self.preprocessing))
        call = partial(forward, place(model, self.device), channels=3, runtime=self.runtime)
        return [self.repeat(partial(run, Compiled(call, rows, on), model)) for on in {False, self.runtime.compile}]

    def replayed(self) -> Iterator:
        store = LabelStore(self.folder / "labels")
        views = stored_views(store, labelled_images(store, self.folder / "images"), 2**32, self.device)
        return stream(views, (BatchKey(*divmod(number % 4, 2)) for number in count()), self.runtime)

    def recover(self) -> list[Step]:
        rows, steps = self.recover_rows, count()
        method = Method(self.recipe.recover, self.inputs.teachers.load, None, self.preprocessing, 0, rows, self.runtime)
        synthesis = method.synthesis(Group(tuple(number % 10 for number in range(rows)), range(1)))
        x = self.ready(rows).requires_grad_()
        return [
            self.repeat(baseline.recover(self.network(), rows, self.case.side, self.device)),
            self.repeat(lambda: synthesis.step(next(steps) % 4000)),
            *self.floors(rows, True, lambda network, _: torch.autograd.grad(network(x).sum(), x)),
        ]

    def relabel(self) -> list[Step]:
        stage, runtime = Relabel(Inputs(changed(self.recipe, {"relabel.dir": self.folder / "timed"}))), self.runtime
        stage.prepare()
        teacher, views = (
            stage.inputs.labeller(stage.layout, runtime),
            stage.inputs.planned_views(stage.layout, self.device),
        )
        batches = stream(views, (BatchKey(*divmod(number, 2)) for number in count()), runtime)
        codec, monitor = (
            Fitted(LabelStore(self.folder / "labels").codec),
            Monitor(self.folder, "relabel", "", writes=False),
        )

        def ours() -> None:  # A whole shard, waiting for it to reach the disk.
            with (
                redirect_stdout(StringIO()),
                closing(monitor.start(10**9)),
                LabelWriter(stage.output, stage.layout, codec) as writer,
            ):
                writer.write(range(self.steps), label(islice(batches, self.steps), teacher, runtime, monitor))

        parts = self.ready(self.rows).split(teacher.chunk)
        theirs = baseline.relabel(
            self.network(), self.upstream_batches(None, self.workers), self.folder / "theirs", self.device
        )
        floors = self.floors(len(parts[0]), True, torch.no_grad()(lambda network, _: [network(x) for x in parts]))
        return [self.repeat(theirs), ours, *floors]

    def train(self) -> list[Step]:
        settings, batches, x = self.recipe.train, self.replayed(), self.ready(self.rows)
        learner = Learner(self.network(), 3, settings, student_loss(settings), self.rows, self.runtime)
        theirs = self.upstream_batches(self.folder / "upstream", self.workers)
        return [
            self.repeat(baseline.train(self.network(), theirs, self.device)),
            self.repeat(lambda: learner.step(next(batches), 0, 0.001)),
            *self.floors(
                self.rows, False, lambda network, model: torch.autograd.grad(network(x).sum(), [*model.parameters()])
            ),
        ]

    def replay(self) -> list[Step]:
        theirs = baseline.replay(self.upstream_batches(self.folder / "upstream", 0), self.device)
        return [self.repeat(theirs), self.repeat(partial(next, self.replayed()))]


def _write_images(folder: Path, total: int, side: int) -> None:
    """JPEG files, as upstream's recover saves them. Smooth colour with grain stands in for recovered images."""
    random = np.random.default_rng(0)
    for number in range(total):
        smooth = np.asarray(Image.fromarray(random.integers(20, 235, (8, 8, 3), np.uint8)).resize((side, side)))
        (folder / f"new{number % 10:03d}").mkdir(parents=True, exist_ok=True)
        pixels = (smooth + random.normal(0, 10, smooth.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"new{number % 10:03d}/{number}.jpg")


def _memory(field: str, device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
    with suppress(OSError):  # Linux only.
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
    return 0


def _run(way: Step, device: torch.device) -> tuple[float, int]:
    """Seconds, and how far memory rose above where it began."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    before, start = _memory("VmRSS", device), time.perf_counter()
    way()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, _memory("VmHWM", device) - before


def measure(bench: Bench, stage: str, rounds: int) -> dict:
    bench.runtime = bench.runtime.for_job(stage, *bench.case.job, {})
    ways = dict(zip(("baseline", "ours", "floor", "other floor"), getattr(bench, stage)(), strict=False))
    times, peaks, first = {name: [] for name in ways}, {name: [] for name in ways}, {}
    threads, runs = torch.get_num_threads(), 10 if stage == "replay" else 1
    torch.set_num_threads(1 if stage == "replay" else threads)
    torch.backends.cudnn.benchmark = True  # Upstream sets it too.
    for _ in range(rounds):
        for name, way in ways.items():
            hardware.keep_freed_memory(False)
            # Ours and the floor run in the process state that a stage sets up. The baseline has the default.
            with nullcontext() if name == "baseline" else bench.runtime.tuned():
                if name not in first:
                    first[name] = _run(way, bench.device)[0]
                peaks[name].append(_run(way, bench.device)[1])  # This run is also the warm-up.
                times[name] += [_run(way, bench.device)[0] / bench.steps for _ in range(runs)]
    torch.set_num_threads(threads)
    if "other floor" in times:
        times["floor"] = min(times["floor"], times.pop("other floor"), key=statistics.median)
    row = {"stage": stage, "model": bench.case.model, "precision": bench.runtime.precision, "floor_s": None}
    row |= {"batch": bench.recover_rows if stage == "recover" else bench.rows, "compiled": bench.runtime.compile}
    for name, seconds in times.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        row |= {
            f"{name}_s": median,
            f"{name}_spread": (high - low) / median,
            f"{name}_peak_mb": max(peaks[name][1:]) / 1e6,
        }
    return row | {
        "compile_s": max(0, first["ours"] - row["ours_s"] * bench.steps) * (bench.runtime.compile and stage != "replay")
    }


def profile(bench: Bench, stage: str) -> str:
    """The operators that take most of our step."""
    bench.runtime = bench.runtime.for_job(stage, *bench.case.job, {})
    ours = getattr(bench, stage)()[1]
    with bench.runtime.tuned():
        ours()
        with torch.profiler.profile() as profiler:
            ours()
    times = Counter()
    for event in profiler.key_averages():
        times["compiled kernels" if "CompiledFxGraph" in event.key else event.key] += event.self_cpu_time_total
    shares = ", ".join(f"{name} {spent / times.total():.0%}" for name, spent in times.most_common(6))
    return f"{stage}, {bench.case.model}, {bench.runtime.precision}: {shares}"


def as_line(row: dict) -> str:
    def timing(name: str) -> str:
        return f"{1000 * row[f'{name}_s']:.4g} ± {row[f'{name}_spread']:.0%}" if row[f"{name}_s"] else ""

    cells = [row["stage"], row["model"], row["precision"], row["batch"], *map(timing, ("baseline", "ours", "floor"))]
    cells += [
        f"{row['baseline_s'] / row['ours_s']:.2f}×",
        f"{row['ours_s'] / row['floor_s']:.2f}×" if row["floor_s"] else "",
    ]
    cells += [
        f"{row['ours_peak_mb']:.0f} / {row['baseline_peak_mb']:.0f}",
        f"{row['compile_s']:.0f} s" if row["compile_s"] else "",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--models", nargs="+", choices=[case.model for case in CASES], default=[case.model for case in CASES]
    )
    parser.add_argument("--compile", choices=["auto", "true", "false"], default="auto")
    parser.add_argument("--profile", action="store_true", help="print where our time goes, in place of the rows")
    arguments = parser.parse_args()
    recipe = load_recipe("imagenet1k-sre2l", None, {"runtime.compile": arguments.compile})
    runtime = Runtime.start(recipe.runtime)
    machine = f"{hardware.describe(runtime.device)}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print(machine)
    if not arguments.profile:
        print("Milliseconds a batch: median ± interquartile range.\n")
        titles = ["stage", "model", "precision", "batch", "baseline", "ours", "floor", "speed-up", "ours / floor"]
        print("| " + " | ".join([*titles, "peak MB, ours / baseline", "compiling"]) + " |\n" + "|---" * 11 + "|")
    rows = []
    for precision in dict.fromkeys(["fp32"] * (runtime.device.type == "cpu") + [runtime.precision]):
        for case in (case for case in CASES if case.model in arguments.models):
            with tempfile.TemporaryDirectory() as folder:
                bench = Bench(case, changed(recipe, {"runtime.precision": precision}), Path(folder))
                for stage in arguments.stages:
                    if arguments.profile:
                        print(profile(bench, stage), flush=True)
                        continue
                    rows.append(measure(bench, stage, max(2, arguments.rounds)))
                    print(as_line(rows[-1]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"hardware": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
