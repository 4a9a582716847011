"""An algorithm that owns its step: match each class's mean feature in the snapshots of experts, and learn labels too.

redistill run --plugin examples/expert_features.py --run-dir runs/mine --set recover.method=expert_features \
    train.labels=own train.temperature=1
"""

import torch
import torch.nn.functional as F

import redistill


@redistill.register_algorithm("expert_features", experts=True, real_images=True, teacher=False)
class ExpertFeatures(torch.nn.Module):
    def __init__(self, group, start: torch.Tensor, lr: float = 0.02, real_images: int = 32):
        super().__init__()
        self.group, self.real_images = group, real_images
        self.images = torch.nn.Parameter(start)
        self.labels = torch.nn.Parameter(5.0 * F.one_hot(group.targets, group.class_count))
        self.of_images = torch.optim.Adam([self.images], lr)
        self.of_labels = torch.optim.SGD([self.labels], 0.1, momentum=0.5)

    def step(self):
        group = self.group
        run = group.experts[torch.randint(len(group.experts), ())]  # torch is seeded anew for each step.
        halfway, trained = group.expert(run[torch.randint(1, len(run), ())]), group.expert(run[-1])
        distance = 0
        for index in group.classes:
            batches = group.augment(group.real(index, self.real_images), self.images[group.targets == index])
            real, own = (group.embed(halfway, batch).features.mean(0) for batch in batches)
            distance = distance + (own - real).square().sum()
        wanted = trained(self.images.detach()).softmax(1)
        label_error = F.cross_entropy(self.labels, wanted, reduction="sum")

        (distance + label_error).backward()
        for optimizer in (self.of_images, self.of_labels):
            optimizer.step()
            optimizer.zero_grad()
        self.images.data = group.clamp(self.images.data)
        return {"distance": distance, "label_error": label_error}

    def result(self):
        return redistill.Distilled(self.images, self.labels)


redistill.register_method(
    "expert_features", algorithm="expert_features", start="real", experts={"runs": 2, "epochs": 3, "snapshots": 4}
)
