"""The tables of docs/results.md and docs/labels.md, at IPC 10, scored at the last epoch.

    python benchmarks/accuracy.py imagenette --data DIR
    python benchmarks/accuracy.py parts --data IMAGENETTE --tables whole pool

DIR holds train/CLASS/* and val/CLASS/* (for CIFAR, test/CLASS/*). The same command resumes.
Further arguments go to `redistill evaluate` or `compare`, such as --dry-run, --seeds 1 or --set relabel.epochs=1000.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from redistill.cli.main import main

RDED_STUDENT = (
    "compare --no-random --set recover.method=rded recover.candidates=300 relabel.crop=none relabel.batch_size=25 "
    "train.optimizer=adamw train.lr=0.002 train.weight_decay=0.01 train.schedule=cosine train.schedule_unit=epoch "
    "train.slowdown=2"
)
RESNET = "train.model=resnet18 train.optimizer=adamw train.lr=0.002 train.dir=OUT/resnet-student"
PROBE = "--set recover.method=probe recover.iterations=1000 recover.dir=OUT/probe train.dir=OUT/probe-student"
PART = "compare --no-random --seeds 1 --vary train.seed=0,1,2 --set recover.iterations=200"


class Benchmark(NamedTuple):
    recipe: str
    val: str | None
    """The folder of validation images. With None, a quarter of the training images is held out."""
    tables: dict[str, str]
    """The command and its arguments for each."""


PHOTOS = Benchmark(
    "imagenette-fast",
    "val",
    {
        "hard": "evaluate --labels hard",
        "soft": "evaluate --labels image,view",
        "probe": f"evaluate --labels hard {PROBE}",
        "resnet": f"evaluate --labels hard --set {RESNET}",
    },
)
BENCHMARKS = {
    "imagenette": PHOTOS,
    "imagewoof": PHOTOS,
    "cifar100-fast": Benchmark(
        "cifar100-fast", "test", {"hard": "evaluate --labels hard", "soft": "evaluate --labels image,view"}
    ),
    "cifar10-idc": Benchmark(
        "cifar10-idc",
        "test",
        {
            "best": "compare --no-random --seeds 1 --vary train.seed=0,1,2",
            "ipc1": "compare --no-random --seeds 1 --set recover.ipc=1 recover.iterations=1000",
            "random": "compare --no-random --seeds 1 --set recover.method=random recover.mosaic=2",
        },
    ),
    "cifar100-idc": Benchmark(
        "cifar10-idc", "test", {"ipc1": "compare --no-random --seeds 1 --set recover.ipc=1 recover.iterations=600"}
    ),
    "parts": Benchmark(
        "imagenette-fast",
        None,
        {
            "whole": PART,
            "student": f"{PART} recover.options.student_steps=0",
            "entropy": f"{PART} recover.options.cross_entropy=0",
            "teacher": f"{PART} recover.options.teacher_weight=0",
            "start": f"{PART} recover.start=real",
            "tiles": f"{PART} recover.mosaic=1",
        },
    ),
    "cifar100": Benchmark(
        "cifar100-mosaic",
        "test",
        {
            "regression": "compare --set relabel.epochs=30",
            "all-labels": f"{RDED_STUDENT} relabel.epochs=300",
            "small-labels": f"{RDED_STUDENT} relabel.epochs=100 relabel.codec=predicted relabel.max_mb=1.35 "
            "train.epochs=300 train.reuse_epochs=true",
        },
    ),
    "cifar10": Benchmark(
        "cifar10",
        "test",
        {
            "published": "compare --vary recover.method=random,rded,sre2l,lpld,fadrm",
            "cda": "compare --no-random --set recover.method=cda recover.crop_scale=[0.08,1] recover.flip=true",
            "regression": "compare --no-random --set recover.method=regression recover.iterations=100",
        },
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, default="cifar10")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="by default runs/accuracy/NAME")
    parser.add_argument("--tables", nargs="+", help="by default all of them")
    arguments, further = parser.parse_known_args()
    benchmark = BENCHMARKS[arguments.name]
    tables = arguments.tables or list(benchmark.tables)
    if not set(tables) <= set(benchmark.tables):
        parser.error(f"the tables of {arguments.name} are {', '.join(benchmark.tables)}")

    out = arguments.out or Path("runs/accuracy", arguments.name)
    val = f"data.val={arguments.data / benchmark.val}" if benchmark.val else "data.holdout=0.25"
    data = [f"data.train={arguments.data / 'train'}", val]
    recipe = ["--config", benchmark.recipe, "--run-dir", str(out), "--set", *data, "train.val_every=1000000"]
    has_teacher = benchmark.recipe != "cifar10-idc" and "--dry-run" not in further
    status = main(["squeeze", *recipe]) if has_teacher else 0  # One teacher for all the tables.
    for name in tables:
        command, *flags = (word.replace("OUT", str(out)) for word in benchmark.tables[name].split())
        # The tables of `compare` have one folder, so that they share their stages. Each is printed.
        place = ["--out", str(out / "table")] if command == "compare" else ["--json", str(out / f"{name}.json")]
        status = status or main([command, *recipe, *flags, *place, *further])
    sys.exit(status)
