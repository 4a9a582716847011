"""Count each step's operators and bytes on the GPU path, at ImageNet's size, and time the host's work. It needs no GPU.

python benchmarks/operators.py [--json FILE]

The stages' own code runs in bf16 on tensors that have shapes but no values, with every choice made as on a GPU, and
uncompiled. An operator is a call that is not a mere view. Its bytes are those of its inputs and outputs.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import numpy as np
import torch
from baseline import MEAN, STD
from PIL import Image
from steps import quietly, recover_step, train_step
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import redistill
from redistill.batches.cache import Packed
from redistill.batches.planner import RandomPlanner
from redistill.batches.views import Batch, Renderer, Views, labelled_images
from redistill.fetcher import BatchKey
from redistill.labels.codecs import unpack_codec
from redistill.labels.store import CODEC, LabelStore
from redistill.labels.writing import LabelWriter
from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.models.frozen import Labeller
from redistill.models.info import Preprocessing
from redistill.models.registry import build_model
from redistill.models.whitening import Space
from redistill.pipeline import execute
from redistill.planning.planner import Planner
from redistill.recipe.loading import changed, load_recipe
from redistill.recipe.schema import RuntimeSettings
from redistill.runtime import hardware
from redistill.runtime.context import Runtime
from redistill.store.files import background_writes
from redistill.training.learner import Learner

RECIPE = load_recipe("imagenet1k-sre2l", None, {"runtime.device": "cpu"})
IMAGENET = Preprocessing(image_size=224, mean=MEAN, std=STD)
IMAGES, VIEWS, CLASSES = 10_000, 1024, 1000
CPU = torch.device("cpu")
LAUNCH_SECONDS = 9e-6  # Assumed: what one operator costs the host, which cannot be timed without a GPU.
NEEDED_VIEWS_A_SECOND = {"relabel": 35_000, "train": 10_000}


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = 0
        self.bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__
        if operator.namespace == "aten" and not operator.is_view:
            self.operators += 1
            if "empty" not in name:
                tensors = [leaf for leaf in tree_leaves([args, kwargs, result]) if torch.is_tensor(leaf)]
                if "index_select" in name:  # It reads only what it returns.
                    tensors[0] = result
                self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        return result


def counted(name: str, step: Callable[[], object]) -> dict:
    step()  # An optimiser makes its state.
    with Counter() as counter:
        step()
    return {"step": name, "operators": counter.operators, "bytes": counter.bytes}


class KernelStandIn:
    """Takes the kernel's launch, and keeps its arguments."""

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def launch(*arguments: object, **constants: int) -> None:
            self.arguments = arguments

        return launch

    def traffic(self) -> int:
        """It writes each view, and reads its box. With a mix, this counts all of the partner's box too."""
        _, table, _, _, views, *_, partner_share = self.arguments
        boxes = table[:, 5] * table[:, 6] * views.shape[1]
        partners = boxes[table[:, 8]].sum() if partner_share else 0
        return int(boxes.sum() + partners) + table.nbytes + views.nbytes


def pinned_and_copied(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(values).clone().clone()


@contextmanager
def as_on_a_gpu() -> Iterator[KernelStandIn]:
    kernel = KernelStandIn()
    choices = {
        "batches.fused.load_kernel": lambda: kernel,
        "batches.fused.to_device": pinned_and_copied,
        "batches.views.uses_kernel": lambda device, channels: True,
        "batches.render._PIXELS_A_CALL": {},
        "methods.context.use_cpu_layers": lambda model: None,
        "models.frozen._PIXELS_A_CALL": {"cpu": 1024 * 224 * 224},
    }
    with ExitStack() as stack:
        for name, value in choices.items():
            stack.enter_context(patch(f"redistill.{name}", value))
        yield kernel


def render_rows(kernel: KernelStandIn) -> list[dict]:
    plan = RandomPlanner(IMAGES, RECIPE.relabel, 224, 0, "relabel").plan(0, 0, lambda at: np.full((len(at), 2), 224))
    stack = torch.empty(IMAGES, 224, 224, 3, dtype=torch.uint8)  # Never touched, so it takes no memory.
    held = SimpleNamespace(channels=3, bytes=0, as_packed=lambda: Packed.of_stack(stack), as_one_tensor=lambda: stack)
    fused = Renderer(held, IMAGENET, CPU)
    row = counted("render", lambda: fused(plan, VIEWS, None))
    row |= {"operators": row["operators"] + 1, "bytes": row["bytes"] + kernel.traffic()}
    with patch("redistill.batches.views.uses_kernel", lambda device, channels: False):
        reference = Renderer(held, IMAGENET, torch.device("meta"))
    return [row, counted("render without Triton", lambda: reference(plan, VIEWS, None))]


def network_rows() -> list[dict]:
    runtime = Runtime.start(RuntimeSettings(device="cpu", precision="bf16"))

    def network() -> torch.nn.Module:
        return build_model("resnet18", CLASSES, 3, 224)

    def recover(keys: list[GroupKey]) -> Callable[[], object]:
        context = RecoverContext(RECIPE.recover, 0, [network], Space(IMAGENET, CPU), CLASSES, None, 100, runtime)
        return recover_step(Group(keys[0], context, keys[1:]))

    # Converting a module's layout in place does not work on tensors without values, and changes no count.
    with FakeTensorMode(allow_non_fake_inputs=True), ExitStack() as stack:
        for module in ("models.frozen", "methods.context", "training.learner"):
            stack.enter_context(patch(f"redistill.{module}.place", lambda model, device: model))
        images = torch.empty(VIEWS, 3, 224, 224)
        numbers = torch.zeros(VIEWS, dtype=torch.int64)
        batch = Batch(images, torch.empty(VIEWS, CLASSES), numbers, numbers, numbers, 0.5, BatchKey(0, 0), None, VIEWS)
        teacher = Labeller([network()], IMAGENET, runtime)
        learner = Learner(network(), 3, RECIPE.train, VIEWS, runtime)
        return [
            counted("relabel", lambda: teacher(images)),
            counted("train", train_step(learner, RECIPE.train, lambda: batch)),
            counted("recover", recover([GroupKey(tuple(range(100)), range(1))])),
            counted("recover, a group of 10", recover([GroupKey((0,), range(10))])),
            counted("recover, 10 groups of 10", recover([GroupKey((index,), range(10)) for index in range(10)])),
        ]


@redistill.register_model("mean-colour")
def mean_colour(num_classes: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, num_classes))


