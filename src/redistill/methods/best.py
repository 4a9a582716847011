"""`best`: images that look like their class to an expert, and also to a student that has learnt only from them.

The expert is a copy of `recover.student` that was trained on the real images. Each step takes one network, whose
features f are the input of its last linear layer, and augments all the images into *views*. With μ a class's mean f of
augmented real images, m the mean of those μ, and each feature in units of its spread over the real images,

    distance = mean over the classes of ‖mean f(views) − μ‖²  /  mean over the classes of ‖μ − m‖²

- On two steps in three, the network is a snapshot of the expert, and the loss is distance + 1.2 · the snapshot's
  cross-entropy at a temperature of 3. A *draw* is one snapshot with one augmentation. A bank keeps each draw's μ.
- On the third, a young student takes a few steps on the images, and the loss is the distance in *its* features. A
  student learns whatever tells these few images apart, such as their blur or a stray colour. Real images lack those
  shortcuts, so this distance removes them. The student is replaced after `lifetime` steps of its own.

Adam, with betas (0.5, 0.9) and a rate that falls to zero along a cosine, moves the canvas `smooth`: the start plus
residuals at every resolution, under a sigmoid.

In a group of under ten classes, real images of other classes join m and the student's training, as *rivals*. A
pretrained teacher would give the images wrong soft labels, so a little of its cross-entropy is added on a few views.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from redistill.batches.render import resized
from redistill.methods.canvases import Smooth
from redistill.methods.group import Group
from redistill.methods.networks import PROXY_TRAINING, passed
from redistill.methods.registry import Distilled, register_algorithm
from redistill.models.cpu_layers import use_cpu_layers
from redistill.models.folding import fold_norms
from redistill.models.frozen import Embedder, Embedding
from redistill.recipe.types import Auto, Count, Index, Positive, Weight
from redistill.training.optimiser import make_optimizer

_TEMPERATURE = 3.0
_STUDENT_EVERY, _STUDENT_BATCH = 3, 50
_LEAST_CLASSES = 10
_STEPS_A_DRAW, _DRAWS_A_SNAPSHOT = 6, 4
_REAL_BYTES_KEPT = 200_000_000
_SHARE_FOR_THE_TEACHER = 0.1


def rivals_of(own: Sequence[int], classes: Sequence[int]) -> list[int]:
    """The next classes, or at the end the previous ones. Successive groups so share them, and decode them once."""
    later, earlier = [one for one in classes if one > own[0]], [one for one in classes if one < own[0]]
    return [one for one in (*later, *reversed(earlier)) if one not in own][: max(0, _LEAST_CLASSES - len(own))]


@register_algorithm(
    "best", experts=True, real_images=True, teacher=False, teacher_share=_SHARE_FOR_THE_TEACHER, student_passes=(2, 50)
)
class Best(nn.Module):
    """`student_steps`: those that the student takes in each of its turns. With 0 there is no student."""

    bank: torch.Tensor

    def __init__(
        self,
        group: Group,
        start: torch.Tensor,
        lr: Positive = 0.05,
        cross_entropy: Weight = 1.2,
        student_steps: Index = 5,
        lifetime: Count = 75,
        teacher_weight: Weight | Auto = "auto",
    ) -> None:
        super().__init__()
        self.group, self.lr, self.cross_entropy = group, lr, cross_entropy
        self.student_steps, self.turns_a_life = student_steps, max(1, lifetime // max(1, student_steps))
        self.teacher_weight = group.teacher_weight(teacher_weight, if_pretrained=0.01)
        self.canvas = Smooth(group.to_pixels(start))
        self.optimizer = torch.optim.Adam(self.canvas.parameters(), betas=(0.5, 0.9), fused=group.has_fused_optimizers)
        self.loss = group.compiled(self.views_and_loss, len(start), cuda_graphs=True)
        self.call = group.compiled(passed, group.part_size, _STUDENT_BATCH, cuda_graphs=True)

        # Under the student's own augmentation, a step's views and real images all get one and the same change.
        shared = group.student.augmentation != "none"
        name = None if shared else "crop"
        self.augment, self.augment_each = group.augmentation(name, shared), group.augmentation(name, shared=False)

        rivals = rivals_of(group.classes, group.real_classes)
        self.real = group.real_levels([*group.classes, *rivals], _REAL_BYTES_KEPT)
        self.real_a_turn = min(max(len(group.slots), 16), 40)  # Of each class. A draw of the bank has thrice as many.
        of_rivals = self.real[len(group.classes) :, : len(group.slots)]
        self.rival_images = group.from_pixels(resized(of_rivals.flatten(0, 1) / 255, start.shape[-1]))
        of_rivals_classes = group.targets.new_tensor(rivals).repeat_interleave(of_rivals.shape[1])
        self.student_targets = torch.cat([group.targets, of_rivals_classes])

        network, example = group.network().eval(), start[:1].expand(2, -1, -1, -1)
        self.snapshots = []  # A list keeps them out of `state_dict`.
        for weights in (weights for run in group.experts for weights in run[1:]):
            snapshot = copy.deepcopy(network).requires_grad_(False)
            snapshot.load_state_dict(weights)
            fold_norms(snapshot, example)
            if group.device.type == "cpu":
                use_cpu_layers(snapshot)
            self.snapshots.append(Embedder(snapshot, example))
        self.student = Embedder(network, example)
        self.of_student = make_optimizer(self.student, PROXY_TRAINING, group.context.runtime)

        draws = math.ceil(group.settings.iterations / _STEPS_A_DRAW)
        draws = draws if shared else min(draws, _DRAWS_A_SNAPSHOT * len(self.snapshots))
        width = self.snapshots[0](example).features.shape[1]
        self.register_buffer("bank", start.new_zeros(draws, len(group.classes) + 1, width))

    def step(self) -> dict[str, torch.Tensor | float]:
        group = self.group
        turns = (group.step + 1) // _STUDENT_EVERY if self.student_steps else 0
        is_students_turn = turns and (group.step + 1) % _STUDENT_EVERY == 0
        if is_students_turn:
            self.train_student(is_new=(turns - 1) % self.turns_a_life == 0)
            network, seed = self.student, len(self.bank) + turns
            # With no change to share, the real images stay as the student will be scored on them.
            wanted = self.real_statistics(network, seed if self.augment.shared else None, self.real_a_turn)
        else:
            lap, seed = divmod(group.step - turns, len(self.bank))
            rounds, place = divmod(seed, len(self.snapshots))
            # The seed also chooses the kind of change. The order turns, so that each snapshot meets every kind.
            network = self.snapshots[-1 - (place + rounds * self.augment.shared) % len(self.snapshots)]
            if lap == 0:
                self.bank[seed] = self.real_statistics(network, seed, 3 * self.real_a_turn)
            wanted = self.bank[seed]

        views, distance, entropy = self.loss(group.targets, network, self.drawn(seed, group.shape), wanted)
        terms = {"student_distance": distance} if is_students_turn else {"distance": distance, "cross_entropy": entropy}
        loss = distance if is_students_turn else distance.add(entropy, alpha=self.cross_entropy)
        if self.teacher_weight and not is_students_turn:
            loss = loss + self.teacher_weight * group.teachers_entropy(views, _SHARE_FOR_THE_TEACHER)

        residuals = [*self.canvas.parameters()]  # `backward` would copy each one's gradient.
        for residual, gradient in zip(residuals, torch.autograd.grad(loss, residuals), strict=True):
            residual.grad = gradient.contiguous()
        lr = self.lr * (1 + math.cos(math.pi * group.step / group.settings.iterations)) / 2
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss, **terms, "lr": lr}

    def views_and_loss(
        self, targets: torch.Tensor, network: Embedder, draws: Any, wanted: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The views, the distance and the cross-entropy. It draws nothing, so it compiles as one graph."""
        views = self.augment.changed(self.group.from_pixels(self.canvas()), draws)
        logits, features = Embedding.joined([network(part) for part in self.group.in_parts(views)])
        errors = features.unflatten(0, (-1, len(wanted) - 1)).mean(0) - wanted[:-1]
        return views, (errors.square() @ wanted[-1]).mean(), F.cross_entropy(logits / _TEMPERATURE, targets)

    @torch.no_grad()
    def real_statistics(self, network: Embedder, seed: int | None, count: int) -> torch.Tensor:
        """[classes + 1, width]: each of the group's classes' μ, and then each feature's weight in the distance."""
        levels = self.real[:, torch.randperm(self.real.shape[1], device=self.real.device)[:count]]
        images = self.group.from_pixels(levels.flatten(0, 1) / 255)
        views = images if seed is None else self.augment.changed(images, self.drawn(seed, images.shape))
        features = Embedding.joined([self.call(part, network) for part in self.group.in_parts(views)]).features
        means = features.unflatten(0, (len(levels), -1)).mean(1)
        variances = features.var(0, correction=0)
        units = variances.add(variances.mean(), alpha=0.1) + 1e-12
        between_classes = (means.var(0, correction=0) / units).sum().clamp(min=1e-3)
        return torch.cat([means[: len(self.group.classes)], (units * between_classes).reciprocal()[None]])

    def train_student(self, is_new: bool) -> None:
        group = self.group
        if is_new:
            self.student.model.load_state_dict(group.network().state_dict())
            self.of_student.state.clear()
        with torch.no_grad():
            images = torch.cat([group.from_pixels(self.canvas()), self.rival_images])
        rows = torch.randint(len(images), [self.student_steps * _STUDENT_BATCH], device=group.device)
        views = self.augment_each(images[rows], group.host_generator)
        self.student.train().requires_grad_()
        for batch, targets in zip(*(x.split(_STUDENT_BATCH) for x in (views, self.student_targets[rows])), strict=True):
            F.cross_entropy(self.call(batch, self.student).logits, targets).backward()
            self.of_student.step()
            self.of_student.zero_grad()
        self.student.eval().requires_grad_(False)

    def drawn(self, seed: int, shape: torch.Size) -> Any:
        """The augmentation's change of images of that shape. If they all share one change, it follows from `seed`."""
        generator = torch.Generator().manual_seed(seed) if self.augment.shared else self.group.host_generator
        return self.augment.draw(generator, shape, self.group.device)

    def result(self) -> Distilled:
        return Distilled(self.group.from_pixels(self.canvas()))
