"""A cheap estimate, during recover, of what a student would learn from the images. It is only logged."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from redistill.batches.render import resized
from redistill.methods.group import Group
from redistill.methods.networks import PROXY_TRAINING, new_network
from redistill.methods.real_images import RealImages
from redistill.training.augmentations import Augment
from redistill.training.optimiser import make_optimizer

SHARE_OF_THE_TIME = 1 / 20
_GUESSED_SECONDS = 3.0  # Of the first estimate, which also reads the validation images.
_SIZE, _STEPS, _BATCH_SIZE, _VALIDATION_IMAGES = 32, 60, 50, 500


class Preview:
    """A `convnet` at 32 px takes 60 steps on a group's images, and is scored among that group's classes."""

    def __init__(self, validation: Callable[[], RealImages | None]) -> None:
        self._validation = validation
        self._began, self._spent, self._last = time.perf_counter(), 0.0, _GUESSED_SECONDS

    def top1(self, images: torch.Tensor, group: Group) -> float | None:
        """None if it would take more than its share of recover's time, or if there is nothing to score it on."""
        now = time.perf_counter()
        if self._spent + self._last > SHARE_OF_THE_TIME * (now - self._began) or len(group.classes) < 2:
            return None
        validation = self._validation()
        if validation is None or not all(map(validation.has, group.classes)):
            return None
        with torch.random.fork_rng([group.device] if group.device.type == "cuda" else []):
            group.context.runtime.seed_torch(0)
            top1 = _trained_and_scored(images.detach(), group, validation)
        self._last = time.perf_counter() - now
        self._spent += self._last
        return top1


def _trained_and_scored(images: torch.Tensor, group: Group, validation: RealImages) -> float:
    classes, size, runtime = len(group.classes), min(_SIZE, group.view_size), group.context.runtime.without_fp16()
    network = new_network("convnet", classes, images.shape[1], size, runtime)
    optimizer, crop = make_optimizer(network, PROXY_TRAINING, runtime), Augment("crop", {}, group.context.mirror)
    images, generator = resized(images[: len(group.targets)], size), torch.Generator().manual_seed(0)
    for step in range(_STEPS):
        rows = torch.randint(len(images), [_BATCH_SIZE], device=group.device)
        F.cross_entropy(network(crop(images[rows], generator)), rows % classes).backward()
        for parameters in optimizer.param_groups:
            parameters["lr"] = PROXY_TRAINING.lr * (1 - step / _STEPS)
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        each, shares = max(1, _VALIDATION_IMAGES // classes), []
        for number, index in enumerate(group.classes):
            photos = validation.cut(validation.centres(validation.shuffled(index)[:each]), group.view_size)
            shares.append((network.eval()(photos).argmax(1) == number).float().mean())
    return 100 * torch.stack(shares).mean().item()
