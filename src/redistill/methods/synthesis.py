"""The optimisation of one group of images."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from redistill.batches.planner import resized_crops
from redistill.methods import schedules
from redistill.methods.groups import Group
from redistill.methods.starts import resized
from redistill.models.card import Preprocessing
from redistill.recipe.schema import Recover
from redistill.runtime.context import Runtime, to_device
from redistill.runtime.randomness import random_state
from redistill.store.checkpoints import load_checkpoint, save_checkpoint

Objective = Callable[[torch.Tensor], torch.Tensor]
"""From views to losses, of which the first is minimised."""


def own_crops(images: torch.Tensor, boxes: np.ndarray, flips: np.ndarray) -> torch.Tensor:
    """Each square image's own box, enlarged to its size, in one differentiable call."""
    top, left, height, width = boxes.T / images.shape[-1]
    zero = np.zeros(len(boxes))
    maps = [[np.where(flips, -width, width), zero, 2 * left + width - 1], [zero, height, 2 * top + height - 1]]
    affine = to_device(np.array(maps, np.float32).transpose(2, 0, 1).copy(), images.device)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


class Synthesis:
    def __init__(
        self,
        group: Group,
        start: torch.Tensor,
        objectives: Sequence[Objective],
        settings: Recover,
        preprocessing: Preprocessing,
        seed: int,
        runtime: Runtime,
    ) -> None:
        """`start`: normalised [rows, channels, side, side]. `objectives`: one for each teacher; they take turns."""
        self._start, self._objectives, self._settings = start, objectives, settings
        self._key = (seed, "recover", group.classes[0], group.slots.start)
        self._sides = schedules.round_sides(settings, preprocessing.image_size)
        mean, std = preprocessing.tensors(runtime.device)
        self._black, self._white = -mean / std, (1 - mean) / std
        self._scaler = runtime.scaler()
        self._begin_round(resized(start, self._sides[0]))

    def _begin_round(self, images: torch.Tensor) -> None:
        self.images = images.detach().clone(memory_format=torch.channels_last).requires_grad_()
        self._optimizer = torch.optim.Adam([self.images], self._settings.lr, (0.5, 0.9), fused=not images.is_meta)

    def view(self, step: int) -> torch.Tensor:
        """A crop and flip for each image, or one crop, flip and roll for all. It stays outside the compiled graph."""
        settings, random, side = self._settings, random_state(*self._key, step), self.images.shape[-1]
        view, scale = self.images, schedules.crop_scale(settings, step)
        if settings.views == "own":
            assert scale is not None
            boxes = resized_crops(random, np.full((len(view), 2), side), scale)
            flips = (random.random_sample(len(view)) < 0.5) & settings.flip
            return own_crops(view, boxes, flips).contiguous(memory_format=torch.channels_last)
        if scale is not None:
            top, left, height, width = resized_crops(random, np.array([[side, side]]), scale)[0].tolist()
            view = resized(view[:, :, top : top + height, left : left + width], side)
        if random.random_sample() < 0.5 and settings.flip:
            view = view.flip(3)
        least, most = schedules.jitter(settings, self._start.shape[-1])
        rolled = view.permute(0, 2, 3, 1).roll(random.randint(least, most + 1, 2, np.int64).tolist(), (1, 2))
        return rolled.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)

    def step(self, step: int) -> torch.Tensor:
        """Returns the losses, on the device."""
        settings, rounds = self._settings, len(self._sides)
        this_round = schedules.round_of(settings, rounds, step)
        if step and this_round != schedules.round_of(settings, rounds, step - 1):
            side = self._sides[this_round]  # FADRM's residual connection to the start.
            self._begin_round(resized(self.images.detach(), side).lerp(resized(self._start, side), settings.residual))
        losses = self._objectives[step % len(self._objectives)](self.view(step))
        self._optimizer.param_groups[0]["lr"] = schedules.learning_rate(settings, step)
        self._scaler.scale(losses[0]).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.images.detach().clamp_(self._black, self._white)
        return losses.detach()

    def result(self) -> torch.Tensor:
        return resized(self.images.detach(), self._start.shape[-1])

    def save(self, path: Path, step: int) -> None:
        save_checkpoint(path, step, {"recover": {"images": self.images}}, self._optimizer, self._scaler)

    def resume(self, path: Path) -> int:
        """The number of steps already done."""
        if (checkpoint := load_checkpoint(path)) is None:
            return 0
        self._begin_round(checkpoint.group("recover")["images"].to(self._start.device))
        checkpoint.restore(self._optimizer, self._scaler)
        return checkpoint.step
