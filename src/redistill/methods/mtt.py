"""MTT: matching training trajectories (Cazenavette et al., 2022).

A student starts at an expert's snapshot θ₀, and takes `unroll` steps of plain SGD on augmented synthetic images, at a
learnt rate, to θ. With θ* the expert's snapshot `span` later, SGD moves the images and that rate to minimise

    ‖θ − θ*‖² / ‖θ₀ − θ*‖²

The gradient is exact, but memory holds only one step's activations. The steps are first taken with no graph, and
each one's weights are kept. They are then taken again one at a time, last first, to pass the gradient back.
"""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from redistill.errors import RedistillError
from redistill.methods.group import Group
from redistill.methods.networks import weight_gradient
from redistill.methods.registry import Distilled, register_algorithm
from redistill.models.frozen import use_batch_statistics
from redistill.recipe.types import Count, Positive, Weight


def _slope(views: torch.Tensor, weights: torch.Tensor, targets: torch.Tensor, network: nn.Module) -> torch.Tensor:
    """The gradient of the student's loss. It and the weights are flat."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    parts = weights.split([shape.numel() for shape in shapes.values()])
    named = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    return torch.cat([part.flatten() for part in weight_gradient(views, targets, network, named).values()])


def _slope_along(
    views: torch.Tensor, weights: torch.Tensor, targets: torch.Tensor, network: nn.Module, direction: torch.Tensor
) -> torch.Tensor:
    return _slope(views, weights, targets, network) @ direction


def _draws(network: nn.Module, images: torch.Tensor) -> bool:
    """Whether a pass takes random numbers, as dropout does."""
    torch.manual_seed(0)
    first = torch.rand(4, device=images.device)
    torch.manual_seed(0)
    network(images)
    return not first.equal(torch.rand(4, device=images.device))


@register_algorithm("mtt", experts=True, whole_set=True, teacher=False, student_passes=(330, 0))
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

        # Two compiled graphs would not draw alike.
        sizes = [] if _draws(group.network().train(), start[[0, -1]]) else [min(self.batch_size, len(start))]
        self.slope = group.compiled(_slope, *sizes)
        self.passed_back = group.compiled(torch.func.grad(_slope_along, argnums=(0, 1)), *sizes)

    @sdpa_kernel(SDPBackend.MATH)  # Fused attention has no second derivative.
    def step(self) -> dict[str, torch.Tensor]:
        group, network = self.group, self.group.network().train().requires_grad_(False)
        expert, first = group.experts[int(torch.randint(len(group.experts), ()))], int(torch.randint(self.starts, ()))
        begin, goal = (
            torch.cat([snapshot[name].flatten() for name, _ in network.named_parameters()])
            for snapshot in (expert[first], expert[first + self.span])
        )
        rate = self.student_lr.detach()

        weights, taken = begin, []
        for _, rows in zip(range(self.unroll), self.batches(), strict=False):
            seed, views = int(torch.randint(2**62, ())), group.augment(self.images[rows])
            torch.manual_seed(seed)  # Dropout must draw the same when this step is taken again.
            use_batch_statistics(network, len(rows) > 1)  # One image has no statistics of its own.
            after = weights - rate * self.slope(views.detach(), weights, group.targets[rows], network)
            taken.append((weights, after, views, rows, seed))
            weights = after

        scale = (begin - goal).square().sum()
        loss, of_weights = (weights - goal).square().sum() / scale, 2 * (weights - goal) / scale
        self.student_lr.grad = torch.zeros_like(rate)
        for weights, after, views, rows, seed in reversed(taken):
            torch.manual_seed(seed)
            use_batch_statistics(network, len(rows) > 1)
            to_views, to_weights = self.passed_back(views.detach(), weights, group.targets[rows], network, of_weights)
            views.backward(-rate * to_views)
            self.student_lr.grad += (after - weights) @ of_weights / rate
            of_weights = of_weights - rate * to_weights
        least_rate = rate / 2  # Not in the paper. A rate that overshot zero would make the student unlearn.
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.student_lr.detach().clamp_(min=least_rate)
        return {"loss": loss, "student_lr": self.student_lr.detach().clone()}

    def batches(self) -> Iterator[torch.Tensor]:
        while True:
            yield from torch.randperm(len(self.images), device=self.group.device).split(self.batch_size)

    def result(self) -> Distilled:
        return Distilled(self.images, student_lr=self.student_lr)
