"""`best`'s step beside its floor, which is its networks' passes alone: in time, and in operators.

python benchmarks/best.py [--precision fp32]    Run it on a quiet machine.

A time is the mean of three steps, of which one is the student's turn, once the bank is full. The operators are counted
as on a GPU, with each copy from the host. Their mean is over a whole run, in which the bank is filled and a new student
is made.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from redistill.runtime import limit_spinning

limit_spinning()  # As the commands do, before torch is imported.

import numpy as np
import torch
from baseline import MEAN, STD, Step
from operators import Counter, pinned_and_copied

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
STEPS = 45  # One student's life.
CASES = [(CONVNET, 64, 10), (CONV3, 32, 10), (CONV3, 32, 1)]
Pass = tuple[torch.nn.Module, bool, torch.Tensor]
"""A network, whether it learns, and its images."""


def stage_of(student: Student, size: int, ipc: int, runtime: Runtime) -> Stage:
    space, classes = Space(Preprocessing(image_size=size, mean=MEAN, std=STD), runtime.device), list(range(10))
    pixels = np.random.default_rng(0).integers(0, 256, (500, size, size, 3), np.uint8)
    real = RealImages(ArraySource("noise", [*map(str, classes)], pixels, np.arange(500) % 10), classes, space, 0)
    settings = Recover(**METHODS["best"] | {"start": "real", "ipc": ipc, "iterations": STEPS})
    group = Group(
        GroupKey(tuple(classes), range(ipc)), RecoverContext(settings, 0, [], space, 10, real, 0, runtime, student)
    )
    group.context.experts = [[group.network().state_dict()] * 3]
    return Stage(group)


@contextmanager
def noting_passes(stage: Stage) -> Iterator[list[Pass]]:
    passes = []

    def note(network: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        learns = any(parameter.requires_grad for parameter in network.parameters())
        passes.append((network, learns, inputs[0].detach().requires_grad_(inputs[0].requires_grad)))

    with ExitStack() as hooks:
        for network in (*stage.algorithm.snapshots, stage.algorithm.student):
            hooks.enter_context(network.register_forward_pre_hook(note))
        yield passes


def floor(passes: list[Pass], of_logits: torch.Tensor) -> None:
    """Those passes alone. `of_logits` stands in for the gradient that a loss would give."""
    for network, learns, images in passes:
        logits = network.train(learns).requires_grad_(learns)(images).logits
        if logits.requires_grad:
            torch.autograd.grad(logits, [*network.parameters()] if learns else images, of_logits[: len(logits)])


def operators_outside(new_stage: Callable[[], Stage], device: torch.device) -> list[int]:
    """The mean of a run's steps, and then its last two: an expert's, and a student's turn."""
    of_logits = torch.randn(1024, 10, device=device)
    as_on_a_gpu = {"methods.group._CPU_ACTIVATIONS_A_PART": 2**40, "training.muon.UNPADDED_DEVICES": ()}
    if device.type == "cpu":
        as_on_a_gpu["training.augmentations.to_device"] = pinned_and_copied
    counts = []
    with ExitStack() as stack:
        for name, value in as_on_a_gpu.items():
            stack.enter_context(patch(f"redistill.{name}", value))
        stage = new_stage()
        for number in range(STEPS):
            with noting_passes(stage) as passes, Counter() as ours:
                stage.step(number)
            with Counter() as networks:
                floor(passes, of_logits)
            counts.append(ours.operators - networks.operators)
    return [round(statistics.mean(counts)), *counts[-2:]]


def timed(stage: Stage, rounds: int) -> list[str]:
    device = stage.group.device
    of_logits = torch.randn(1024, 10, device=device)
    for number in range(STEPS // 3):  # They fill the bank.
        stage.step(number)

    def last_three_steps() -> None:
        for number in range(STEPS - 3, STEPS):
            stage.step(number)

    with noting_passes(stage) as passes:
        last_three_steps()
    ways = last_three_steps, partial(floor, passes, of_logits)
    times = [[milliseconds(way, device) for way in ways] for _ in range(rounds)]
    ours, least = map(statistics.median, zip(*times, strict=True))
    return [f"{ours:.0f}", f"{least:.0f}", f"{ours / least:.2f}"]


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
    print("| student | IPC | ms a step | floor | ours ÷ floor | other operators | expert's step | student's turn |")
    print("|---" * 8 + "|")
    for student, size, ipc in CASES:
        with runtime.tuned():
            new_stage = partial(stage_of, student, size, ipc, runtime)
            times, counts = timed(new_stage(), arguments.rounds), operators_outside(new_stage, runtime.device)
            cells = student.model, ipc, *times, *counts
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
