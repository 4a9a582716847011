"""Accuracy against CPU time on CIFAR-10 at IPC 10, for `best` and four papers' methods, each cut short.

    OMP_NUM_THREADS=1 python benchmarks/cpu_time.py --data DIR [--methods dm mtt]

DIR holds train/CLASS/* and test/CLASS/*. Each method has its own recipe, and so its paper's student. A time is that of
the experts and the images, with reading and compiling. A point of 0 steps is the method's start. The same command
goes on from the last finished point, and draws all that there are.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # A pool's processes would escape `os.times`.

from matplotlib.figure import Figure

import redistill
from redistill.pipeline import execute
from redistill.recipe.loading import load_recipe


class Method(NamedTuple):
    recipe: str
    students: dict[int, int]
    """How many are trained, for each number of steps."""
    cuts: dict


START = {"recover.optimise": False, "teacher.model": "none", "train.lr": 0.01}
MTT_CUTS = {"experts.runs": 1, "experts.epochs": 6, "experts.snapshots": 7, "recover.options.unroll": 20}
METHODS = {
    "best": Method("cifar10-idc", {2000: 3, 200: 1}, {}),
    "dance": Method("cifar10-dance", {900: 1}, {"experts.runs": 1, "experts.epochs": 6, "relabel.epochs": 1000}),
    "mtt": Method("cifar10-mtt", {120: 1, 0: 1}, MTT_CUTS),
    "dm": Method("cifar10-dm", {1000: 1, 0: 1}, {}),
    "dsa": Method("cifar10-dsa", {50: 1}, {}),
}


def cpu_minutes(recipe: str, folder: Path, settings: dict, stage: str) -> float:
    before = sum(os.times()[:4])
    execute(load_recipe(recipe, folder, settings), names=[stage], overwrite=True)
    return (sum(os.times()[:4]) - before) / 60


def measure(name: str, data: Path, out: Path) -> None:
    method, file = METHODS[name], out / f"{name}.json"
    found = json.loads(file.read_text()) if file.exists() else {"points": {}}
    fixed = {"data.train": data / "train", "data.val": data / "test", "experts.dir": out / name / "experts"}
    fixed |= {"train.val_every": 1000, **method.cuts}
    if "experts" not in found:
        has_experts = name not in ("dm", "dsa")
        found["experts"] = cpu_minutes(method.recipe, out / name, fixed, "experts") if has_experts else 0
        file.write_text(json.dumps(found))
    for steps, students in method.students.items():
        folder = out / name / str(steps)
        settings = fixed | {"recover.iterations": steps}
        if not steps:
            settings = {key: value for key, value in fixed.items() if not key.startswith("recover.")} | START
        if str(steps) not in found["points"]:
            minutes = cpu_minutes(method.recipe, folder, settings, "recover") + found["experts"] * bool(steps)
            found["points"][str(steps)] = {"minutes": minutes, "top1": []}
            file.write_text(json.dumps(found))
        scores = found["points"][str(steps)]["top1"]
        for seed in range(len(scores), students):
            student = {"train.seed": seed, "train.dir": folder / f"student{seed}"}
            scores.append(redistill.run(method.recipe, folder, settings | student).top1)
            file.write_text(json.dumps(found))


def draw(out: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    print("| method | steps | CPU minutes | top-1 of each student |\n|---|---|---|---|")
    for name in (name for name in METHODS if (out / f"{name}.json").exists()):
        points = json.loads((out / f"{name}.json").read_text())["points"]
        points = dict(sorted((int(steps), point) for steps, point in points.items() if point["top1"]))
        for steps, point in points.items():
            print(f"| `{name}` | {steps} | {point['minutes']:.1f} | {', '.join(f'{x:.1f}' for x in point['top1'])} |")
        minutes = [point["minutes"] for point in points.values()]
        scores = [statistics.fmean(point["top1"]) for point in points.values()]
        is_tiled = name in ("best", "dance")
        axes.plot(minutes, scores, "o-" if is_tiled else "s--", label=f"{name}, in tiles" if is_tiled else name)
    axes.set(xlabel="CPU minutes to make the images, with any expert", ylabel="top-1 (%)")
    axes.set_title("CIFAR-10, 10 images a class. The papers' methods are cut far short.", loc="left", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(out / "cpu_time.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/cpu_time"))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for chosen in arguments.methods:
        measure(chosen, arguments.data.resolve(), arguments.out.resolve())
    draw(arguments.out)
