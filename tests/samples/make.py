"""Write the sample of the current format version. Run it once for each new version, and never change an old sample.

python tests/samples/make.py
"""

import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "src")]


def main():
    import faults
    from safetensors.torch import save_file
    from support import TINY, make_images, replayed, sets, write_recipe

    from redistill.cli.main import main as cli
    from redistill.labels.codecs import CODECS
    from redistill.runtime.metrics import Monitor
    from redistill.store.manifest import VERSION

    (folder := HERE / f"v{VERSION}").mkdir()
    os.chdir(folder)
    make_images(Path("real"), 3, size=(8, 8))
    models = {"teacher.model": "with-dropout", "train.model": "with-dropout", "data.train": "real"}
    write_recipe(
        Path("made-with.yaml"), {**TINY, **models, "recover.ipc": 2, "relabel.epochs": 2, "relabel.shuffle_tiles": 2}
    )
    cli(["run", "--config", "made-with.yaml", "--run-dir", "run"])
    codecs = [codec for codec in CODECS if codec != "predicted"]  # It has a sample of its own.
    for codec in codecs:
        cli(
            [
                "compress",
                "run/labels",
                "--out",
                codec,
                *sets({"relabel.codec": codec, "relabel.topk": 2, "relabel.exact_logits": 1}),
            ]
        )
    save_file(
        {f"{codec}/{name}": values for codec in codecs for name, values in replayed("run/images", codec).items()},
        "expected.safetensors",
    )
    of_experts = {"recover.method": "best", "recover.format": "float", "train.labels": "hard", "experts.snapshots": 2}
    with_experts = ["run", "--config", "made-with.yaml", *sets(of_experts), "--run-dir"]
    cli([*with_experts, "with-experts"])
    advance, Monitor.advance = Monitor.advance, faults.advance_with_fault("recover:3:SIGTERM")
    cli([*with_experts, "stopped-in-recover"])
    Monitor.advance = advance
    Monitor.advance = faults.advance_with_fault("train:2:SIGTERM")
    cli(["train", "--run-dir", "run", "--set", "train.dir=stopped"])
    for logs in [*Path().glob("*/tensorboard"), *Path().glob("*/metrics")]:
        shutil.rmtree(logs)
    for picture in Path().glob("*/*contact-sheet*"):
        picture.unlink()
    for lock in Path().rglob(".lock*"):
        lock.unlink()


if __name__ == "__main__":
    main()
