"""Each stage beside upstream's way (baseline) and the network alone (floor), interleaved, and then its real command.

python benchmarks/speed.py [--json FILE]    Times are seconds for one batch. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from redistill.runtime import limit_spinning

limit_spinning()  # As the commands do, before torch is imported.

import torch
from baseline import Step
from steps import Bench, Case

from redistill.recipe.schema import RuntimeSettings
from redistill.runtime import hardware
from redistill.runtime.context import Runtime

STAGES = ("recover", "relabel", "train", "replay")
IMAGENET_JOBS = {"recover": (2.9e17, 400_000), "relabel": (1.1e16, 3000), "train": (3.3e16, 3000)}
CIFAR_JOBS = {"recover": (2.0e13, 1000), "relabel": (3.1e12, 1500), "train": (9.2e12, 1500)}
CASES = {
    "cpu": [Case("resnet18", 224, 1000, 16, 16, 1, IMAGENET_JOBS), Case("conv3", 32, 10, 100, 100, 14, CIFAR_JOBS)],
    "cuda": [Case("resnet18", 224, 1000, 100, 256, 8, IMAGENET_JOBS), Case("conv3", 32, 10, 100, 100, 50, CIFAR_JOBS)],
}
TITLES = [
    *("stage", "model", "precision", "batch", "baseline", "ours", "floor", "speed-up", "ours / floor"),
    *("speed-up over fp32", "command", "peak MB, ours / baseline", "compiling"),
]


def _memory(field: str, device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
    with suppress(OSError):  # Linux only.
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
    return 0


def _run(way: Step, device: torch.device, clock: Callable[[], float]) -> tuple[float, int]:
    """Seconds, and how far memory rose above where it began."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    before = _memory("VmRSS", device)
    start = clock()
    way()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - start, _memory("VmHWM", device) - before


def ways_of(bench: Bench, stage: str) -> dict[str, Step]:
    if stage == "replay":
        bench.runtime = replace(bench.runtime, compile=False)
    else:
        flops, steps = bench.case.jobs[stage]
        if stage == "train" and bench.device.type == "cpu":  # Both networks have BatchNorm: see `Work.eager_cpu_flops`.
            flops = 0
        bench.runtime = bench.runtime.for_job(stage, flops, steps, {})
    return getattr(bench, stage)()


def measure(bench: Bench, stage: str, rounds: int, clock: Callable[[], float]) -> dict:
    ways = ways_of(bench, stage)
    device, steps = bench.device, bench.case.steps
    run = partial(_run, device=device, clock=clock)
    theirs = [name for name in ways if name.endswith("baseline")]
    others = [name for name in ways if name not in theirs]
    threads = torch.get_num_threads()
    repeats = 10 if stage == "replay" else 1
    torch.set_num_threads(1 if stage == "replay" else threads)
    torch.backends.cudnn.benchmark = True  # Upstream sets it too.
    first = {name: run(way)[0] for name, way in ways.items()}
    times, peaks = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        hardware.keep_freed_memory(False)
        for name in theirs * repeats:
            seconds, peak = run(ways[name])
            times[name].append(seconds / steps)
            peaks[name].append(peak)
        hardware.keep_freed_memory(False)  # Or ours would reuse what the baseline freed, and seem to need none.
        with bench.runtime.tuned():  # The process as a stage sets it up. The baseline has the defaults.
            peaks["ours"].append(run(ways["ours"])[1])  # This also fills the allocator's pool.
            for name in others * repeats:
                times[name].append(run(ways[name])[0] / steps)
    torch.set_num_threads(threads)
    if compiled := times.pop("compiled_floor", None):
        times["floor"] = min(times["floor"], compiled, key=statistics.median)
    times.setdefault("equal_baseline", times["baseline"])

    row = {"stage": stage, "model": bench.case.model, "precision": bench.runtime.precision, "floor_s": None}
    row["batch"] = bench.case.recover_rows if stage == "recover" else bench.case.rows
    for name, seconds in times.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        row |= {f"{name}_s": median, f"{name}_spread": (high - low) / median}
    row |= {f"{name}_peak_mb": max(values) / 1e6 for name, values in peaks.items()}
    row["compiled"] = bench.runtime.compile
    row["compile_s"] = max(0, first["ours"] - row["ours_s"] * steps) if bench.runtime.compile else 0
    return row


