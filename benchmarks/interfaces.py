"""What a user calls besides the stages, each beside the plain program for the same job, on a small and a large input.

python benchmarks/interfaces.py --data DIR    DIR has class folders of small photos, such as Imagenette's `val`.

The small run has 10 classes of 10 images, and the large one 1,000 classes of 5. Each has a ResNet-18 student at 64 px,
and stored labels. The phone photos are 4,032 × 3,024 mosaics of the small ones. Each figure is the best of `--repeats`
fresh processes, start-up included, in seconds of the wall clock. Run it on a quiet machine.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

SOURCE = Path(__file__).resolve().parents[1] / "src"
sys.path.insert(0, str(SOURCE))

import numpy as np
import torch
from PIL import Image

import redistill
from redistill.models.registry import build_model
from redistill.runtime import hardware

PLAIN_LOAD = """
import json, sys, safetensors.torch, torch, torchvision
from pathlib import Path
from PIL import Image
from torchvision import transforms as T

student = Path(sys.argv[1], "student")
report = json.loads((student / "report.json").read_text())
model = torchvision.models.resnet18(num_classes=len(report["classes"])).eval()
model.load_state_dict(safetensors.torch.load_file(student / "model.safetensors"))
"""
PLAIN_EXPORT = """
torch.onnx.export(model, (torch.zeros(2, 3, 64, 64),), sys.argv[2], dynamic_shapes=[{0: "n"}], external_data=False)
"""
PLAIN_PREDICT = """
files = sorted(Path(sys.argv[2]).glob("*/*"))
prepare = T.Compose([T.Resize(64), T.CenterCrop(64), T.ToTensor(), T.Normalize(report["mean"], report["std"])])
with torch.no_grad():
    for start in range(0, len(files), 64):
        batch = files[start : start + 64]
        best = model(torch.stack([prepare(Image.open(file).convert("RGB")) for file in batch])).softmax(1).max(1)
        for file, probability, index in zip(batch, best.values.tolist(), best.indices.tolist()):
            print(file, report["classes"][index], probability, sep="\\t")
"""
PLAIN_READ = """
import sys, torchvision
from torchvision import transforms as T

for sample in torchvision.datasets.ImageFolder(sys.argv[1], T.Compose([T.RandomResizedCrop(64), T.ToTensor()])):
    pass
"""
PLAIN_DATASET = """
import sys, numpy, torchvision

images = torchvision.datasets.ImageFolder(sys.argv[1] + "/images", numpy.asarray)
for sample in (sample for epoch in range(5) for sample in images):
    pass
"""
OUR_DATASET = """
import sys, numpy, redistill

images = redistill.dataset(sys.argv[1], numpy.asarray)
for sample in (sample for epoch in range(5) for sample in images):
    pass
"""
PLAIN_REPLAY = """
import sys, torch, torchvision
from torchvision.transforms import v2 as T

change = T.Compose([T.ToImage(), T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToDtype(torch.float32, True)])
images = torchvision.datasets.ImageFolder(sys.argv[1] + "/images", change)
mix = T.CutMix(num_classes=len(images.classes))
for batch in (batch for epoch in range(2) for batch in torch.utils.data.DataLoader(images, 50, shuffle=True)):
    T.Normalize([0.5] * 3, [0.25] * 3)(mix(*batch))
"""
OUR_REPLAY = """
import sys, redistill

loader = redistill.replay(sys.argv[1] + "/images", sys.argv[1] + "/labels")
for batch in (batch for epoch in range(2) for batch in loader):
    pass
"""
OUR_LOAD = "import sys, redistill; redistill.load_student(sys.argv[1])"
OUR_READ = """
import sys, tempfile, os
from redistill.batches.cache import ImageCache
from redistill.recipe.schema import Data
from redistill.sources.split import Split

with tempfile.TemporaryDirectory() as os.environ["REDISTILL_CACHE"]:
    ImageCache(Split(Data(train=sys.argv[1], holdout=0, draft_size=360), 0).train, 3, 2**31)
