"""`probe`: images on whose features a ridge probe learns to classify the real ones. It runs in SRe2L's loop.

The images start as a coreset: the real images whose features best cover their class. What is optimised is the canvas
`smooth`, sigmoid(logit(start) + residuals from full size down to 2 px, in decorrelated colours). At each step, every
image gets a random crop and flip of its own, its *view*, and Adam minimises this file's loss, `pool_probe`.

The probe stands in for a student's last layer, and a pool of briefly trained students, one a step in turn, for its
features. Let Φ be the views' features less their mean, φ a real image's less that mean, and Y the centred classes:

    outputs = φ Φᵀ (Φ Φᵀ + λ I)⁻¹ Y,    λ = 0.1 × the mean diagonal of Φ Φᵀ
    loss = the mean over real images of  2 (1 − √p),    p = softmax(8 · outputs)[the image's class]

Unlike cross-entropy, that is bounded, so real images that no small set could teach do not take over. The student then
takes one step on the views, and is replaced after `lifetime` steps of its own.

A group is the classes that are optimised together. Classes outside it take part as rivals.
A few real images of each join Φ, and a few others are classified.
With `learn_labels`, Y is the softmax of logits that are learnt with the images, among the group's classes.

A pretrained teacher would give such images wrong soft labels in relabel. To prevent that, a little of its cross-entropy
is added, on a fifth of the views.
"""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from redistill.batches.render import resized
from redistill.methods.group import Group
from redistill.methods.networks import PROXY_TRAINING
from redistill.methods.registry import Needs, register_loss
from redistill.models.convnets import InstanceNorm, convnet_widths
from redistill.recipe.schema import Recover
from redistill.recipe.types import Auto, Count, Index, Side, Weight
from redistill.runtime.context import to_device
from redistill.training.optimiser import make_optimizer

_RIDGE = 0.1
_SHARPNESS = 8.0
_FIRST_LOGIT = 4.0
_LOGIT_OUTSIDE_THE_GROUP = -20.0
_STUDENT_SIZE = 48
_SHARE_FOR_THE_TEACHER = 0.2
_REAL_IMAGES_A_STEP = 100
_REAL_IMAGES_KEPT = 10_000
_RIVALS_KEPT = 100
_IMAGES_KEPT_OF_A_RIVAL = 30


