"""Relabel: show the teacher every batch that the student will see, and store what is needed to replay it.

Each of `relabel.epochs` epochs shuffles the distilled images into batches. A batch's plan is plain numbers, which
depend only on the seed and the batch's position:

- for each view, its image, a crop (by default a random resized one) and a flip;
- for the batch, a permutation that gives each view a partner, and λ ~ Beta(α, α). CutMix, the default, has α = 1, and
  pastes one box of 1 − λ of the area from each partner. Mixup has α = 0.8, and gives λ · view + (1 − λ) · partner.

The plan is rendered into pixels, and the teacher gives logits for those; an ensemble's logits are averaged. The teacher
is in eval mode. With `relabel.teacher_mode: train`, its BatchNorm instead uses the statistics of each `teacher_group`
views. The plan and the logits are stored, the latter as fp16 or, under a budget, through a lossy codec. The pixels are
not stored: train renders them again.
"""

import numpy as np
import torch

from redistill.batches.views import Batch
from redistill.errors import RedistillError
from redistill.labels.plan import Plan
from redistill.models.frozen import Labeller


class Relabel:
    def __init__(self, teacher: Labeller) -> None:
        self.teacher = teacher
        self._plans: list[Plan] = []
        self._logits: list[torch.Tensor] = []

    def step(self, batch: Batch) -> None:
        """The logits stay on the device, so that the host does not wait for them."""
        self._plans.append(batch.plan)
        self._logits.append(self.teacher(batch.images, batch.plan.teacher_group))

    def collect(self) -> list[tuple[Plan, np.ndarray]]:
        """The plan and the float32 [views, classes] logits of each step since the last call."""
        plans, logits = self._plans, torch.cat(self._logits).cpu()
        self._plans, self._logits = [], []
        if not logits.abs().max() < torch.finfo(torch.float16).max:
            raise RedistillError(
                "relabel: the teacher's logits are NaN or huge. Check its weights, or set runtime.precision=fp32."
            )
        return [(plan, part.numpy()) for plan, part in zip(plans, logits.split([*map(len, plans)]), strict=True)]
