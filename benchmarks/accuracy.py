"""Every recover method on CIFAR-10 under one student recipe: Conv3, IPC 10, 30,000 views, last epoch.

python benchmarks/accuracy.py --data DIR    DIR holds train/CLASS/* and test/CLASS/*. The same command resumes.

Further arguments go to `redistill compare`, such as --dry-run, or --set relabel.epochs=1000.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from redistill.cli.main import main

RDED_PROTOCOL = "relabel.batch_size=50 relabel.crop=none train.optimizer=adamw train.lr=0.001 train.weight_decay=0.01"
TABLES = {
    "published": "--vary recover.method=random,herding,k-center,rded,sre2l,lpld,fadrm",
    "cda": "--set recover.method=cda recover.crop_scale=[0.08,1] recover.flip=true",
    "best": "--set recover.method=best recover.iterations=100",
    "rded-protocol": f"--set recover.method=rded {RDED_PROTOCOL} train.schedule=cosine train.slowdown=2",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    arguments, further = parser.parse_known_args()
    data = [f"data.train={arguments.data / 'train'}", f"data.val={arguments.data / 'test'}"]
    recipe = ["--config", "cifar10", "--run-dir", str(arguments.out), "--set", *data, "train.val_every=1000000"]
    status = 0 if "--dry-run" in further else main(["squeeze", *recipe])  # One teacher for all the tables.
    for name in arguments.tables:
        status = status or main(
            ["compare", *recipe, *TABLES[name].split(), "--out", str(arguments.out / name), *further]
        )
    sys.exit(status)
