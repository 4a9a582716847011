"""Upstream's way, in plain PyTorch: fp32, eager, one sample at a time through Pillow, one file for each batch.

Each stage also takes a `precision` to run its network under, for a comparison at equal precision.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Step = Callable[[], object]
Precision = Callable[[], AbstractContextManager]


def recover(model: nn.Module, rows: int, side: int, device: torch.device, precision: Precision = nullcontext) -> Step:
    distances = []

    def hook(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        x = inputs[0]
        variance = x.permute(1, 0, 2, 3).contiguous().view(x.shape[1], -1).var(1, unbiased=False)
        distances.append(
            torch.norm(norm.running_var - variance, 2) + torch.norm(norm.running_mean - x.mean([0, 2, 3]), 2)
        )

    model.to(device).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_hook(hook)
    images = torch.randn(rows, 3, side, side, device=device, requires_grad=True)
    targets = torch.arange(rows, device=device) % 10
    optimizer = torch.optim.Adam([images], 0.25, (0.5, 0.9))
    augment = transforms.Compose([transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()])

    def step() -> None:
        view = augment(images).roll([random.randint(0, side // 7) for _ in range(2)], (2, 3))
        optimizer.zero_grad()
        with precision():
            loss = F.cross_entropy(model(view), targets) + 0.01 * (10 * distances[0] + sum(distances[1:]))
        distances.clear()
        loss.backward()
        optimizer.step()
        for channel, (mean, std) in enumerate(zip(MEAN, STD, strict=True)):
            images.data[:, channel].clamp_(-mean / std, (1 - mean) / std)

    return step


class Batches:
    """Item n is the n-th batch. With a `labels` folder, its crops come from that batch's file."""

    def __init__(self, images: Path, rows: int, side: int, labels: Path | None = None) -> None:
        self.images, self.rows, self.side, self.labels = ImageFolder(images), rows, side, labels
        self.stored = len(list(labels.iterdir())) if labels else 0

    def __getitem__(self, number: int) -> tuple:
        config = (
            torch.load(self.labels / f"batch_{number % self.stored}.tar", weights_only=True) if self.labels else None
        )
        samples, crops, flips = [], [], []
        for row in range(self.rows):
            image, _ = self.images[(number * self.rows + row) % len(self.images)]
            if config:
                box, flip = [round(share.item() * image.height) for share in config[0][row]], config[1][row]
            else:
                box, flip = (
                    transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)),
                    random.random() < 0.5,
                )
                crops.append([edge / image.height for edge in box])
                flips.append(flip)
            view = TF.resized_crop(image, *box, [self.side, self.side])
            samples.append(TF.normalize(TF.to_tensor(TF.hflip(view) if flip else view), MEAN, STD))
        return torch.stack(samples), config or [torch.tensor(crops), torch.tensor(flips)]

    def endless(self, workers: int) -> Iterator[tuple]:
        return iter(DataLoader(self, batch_size=None, sampler=count(), num_workers=workers, pin_memory=workers > 0))


def cutmix(images: torch.Tensor, partners: torch.Tensor, box: list[int]) -> torch.Tensor:
    images[:, :, box[0] : box[2], box[1] : box[3]] = images[partners, :, box[0] : box[2], box[1] : box[3]]
    return images


def relabel(
    model: nn.Module, batches: Iterator[tuple], labels: Path, device: torch.device, precision: Precision = nullcontext
) -> Step:
    model.to(device).eval()
    labels.mkdir(exist_ok=True)
    numbers = count()

    @torch.no_grad()
    def step() -> None:
        images, config = next(batches)
        side, lam, partners = images.shape[-1], float(np.random.beta(1, 1)), torch.randperm(len(images))
        half, centre = int(side * math.sqrt(1 - lam)) // 2, np.random.randint(side, size=2)
        box = np.concatenate([centre - half, centre + half]).clip(0, side).tolist()
        with precision():
            logits = model(cutmix(images.to(device), partners, box))
        torch.save([*config, partners, lam, box, logits.half().cpu()], labels / f"batch_{next(numbers)}.tar")

    return step


def replay(batches: Iterator[tuple], device: torch.device) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    def step() -> tuple[torch.Tensor, torch.Tensor]:
        images, (_, _, partners, _, box, logits) = next(batches)
        return cutmix(images.to(device), partners, box), logits.to(device).float()

    return step


def train(model: nn.Module, batches: Iterator[tuple], device: torch.device, precision: Precision = nullcontext) -> Step:
    next_batch = replay(batches, device)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 0.001)

    def step() -> None:
        images, logits = next_batch()
        optimizer.zero_grad()
        with precision():
            outputs = model(images).float()
        F.kl_div((outputs / 20).log_softmax(1), (logits / 20).softmax(1), reduction="batchmean").backward()
        optimizer.step()

    return step
