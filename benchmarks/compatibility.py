"""Does this tree give the same bytes as a release? It runs every preset, codec and label mode with both.

python benchmarks/compatibility.py [--release COMMIT] [--out DIR]    The release's runs are kept in DIR, and reused.

It also checks that this tree finds the release's runs done, and finishes the ones that the release had stopped.
"""

import argparse
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
KINDS = ("teacher", "images", "labels", "student")
TINY = ["data.train=photos", "squeeze.epochs=3", "squeeze.batch_size=8", "recover.ipc=3", "recover.iterations=8"]
TINY += ["recover.batch_size=6", "relabel.epochs=4", "relabel.batch_size=4", "relabel.shard_views=12"]
TINY += ["runtime.device=cpu", "runtime.precision=fp32", "runtime.threads=1"]
CASES = {name: [f"recover.method={name}"] for name in ("sre2l", "cda", "rded", "lpld", "fadrm", "best", "random")}
CASES |= {name: [f"relabel.codec={name}"] for name in ("fp32", "fp16", "int8", "topk", "pca")}
CASES |= {name: [f"train.labels={name}"] for name in ("online", "hard")}
CASES |= {
    "budget": ["relabel.codec=pca", "relabel.max_mb=0.0078"],
    "tiles": ["recover.method=rded", "recover.tiles=2", "relabel.shuffle_tiles=2", "recover.format=jpeg"],
    "train-mode": ["relabel.teacher_mode=train", "relabel.teacher_group=2", "relabel.mix=mixup", "train.loss=mse"],
    "muon": ["train.optimizer=muon", "train.ema=0.5", "train.hard_weight=0.1", "squeeze.optimizer=sgd"],
    "resnet": ["teacher.model=resnet18", "recover.tv_l2=0.01", "recover.l2_scale=0.01", "recover.classes=[0,2]"],
}
STOPS = {"squeeze": 5, "recover": 11, "relabel": 7, "train": 5}


def run(folder: str, settings: list[str], status: int = 0) -> str:
    from redistill.cli.main import main

    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        ended = main(["run", "--config", "empty.yaml", "--run-dir", folder, "--set", *TINY, *settings])
    if ended != status:
        sys.exit(f"{folder} ended with status {ended}:\n{printed.getvalue()}")
    return printed.getvalue()


def record() -> None:
    """Runs under the release's code."""
    from redistill.runtime.metrics import Monitor

    random = np.random.default_rng(0)
    for label, name in enumerate(("ant", "bee", "cat")):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number in range(14):
            pixels = random.integers(0, 120, (16 + number % 3, 16, 3), dtype=np.uint8)
            pixels[:, :, label] += 120
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    Path("empty.yaml").write_text("seed: 0\n")
    for name, settings in CASES.items():
        run(f"release/{name}", settings)

    advance = Monitor.advance
    for stage, step in STOPS.items():

        def stopping(monitor, images, place=(stage, step)):
            advance(monitor, images)
            if (monitor._stage, monitor.step) == place:
                os.kill(os.getpid(), signal.SIGTERM)

        Monitor.advance = stopping
        run(f"release/stopped-in-{stage}", CASES["fadrm"], 128 + signal.SIGTERM)
    Path("recorded").touch()


def differences(ours: Path, theirs: Path) -> list[str]:
    """A report may have gained fields, so it and its manifest are compared by what the release wrote."""
    found = []
    for kind in KINDS:
        names = {path.relative_to(top) for top in (ours, theirs) for path in (top / kind).rglob("*") if path.is_file()}
        for name in sorted(name for name in names if not name.name.startswith(".lock")):
            one, other = ((top / name).read_bytes() if (top / name).exists() else None for top in (ours, theirs))
            if name == Path("student/report.json"):
                same = json.loads(one) | json.loads(other) == json.loads(one)
            elif name == Path("student/manifest.json"):
                same = json.loads(one)["spec"] == json.loads(other)["spec"]
            else:
                same = one == other
            if not same:
                found.append(f"{name} differs")
    return found


def check() -> int:
    sys.path.insert(0, str(ROOT / "src"))
    work = Path(f"check-{os.getpid()}")
    shutil.copytree("release", work / "copy")
    problems = {}
    for name, settings in CASES.items():
        run(f"{work}/{name}", settings)
        problems[name] = differences(work / name, Path("release", name))
        if "will " in run(f"{work}/copy/{name}", settings):
            problems[name].append("the release's run was not found done")
    for stage in STOPS:
        name = f"stopped-in-{stage}"
        printed = run(f"{work}/copy/{name}", CASES["fadrm"])
        problems[name] = differences(work / "copy" / name, Path("release/fadrm"))
        if "will go on" not in printed:
            problems[name].append("it was not resumed")
    shutil.rmtree(work)
    for name, found in problems.items():
        print(f"{name:20}{', '.join(found[:4]) or 'same'}")
    return int(any(problems.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", default="2bbbfc8")
    parser.add_argument("--out", type=Path, default=Path("runs/compatibility"))
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        record()
        return 0
    folder = (arguments.out / arguments.release).resolve()
    if not (folder / "recorded").exists():
        archive = subprocess.run(["git", "archive", arguments.release], cwd=ROOT, capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder / "code", filter="data")
        variables = {**os.environ, "PYTHONPATH": str(folder / "code/src")}
        subprocess.run([sys.executable, Path(__file__).resolve(), "--record"], cwd=folder, env=variables, check=True)
    os.chdir(folder)
    return check()


if __name__ == "__main__":
    sys.exit(main())
