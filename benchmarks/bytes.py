"""Accuracy against all the bytes, images and labels, on CIFAR-100 with Conv3.

python benchmarks/bytes.py --data CIFAR100    a folder with train/ and test/. Finished runs in --out are reused.
"""

import argparse
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from matplotlib.figure import Figure
from safetensors.torch import load_file

import redistill
from redistill.models.card import Preprocessing
from redistill.models.registry import build_model
from redistill.pipeline import execute
from redistill.recipe.loading import load_recipe
from redistill.runtime.context import Runtime
from redistill.sources.folder import FolderSource
from redistill.store.report import Report
from redistill.training.validation import Validation

RECIPE = str(Path(__file__).with_name("cifar100-bytes.yaml"))

CLASSES = 100
UPSTREAM_BYTES_A_VIEW = (
    2 * CLASSES + 25
)  # fp16 logits, and its crop, flip and partner. Its files' headers are left out.
SMALL_IPC = 10
CATALOG_MB = 0.054  # Of SMALL_IPC images a class. It does not grow with the views, and upstream has none.


class Case(NamedTuple):
    series: str
    changes: dict
    """To `RECIPE`."""


def cases(epochs: int) -> dict[str, Case]:
    """All but the last train on `epochs` times 1,000 views."""
    small = {"recover.ipc": SMALL_IPC, "train.epochs": epochs}
    fp16 = {"relabel.epochs": epochs, "relabel.codec": "fp16", "relabel.max_mb": None}
    upstream_mb = UPSTREAM_BYTES_A_VIEW * epochs * SMALL_IPC * CLASSES / 1e6
    fiftieth = {
        "relabel.epochs": epochs // 5,
        "relabel.codec": "predicted",
        "relabel.max_mb": round(upstream_mb / 50 + CATALOG_MB, 3),
        "train.reuse_epochs": True,
    }
    hard_ipc = 13  # About the bytes of "fiftieth".
    hard = {"recover.ipc": hard_ipc, "train.labels": "hard", "train.epochs": math.ceil(epochs * SMALL_IPC / hard_ipc)}
    return {
        "fp16": Case("10 images a class, soft labels", small | fp16),
        "fiftieth": Case("10 images a class, soft labels", small | fiftieth),
        "hard": Case("baseline: 13 images a class, hard labels", hard),
        "recipe": Case(RECIPE, {}),
    }


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def teacher_top1(weights: Path, test: Path, report: Report) -> float:
    """`report`: of any of its students, which share its preprocessing."""
    model = build_model("conv3", CLASSES, 3, report.image_size)
    model.load_state_dict(load_file(weights))
    preprocessing = Preprocessing(image_size=report.image_size, mean=report.mean, std=report.std)
    runtime = Runtime.start(load_recipe(RECIPE).runtime)
    return Validation(FolderSource(test), preprocessing, report.val_crop, 0, runtime)(
        model.to(runtime.device).eval()
    ).top1


def plot(curves: dict[str, list[tuple[float, float]]], teacher: tuple[float, float], path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", xlabel="kB a class: every file of images/ and labels/", ylabel="top-1 (%)")
    for series, points in curves.items():
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=series)
    axes.plot(*teacher, "k*", markersize=12, label="the teacher's own file")
    axes.set_xticks([5, 10, 20, 54, 100], ["5", "10", "20", "54", "100"])
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path)
    print(f"\nplot: {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="CIFAR100")
    parser.add_argument("--out", type=Path, default=Path("runs/bytes"))
    parser.add_argument(
        "--teacher", type=Path, help="the model.safetensors of cifar100-conv3's teacher, if you have it"
    )
    parser.add_argument("--epochs", type=int, default=20, help="of the students of 10 images a class")
    arguments = parser.parse_args()
    data = {"data.train": arguments.data / "train", "data.val": arguments.data / "test"}
    weights = arguments.teacher or arguments.out / "squeezed/teacher/model.safetensors"
    if not arguments.teacher:
        with redirect_stdout(sys.stderr):
            execute(load_recipe("cifar100-conv3", arguments.out / "squeezed", data), ["squeeze"])

    print("| case | views trained on | images, kB | labels, kB | kB a class | top-1 |\n" + "|---" * 6 + "|")
    curves: dict[str, list[tuple[float, float]]] = {}
    for name, case in cases(arguments.epochs).items():
        run_dir = arguments.out / name
        settings = {**data, "teacher.weights": str(weights), "train.val_every": 1000, **case.changes}
        with redirect_stdout(sys.stderr):
            report = redistill.run(RECIPE, run_dir, settings)
        images = folder_bytes(run_dir / "images") / 1e3
        labels = folder_bytes(run_dir / "labels") / 1e3
        each = (images + labels) / CLASSES
        print(
            f"| {name} | {report.views:,} | {images:,.1f} | {labels:,.1f} | {each:.1f} | {report.top1:.1f} |",
            flush=True,
        )
        curves.setdefault(case.series, []).append((each, report.top1))
    teacher = (weights.stat().st_size / 1e3 / CLASSES, teacher_top1(weights, arguments.data / "test", report))
    print(f"| the teacher | | | | {teacher[0]:.1f} | {teacher[1]:.1f} |")
    plot(curves, teacher, arguments.out / "bytes.png")


if __name__ == "__main__":
    main()