def host_seconds(folder: Path) -> dict[str, float]:
    """CPU seconds for a batch, on one core with no workers. The host touches no pixel, so the images are tiny."""
    random = np.random.default_rng(0)
    (folder / "images/0").mkdir(parents=True)
    for number in range(VIEWS):
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"images/0/{number}.bmp")
    torch.save(mean_colour(CLASSES).state_dict(), folder / "teacher.pth")
    batches = 8
    changes = {"teacher.model": "mean-colour", "teacher.weights": folder / "teacher.pth", "data.image_size": 8}
    changes |= {"run_dir": folder, "data.mean": MEAN, "data.std": STD, "relabel.all_logits": True}
    recipe = changed(RECIPE, changes | {"relabel.epochs": batches, "runtime.precision": "fp32"})
    with quietly():
        timed = changed(recipe, {"relabel.dir": folder / "timed"})
        ((_, job),) = Planner(overwrite=False).plan(timed, names=["relabel"]).jobs
        execute(recipe, ["relabel"])
    store = LabelStore(folder / "labels")
    images = labelled_images(store, folder / "images")
    codec = unpack_codec((store.folder / CODEC).read_bytes())
    logits = store.read(0, 0)[1]
    with as_on_a_gpu():
        planner = RandomPlanner(VIEWS, recipe.relabel, 8, 0, "relabel")
        planned = Views(images, planner, store.preprocessing, CPU, 2**30)
        stored = Views(images, store, store.preprocessing, CPU, 2**30)

        def relabel() -> None:  # Plan, launch, take the logits, encode and write.
            writer = LabelWriter(job.output, job.layout, codec)
            with background_writes():
                writer.write(range(batches), [(planned[BatchKey(n, 0)].plan, logits.copy()) for n in range(batches)])

        def train() -> None:  # Read, check, decode, launch and pin.
            for number in range(batches):
                stored[BatchKey(number, 0)].logits.clone()

        return {"relabel": cpu_seconds(relabel) / batches, "train": cpu_seconds(train) / batches}


def cpu_seconds(action: Callable[[], None]) -> float:
    times = []
    for _ in range(5):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with as_on_a_gpu() as kernel:
        rows = {row["step"]: row for row in render_rows(kernel) + network_rows()}
    print("| step | operators | GB |\n|---|---|---|")
    for row in rows.values():
        print(f"| {row['step']} | {row['operators']} | {row['bytes'] / 1e9:.2f} |")

    print(f"\nThe host's work for {VIEWS} views, on one core of {hardware.describe(CPU)}:\n")
    print("| step | measured, ms | launches, assumed ms | views a second | needed |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for step, seconds in host_seconds(Path(folder)).items():
            launches = (rows["render"]["operators"] + rows[step]["operators"]) * LAUNCH_SECONDS
            rate = VIEWS / (seconds + launches)
            rows[step] |= {"host_s": seconds, "host_views_per_second": rate}
            needed = NEEDED_VIEWS_A_SECOND[step]
            print(f"| {step} | {1e3 * seconds:.1f} | {1e3 * launches:.1f} | {rate:,.0f} | {needed:,} |")
    if arguments.json:
        arguments.json.write_text(json.dumps({"rows": list(rows.values())}, indent=1))


if __name__ == "__main__":
    main()
