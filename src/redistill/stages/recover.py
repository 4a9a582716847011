"""Recover: make a few images for each class, from which a student learns what it would from all the real ones.

One *group* of images is made at a time: a few classes, with some or all of their images. `recover.start` gives the
group's first images. `recover.algorithm` then performs each update, with its own parameters and optimisers.
Each algorithm is one file of `methods/`, and the default is SRe2L's, in `methods/sre2l.py`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from redistill.errors import RedistillError
from redistill.methods.group import Group
from redistill.methods.parts import require_images, require_labels, starting_images
from redistill.methods.registry import ALGORITHMS, Distilled
from redistill.training.learner import Scalars, State

_STATEFUL = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler


class Recover:
    def __init__(self, group: Group) -> None:
        self.group, settings = group, group.settings
        self._name = f"recover.algorithm {settings.algorithm}"
        start = starting_images(group)
        self._shape = start.shape
        group.reseed("algorithm")
        self.algorithm: Any = ALGORITHMS[settings.algorithm].with_options(settings.options, "recover")(group, start)
        if not isinstance(self.algorithm, nn.Module) or not all(hasattr(self.algorithm, m) for m in ("step", "result")):
            raise RedistillError(f"{self._name} must be a torch.nn.Module with the methods step and result")
        if any(tensor.device != group.device for tensor in (*self.algorithm.parameters(), *self.algorithm.buffers())):
            self.algorithm.to(group.device)
        self._require_own_parameters()

    def step(self, number: int) -> Scalars:
        self.group.begin_step(number)  # Every random draw is seeded anew, so a resumed run equals an unbroken one.
        scalars = self.algorithm.step()
        if not isinstance(scalars, Mapping) or any(getattr(value, "ndim", 0) for value in scalars.values()):
            raise RedistillError(f"the step of {self._name} must give a dict of scalars, such as {{'loss': loss}}")
        return scalars

    def result(self) -> Distilled:
        self.group.reseed("result")
        result = self.algorithm.result()
        if not isinstance(result, Distilled):
            raise RedistillError(f"the result of {self._name} must be a redistill.Distilled")
        require_images(result.images, self._shape, self._name)
        if result.labels is not None:
            require_labels(result.labels, self.group, self._name)
        return result

    def state(self) -> State:
        """The algorithm, and each optimiser, scheduler or scaler among its attributes, or in a list or dict there."""
        found: dict[str, Any] = {"algorithm": self.algorithm}
        for name, value in vars(self.algorithm).items():
            members = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            if isinstance(members, dict):
                found |= {f"{name}.{key}": member for key, member in members.items() if isinstance(member, _STATEFUL)}
            elif isinstance(value, _STATEFUL):
                found[name] = value
        return found

    def _require_own_parameters(self) -> None:
        own = {*self.algorithm.parameters(), *self.algorithm.buffers()}
        for name, part in self.state().items():
            if any(tensor not in own for group in getattr(part, "param_groups", ()) for tensor in group["params"]):
                raise RedistillError(
                    f"in {self._name}, {name} optimises a tensor that is not in the module's state_dict, so a stopped "
                    "run could not resume. Make it a torch.nn.Parameter that is an attribute of the module."
                )
