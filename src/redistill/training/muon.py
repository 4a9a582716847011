"""Muon (Jordan et al., 2024): momentum, orthogonalised so that rare directions learn as fast as common ones.

torch's own takes neither convolutions nor biases, and computes in bf16, which most CPUs only emulate.
"""

from typing import Any

import torch

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ADAMW_RMS = 0.2  # The size of AdamW's usual update, so that one learning rate serves both.


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors, with the singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (torch.linalg.matrix_norm(matrix) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Muon for the first group of parameters, each as a matrix with a row for each output. AdamW for the others."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float, fused: bool) -> None:
        # Fused by group. Were the whole optimiser fused, the loss scaler would leave unscaling and skipping to `step`.
        super().__init__([group | {"fused": fused} for group in groups], lr)
        self.param_groups[0]["momentum"] = momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not (state := self.state[weight]):  # AdamW refuses to load a state with no step.
                state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
            state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            update = orthogonalised(weight.grad.lerp(state["momentum"], group["momentum"]).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5)
            weight.grad = None
        super().step()
