"""`redistill predict` beside a plain Pillow and PyTorch loop, and the first read of phone photos for training.

python benchmarks/predict.py --data DIR    DIR has class folders of small photos, such as Imagenette's `val`.

The student is a ResNet-18 at 64 px. The phone photos are 4,032 × 3,024 mosaics of the small ones. Each figure is the
best of `--repeats` fresh processes, start-up included, in seconds of the wall clock and of the CPU.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
sys.path.insert(0, str(SOURCE))

import numpy as np
from PIL import Image

import redistill

PLAIN_PREDICT = """
import json, sys, safetensors.torch, torch, torchvision
from pathlib import Path
from PIL import Image
from torchvision import transforms as T

student, files = Path(sys.argv[1], "student"), sorted(Path(sys.argv[2]).glob("*/*"))
report = json.loads((student / "report.json").read_text())
model = torchvision.models.resnet18(num_classes=len(report["classes"])).eval()
model.load_state_dict(safetensors.torch.load_file(student / "model.safetensors"))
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


def timed(arguments: list[object], repeats: int) -> tuple[float, float]:
    """Wall and CPU seconds."""
    command, variables = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(SOURCE)}
    walls, cpus = [], []
    for _ in range(repeats):
        before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
        walls.append(time.perf_counter() - start)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(walls), min(cpus)


def compare(job: str, ours: list[object], plain: list[object], repeats: int) -> None:
    pairs = zip(timed(ours, repeats), timed(plain, repeats), strict=True)
    cells = [f"{own:.1f} | {theirs:.1f} | {theirs / own:.2f}×" for own, theirs in pairs]
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--small", type=int, default=3000, help="how many small photos")
    parser.add_argument("--phone", type=int, default=120, help="how many phone photos")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    files = sorted(options.data.glob("*/*"))
    files = [files[at] for at in np.random.default_rng(0).permutation(len(files))]

    with tempfile.TemporaryDirectory() as scratch:
        run, train, small, phone = (Path(scratch, name) for name in ("run", "train", "small", "phone"))
        link_small_photos(files[::-1], train, 200)
        link_small_photos(files, small, options.small)
        write_phone_photos(files, phone, options.phone)
        settings = {"data.train": train, "data.image_size": 64, "teacher.model": "none", "recover.method": "random"}
        settings |= {"train.model": "resnet18", "train.labels": "hard", "train.optimizer": "sgd", "relabel.epochs": 5}
        with redirect_stdout(sys.stderr):
            redistill.run("custom", run, settings)

        print("| job | wall | plain | gain | CPU | plain | gain |\n|---|---|---|---|---|---|---|")
        for kind, folder, count in (("small", small, options.small), ("phone", phone, options.phone)):
            ours = ["-m", "redistill", "predict", run, folder, "--device", "cpu"]
            compare(f"predict {count:,} {kind} photos", ours, ["-c", PLAIN_PREDICT, run, folder], options.repeats)
        job = f"check and read {options.phone:,} phone photos"
        compare(job, ["-c", OUR_READ, phone], ["-c", PLAIN_READ, phone], options.repeats)


if __name__ == "__main__":
    main()
