"""`bank`: images whose features are those of their class on average, at every point of an expert's training.

The images start as random real ones, each shrunk to a tile: four tiles are saved as one image. An *expert* is a copy of
the student that was trained for a few epochs on the real images. A *draw* is one partly trained state of it, and f is
the input of its last linear layer. For each draw, a bank keeps μ, each class's mean f of augmented real images, and m,
the mean over all classes. Each step takes the next draw, and a random half of each class's images, or at least four.
Adam, with betas (0.5, 0.9) and a rate that falls to zero along a cosine, moves the images to minimise

    Σ over the classes of ‖mean f(augmented images) − μ‖²  /  Σ over the classes of ‖μ − m‖²
    + cross_entropy × the trained expert's cross-entropy on a random quarter of the images, augmented

The images are the canvas `smooth`: the start plus residuals at every resolution, under a sigmoid. It makes broad
changes easy, and fine noise, which suits only the expert, hard. Once the bank is full, no real image is read.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from redistill.methods.canvases import Smooth
from redistill.methods.group import Group
from redistill.methods.registry import Distilled, register_algorithm
from redistill.recipe.types import Auto, Count, Positive, Weight
from redistill.training.learner import has_batchnorm

_IMAGES_OF_ALL_CLASSES = 100
_STEPS_A_DRAW = 4
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly from 0 to 1, however many there are.


@register_algorithm("bank", experts=True, real_images=True, teacher=False)
class Bank(nn.Module):
    """`draws`: the size of the bank. `real_images`: of each class, for each draw."""

    bank: torch.Tensor

    def __init__(
        self,
        group: Group,
        start: torch.Tensor,
        lr: Positive = 0.05,
        cross_entropy: Weight = 1.0,
        draws: Count | Auto = "auto",
        real_images: Count = 96,
    ) -> None:
        super().__init__()
        self.group, self.lr, self.cross_entropy, self.real_images = group, lr, cross_entropy, real_images
        self.canvas = Smooth(group.to_pixels(start))
        self.optimizer = torch.optim.Adam(self.canvas.parameters(), betas=(0.5, 0.9), fused=group.has_fused_optimizers)
        self.experts = [list(run) for run in group.experts]
        self.trained = [group.expert(run[-1]) for run in self.experts]
        self.partly_trained = [group.expert(self.experts[0][0])]  # A list keeps it out of `state_dict`.

        known = torch.tensor(group.real_classes)
        classes = known[torch.randperm(len(known))[:_IMAGES_OF_ALL_CLASSES]].tolist()
        self.of_all_classes = torch.cat([self.real(index, _IMAGES_OF_ALL_CLASSES // len(classes)) for index in classes])
        steps = group.settings.iterations
        self.draws = math.ceil(steps / _STEPS_A_DRAW) if draws == "auto" else min(draws, steps)
        width = len(group.mean_features(self.trained[0], start[:1]))
        self.register_buffer("bank", start.new_zeros(self.draws, len(group.classes) + 1, width))

    def step(self) -> dict[str, torch.Tensor | float]:
        group, draw = self.group, self.group.step % self.draws
        network = self.network_of(draw)
        if group.step < self.draws:
            batches = [*(self.real(index, self.real_images) for index in group.classes), self.of_all_classes]
            self.bank[draw] = torch.stack([group.mean_features(network, self.augmented(x, draw)) for x in batches])
        wanted, centre = self.bank[draw, :-1], self.bank[draw, -1]

        images = group.by_class(group.from_pixels(self.canvas()))
        views = self.augmented(self.random_subset(images, one_in=2), draw)
        features = [group.embed(network, part).features for part in group.in_parts(views)]
        means = torch.cat(features).unflatten(0, (len(wanted), -1)).mean(1)
        distance = (means - wanted).square().sum() / ((wanted - centre).square().sum() + 1e-12)

        views, expert = (
            self.augmented(self.random_subset(images, one_in=4)),
            self.trained[group.step % len(self.trained)],
        )
        targets = group.by_class(group.targets)[:, : len(views) // len(wanted)].flatten()
        entropy = F.cross_entropy(torch.cat([expert(part) for part in group.in_parts(views)]), targets)

        loss = distance + self.cross_entropy * entropy
        loss.backward()
        lr = self.lr * (1 + math.cos(math.pi * group.step / group.settings.iterations)) / 2
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss, "distance": distance, "cross_entropy": entropy, "lr": lr}

    def network_of(self, draw: int) -> nn.Module:
        """Between an expert's first and last weights, or a snapshot, as BatchNorm's statistics cannot be mixed."""
        (network,), run, share = self.partly_trained, self.experts[draw % len(self.experts)], (draw + 1) * _GOLDEN % 1
        if has_batchnorm(network):
            network.load_state_dict(run[math.ceil(share * (len(run) - 1))])
        else:
            network.load_state_dict(self.group.between(run[0], run[-1], share))
        return network

    def real(self, class_index: int, count: int) -> torch.Tensor:
        return self.group.real(class_index, count, self.group.student_size)

    def augmented(self, images: torch.Tensor, draw: int | None = None) -> torch.Tensor:
        """The student's augmentation, in which all images of a `draw` get the same change.

        For a student with none, each image gets a random crop and flip of its own.
        """
        if self.group.student.augmentation == "none":
            return self.group.augment(images, name="crop")
        return self.group.augment(images, seed=draw)

    @staticmethod
    def random_subset(images: torch.Tensor, one_in: int) -> torch.Tensor:
        """From [classes, images of a class, …], a random share of each class, and at least four, class after class."""
        rows = torch.randperm(images.shape[1], device=images.device)[: max(4, images.shape[1] // one_in)]
        return images[:, rows].flatten(0, 1)

    def result(self) -> Distilled:
        return Distilled(self.group.from_pixels(self.canvas()))
