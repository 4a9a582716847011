"""SRe2L (Yin, Xing and Shen, 2023). Its loop is the default algorithm, and its loss is `inversion`.

The images start as N(0, 1) noise in normalised space. At each step, the frozen teacher sees the group under one random
resized crop, flip and roll, the same for all its images. Adam, with betas (0.5, 0.9) and a rate that falls to zero
along a cosine, moves the pixels to minimise

    cross_entropy(teacher(views), classes) + r_bn · Σ_layers w · (‖mean − running mean‖₂ + ‖var − running var‖₂)

over the input of every BatchNorm, where w is 10 for the first layer and else 1. Then the pixels are clamped. The
paper's r_bn is 0.01. With `auto`, r_bn is 2 / Σ w, and the two norms are divided by ‖running std‖₂ and ‖running var‖₂.

On ImageNet, the paper takes 4,000 steps at a rate of 0.25, with 100 classes together, crops of 0.08 to 1 of the area,
and rolls of 0 to 32 px. Our default r_bn is `auto`.

Other methods keep this loop, and change its start, canvas (what is optimised), views or loss: see `recipe/presets.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from redistill.batches.render import resized
from redistill.methods import schedules
from redistill.methods.context import RecoverTeacher
from redistill.methods.group import Group
from redistill.methods.parts import Canvas, Objective
from redistill.methods.registry import Distilled, Needs, register_algorithm, register_loss
from redistill.methods.views import draw_views, views_of
from redistill.models.statistics import Moments
from redistill.recipe.schema import Recover

_AUTO_WEIGHT = 2.0
AUTO_FORMULA = f"{_AUTO_WEIGHT:g} × standardised distance"
"""What `r_bn: auto` means. It is stored with the images, to tell stale ones, so change it with the formula."""


def _loop_needs(settings: Recover, image_size: int) -> Needs:
    keys = ["iterations", "lr", "lr_scale", "canvas", "loss", "views", "flip", "curriculum", "rounds"]
    keys += ["own_crop_scale"] if settings.views == "own" else ["crop_scale", "jitter"]
    keys += ["milestone"] if settings.curriculum != "none" else []
    keys += ["residual"] if len(schedules.rounds(settings, image_size)) > 1 else []
    return Needs(teacher=False, has_parts=True, shares_passes=True, keys=tuple(keys))


@register_algorithm("default", needs=_loop_needs)
class Descent(nn.Module):
    """One Adam moves a canvas to minimise a loss of its views. FADRM takes several rounds, each at its own size."""

    def __init__(self, group: Group, start: torch.Tensor) -> None:
        super().__init__()
        self.group, self.start = group, start
        self.objective = Objective(group)  # The loss, with the teacher inside it.
        self.scaler = group.loss_scaler()  # It does nothing unless the precision is fp16.
        self.rounds = {steps.start: size for size, steps in schedules.rounds(group.settings, start.shape[-1])}
        current_round = max(first for first in self.rounds if first < max(1, group.first_step))
        self.begin_round(resized(start, self.rounds[current_round]))

    def begin_round(self, images: torch.Tensor) -> None:
        self.canvas, self.side = Canvas(images, self.group), images.shape[-1]
        self.learnt = [*self.canvas.optimised(), *self.objective.labels]  # A loss may learn labels too.
        self.optimizer = torch.optim.Adam(self.learnt, betas=(0.5, 0.9), fused=self.group.has_fused_optimizers)

    def step(self) -> dict[str, torch.Tensor | float]:
        group, settings = self.group, self.group.settings
        if group.step and (size := self.rounds.get(group.step)):  # Between rounds, the start is blended back in.
            self.begin_round(resized(self.canvas().detach(), size).lerp(resized(self.start, size), settings.residual))
            group.reseed(group.step)

        draws = draw_views(self.side, group)
        terms = self.objective(views_of(self.canvas(), draws), group.step % self.objective.turns)
        self.scaler.scale(terms["loss"]).backward(inputs=self.learnt)
        self.optimizer.param_groups[0]["lr"] = lr = schedules.learning_rate(settings, group.step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.canvas.clamp_()  # To between black and white.
        return {**terms, "lr": lr}

    def result(self) -> Distilled:
        labels = torch.stack(self.objective.labels).mean(0) if self.objective.labels else None
        return Distilled(resized(self.canvas(), self.start.shape[-1]), labels)


def _loss_needs(settings: Recover, image_size: int) -> Needs:
    by_class = settings.statistics == "class"
    return Needs(
        real_images=by_class,
        batchnorm=settings.r_bn != 0,
        classes_together=1 if by_class else None,
        passes=int(by_class),
        teaches_alone=False,
        shares_passes=True,
        formulas=(("formula of recover.r_bn", AUTO_FORMULA),) if settings.r_bn == "auto" else (),
        keys=("r_bn", "tv_l2", "l2_scale", "statistics", *(["first_bn_multiplier"] if settings.r_bn != 0 else [])),
    )


@register_loss("inversion", needs=_loss_needs)
def inversion(group: Group) -> Callable[[torch.Tensor], dict[str, torch.Tensor]]:
    teacher, settings, groups = group.teacher, group.settings, group.groups_in_this_pass()
    terms = teacher.compiled(inversion_terms)
    if len(groups) == 1:
        wanted = _wanted(group)
        return lambda views: terms(views, group.targets, wanted, teacher, settings)

    targets, wanted = torch.stack([one.targets for one in groups]), Moments.stacked([_wanted(one) for one in groups])

    def of_all_groups(views: torch.Tensor) -> dict[str, torch.Tensor]:
        """The value is the groups' mean, and the gradient that of their sum, so each moves as it would alone."""
        by_group = terms(views, targets, wanted, teacher, settings)
        return {name: each.mean().detach() + (each - each.detach()).sum() for name, each in by_group.items()}

    return of_all_groups


