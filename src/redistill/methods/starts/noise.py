"""SRe2L's start."""

import numpy as np
import torch

from redistill.methods.group import Group
from redistill.methods.registry import register_start
from redistill.runtime.context import to_device
from redistill.runtime.randomness import random_state


@register_start("noise")
def noise(group: Group) -> torch.Tensor:
    """N(0, 1) in normalised space. Each image's noise is its own, whichever group it is in."""
    seed = group.bench.seed
    images = [random_state(seed, "noise", *member).standard_normal(group.shape[1:]) for member in group.members]
    return to_device(np.stack(images).astype(np.float32), group.device)
