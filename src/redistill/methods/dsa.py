"""DSA: gradient matching under differentiable siamese augmentation (Zhao and Bilen, 2021).

For each class, real and synthetic images get one and the same augmentation, and g is the gradient of a network's
cross-entropy on them. SGD moves the synthetic images to minimise

    Σ over the classes, and over each output unit of each convolution and linear layer, of  1 − cos(g real, g synthetic)

Then the network trains on the synthetic images for `network_epochs`. After `lifetime` such steps it is replaced.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from redistill.methods.group import Group
from redistill.methods.networks import passed, weight_gradient
from redistill.methods.registry import Distilled, register_algorithm
from redistill.models.frozen import use_batch_statistics
from redistill.models.info import State
from redistill.recipe.types import Auto, Count, Positive
from redistill.training.learner import has_batchnorm

_NETWORK_LR = 0.01
_NETWORK_BATCH = 256
_EPOCHS_A_LIFE = 500
_IMAGES_FOR_BATCHNORM = 16  # Of each class.


def distance(own: torch.Tensor, targets: torch.Tensor, network: nn.Module, weights: State, real: State) -> torch.Tensor:
    """From the `real` images' gradient of these weights."""
    gradient = weight_gradient(own, targets, network, weights)
    pairs = ((real[name].flatten(1), gradient[name].flatten(1)) for name in weights)  # A row for each output unit.
    return torch.cat([1 - (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-6) for a, b in pairs]).sum()


@register_algorithm("dsa", real_images=True, teacher=False, whole_set=True, student_passes=(9, 2000))
class GradientMatching(nn.Module):
    """auto is the paper's: a `lifetime` of as many steps as a class has images, and 500 epochs in a whole life."""

    def __init__(
        self,
        group: Group,
        start: torch.Tensor,
        lr: Positive = 0.1,
        real_images: Count = 256,
        lifetime: Count | Auto = "auto",
        network_epochs: Count | Auto = "auto",
    ) -> None:
        super().__init__()
        self.group, self.real_images = group, real_images
        self.lifetime = len(group.slots) if lifetime == "auto" else lifetime
        self.network_epochs = max(1, _EPOCHS_A_LIFE // self.lifetime) if network_epochs == "auto" else network_epochs
        self.images = nn.Parameter(start)
        self.optimizer = torch.optim.SGD([self.images], lr, momentum=0.5)
        self.network = group.network()
        self.of_part = group.compiled(weight_gradient, *group.part_sizes(real_images))
        self.descent = group.compiled(torch.func.grad_and_value(distance), len(group.slots))
        self.logits = group.compiled(passed, min(len(start), _NETWORK_BATCH))

    @sdpa_kernel(SDPBackend.MATH)  # Fused attention has no second derivative.
    def step(self) -> dict[str, torch.Tensor]:
        group = self.group
        if group.step % self.lifetime == 0:
            self.network = group.network()
        self.fix_batchnorm()
        network = self.network.requires_grad_(False)
        weights = {name: weight.data for name, weight in network.named_parameters() if weight.ndim > 1}  # No norms.
        distances = []
        for number, index in enumerate(group.classes):
            real, own = group.augment(group.real(index, self.real_images), group.by_class(self.images)[number])
            wanted = self.real_gradient(real, index, weights)
            gradient, loss = self.descent(
                own.detach(), group.targets.new_full([len(own)], index), network, weights, wanted
            )
            own.backward(gradient)
            distances.append(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if (group.step + 1) % self.lifetime:
            self.train_network()
        return {"loss": torch.stack(distances).sum()}

    def real_gradient(self, real: torch.Tensor, index: int, weights: State) -> State:
        total = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        for part in self.group.in_parts(real):
            targets = self.group.targets.new_full([len(part)], index)
            for name, gradient in self.of_part(part, targets, self.network, weights).items():
                total[name].add_(gradient, alpha=len(part) / len(real))
        return total

    @torch.no_grad()
    def fix_batchnorm(self) -> None:
        """One class's few images have no usable statistics, so those come from real images of all classes."""
        if has_batchnorm(self.network):
            self.network.train()(torch.cat([self.group.real(c, _IMAGES_FOR_BATCHNORM) for c in self.group.classes]))
        self.network.eval()

    def train_network(self) -> None:
        optimizer = torch.optim.SGD(self.network.train().requires_grad_().parameters(), _NETWORK_LR)
        for _ in range(self.network_epochs):
            for rows in torch.randperm(len(self.images), device=self.group.device).split(_NETWORK_BATCH):
                use_batch_statistics(self.network, len(rows) > 1)  # One image has no statistics of its own.
                views = self.group.augment(self.images.detach()[rows])
                F.cross_entropy(self.logits(views, self.network), self.group.targets[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()

    def result(self) -> Distilled:
        return Distilled(self.images)
