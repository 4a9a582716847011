"""Every recover method on CIFAR-10 under one student recipe: Conv3, IPC 10, 30,000 views, last epoch.

python benchmarks/accuracy.py --data DIR    (DIR holds train/CLASS/* and test/CLASS/*). The same command resumes.
"""

import argparse
import json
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
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.report import Report
from redistill.tools import pictures
from redistill.tools.evaluation import seeded_students

RDED_PROTOCOL = {"relabel.batch_size": 50, "relabel.crop": "none", "train.optimizer": "adamw", "train.lr": 0.001}
RDED_PROTOCOL |= {"train.weight_decay": 0.01, "train.schedule": "cosine", "train.slowdown": 2}
ROWS = {
    "random": {"recover.method": "random"},
    "rded": {"recover.method": "rded"},
    "rded, own protocol": {"recover.method": "rded", **RDED_PROTOCOL},
    "sre2l": {"recover.method": "sre2l"},
    "cda": {"recover.method": "cda", "recover.crop_scale": [0.08, 1.0], "recover.flip": True},
    "lpld": {"recover.method": "lpld"},
    "fadrm": {"recover.method": "fadrm"},
}


def measure(recipe: Recipe, seeds: int) -> dict:
    execute(recipe, ("recover", "relabel"))
    students = seeded_students(recipe, recipe.train.model, seeds, recipe.run_dir / "students")
    for student in students:
        execute(student, ["train"])
    reports = [Report.read(student.folder("train")) for student in students]
    return {
        "top1": [report.top1 for report in reports],
        "views": reports[0].views,
        "recover_s": stage_seconds(recipe.run_dir, "recover"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    base = load_recipe(
        "cifar10", arguments.out, {"data.train": arguments.data / "train", "data.val": arguments.data / "test"}
    )
    base = changed(base, {"train.val_every": 10**6})  # The last epoch only.
    execute(base, ["squeeze"])
    teacher = read_manifest(base.folder("squeeze") / MANIFEST).details["top1"]

    rows, strips = {}, []
    for name in arguments.rows:
        folder = arguments.out / name.replace(", ", "-").replace(" ", "-")
        recipe = changed(base, {**ROWS[name], "run_dir": folder, "squeeze.dir": base.folder("squeeze")})
        rows[name] = measure(recipe, arguments.seeds)
        if "," not in name:
            first = pictures.image_rows(recipe.folder("recover"))[0]
            strips.append([(image, "" if column else name) for column, (image, _) in enumerate(first)])

    machine = hardware.describe(hardware.choose_device("auto"))
    print(f"\nTeacher: {teacher:.1f}. Hardware: {machine}.\n")
    print("| method | top-1, mean ± standard deviation | over random | views | recover |\n|---|---|---|---|---|")
    for name, row in rows.items():
        mean, spread = statistics.mean(row["top1"]), statistics.stdev(row["top1"]) if arguments.seeds > 1 else 0
        comparable = "random" in rows and "," not in name
        gain = f"{mean - statistics.mean(rows['random']['top1']):+.1f}" if comparable else ""
        print(f"| {name} | {mean:.1f} ± {spread:.1f} | {gain} | {row['views']:,} | {row['recover_s']:.0f} s |")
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
