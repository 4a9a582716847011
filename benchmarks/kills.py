"""Kill a small run with SIGKILL at random moments, start it again, and compare every byte with an uninterrupted run.

python benchmarks/kills.py [--kills 50] [--method best]
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import torch.utils.tensorboard  # noqa: F401 (imported before the forks, so that kills land in the run and not in imports)

import redistill.pipeline
from redistill.recipe.schema import STAGES

SETTINGS = {
    "data.image_size": 8,
    "data.mean": [0.3],
    "data.std": [0.35],
    "squeeze.epochs": 1,
    "squeeze.batch_size": 300,
    "experts.epochs": 1,
    "experts.batch_size": 300,
    "recover.ipc": 4,
    "recover.batch_size": 10,
    "recover.iterations": 15,
    "relabel.epochs": 40,
    "relabel.shard_views": 100,
    "train.epochs": 20,
    "train.val_every": 20,
    "runtime.device": "cpu",
    "runtime.threads": 1,
    "runtime.checkpoint_seconds": 0.03,
}


def work(folder: Path) -> None:
    with open(os.devnull, "w") as sys.stdout:
        redistill.run("quickstart", folder, SETTINGS)


def run(folder: Path, kill_after: float | None = None) -> int:
    process = multiprocessing.get_context("fork").Process(target=work, args=(folder,))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    return process.exitcode


def outputs(folder: Path) -> dict:
    paths = [path for kind in STAGES.values() for path in (folder / kind).rglob("*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in paths if not path.name.startswith(".lock")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--method", default="sre2l")
    arguments = parser.parse_args()
    SETTINGS["recover.method"] = arguments.method
    kills, draw, hit, survived = arguments.kills, random.Random(0), Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        whole, folder, start = Path(scratch, "whole"), Path(scratch, "killed"), time.perf_counter()
        if run(whole):
            sys.exit("the uninterrupted run failed")
        seconds = time.perf_counter() - start
        while hit.total() < kills:
            shutil.rmtree(folder, ignore_errors=True)
            if run(folder, kill_after=draw.uniform(0, seconds)) == -signal.SIGKILL:
                made = {stage: kind for stage, kind in STAGES.items() if (whole / kind).exists()}
                left = [stage for stage, kind in made.items() if not (folder / kind / "manifest.json").exists()]
                hit[left[0] if left else "the end"] += 1
                survived += run(folder) == 0 and outputs(folder) == outputs(whole)
    print(f"{survived} of {kills} killed runs ended with identical files. The kills fell in: {dict(hit)}")
    sys.exit(survived < kills)


if __name__ == "__main__":
    main()
