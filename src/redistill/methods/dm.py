"""DM: distribution matching (Zhao and Bilen, 2023).

At each step, a new untrained network gives features f. Each class's real and synthetic images get one and the same
augmentation, and SGD moves the synthetic ones to minimise

    Σ over the classes of  ‖mean f(real) − mean f(synthetic)‖²
"""

import torch
from torch import nn

from redistill.methods.group import Group
from redistill.methods.registry import Distilled, register_algorithm
from redistill.recipe.types import Count, Positive


@register_algorithm("dm", real_images=True, teacher=False, student_passes=(2, 256))
class DistributionMatching(nn.Module):
    def __init__(self, group: Group, start: torch.Tensor, lr: Positive = 1.0, real_images: Count = 256) -> None:
        super().__init__()
        self.group, self.real_images = group, real_images
        self.images = nn.Parameter(start)
        self.optimizer = torch.optim.SGD([self.images], lr, momentum=0.5)

    def step(self) -> dict[str, torch.Tensor]:
        group = self.group
        network = group.network().eval().requires_grad_(False)
        distances = []
        for number, index in enumerate(group.classes):
            real, own = group.augment(group.real(index, self.real_images), group.by_class(self.images)[number])
            distance = (group.mean_features(network, own) - group.mean_features(network, real)).square().sum()
            distance.backward()  # Class by class, so that memory holds one class's activations.
            distances.append(distance.detach())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": torch.stack(distances).sum()}

    def result(self) -> Distilled:
        return Distilled(self.images)
