"""What each codec costs on disk and loses, with timm's ResNet-18 as the teacher.

python benchmarks/labels.py --data PHOTOS     bytes, signal lost and decoding speed, on folders named by WordNet id
python benchmarks/labels.py --students CIFAR  students at equal bytes, on CIFAR-10 (train/ and test/) enlarged to 64 px
"""

import argparse
import shutil
import statistics
import sys
import time
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from safetensors.torch import load_file

from redistill.labels.codecs.base import signal_lost
from redistill.labels.store import LabelStore
from redistill.methods.starts import RealImages
from redistill.models.registry import build_model
from redistill.pipeline import execute
from redistill.recipe.loading import changed, load_recipe
from redistill.recipe.schema import Recipe
from redistill.sources.folder import FolderSource
from redistill.stages.inputs import Inputs
from redistill.tools.compression import compress
from redistill.tools.evaluation import seeded_students

TEACHER = {"teacher.model": "timm/resnet18.a1_in1k", "teacher.weights": "pretrained", "relabel.all_logits": True}
TEACHER |= {"relabel.codec": "fp32"}
BUDGETS = (30, 58, 110, 230)
FIT_VIEWS = 5120  # No codec sees more than the first so many.


def compressed(recipe: Recipe, name: str, **settings: object) -> LabelStore:
    out = recipe.run_dir / name.replace(" ", "-").replace(",", "")
    with redirect_stdout(sys.stderr):
        compress(recipe.folder("relabel"), out, changed(recipe, {f"relabel.{k}": v for k, v in settings.items()}), True)
    return LabelStore(out)


def disk_bytes(store: LabelStore) -> tuple[float, int]:
    """For each view, and once. Every byte of the folder is in one or the other."""
    lines = (store.folder / "manifest.json").read_bytes().splitlines(keepends=True)
    growing = sum(path.stat().st_size for path in store.folder.glob("batches-*"))
    growing += sum(len(line) for line in lines if b'"batches-' in line)
    total = sum(path.stat().st_size for path in store.folder.iterdir())
    return growing / (store.layout.views * store.layout.epochs), total - growing


