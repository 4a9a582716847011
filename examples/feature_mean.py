"""A new method in one function: make each image's features those of its class's mean.

redistill run --plugin examples/feature_mean.py --set recover.method=feature_mean recover.options.weight=2
"""

import torch

import redistill


@redistill.register_loss("feature_mean", real_images=True)
def feature_mean(group, weight: float = 1.0, real_images: int = 64):
    """Called once for each group of images. What it returns is called at every step, with their views."""
    means = {c: group.teacher(group.real(c, real_images)).features.mean(0) for c in group.classes}
    wanted = torch.stack([means[c] for c in group.targets.tolist()])
    return lambda views: weight * (group.teacher(views).features - wanted).square().sum(1).mean()


redistill.register_method("feature_mean", start="real", loss="feature_mean", views="own", lr_scale=0.1)
