"""Every recover method on CIFAR-10 under one student recipe: Conv3, IPC 10, 30,000 views, last epoch.

python benchmarks/accuracy.py --data DIR    (DIR holds train/CLASS/* and test/CLASS/*). The same command resumes.
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from redistill import Stopped
from redistill.pipeline import execute
from redistill.recipe.loading import changed, load_recipe
from redistill.recipe.schema import Recipe
from redistill.runtime import hardware
from redistill.runtime.metrics import stage_seconds
from redistill.stages.teachers import MODEL
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.report import Report
from redistill.tools import pictures
from redistill.tools.evaluation import seeded_students

METHODS = {
    "random": {"recover.method": "random"},
    "rded": {"recover.method": "rded"},
    "sre2l": {"recover.method": "sre2l"},
    "cda": {"recover.method": "cda", "recover.crop_scale": [0.08, 1.0], "recover.flip": True},
    "lpld": {"recover.method": "lpld"},
    "fadrm": {"recover.method": "fadrm"},
    "best": {"recover.method": "best", "recover.iterations": 100},
    "short best": {"recover.method": "best", "recover.iterations": 20, "recover.lr": 0.5, "recover.candidates": 100},
    "best from random images": {"recover.method": "best", "recover.iterations": 100, "recover.start": "real"},
    "best without steps": {"recover.method": "best", "recover.optimise": False},
    "best with shared views": {"recover.method": "best", "recover.iterations": 100, "recover.views": "shared"},
    "best with inversion": {"recover.method": "best", "recover.iterations": 100, "recover.loss": "inversion"},
}
RDED_PROTOCOL = {"relabel.batch_size": 50, "relabel.crop": "none", "train.optimizer": "adamw", "train.lr": 0.001}
RDED_PROTOCOL |= {"train.weight_decay": 0.01, "train.schedule": "cosine", "train.slowdown": 2}
SETTINGS = {
    "": {},
    "own protocol": RDED_PROTOCOL,
    "100k views": {"relabel.epochs": 1000},
    "100k tiled views": {"relabel.epochs": 1000, "relabel.shuffle_tiles": 2},
    "convnet": {"train.model": "convnet"},
    "IPC 1": {"recover.ipc": 1, "relabel.epochs": 3000},
    "IPC 50": {"recover.ipc": 50, "relabel.epochs": 60},
    "Fashion-MNIST": {},  # The quickstart's recipe.
    "held out": {"data.val": None, "train.model": "convnet", "relabel.epochs": 150},
}
SEEDED = ["random", "rded", "sre2l", "cda", "lpld", "fadrm", "best", "rded, own protocol"]
SEEDED += ["best, 100k views", "best, 100k tiled views"]
ONE_SEED = ["short best"]
ONE_SEED += [
    f"{m}, {s}" for s in ("convnet", "IPC 1", "IPC 50", "Fashion-MNIST", "held out") for m in ("random", "best")
]
ONE_SEED += [f"{method}, held out" for method in METHODS if method.startswith("best ")]


def recipe_of(row: str, base: Recipe) -> Recipe:
    """A row's name is a method, then perhaps a comma and a setting."""
    method, _, setting = row.partition(", ")
    changes = {**METHODS[method], **SETTINGS[setting], "run_dir": base.run_dir / re.sub(r"\W+", "-", row)}
    if setting == "Fashion-MNIST":
        own = {key: changes[key] for key in ("recover.method", "run_dir")}
        return load_recipe("quickstart", None, {**own, "squeeze.dir": base.run_dir / "fashion-teacher"})
    if setting == "held out":  # Scored on a tenth of the training split that only the teacher has seen.
        return changed(base, {**changes, "teacher.weights": str(base.folder("squeeze") / MODEL)})
    return changed(base, {**changes, "squeeze.dir": base.folder("squeeze")})


def measure(recipe: Recipe, seeds: int) -> dict:
    execute(recipe, ("squeeze", "recover", "relabel"))
    students = seeded_students(recipe, recipe.train.model, seeds, recipe.run_dir / "students")
    for student in students:
        execute(student, ["train"])
    reports = [Report.read(student.folder("train")) for student in students]
    return {
        "top1": [report.top1 for report in reports],
        "views": reports[0].views,
        "recover_s": stage_seconds(recipe.run_dir, "recover"),
    }


def print_table(rows: dict[str, dict]) -> None:
    print("| method | top-1, mean ± standard deviation | over random | views | recover |\n|---|---|---|---|---|")
    for name, row in rows.items():
        mean, baseline = statistics.mean(row["top1"]), rows.get(re.sub("^[^,]*", "random", name))
        spread = f" ± {statistics.stdev(row['top1']):.1f}" if len(row["top1"]) > 1 else ""
        gain = f"{mean - statistics.mean(baseline['top1']):+.1f}" if baseline and baseline is not row else ""
        print(f"| {name} | {mean:.1f}{spread} | {gain} | {row['views']:,} | {row['recover_s']:.0f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--seeds", type=int, default=3, help="for the main rows; the others have one")
    parser.add_argument("--rows", nargs="+", choices=SEEDED + ONE_SEED, default=SEEDED + ONE_SEED)
    arguments = parser.parse_args()
    base = load_recipe(
        "cifar10", arguments.out, {"data.train": arguments.data / "train", "data.val": arguments.data / "test"}
    )
    base = changed(base, {"train.val_every": 10**6})  # The last epoch only.
    execute(base, ["squeeze"])
    teacher = read_manifest(base.folder("squeeze") / MANIFEST).details["top1"]

    rows, strips = {}, []
    for name in arguments.rows:
        recipe = recipe_of(name, base)
        rows[name] = measure(recipe, arguments.seeds if name in SEEDED else 1)
        if " " not in name:
            first = pictures.image_rows(recipe.folder("recover"))[0]
            strips.append([(image, "" if column else name) for column, (image, _) in enumerate(first)])

    machine = hardware.describe(hardware.choose_device("auto"))
    print(f"\nTeacher: {teacher:.1f}. Hardware: {machine}.\n")
    print_table(rows)
    (arguments.out / "accuracy.json").write_text(
        json.dumps({"hardware": machine, "teacher": teacher, "rows": rows}, indent=1)
    )
    if strips:
        pictures.save(pictures.grid(strips), arguments.out / "methods.png")


if __name__ == "__main__":
    try:
        main()
    except Stopped as stopped:
        sys.exit(128 + stopped.signal_number)