def unseen_logits(store: LabelStore) -> np.ndarray:
    return np.concatenate([logits for _, logits in islice(store, -(-FIT_VIEWS // store.layout.batch_size), None)])


def views_a_second(store: LabelStore) -> float:
    """Reading, checking and decoding plans and logits, on one thread."""
    threads, rates = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for _ in range(7):
        start = time.perf_counter()
        rates.append(sum(len(plan) for plan, _ in store) / (time.perf_counter() - start))
    torch.set_num_threads(threads)
    return statistics.median(rates)


def codecs(photos: Path, out: Path) -> None:
    # Five crops of each photo to a batch, so that a small folder still gives batches of a realistic size.
    images = len(FolderSource(photos))
    changes = {"recover.dir": photos, "relabel.repetitions": 5, "relabel.batch_size": 250}
    recipe = load_recipe("imagenet1k-sre2l", out, {**TEACHER, **changes, "relabel.epochs": -(-6500 // (5 * images))})
    execute(recipe, ["relabel"])
    true = unseen_logits(LabelStore(recipe.folder("relabel")))
    rows = [(codec, {}) for codec in ("fp32", "fp16", "int8")]
    rows += [(codec, {"bytes_per_view": budget}) for codec in ("topk", "pca") for budget in BUDGETS]
    rows += [("pca", {"bytes_per_view": 58, "temperature": 1})]
    print(f"\nScored on {len(true):,} views that no codec was fitted to.\n")
    print(
        "| codec | bytes a view | fixed kB | lost, T 1 | lost, T 4 | lost, T 20 | decoded views a second |\n"
        + "|---" * 7
        + "|"
    )
    points: dict[str, list] = {}
    for codec, settings in rows:
        name = ", ".join([codec, *(f"{key} {value}" for key, value in settings.items())])
        store = compressed(recipe, name, codec=codec, **settings)
        (size, fixed), decoded = disk_bytes(store), unseen_logits(store)
        lost = [signal_lost(true, decoded, temperature) for temperature in (1, 4, 20)]
        cells = [
            name,
            f"{size:.1f}",
            f"{fixed / 1e3:.0f}",
            *(f"{share:.1%}" for share in lost),
            f"{views_a_second(store):,.0f}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
        if "temperature" not in settings:
            points.setdefault(codec, []).append((size, 100 * lost[-1]))
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xscale": "log", "xlabel": "bytes a view, plan included", "ylabel": "signal lost at T 20 (%)"}
    )
    for codec, pairs in points.items():
        axes.plot(*zip(*pairs, strict=True), "o-", label=codec)
    axes.legend()
    figure.savefig(out / "codecs.png")
    print(f"\nplot: {out / 'codecs.png'}")


def students(cifar: Path, out: Path, each: int, epochs: int, seeds: int) -> None:
    train = FolderSource(cifar / "train")
    for label, name in enumerate(train.classes):  # The folders' numbers only stand in for classes: no loss uses them.
        (out / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        for position in np.flatnonzero(train.targets == label)[:each]:
            shutil.copyfile(train.path(position), out / f"photos/{label}/{name}-{position}.jpg")
    changes = {"recover.dir": out / "photos", "data.image_size": 64, "relabel.epochs": epochs, "relabel.batch_size": 50}
    changes |= {
        "relabel.crop_scale": [0.5, 1],
        "train.lr": 0.003,
        "train.schedule_unit": "step",
        "train.epochs": epochs,
    }
    recipe = load_recipe("imagenet1k-sre2l", out, {**TEACHER, **changes})
    execute(recipe, ["relabel"])
    short = changed(recipe, {"run_dir": out / "fifth", "relabel.epochs": epochs // 5, "relabel.codec": "fp16"})
    execute(short, ["relabel"])
    stores = {
        "fp16": compressed(recipe, "fp16", codec="fp16"),
        "topk": compressed(recipe, "topk", codec="topk", bytes_per_view=58),
        "pca": compressed(recipe, "pca", codec="pca", bytes_per_view=58),
        "fp16, a fifth of the epochs, reused": LabelStore(short.folder("relabel")),
    }

    teachers = Inputs(recipe).teachers
    sets = []
    for source in (train, FolderSource(cifar / "test")):
        chosen = source.spread(2000)
        real = RealImages(source, list(range(10)), teachers.card.preprocessing, 0, torch.device("cpu"))
        sets.append((real.cut(real.centres(chosen), 64), source.targets[chosen]))
    answers = infer(teachers.load()[0], sets[1][0])

    lines = []
    for name, store in stores.items():
        scores = []
        trained = changed(recipe, {"relabel.dir": store.folder, "train.reuse_epochs": True})
        for job in seeded_students(
            trained, "convnet", seeds, out / "students" / name.replace(", ", "-").replace(" ", "-")
        ):
            execute(job, ["train"])
            model = build_model("convnet", 1000, 3, 64)
            model.load_state_dict(load_file(job.folder("train") / "model.safetensors"))
            (fit_x, fit_y), (test_x, test_y) = ((infer(model[:-1], images), targets) for images, targets in sets)
            logits = infer(model[-1], test_x)
            agreement = (logits.topk(5).indices == answers.argmax(1, keepdim=True)).any(1).float().mean().item()
            scores.append(
                [agreement, 1 - signal_lost(answers.numpy(), logits.numpy(), 20), probe(fit_x, fit_y, test_x, test_y)]
            )
        spread = np.std(scores, 0, ddof=min(1, seeds - 1))
        cells = [f"{100 * mean:.1f} ± {100 * std:.1f}" for mean, std in zip(np.mean(scores, 0), spread, strict=True)]
        lines.append(f"| {name} | {disk_bytes(store)[0] * store.layout.epochs / epochs:.1f} | {' | '.join(cells)} |")
    print(
        "\n| labels | bytes a view trained on | teacher's class in the top 5 | "
        "teacher's signal matched | linear probe |"
    )
    print("|---" * 5 + "|\n" + "\n".join(lines))


@torch.no_grad()
def infer(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([model.eval()(part) for part in inputs.split(50)])


def probe(fit_x: torch.Tensor, fit_y: torch.Tensor, test_x: torch.Tensor, test_y: torch.Tensor) -> float:
    """The accuracy of ridge regression from standardised features to CIFAR's classes."""
    mean, std = fit_x.mean(0), fit_x.std(0) + 1e-6
    fit_x, test_x = (fit_x - mean) / std, (test_x - mean) / std
    weights = torch.linalg.solve(
        fit_x.T @ fit_x + 0.1 * len(fit_x) * torch.eye(len(mean)), fit_x.T @ F.one_hot(fit_y).float()
    )
    return ((test_x @ weights).argmax(1) == test_y).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="PHOTOS")
    parser.add_argument("--students", type=Path, metavar="CIFAR")
    parser.add_argument("--out", type=Path, default=Path("runs/labels"))
    parser.add_argument("--ipc", type=int, default=200, help="the students' real images a class")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.data and not arguments.students:
        parser.error("give --data, --students or both")
    if arguments.data:
        codecs(arguments.data, arguments.out / "codecs")
    if arguments.students:
        students(arguments.students, arguments.out / "students", arguments.ipc, arguments.epochs, arguments.seeds)


if __name__ == "__main__":
    main()