"""


def link_small_photos(files: list[Path], folder: Path, count: int) -> None:
    for number in range(count):
        file = files[number % len(files)]
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / file.parent.name / f"{number}{file.suffix}").symlink_to(file.resolve())


def write_phone_photos(files: list[Path], folder: Path, count: int) -> None:
    """Each has 6 × 6 small photos under a sensor's noise, and takes about 4 MB. Those past 8 are links."""
    random = np.random.default_rng(0)
    for number in range(count):
        (path := folder / "ab"[number % 2] / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        if number >= 8:
            path.symlink_to(path.with_name(f"{number % 8}.jpg"))
            continue
        tiles = [Image.open(files[at]).convert("RGB").resize((672, 504)) for at in random.choice(len(files), 36)]
        mosaic = np.vstack([np.hstack(tiles[row : row + 6]) for row in range(0, 36, 6)])
        noisy = mosaic + random.integers(-6, 7, (*mosaic.shape[:2], 1), dtype=np.int16)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def make_run(files: list[Path], run: Path, classes: int, ipc: int) -> None:
    """Nothing here depends on accuracy, so a class is any few photos, and the teacher has random weights."""
    photos = run.with_name(f"{run.name}-photos")
    for number in range(classes * ipc):
        (folder := photos / f"class{number % classes:04}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").symlink_to(files[number % len(files)].resolve())
    torch.save(build_model("convnet", classes, 3, 64).state_dict(), teacher := run.with_suffix(".pt"))
    settings = {"data.train": photos, "data.holdout": 0, "data.image_size": 64, "teacher.weights": teacher}
    settings |= {"recover.method": "random", "recover.ipc": ipc, "relabel.epochs": 2, "train.epochs": 1}
    with redirect_stdout(sys.stderr), patch("redistill.pipeline.check_teacher"):
        redistill.run("custom", run, settings | {"train.model": "resnet18", "train.optimizer": "sgd"})


@cache
def seconds(arguments: tuple[object, ...], repeats: int) -> float:
    command, variables = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(SOURCE)}
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return min(times)


def jobs_on(run: Path) -> dict[str, tuple[list[object], list[object]]]:
    """Our arguments for Python, and the plain program's. For the first five, that only imports torch."""
    ours, only_torch, pack = ["-m", "redistill"], ["-c", "import torch"], run.with_suffix(".zip")
    return {
        "inspect": ([*ours, "inspect", run], only_torch),
        "verify": ([*ours, "verify", run], only_torch),
        "pack": ([*ours, "pack", run, "--out", pack], only_torch),
        "pull": ([*ours, "pull", pack, "--out", run.with_suffix(".pulled")], only_torch),
        "run, with nothing to do": ([*ours, "run", "--run-dir", run], only_torch),
        "export": (
            [*ours, "export", run, "--onnx", run.with_suffix(".onnx")],
            ["-c", PLAIN_LOAD + PLAIN_EXPORT, run, run.with_suffix(".plain.onnx")],
        ),
        "load_student": (["-c", OUR_LOAD, run], ["-c", PLAIN_LOAD, run]),
        "dataset, 5 epochs": (["-c", OUR_DATASET, run], ["-c", PLAIN_DATASET, run]),
        "replay, 2 epochs": (["-c", OUR_REPLAY, run], ["-c", PLAIN_REPLAY, run]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--small", type=int, default=3000, help="how many small photos")
    parser.add_argument("--phone", type=int, default=120, help="how many phone photos")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="the rows whose name this regular expression is found in")
    options = parser.parse_args()
    files = sorted(options.data.glob("*/*"))
    files = [files[at] for at in np.random.default_rng(0).permutation(len(files))]

    with tempfile.TemporaryDirectory() as scratch:
        run, large, small, phone = (Path(scratch, name) for name in ("run", "large", "small", "phone"))
        link_small_photos(files, small, options.small)
        write_phone_photos(files, phone, options.phone)
        make_run(files, run, 10, 10)
        make_run(files, large, 1000, 5)
        jobs = {f"{job}: 10 classes": ways for job, ways in jobs_on(run).items()}
        jobs |= {f"{job}: 1,000 classes": ways for job, ways in jobs_on(large).items()}
        for kind, folder, count in (("small", small, options.small), ("phone", phone, options.phone)):
            ours = ["-m", "redistill", "predict", run, folder, "--device", "cpu"]
            jobs[f"predict: {count:,} {kind} photos"] = ours, ["-c", PLAIN_LOAD + PLAIN_PREDICT, run, folder]
        jobs[f"check and read: {options.phone:,} phone photos"] = ["-c", OUR_READ, phone], ["-c", PLAIN_READ, phone]

        print(f"{hardware.describe(torch.device('cpu'))}, {hardware.cores()} cores\n")
        print("| job | ours | plain | plain ÷ ours |\n|---|---|---|---|")
        for job, ways in jobs.items():
            if re.search(options.only, job):
                ours, plain = (seconds(tuple(way), options.repeats) for way in ways)
                print(f"| {job} | {ours:.2f} | {plain:.2f} | {plain / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
