"""DANCE: dual-view distribution alignment (Zhang et al., 2024).

Each step picks an expert, and a network at a uniform point between its first and last weights, with features f. SGD
then moves the pixels, from 0 to 1, once for each class, to minimise

    ‖mean f(real) − mean f(synthetic)‖²

and once more for each class, to minimise the trained expert's cross-entropy. Each of those updates has one
augmentation for all its images: a colour change, a shift and a cutout.
"""

import torch
from torch import nn

from redistill.methods.group import Group
from redistill.methods.networks import passed
from redistill.methods.registry import Distilled, register_algorithm
from redistill.recipe.types import Auto, Count, Positive


@register_algorithm("dance", experts=True, real_images=True, teacher=False, student_passes=(4, 128))
class Dance(nn.Module):
    """An `lr` of auto is the paper's for small images, 0.01 × IPC. For 128 px, set ten times that."""

    def __init__(
        self, group: Group, start: torch.Tensor, lr: Positive | Auto = "auto", real_images: Count = 128
    ) -> None:
        super().__init__()
        self.group, self.real_images = group, real_images
        self.pixels = nn.Parameter(group.to_pixels(start))
        rate = 0.01 * len(group.slots) / group.tiles if lr == "auto" else lr
        self.optimizer = torch.optim.SGD([self.pixels], rate, momentum=0.5)
        self.logits = group.compiled(passed, len(group.slots))

    def step(self) -> dict[str, torch.Tensor]:
        group = self.group
        expert = group.experts[int(torch.randint(len(group.experts), ()))]
        between = group.expert(group.between(expert[0], expert[-1], torch.rand(()).item()))
        trained = group.expert(expert[-1])
        distances, entropies = [], []
        for number, index in enumerate(group.classes):
            real, own = group.augment(group.real(index, self.real_images), self.of_class(number), name="idc-matching")
            distance = (group.mean_features(between, own) - group.mean_features(between, real)).square().sum()
            distances.append(self.descend(distance))
        for number, index in enumerate(group.classes):
            own = group.augment(self.of_class(number), name="idc-matching", seed=int(torch.randint(2**62, ())))
            entropies.append(self.descend(-self.logits(own, trained).log_softmax(1)[:, index].mean()))
        self.pixels.data.clamp_(0, 1)
        return {"distance": torch.stack(distances).mean(), "cross_entropy": torch.stack(entropies).mean()}

    def of_class(self, number: int) -> torch.Tensor:
        return self.group.from_pixels(self.group.by_class(self.pixels)[number])

    def descend(self, loss: torch.Tensor) -> torch.Tensor:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def result(self) -> Distilled:
        return Distilled(self.group.from_pixels(self.pixels))
