"""The recipe's start, canvas and loss, built for a group, and held to their contracts."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import nn

from redistill.errors import RedistillError
from redistill.methods.group import Group
from redistill.methods.registry import CANVASES, LOSSES, STARTS


def starting_images(group: Group) -> torch.Tensor:
    """float32 [n, channels, size, size], in the space that networks see."""
    settings, found = group.settings, []
    for one in group.together:
        one.reseed("start")
        images = STARTS[settings.start].with_options(settings.options, "recover")(one)
        require_images(images, one.shape, f"recover.start {settings.start}")
        found.append(images.detach().to(group.device, torch.float32))
    return torch.cat(found)


def require_images(images: Any, shape: torch.Size, part: str) -> None:
    if not torch.is_tensor(images) or images.shape != shape:
        got = list(images.shape) if torch.is_tensor(images) else type(images).__name__
        raise RedistillError(f"{part} must give images of {list(shape)}, not {got}")


def require_labels(labels: Any, group: Group, part: str) -> None:
    shape = len(group.targets), group.class_count
    if getattr(labels, "shape", None) != shape or not labels.is_floating_point():
        raise RedistillError(f"the labels of {part} must be floats of [rows, classes], here {list(shape)}")


class Canvas(nn.Module):
    """`recover.canvas`, starting as `images`. Call it for its images, which stay between black and white."""

    def __init__(self, images: torch.Tensor, group: Group) -> None:
        super().__init__()
        part, self._space = CANVASES[group.settings.canvas], group.context.space
        self._takes_pixels = getattr(part.function, "takes_pixels", False)
        self._bounds = self._space.bounds
        if self._takes_pixels:
            images, self._bounds = group.to_pixels(images), (0 * self._space.mean, 0 * self._space.mean + 1)
        group.reseed("canvas")
        offered = {"group": group} if part.names_group else {}
        module = part.with_options(group.settings.options, "recover")(images.detach().clone(), **offered)
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise RedistillError(f"recover.canvas {part.name} must be a torch.nn.Module with parameters to optimise")
        self.module = module
        if any(tensor.device != images.device for tensor in (*module.parameters(), *module.buffers())):
            module.to(group.device)
        require_images(module(), images.shape, f"recover.canvas {part.name}")
        self._clamp = getattr(module, "clamp_", None)

    def forward(self) -> torch.Tensor:
        images: torch.Tensor = self.module()
        if self._clamp is None:  # The gradient passes straight through, so that a pixel out of range can come back.
            images = images.detach().clamp(*self._bounds) + (images - images.detach())
        return self._space.from_pixels(images) if self._takes_pixels else images

    def optimised(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @torch.no_grad()
    def clamp_(self) -> None:
        if self._clamp is not None:
            self._clamp(*self._bounds)


class Objective(nn.Module):
    """`recover.loss`, made for each teacher in turn, or only once if a teacher sees just a share of the views."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        settings, part = group.settings, LOSSES[group.settings.loss]
        self._group, self._name = group, f"recover.loss {part.name}"
        self._losses: list[Callable[[torch.Tensor], Any]] = []
        for_each_teacher = part.needs(settings, group.shape[-1]).teacher_share == 1
        for number in range(max(1, len(group.context.teachers)) if for_each_teacher else 1):
            group.reseed("loss")
            self._losses.append(part.with_options(settings.options, "recover")(group.with_teacher(number)))
            if not callable(self._losses[-1]):
                raise RedistillError(f"{self._name} must return a function of the views, or a module")
        self.turns = len(self._losses)
        modules = [loss for loss in self._losses if isinstance(loss, nn.Module)]
        self.modules_with_state = nn.ModuleList(modules).to(group.device)
        self.labels = [self._learnt_labels(loss) for loss in modules if getattr(loss, "labels", None) is not None]
        """float32 [rows, classes] for each loss that learns labels."""

    def _learnt_labels(self, loss: Any) -> torch.Tensor:
        require_labels(loss.labels, self._group, self._name)
        if not isinstance(loss.labels, nn.Parameter):
            loss.labels = nn.Parameter(loss.labels.detach().to(self._group.device))
        return loss.labels.requires_grad_()

    def forward(self, views: torch.Tensor, turn: int = 0) -> dict[str, torch.Tensor]:
        """`loss`, and the named scalars of which it is the sum. `turn`: which teacher's, below `turns`."""
        result = self._losses[turn](views)
        terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not terms or not all(torch.is_tensor(term) and term.ndim == 0 for term in terms.values()):
            raise RedistillError(f"{self._name} must give a scalar tensor, or a dict of them. Take a mean.")
        total = reduce(torch.add, terms.values())
        if not total.requires_grad:
            raise RedistillError(f"{self._name} has no gradient with respect to the views")
        return {"loss": total} | {name: term for name, term in terms.items() if name != "loss"}