def _needs(settings: Recover, image_size: int) -> Needs:
    """A class's images are made together, so that each teaches what the others do not."""
    return Needs(
        real_images=True,
        classes_together=max(10, settings.batch_size // settings.ipc),
        slots_together=100,
        teacher=False,
        divides_classes=True,
        teacher_share=_SHARE_FOR_THE_TEACHER,
        learns_labels=bool(settings.options.get("learn_labels")),
        keys=("candidates",),
    )


@register_loss("pool_probe", needs=_needs)
class PoolProbe(nn.Module):
    """`students`: the size of the pool. `student_size`: the largest side at which they see. `rivals`: how many classes
    from outside the group are sampled at each step."""

    def __init__(
        self,
        group: Group,
        students: Annotated[int, Field(gt=0, le=256)] = 4,
        lifetime: Count = 60,
        student_size: Side = _STUDENT_SIZE,
        instance_norm: bool = False,
        rivals: Index = 10,
        learn_labels: bool = False,
        teacher_weight: Weight | Auto = "auto",
    ) -> None:
        super().__init__()
        self._group, self._lifetime, self._instance_norm = group, lifetime, instance_norm
        self._size = min(student_size, group.shape[-1])
        self._targets = torch.arange(len(group.members), device=group.device) % len(group.classes)
        self._columns = torch.tensor(group.classes, device=group.device)
        self.labels = nn.Parameter(self._first_logits()) if learn_labels else None
        self._steps = 0
        self.pool = nn.ModuleList(self._new_student(number) for number in range(students))
        self._optimizers = [make_optimizer(student, PROXY_TRAINING, group.context.runtime) for student in self.pool]

        others = [index for index in group.context.real.classes if index not in group.classes] if rivals else []
        others = [others[at] for at in torch.randperm(len(others))[:_RIVALS_KEPT].tolist()]
        each = min(group.settings.candidates, max(1, _REAL_IMAGES_KEPT // len(group.classes)))
        self._real = [self._kept(index, each) for index in group.classes]
        self._real_of_rivals = [self._kept(index, _IMAGES_KEPT_OF_A_RIVAL) for index in others]
        self._rivals = rivals
        self._teacher_weight = group.teacher_weight(teacher_weight, if_pretrained=0.005)

    def _first_logits(self) -> torch.Tensor:
        logits = torch.full((len(self._targets), self._group.class_count), _LOGIT_OUTSIDE_THE_GROUP)
        own = _FIRST_LOGIT * F.one_hot(self._targets, len(self._columns))
        return logits.to(self._group.device).index_copy(1, self._columns, own)

    def _labels_of_views(self) -> torch.Tensor:
        """Probabilities of the group's classes."""
        if self.labels is None:
            return F.one_hot(self._targets, len(self._columns)).float()
        return self.labels[:, self._columns].softmax(1)

    def _kept(self, class_index: int, count: int) -> torch.Tensor:
        return resized(self._group.real(class_index, count), self._size).half()

    def _new_student(self, number: int) -> nn.Module:
        average_pooling = self._instance_norm or number % 2 == 1
        student = pool_student(
            self._group.shape[1], self._size, len(self._group.classes), average_pooling, self._instance_norm
        )
        return student.to(self._group.device, memory_format=torch.channels_last)  # type: ignore[no-any-return,call-overload]

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        turn, number = divmod(self._steps, len(self.pool))
        self._steps += 1
        stagger = number * self._lifetime // len(self.pool)  # So that the students are not all reset at once.
        if turn and (turn + stagger) % self._lifetime == 0:
            self.pool[number] = self._new_student(number)
            self._optimizers[number] = make_optimizer(self.pool[number], PROXY_TRAINING, self._group.context.runtime)
        student: Any = self.pool[number]

        fitted, fitted_targets, scored, scored_targets = self._draw_real()
        features = self._features(student.train(), resized(views, self._size))
        with torch.no_grad():  # In eval mode, it normalises with the statistics of the views that it has just seen.
            real_features = self._features(student.eval(), torch.cat([fitted, scored]))
        of_fitted, of_scored = real_features.split([len(fitted), len(scored)])
        classes = len(self._real) + min(self._rivals, len(self._real_of_rivals))
        own_labels = self._labels_of_views()
        labels = torch.cat([F.pad(own_labels, (0, classes - len(self._real))), F.one_hot(fitted_targets, classes)])
        outputs = ridge_outputs(torch.cat([features, of_fitted]), labels, of_scored)
        entropies = F.cross_entropy(_SHARPNESS * outputs, scored_targets, reduction="none")

        loss = _with_precomputed_gradient(
            2 * (1 - (-entropies / 2).exp()).mean(), [views, *self.parameters(recurse=False)]
        )

        F.cross_entropy(student.head(features), own_labels.detach()).backward(inputs=list(student.parameters()))
        self._optimizers[number].step()
        self._optimizers[number].zero_grad()
        if self._teacher_weight:
            return loss + self._teacher_weight * self._group.teachers_entropy(views, _SHARE_FOR_THE_TEACHER)
        return loss

    def _features(self, student: Any, images: torch.Tensor) -> torch.Tensor:
        with self._group.context.runtime.without_fp16().autocast():
            return student.body(images.contiguous(memory_format=torch.channels_last)).float()  # type: ignore[no-any-return]

    def _draw_real(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rivals' images that the probe is fitted on, and the images that it is scored on, each with classes."""
        rivals = [self._real_of_rivals[at] for at in torch.randperm(len(self._real_of_rivals))[: self._rivals]]
        each_scored = max(1, _REAL_IMAGES_A_STEP // (len(self._real) + len(rivals)))
        each_fitted = min(len(self._group.slots), _IMAGES_KEPT_OF_A_RIVAL // 2)
        device = self._group.device

        def drawn(images: torch.Tensor, count: int) -> torch.Tensor:
            rows = torch.randperm(len(images))[torch.arange(count) % len(images)]
            chosen = images[to_device(rows, device)].float()
            mirrored = to_device(torch.rand(count, 1, 1, 1) < 0.5, device) & bool(self._group.settings.flip)
            return torch.where(mirrored, chosen.flip(3), chosen)

        own = [drawn(images, each_scored) for images in self._real]
        theirs = [drawn(images, each_fitted + each_scored) for images in rivals]
        none = own[0][:0]  # For when there are no rivals.
        fitted = torch.cat([none, *(images[:each_fitted] for images in theirs)])
        scored = torch.cat([*own, *(images[each_fitted:] for images in theirs)])
        classes = torch.arange(len(own) + len(theirs), device=device)
        return (
            fitted,
            classes[len(own) :].repeat_interleave(each_fitted),
            scored,
            classes.repeat_interleave(each_scored),
        )

    def get_extra_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "optimizers": [optimizer.state_dict() for optimizer in self._optimizers]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)


def _with_precomputed_gradient(loss: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    """The same value and gradient for `inputs`, but no longer through the student, which is about to change."""
    gradients = torch.autograd.grad(loss, inputs, retain_graph=True)
    return loss.detach() + sum(
        ((x - x.detach()) * gradient).sum() for x, gradient in zip(inputs, gradients, strict=True)
    )


def ridge_outputs(features: torch.Tensor, labels: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    """[queries, classes]: what a ridge regression with a bias, from `features` to `labels`, gives, less that bias."""
    mean = features.mean(0)
    features, labels = features - mean, labels - labels.mean(0)
    ridge = _RIDGE * features.square().sum(1).mean() + 1e-12

    def solved(gram: torch.Tensor, right: torch.Tensor) -> torch.Tensor:  # Unlike `solve`, it never waits for a GPU.
        result: torch.Tensor = torch.linalg.solve_ex(gram + ridge * torch.eye(len(gram), device=gram.device), right)[0]
        return result

    if len(features) <= features.shape[1]:  # The two forms are equal, and the smaller is solved.
        return (queries - mean) @ (features.T @ solved(features @ features.T, labels))
    return (queries - mean) @ solved(features.T @ features, features.T @ labels)


def pool_student(
    channels: int, image_size: int, classes: int, average_pooling: bool, instance_norm: bool
) -> nn.ModuleDict:
    """Like `convnet`, or with `average_pooling` a narrow Conv3. Its `body` gives features, and its `head` logits."""
    widths = convnet_widths(image_size)
    layers: list[nn.Module] = []
    for number, width in enumerate(widths if average_pooling else [*widths, widths[-1]]):
        norm = InstanceNorm(width, width) if instance_norm else nn.BatchNorm2d(width, momentum=1.0)
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), norm]
        if number >= len(widths) - 1:
            layers += [nn.ReLU()]
        elif average_pooling:
            layers += [nn.ReLU(), nn.AvgPool2d(2, ceil_mode=True)]
        else:
            layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels = width
    grid = 4 if average_pooling else 2
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten())
    return nn.ModuleDict({"body": body, "head": nn.Linear(channels * grid**2, classes)})