def profile(bench: Bench, stage: str) -> str:
    """The operators that take most of our step."""
    ours = ways_of(bench, stage)["ours"]
    with bench.runtime.tuned():
        ours()
        with torch.profiler.profile() as profiler:
            ours()
    times = Counter()
    for event in profiler.key_averages():
        name = "compiled kernels" if "CompiledFxGraph" in event.key else event.key.removeprefix("aten::")
        times[name] += event.self_cpu_time_total if bench.device.type == "cpu" else event.self_device_time_total
    shares = ", ".join(f"{name} {spent / times.total():.0%}" for name, spent in times.most_common(9))
    return f"{stage}, {bench.case.model}, {bench.runtime.precision}: {shares}"


def as_line(row: dict) -> str:
    cells = dict.fromkeys(TITLES, "") | {name: row[name] for name in ("stage", "model", "precision", "batch")}
    for title, name in {"baseline": "equal_baseline", "ours": "ours", "floor": "floor"}.items():
        if row[f"{name}_s"]:
            cells[title] = f"{1000 * row[f'{name}_s']:.4g} ± {row[f'{name}_spread']:.0%}"
    cells["speed-up"] = f"{row['equal_baseline_s'] / row['ours_s']:.2f}×"
    cells["speed-up over fp32"] = f"{row['baseline_s'] / row['ours_s']:.2f}×"
    cells["peak MB, ours / baseline"] = f"{row['ours_peak_mb']:.0f} / {row['baseline_peak_mb']:.0f}"
    if row["floor_s"]:
        cells["ours / floor"] = f"{row['ours_s'] / row['floor_s']:.2f}×"
    if "command_s" in row:
        cells["command"] = f"{1000 * row['command_s']:.4g} ({row['command_batches']} in {row['command_total_s']:.0f} s)"
    if row["compiled"]:
        cells["compiling"] = f"{row['compile_s']:.0f} s"
    return "| " + " | ".join(map(str, cells.values())) + " |"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [case.model for case in CASES["cpu"]]
    parser.add_argument("--json", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--batch", type=int, help="the rows of every batch")
    parser.add_argument("--compile", choices=["auto", "true", "false"], default="auto")
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "bf16", "fp16"], help="default: fp32 on a CPU, and auto's"
    )
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use it with OMP_NUM_THREADS=1")
    parser.add_argument("--no-commands", action="store_true", help="leave out the real commands")
    parser.add_argument("--profile", action="store_true", help="print where our time goes, in place of the rows")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    runtime = Runtime.start(RuntimeSettings())
    machine = f"{hardware.describe(runtime.device)}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    if arguments.cpu_time:
        machine += ", CPU time"
    print(machine)
    if not arguments.profile:
        print("Milliseconds a batch: median ± interquartile range. The baseline is at our precision.\n")
        print("| " + " | ".join(TITLES) + " |\n" + "|---" * len(TITLES) + "|")
    usual = ["fp32", runtime.precision] if runtime.device.type == "cpu" else [runtime.precision]
    cases = [case for case in CASES[runtime.device.type] if case.model in arguments.models]
    if arguments.batch:
        cases = [replace(case, recover_rows=arguments.batch, rows=arguments.batch) for case in cases]
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    rows = []
    for precision in dict.fromkeys(arguments.precisions or usual):
        for case in cases:
            with tempfile.TemporaryDirectory() as folder:
                bench = Bench(
                    case, {"runtime.precision": precision, "runtime.compile": arguments.compile}, Path(folder)
                )
                for stage in arguments.stages:
                    if arguments.profile:
                        print(profile(bench, stage), flush=True)
                        continue
                    row = measure(bench, stage, max(2, arguments.rounds), clock)
                    if stage != "replay" and not arguments.no_commands:
                        row |= bench.command(stage)
                    rows.append(row)
                    print(as_line(row), flush=True)
                    if arguments.json:  # After each row, for a run that is cut short.
                        arguments.json.write_text(json.dumps({"hardware": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
