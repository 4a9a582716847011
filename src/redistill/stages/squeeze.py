"""Squeeze: train the teacher on the real images. It is ordinary supervised training.

The network starts from random weights, or from `squeeze.init` under a new head. With `squeeze.freeze`, only that head
is trained, on features that are computed once. Each epoch shows as many views as there are images, and by default as
many of each class. A view is a random crop and flip of an image. With `squeeze.mix`, it is mixed with a partner's view,
and λ is the share that stays its own; with none, λ = 1. The cross-entropy has `squeeze.label_smoothing`, by default 0.

    loss = mean over the batch of  λ · cross_entropy(logits, class) + (1 − λ) · cross_entropy(logits, partner's class)

By default the optimiser is AdamW, whose rate warms up and then follows a cosine to zero. Experts are trained in
the same way.
"""

from functools import partial

from redistill.stages.train import Train
from redistill.training.losses import Loss, hard_loss


class Squeeze(Train):
    """Train's step, with the real images' classes for labels."""

    def chosen_loss(self) -> Loss:
        return partial(hard_loss, smoothing=self.settings.label_smoothing)
