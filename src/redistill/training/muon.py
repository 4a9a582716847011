"""Muon (Jordan et al., 2024): momentum, orthogonalised so that rare directions learn as fast as common ones.

torch's own takes neither convolutions nor biases, launches 20 operators for each weight, and always orthogonalises in
bf16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

UNPADDED_DEVICES = ("cpu",)
"""Elsewhere a launch costs more than the arithmetic on a small matrix, so small ones are padded to one shape."""

_MOST_PADDED_ROWS, _MOST_PADDED_COLUMNS = 128, 2048
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ADAMW_RMS = 0.2  # The size of AdamW's usual update, so that one learning rate serves both.


class Muon(torch.optim.AdamW):
    """Muon for the first group of parameters, each as a matrix with a row for each output. AdamW for the others."""

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, momentum: float, fused: bool, dtype: torch.dtype
    ) -> None:
        """`dtype`: in which to orthogonalise."""
        # Fused by group. Were the whole optimiser fused, the loss scaler would leave unscaling and skipping to `step`.
        super().__init__([group | {"fused": fused} for group in groups], lr)
        self.param_groups[0]["momentum"] = momentum
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        alike = defaultdict(list)
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not self.state[weight]:  # AdamW refuses to load a state with no step.
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
            shape = len(weight), weight.numel() // len(weight)
            is_small = shape[0] <= _MOST_PADDED_ROWS and shape[1] <= _MOST_PADDED_COLUMNS
            alike["padded" if is_small and weight.device.type not in UNPADDED_DEVICES else shape].append(weight)
        for weights in alike.values():
            self._update(weights, group["lr"], group["momentum"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Any], lr: float, momentum: float, weight_decay: float) -> None:
        gradients, means = [one.grad for one in weights], [self.state[one]["momentum"] for one in weights]
        torch._foreach_lerp_(means, gradients, 1 - momentum)
        # Columns in the order in which a channels-last weight has them, so that nothing is copied.
        ahead = [one.movedim(1, -1) for one in torch._foreach_lerp(gradients, means, momentum)]
        steps = steps_for([one.flatten(1) for one in ahead], self.dtype)
        updates = [step.view_as(like).movedim(-1, 1) for step, like in zip(steps, ahead, strict=True)]
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates, alpha=-lr)
        for weight in weights:
            weight.grad = None


def steps_for(matrices: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each matrix's values, orthogonalised and at the size of AdamW's step. All are computed as one stack."""
    shapes, device = tuple(matrix.shape for matrix in matrices), matrices[0].device
    if len(set(shapes)) == 1:
        return (orthogonalised(torch.stack(matrices), dtype) * _scales(shapes, device)).contiguous().unbind()
    shape, places = _padding(shapes, device)  # The zeros around a smaller matrix stay zeros, and change nothing.
    values = torch.cat([matrix.flatten() for matrix in matrices])
    stack = values.new_zeros(shape.numel()).index_copy_(0, places, values).view(shape)
    steps = (orthogonalised(stack, dtype) * _scales(shapes, device)).take(places)
    return steps.split([matrix.numel() for matrix in matrices])


@cache
def _scales(shapes: Sequence[torch.Size], device: torch.device) -> torch.Tensor:
    """float32 [matrices, 1, 1]."""
    return torch.tensor([[[_ADAMW_RMS * max(shape) ** 0.5]] for shape in shapes], device=device)


@lru_cache(maxsize=8)
def _padding(shapes: Sequence[torch.Size], device: torch.device) -> tuple[torch.Size, torch.Tensor]:
    """The shape of a stack that holds these matrices, and the place in it of each of their values."""
    shape = torch.Size([len(shapes), *map(max, *shapes)])
    numbers = torch.arange(shape.numel(), device=device).view(shape)
    return shape, torch.cat([numbers[at, :rows, :columns].flatten() for at, (rows, columns) in enumerate(shapes)])


def orthogonalised(stack: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each of [matrices, rows, columns], with its own singular vectors, and its singular values brought near 1."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalised(stack.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ
    x = (stack / (torch.linalg.matrix_norm(stack, keepdim=True) + 1e-12)).to(dtype)
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