def _wanted(group: Group) -> Moments:
    running = group.teacher.observed.running()
    if group.settings.statistics == "class" and running.means:
        return group.teacher.remembered("class moments", group.classes, lambda: class_moments(group))
    return running


def inversion_terms(
    views: torch.Tensor, targets: torch.Tensor, wanted: Moments, teacher: RecoverTeacher, settings: Recover
) -> dict[str, torch.Tensor]:
    """`targets` is [rows] or [groups, rows]. From here on, every function keeps a leading axis of groups."""
    logits, seen = teacher.with_moments(views, targets.shape[:-1].numel())
    entropies = F.cross_entropy(logits, targets.flatten(), reduction="none")
    terms = {"cross_entropy": entropies.view_as(targets).mean(-1)}
    if seen.means and settings.r_bn == "auto":
        terms["statistics"] = _AUTO_WEIGHT * standardised_distance(seen, wanted, settings.first_bn_multiplier)
    elif seen.means and settings.r_bn != "auto":
        terms["statistics"] = settings.r_bn * statistics_distance(seen, wanted, settings.first_bn_multiplier)
    if targets.ndim > 1:
        views = views.unflatten(0, targets.shape)
    if settings.tv_l2:
        terms["total_variation"] = settings.tv_l2 * total_variation(views)
    if settings.l2_scale:
        terms["l2"] = settings.l2_scale * torch.linalg.vector_norm(views, dim=(-3, -2, -1)).mean(-1)
    return terms


def statistics_distance(seen: Moments, wanted: Moments, first_weight: float) -> torch.Tensor:
    """The sum over layers of ‖mean − wanted mean‖₂ + ‖variance − wanted variance‖₂."""

    def norms(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(
            [torch.linalg.vector_norm(one - other, dim=-1) for one, other in zip(ones, others, strict=True)]
        )

    layers = norms(seen.means, wanted.means) + norms(seen.variances, wanted.variances)
    return first_weight * layers[0] + layers[1:].sum(0)


def standardised_distance(seen: Moments, wanted: Moments, first_weight: float) -> torch.Tensor:
    """The weighted mean over layers of ‖mean − wanted‖₂ / ‖wanted std‖₂ + ‖variance − wanted‖₂ / ‖wanted variance‖₂.

    Scaling a convolution changes nothing after its BatchNorm, and it changes nothing here. Channels keep the weights
    that SRe2L gives them: were each normalised alone, the nearly dead ones would turn the images grey.
    """
    layers = []
    for mean, variance, wanted_mean, wanted_variance in zip(*seen, *wanted, strict=True):
        unit = wanted_variance.clamp_min(1e-12)
        of_means = torch.linalg.vector_norm(mean - wanted_mean, dim=-1) / unit.sum(-1).sqrt()
        of_variances = torch.linalg.vector_norm(variance - wanted_variance, dim=-1) / unit.norm(dim=-1)
        layers.append(of_means + of_variances)
    return (first_weight * layers[0] + sum(layers[1:])) / (first_weight + len(layers) - 1 or 1)


def total_variation(x: torch.Tensor) -> torch.Tensor:
    """The L2 norms of the batch's horizontal, vertical and two diagonal differences, summed."""
    pairs = [
        (x[..., :, :-1], x[..., :, 1:]),
        (x[..., :-1, :], x[..., 1:, :]),
        (x[..., 1:, :-1], x[..., :-1, 1:]),
        (x[..., :-1, :-1], x[..., 1:, 1:]),
    ]
    return torch.stack([torch.linalg.vector_norm(one - other, dim=(-4, -3, -2, -1)) for one, other in pairs]).sum(0)


@torch.no_grad()
def class_moments(group: Group) -> Moments:
    """LPLD's statistics: those of all the real images of the group's one class together, in one pass over them."""
    real = group.context.real
    crops = real.centres(np.sort(real.shuffled(group.classes[0])))
    means, squares = [], []
    teacher = group.teacher
    batches = real.in_batches(crops, group.view_size, group.settings.batch_size)
    for images in batches:
        seen = teacher.with_moments(images)[1]
        share = len(images) / len(crops)
        mean = torch.cat(seen.means).double()
        means.append(share * mean)
        squares.append(share * (torch.cat(seen.variances) + mean.square()))
    mean = torch.stack(means).sum(0)
    variance = torch.stack(squares).sum(0) - mean.square()
    widths = [len(layer) for layer in seen.means]
    return Moments(list(mean.float().split(widths)), list(variance.float().split(widths)))
