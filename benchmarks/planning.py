"""What deciding from the data costs: the CPU time to plan a run, with those keys at auto and with them given.

python benchmarks/planning.py --data cifar10/train    A folder of class folders, with no validation split. Linux only.

Each figure is the least of a few fresh processes, after their imports. The first planning starts with an empty cache.
The check for unreadable files makes the thumbnails of near copies whatever the keys, so they are timed apart.
"""

import argparse
import io
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import torch._dynamo  # noqa: F401 (planning imports it to try a model, and imports are not timed)
from PIL import Image

from redistill.pipeline import check
from redistill.planning.planner import Planner
from redistill.recipe.loading import changed, load_recipe
from redistill.sources.decode import thumbnail_of
from redistill.sources.listing import image_files

GIVEN = {"data.group_column": None, "data.mirror": True, "data.fit": "crop", "data.range": None}


def plan(keys: dict, scratch: str) -> float:
    os.environ["REDISTILL_CACHE"] = f"{scratch}/cache"
    recipe = changed(load_recipe("custom"), {"run_dir": f"{scratch}/run", **keys})
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        check(Planner(overwrite=False).plan(recipe))
    return time.process_time() - start


def first_and_second(keys: dict) -> list[float]:
    times = []
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(2):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                times.append(pool.submit(plan, keys, scratch).result())
    return times


def seconds_a_thumbnail(files: list[Path]) -> float:
    images = [Image.open(io.BytesIO(file.read_bytes())) for file in files[:: max(1, len(files) // 2000)]]
    for image in images:
        image.draft(None, (64, 64))
        image.load()
    start = time.process_time()
    for image in images:
        thumbnail_of(image)
    return (time.process_time() - start) / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    whole = arguments.data.absolute()
    names = list(image_files(whole))
    each = seconds_a_thumbnail([whole / name for name in names])
    print(
        "| images | first, given | first, auto | thumbnails | second, given | second, auto |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as tenth:
        for name in names[::10]:
            Path(tenth, name).parent.mkdir(parents=True, exist_ok=True)
            Path(tenth, name).symlink_to(whole / name)
        for folder, count in ((tenth, len(names[::10])), (whole, len(names))):
            recipes = ({"data.train": str(folder), **GIVEN}, {"data.train": str(folder)})
            rounds = [[first_and_second(keys) for keys in recipes] for _ in range(arguments.repeats)]
            given, auto = ([min(times[arm][turn] for times in rounds) for turn in (0, 1)] for arm in (0, 1))
            seconds = (given[0], auto[0], each * count, given[1], auto[1])
            print(f"| {count:,} | " + " | ".join(f"{value:.2f} s" for value in seconds) + " |", flush=True)


if __name__ == "__main__":
    main()
