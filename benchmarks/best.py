"""`best`'s step beside its floor, which is its networks' passes alone: in time, and in operators.

python benchmarks/best.py [--precision fp32]    Run it on a quiet machine.

The bank is full. A time is the mean of three steps, of which one is the student's turn. The operators are counted
with the images in one part, as on a GPU.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from redistill.runtime import limit_spinning

limit_spinning()  # As the commands do, before torch is imported.

import numpy as np
import torch
from baseline import MEAN, STD, Step
from operators import counted

from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.methods.real_images import RealImages
from redistill.models.info import Preprocessing
from redistill.models.whitening import Space
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover, RuntimeSettings, Student
from redistill.runtime import hardware
from redistill.runtime.context import Runtime
from redistill.sources.source import ArraySource
from redistill.stages.recover import Recover as Stage

CONVNET, CONV3 = (
    Student(model="convnet", augmentation="none", image_size=48),
    Student(model="conv3_in", augmentation="idc"),
)
CASES = [(CONVNET, 64, 10), (CONV3, 32, 10), (CONV3, 32, 1)]


def stage_of(student: Student, size: int, ipc: int, runtime: Runtime) -> Stage:
    space, classes = Space(Preprocessing(image_size=size, mean=MEAN, std=STD), runtime.device), list(range(10))
    pixels = np.random.default_rng(0).integers(0, 256, (500, size, size, 3), np.uint8)
    real = RealImages(ArraySource("noise", [*map(str, classes)], pixels, np.arange(500) % 10), classes, space, 0)
    settings = Recover(**METHODS["best"] | {"start": "real", "ipc": ipc, "iterations": 6})
    group = Group(
        GroupKey(tuple(classes), range(ipc)), RecoverContext(settings, 0, [], space, 10, real, 0, runtime, student)
    )
    group.context.experts = [[group.network().state_dict()] * 2]
    stage = Stage(group)
    for number in range(3):
        stage.step(number)
    return stage


def with_floor(stage: Stage, numbers: list[int]) -> tuple[Step, Step]:
    """Those steps, and only their passes through the networks."""
    passes = []

    def steps() -> None:
        for number in numbers:
            stage.step(number)

    def note(network: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        passes.append((network, network.training, inputs[0].detach().clone().requires_grad_(inputs[0].requires_grad)))

    hooks = [net.register_forward_pre_hook(note) for net in (*stage.algorithm.snapshots, stage.algorithm.student)]
    steps()
    for hook in hooks:
        hook.remove()

    def floor() -> None:
        for network, learns, images in passes:
            logits = network.train(learns).requires_grad_(learns)(images).logits
            if logits.requires_grad:
                torch.autograd.grad(logits.sum(), [*network.parameters()] if learns else images)

    return steps, floor


def operators_outside(stage: Stage, number: int) -> int:
    with patch("redistill.methods.group._CPU_PIXELS_A_PART", 2**30):
        ours, floor = (counted("", way)["operators"] for way in with_floor(stage, [number]))
    return ours - floor


def milliseconds(three_steps: Step, device: torch.device) -> float:
    start = time.perf_counter()
    three_steps()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    runtime = Runtime.start(RuntimeSettings(precision=arguments.precision))
    print(f"{hardware.describe(runtime.device)}, {torch.get_num_threads()} threads, {runtime.precision}\n")
    print("| student | IPC | ms a step | floor | ours ÷ floor | other operators, expert's step | student's turn |")
    print("|---" * 7 + "|")
    for student, size, ipc in CASES:
        with runtime.tuned():
            stage = stage_of(student, size, ipc, runtime)
            ways = with_floor(stage, [3, 4, 5])
            times = [[milliseconds(way, runtime.device) for way in ways] for _ in range(arguments.rounds)]
            operators = [operators_outside(stage, number) for number in (3, 5)]
        ms, least = map(statistics.median, zip(*times, strict=True))
        cells = student.model, ipc, f"{ms:.0f}", f"{least:.0f}", f"{ms / least:.2f}", *operators
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
