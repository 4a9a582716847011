"""One step of DM, DSA, MTT and DANCE, beside their authors' code: the loss, the images' gradient, and the time.

    git clone https://github.com/VICO-UoE/DatasetCondensation CLONES/DatasetCondensation
    git clone https://github.com/GeorgeCazenavette/mtt-distillation CLONES/mtt-distillation
    git clone https://github.com/Hansong-Zhang/DANCE CLONES/DANCE
    python benchmarks/papers.py CLONES --data CIFAR10/train

Their networks, losses and augmentations are read from the clones. Their loops lie in `main` functions that cannot be
called, so they are written out here. For the agreement, in fp32, both sides get our augmentation's draws, the same real
images and the same weights. For the time, each side augments in its own way, and theirs takes the faster of two memory
layouts. Ours is compiled first. A step has `--classes` classes at IPC 10. MTT unrolls `--unroll` steps, and DSA's
network does not train.
"""

import argparse
import ast
import runpy
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import numpy as np
import torch
import torch.nn.functional as F

from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.methods.real_images import RealImages
from redistill.models.info import Preprocessing
from redistill.models.registry import build_model
from redistill.models.whitening import Space
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover, RuntimeSettings, Student
from redistill.runtime import hardware
from redistill.runtime.context import Runtime
from redistill.sources.folder import FolderSource
from redistill.stages import recover

CIFAR = Preprocessing(image_size=32, mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))
DSA = "color_crop_cutout_flip_scale_rotate"


def definitions(file: Path) -> SimpleNamespace:
    """A file's functions, classes and tables, without its imports, some of which need packages that we lack."""
    tree, names = ast.parse(file.read_text()), {"torch": torch, "nn": torch.nn, "F": F, "np": np}
    names |= {"Dataset": torch.utils.data.Dataset}
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign)]
    exec(compile(tree, file, "exec"), names)
    return SimpleNamespace(**names)


class Ours:
    """Our stage, which records its draws, so that the authors' code can take the same."""

    def __init__(self, method: str, arguments: argparse.Namespace, precision: str, weights: list[dict]) -> None:
        runtime = Runtime.start(RuntimeSettings(device="cpu", precision=precision))
        runtime = replace(runtime, compile=not arguments.eager)  # As a run of the paper's length does.
        options = {"mtt": {"unroll": arguments.unroll}, "dsa": {"lifetime": 1}}.get(method, {})
        space, key = Space(CIFAR, runtime.device), GroupKey(tuple(range(arguments.classes)), range(10))
        real = RealImages(FolderSource(arguments.data), list(range(10)), space, 0, cache_bytes=2**30)
        settings, student = (
            Recover(**METHODS[method] | {"options": options}),
            Student(model="conv3_in", augmentation="dsa"),
        )
        self.group = group = Group(
            key, RecoverContext(settings, 0, [], space, 10, real, 0, runtime, student, True, [weights])
        )
        self.runtime, self.shares = runtime, []
        network, between = group.network, group.between
        group.network = lambda: loaded(network(), weights[0])
        group.between = lambda *states: self.shares.append(states[2]) or between(*states)
        self.stage = recover.Recover(group)
        self.start = next(self.stage.algorithm.parameters()).detach().clone()

    def step(self) -> tuple[float, torch.Tensor]:
        """The loss, and the images' move, which is the gradient times the rate."""
        scalars = self.stage.step(0)
        loss = scalars["loss"] if "loss" in scalars else scalars["distance"] + scalars["cross_entropy"]
        return loss.item(), next(self.stage.algorithm.parameters()).detach() - self.start


