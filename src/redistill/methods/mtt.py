"""MTT: matching training trajectories (Cazenavette et al., 2022).

A student starts at an expert's snapshot θ₀, and takes `unroll` steps of plain SGD on augmented synthetic images, at a
learnt rate, to θ. With θ* the expert's snapshot `span` later, SGD moves the images and that rate to minimise

    ‖θ − θ*‖² / ‖θ₀ − θ*‖²

The gradient is exact, but memory holds only one step's activations. The steps are first taken with no graph, and
each one's weights are kept. They are then taken again one at a time, last first, to pass the gradient back.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from redistill.errors import RedistillError
from redistill.methods.group import Group
from redistill.methods.registry import Distilled, register_algorithm
from redistill.models.frozen import use_batch_statistics
from redistill.recipe.types import Count, Positive, Weight


@register_algorithm("mtt", experts=True, whole_set=True, teacher=False)
class TrajectoryMatching(nn.Module):
    """θ₀ is one of the first `starts` snapshots. `batch_size`: of the student's steps; by default all the images."""

    def __init__(
        self,
        group: Group,
        start: torch.Tensor,
        lr: Positive = 1000.0,
        unroll: Count = 30,
        span: Count = 2,
        starts: Count = 20,
        batch_size: Count | None = None,
        student_lr: Positive = 0.01,
        lr_of_student_lr: Weight = 1e-5,
    ) -> None:
        super().__init__()
        self.group, self.unroll, self.span, self.batch_size = group, unroll, span, batch_size or len(start)
        self.starts = min(starts, len(group.experts[0]) - span)
        if self.starts < 1:
            raise RedistillError(f"recover.options.span is {span}, so experts.snapshots must be more than that")
        run = [
            torch.cat([weight.flatten().float() for weight in snapshot.values()])
            for snapshot in group.experts[0][: self.starts + span]
        ]
        if any(one.equal(later) for one, later in zip(run, run[span:], strict=False)):
            raise RedistillError(
                "an expert does not move between its snapshots. Raise experts.epochs, or lower experts.snapshots."
            )
        self.images = nn.Parameter(start)
        self.student_lr = nn.Parameter(start.new_tensor(student_lr))
        rates = [{"params": [self.images], "lr": lr}, {"params": [self.student_lr], "lr": lr_of_student_lr}]
        self.optimizer = torch.optim.SGD(rates, momentum=0.5)

    @sdpa_kernel(SDPBackend.MATH)  # Fused attention has no second derivative.
    def step(self) -> dict[str, torch.Tensor]:
        group, network = self.group, self.group.network().train()
        shapes = {name: weight.shape for name, weight in network.named_parameters()}
        expert, first = group.experts[int(torch.randint(len(group.experts), ()))], int(torch.randint(self.starts, ()))
        begin, goal = (
            torch.cat([snapshot[name].flatten() for name in shapes])
            for snapshot in (expert[first], expert[first + self.span])
        )

        def descent(weights: torch.Tensor, views: torch.Tensor, rows: torch.Tensor, again: bool) -> torch.Tensor:
            """The change of the weights in one step of the student."""
            parts = weights.requires_grad_().split([shape.numel() for shape in shapes.values()])
            named = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
            use_batch_statistics(network, len(rows) > 1)  # One image has no statistics of its own.
            loss = F.cross_entropy(functional_call(network, named, views), group.targets[rows])
            return -self.student_lr * torch.autograd.grad(loss, weights, create_graph=again)[0]

        weights, taken = begin, []
        for _, rows in zip(range(self.unroll), self.batches(), strict=False):
            seed, views = int(torch.randint(2**62, ())), group.augment(self.images[rows])
            taken.append((weights, views, rows, seed))
            torch.manual_seed(seed)  # Dropout must draw the same when this step is taken again.
            weights = (weights + descent(weights, views.detach(), rows, again=False)).detach()

        scale = (begin.detach() - goal).square().sum()
        loss, gradient = (weights - goal).square().sum() / scale, 2 * (weights - goal) / scale
        for weights, views, rows, seed in reversed(taken):
            torch.manual_seed(seed)
            descent(weights, views, rows, again=True).backward(gradient, inputs=[weights, self.images, self.student_lr])
            gradient, weights.grad = gradient + weights.grad, None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss, "student_lr": self.student_lr.detach().clone()}

    def batches(self) -> Iterator[torch.Tensor]:
        while True:
            yield from torch.randperm(len(self.images), device=self.group.device).split(self.batch_size)

    def result(self) -> Distilled:
        return Distilled(self.images, student_lr=self.student_lr)
