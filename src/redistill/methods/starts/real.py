"""Random real images: the baseline."""

import numpy as np
import torch

from redistill.methods.group import Group
from redistill.methods.registry import Needs, register_start


@register_start("real", needs=lambda settings, side: Needs(real_images=True, distinct_images=settings.ipc))
def random_real(group: Group) -> torch.Tensor:
    real = group.bench.real
    orders = {index: real.shuffled(index) for index in group.classes}
    images = np.array([orders[index].take(slot, mode="wrap") for index, slot in group.members])
    return real.cut(real.centres(images), group.shape[-1])
