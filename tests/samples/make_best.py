"""Write the samples of `best`: a finished run, one that was stopped within recover, and a pack. Run it only once.

python tests/samples/make_best.py
"""

import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "src")]


def main():
    import faults
    from support import TINY, make_images, write_recipe

    from redistill.cli.main import main as cli
    from redistill.runtime.metrics import Monitor
    from redistill.store.manifest import VERSION

    (folder := HERE / f"best-v{VERSION}").mkdir()
    os.chdir(folder)
    make_images(Path("real"), 4, size=(8, 8))
    changes = {"teacher.model": "with-dropout", "train.model": "with-dropout", "data.train": "real"}
    changes |= {"recover.method": "best", "recover.ipc": 2, "recover.iterations": 8, "relabel.epochs": 2}
    changes |= {"recover.options": {"students": 1, "lifetime": 6}, "train.labels": "hard"}
    write_recipe(Path("made-with.yaml"), TINY | changes)
    cli(["run", "--config", "made-with.yaml", "--run-dir", "run"])
    cli(["pack", "run", "--out", "set.zip"])
    Monitor.advance = faults.advance_with_fault("recover:3:SIGTERM")
    cli(["run", "--config", "made-with.yaml", "--run-dir", "stopped"])
    for logs in [*Path().glob("*/tensorboard"), *Path().glob("*/metrics")]:
        shutil.rmtree(logs)
    for leftover in [*Path().rglob(".lock*"), *Path().glob(".*.redistill")]:
        leftover.unlink()


if __name__ == "__main__":
    main()