def loaded(network: torch.nn.Module, weights: dict) -> torch.nn.Module:
    """Each library names the tensors in its own way, and DANCE's lists the convolutions before the norms."""
    own = network.state_dict()
    if "layers.conv.0.weight" not in own:
        network.load_state_dict(dict(zip(own, weights.values(), strict=True)))
        return network
    names = {
        f"layers.{kind}.{n}": f"features.{4 * n + at}" for n in range(3) for at, kind in enumerate(("conv", "norm"))
    }
    parts = {key: key.rpartition(".") for key in own}
    network.load_state_dict(
        {key: weights[f"{names.get(layer, layer)}.{role}"] for key, (layer, _, role) in parts.items()}
    )
    return network


class Theirs:
    def __init__(self, clones: Path, ours: Ours, weights: list[dict], layout: torch.memory_format, same: bool) -> None:
        """With `same`, the augmentation is ours, with the draws of our step."""
        self.dc, self.clones = definitions(clones / "DatasetCondensation/utils.py"), clones
        self.ours, self.group, self.weights, self.layout, self.same = ours, ours.group, weights, layout, same
        self.convnet = definitions(clones / "DatasetCondensation/networks.py").ConvNet
        self.dance = definitions(clones / "DANCE/DANCE.py")
        self.dance_net = definitions(clones / "DANCE/models/convnet.py").ConvNet
        self.dance_augment = definitions(clones / "DANCE/misc/augment.py").DiffAug("color_crop_cutout", batch=True)

    def step(self, method: str) -> tuple[float, torch.Tensor]:
        images = self.ours.start.clone().requires_grad_()
        self.group.begin_step(0)
        with self.ours.runtime.autocast():
            loss = getattr(self, method)(images)
        return float(loss), images.detach() - self.ours.start

    def laid_out(self, network: torch.nn.Module, last: str) -> torch.nn.Module:
        """Their networks call `view` on the last block's output, which needs the usual layout."""
        network.get_submodule(last).register_forward_hook(lambda _, __, output: output.contiguous())
        return network.to(memory_format=self.layout)

    def network(self) -> torch.nn.Module:
        network = self.convnet(3, 10, 128, 3, "relu", "instancenorm", "avgpooling")
        return self.laid_out(loaded(network, self.weights[0]), "features")

    def augmented(self, *batches: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.same:
            return self.group.augment(*batches) if len(batches) > 1 else (self.group.augment(*batches),)
        seed = int(torch.randint(10**5, ())) if len(batches) > 1 else -1
        return tuple(self.dc.DiffAugment(x, DSA, seed, self.dc.ParamDiffAug()) for x in batches)

    def pairs(self, images: torch.Tensor):
        for c in self.group.classes:
            yield c, *self.augmented(self.group.real(c, 256), self.group.by_class(images)[c])

    def dm(self, images: torch.Tensor) -> torch.Tensor:
        embed = self.network().requires_grad_(False).embed
        loss = sum((embed(real).mean(0) - embed(own).mean(0)).square().sum() for _, real, own in self.pairs(images))
        return descend(loss, torch.optim.SGD([images], 1.0))

    def dsa(self, images: torch.Tensor) -> torch.Tensor:
        network, loss = self.network(), 0
        for c, *batches in self.pairs(images):
            entropies = [F.cross_entropy(network(x), torch.full([len(x)], c)) for x in batches]
            of_real = torch.autograd.grad(entropies[0], [*network.parameters()])
            own = torch.autograd.grad(entropies[1], [*network.parameters()], create_graph=True)
            loss = loss + self.dc.match_loss(own, of_real, SimpleNamespace(device="cpu", dis_metric="ours"))
        return descend(loss, torch.optim.SGD([images], 0.1))

    def mtt(self, images: torch.Tensor) -> torch.Tensor:
        reparametrised = runpy.run_path(str(self.clones / "mtt-distillation/reparam_module.py"))["ReparamModule"]
        network = reparametrised(self.network().to(memory_format=torch.contiguous_format))
        first, _, goal = (torch.cat([tensor.flatten() for tensor in state.values()]) for state in self.weights)
        weights, rate = first.clone().requires_grad_(), torch.tensor(0.01, requires_grad=True)
        for rows in self.orders:
            (views,) = self.augmented(images[rows])
            logits = network(views.contiguous(memory_format=self.layout), flat_param=weights)
            entropy = F.cross_entropy(logits, self.group.targets[rows])
            weights = weights - rate * torch.autograd.grad(entropy, weights, create_graph=True)[0]
        loss = F.mse_loss(weights, goal, reduction="sum") / F.mse_loss(first, goal, reduction="sum")
        return descend(loss, torch.optim.SGD([images], 1000))

    def dance_networks(self) -> list[torch.nn.Module]:
        first, last, share = self.weights[0], self.weights[-1], self.ours.shares[0]
        states = {key: (1 - share) * first[key] + share * last[key] for key in first}, last
        return [self.laid_out(loaded(self.dance_net(10), state), "layers.pool.2") for state in states]

    def dance_step(self, pixels: torch.Tensor) -> torch.Tensor:
        group, (between, trained) = self.group, self.dance_networks()
        optimizer, total = torch.optim.SGD([pixels], 0.1, momentum=0.5), 0
        torch.randint(1, ()), torch.rand(())  # Our step's draws of an expert and a point.
        for calibrating, c in product((False, True), group.classes):
            own = F.interpolate(group.from_pixels(group.by_class(pixels)[c]), 32, mode="bilinear")
            batches = [own] if calibrating else [group.real(c, 128), own]
            if self.same:
                seed = int(torch.randint(2**62, ())) if calibrating else None
                batches = group.augment(*batches, name="idc-matching", seed=seed)
                batches = [batches] if calibrating else batches
            else:
                batches = self.dance_augment(torch.cat(batches)).split([*map(len, batches)])
            if calibrating:
                loss = self.dance.interloss(*batches, torch.full([len(own)], c), trained)
            else:
                loss = self.dance.innerloss(*batches, between)
            total += descend(loss, optimizer) / len(group.classes)
        pixels.data.clamp_(0, 1)
        return total


def descend(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled=False):
        loss.backward()
    optimizer.step()
    return loss.detach()


def seconds(step, rounds: int) -> float:
    """The least of a few."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def row(method: str, arguments: argparse.Namespace) -> str:
    torch.manual_seed(0)
    first = build_model("conv3_in", 10, 3, 32).state_dict()
    weights = [{key: value + 0.002 * n * torch.randn_like(value) for key, value in first.items()} for n in range(3)]
    name, cells = "dance_step" if method == "dance" else method, [method]
    for precision in arguments.precisions:
        torch.compiler.reset()
        ours, orders = Ours(method, arguments, precision, weights), []
        if method == "mtt":
            batches = ours.stage.algorithm.batches
            ours.stage.algorithm.batches = lambda: (orders.append(rows) or rows for rows in batches())  # noqa: B023
        loss, move = ours.step()
        theirs = partial(Theirs, arguments.clones, ours, weights)
        Theirs.orders = list(orders)
        if precision == "fp32":
            their_loss, their_move = theirs(torch.contiguous_format, True).step(name)
            cells += [f"{abs(loss / their_loss - 1):.0e}", f"{(move - their_move).norm() / their_move.norm():.0e}"]
        layouts = torch.contiguous_format, torch.channels_last
        slow = min(seconds(partial(theirs(layout, False).step, name), arguments.rounds) for layout in layouts)
        with ours.runtime.tuned():
            fast = seconds(ours.step, arguments.rounds)
        cells.append(f"{slow:.2f} / {fast:.2f} = {slow / fast:.1f}×")
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", default=["dm", "dsa", "mtt", "dance"])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--unroll", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--eager", action="store_true", help="do not compile ours")
    options = parser.parse_args()
    print(f"{hardware.describe(torch.device('cpu'))}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    times = " | ".join(f"{precision}: their seconds / ours" for precision in options.precisions)
    print(f"| method | loss differs by | gradient differs by | {times} |")
    for chosen in options.methods:
        print(row(chosen, options), flush=True)
