"""A frozen teacher that also reports the mean and variance of every BatchNorm's input."""

from typing import Any, NamedTuple

import torch
from torch import nn

from redistill.models.folding import Norm, find_norms
from redistill.models.registry import logits_of


class Moments(NamedTuple):
    """Float32 [channels] each, for the layers in the order in which they run. The variance is the biased one."""

    means: list[torch.Tensor]
    variances: list[torch.Tensor]


def _per_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _moments(x: torch.Tensor, expected_mean: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not torch.compiler.is_compiling() and (x.is_cpu or x.is_cuda):
        # BatchNorm's own kernel reads any layout in place. Float32 buffers make it accumulate and answer in float32.
        return torch.batch_norm_update_stats(x, expected_mean.clone(), expected_mean.clone(), 0.0)
    # Both sums compile into one pass. Centring on the expected mean keeps their difference from cancelling.
    centred = x.float() - _per_channel(expected_mean, x)
    others = [0, *range(2, x.ndim)]
    offset = centred.mean(others)
    return expected_mean + offset, centred.square().mean(others) - offset.square()


class _NormWithMoments(torch.autograd.Function):
    """The gradient of both moments is `a * x + b` per channel, so `x` is all that the backward pass needs."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, expected_mean: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        mean, variance = _moments(x, expected_mean)
        context.save_for_backward(x, scale, mean)
        return _affine(x, scale, shift), mean, variance

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        x, scale, mean = context.saved_tensors
        of_output, of_mean, of_variance = gradients
        count = x.numel() // x.shape[1]
        a = of_variance * (2 / count)
        through_moments = _affine(x, a, of_mean / count - a * mean)
        return through_moments.addcmul_(of_output, _per_channel(scale, x).to(x.dtype)), None, None, None


def _affine(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """`scale * x + shift` in float32 arithmetic, in one pass, keeping the type and layout of `x`."""
    if torch.compiler.is_compiling():
        return (x * _per_channel(scale, x) + _per_channel(shift, x)).to(x.dtype)
    return torch.batch_norm(x, scale, shift, torch.zeros_like(scale), torch.ones_like(scale), False, 0.0, 1e-30, False)


class _Tap(nn.Module):
    """Stands in for one BatchNorm."""

    scale: torch.Tensor
    shift: torch.Tensor
    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.after = norm.after
        self.original = norm.module if norm.after is None else None
        buffers = {"running_mean": norm.module.running_mean, "running_var": norm.module.running_var}
        for name, values in {"scale": norm.scale, "shift": norm.shift, **buffers}.items():
            self.register_buffer(name, values.float())
        self.seen: tuple[torch.Tensor, torch.Tensor] | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normalised, mean, variance = _NormWithMoments.apply(x, self.scale, self.shift, self.running_mean)
        self.seen = mean, variance
        output: torch.Tensor = self.original(x) if self.after is None else self.after(normalised)  # type: ignore[misc]
        return output

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.seen is not None
        seen, self.seen = self.seen, None
        return seen


class Observed(nn.Module):
    """Takes over a frozen `model`, and returns float32 logits with the moments."""

    def __init__(self, model: nn.Module, example: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self.taps = []
        for norm in find_norms(model, example):
            self.taps.append(_Tap(norm))
            model.set_submodule(norm.name, self.taps[-1])

    def running(self) -> Moments:
        return Moments([tap.running_mean for tap in self.taps], [tap.running_var for tap in self.taps])

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, Moments]:
        logits = logits_of(self.model(images)).float()
        seen = [tap.take() for tap in self.taps]
        return logits, Moments([mean for mean, _ in seen], [variance for _, variance in seen])
