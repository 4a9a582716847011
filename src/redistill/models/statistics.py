"""A frozen teacher that also reports the mean and variance of every BatchNorm's input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from redistill.models.folding import Norm, find_norms
from redistill.models.registry import logits_of

# Compiled by torch 2.11, this file's autograd functions give wrong gradients. 2.14 is the first that we saw right.
_COMPILES_OUR_GRADIENTS = torch.__version__ >= "2.14"


class Moments(NamedTuple):
    """The mean and biased variance of each BatchNorm's input, in the order in which the layers run.

    Each is float32 [channels], or [groups, channels] for a pass that several groups share.
    """

    means: list[torch.Tensor]
    variances: list[torch.Tensor]

    @staticmethod
    def stacked(of_groups: Sequence["Moments"]) -> "Moments":
        means = zip(*(moments.means for moments in of_groups), strict=True)
        variances = zip(*(moments.variances for moments in of_groups), strict=True)
        return Moments([torch.stack(layer) for layer in means], [torch.stack(layer) for layer in variances])


class _Constants(NamedTuple):
    """Float32 [channels] each. A step makes none of these anew, since on a GPU each would cost a launch."""

    scale: torch.Tensor
    shift: torch.Tensor
    expected_mean: torch.Tensor
    zeros: torch.Tensor
    ones: torch.Tensor
    unused_mean: torch.Tensor
    unused_variance: torch.Tensor


def _per_channel(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


@torch.library.custom_op("redistill::moments", mutates_args=())
def _uncompiled_moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """On a CPU, BatchNorm's own kernel beats the compiler's, which walks the tensor once for every 32 channels."""
    return torch.batch_norm_update_stats(x, torch.zeros(x.shape[1]), torch.zeros(x.shape[1]), 0.0)


_uncompiled_moments.register_fake(lambda x: tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2)))


def _moments(x: torch.Tensor, constants: _Constants) -> tuple[torch.Tensor, torch.Tensor]:
    if not torch.compiler.is_compiling() and (x.is_cpu or x.is_cuda):
        # BatchNorm's own kernel reads any layout in place. Float32 buffers make it accumulate and answer in float32.
        return torch.batch_norm_update_stats(x, constants.unused_mean, constants.unused_variance, 0.0)
    if x.is_cpu and _COMPILES_OUR_GRADIENTS:
        return _uncompiled_moments(x)
    # Both sums compile into one pass. Centring on the expected mean keeps their difference from cancelling.
    centred = x.float() - _per_channel(constants.expected_mean, x)
    others = [0, *range(2, x.ndim)]
    offset = centred.mean(others)
    return constants.expected_mean + offset, centred.square().mean(others) - offset.square()


def _affine(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, constants: _Constants) -> torch.Tensor:
    """`scale * x + shift` in float32 arithmetic, in one pass, keeping the type and layout of `x`."""
    if torch.compiler.is_compiling():
        return (x * _per_channel(scale, x) + _per_channel(shift, x)).to(x.dtype)
    return torch.batch_norm(x, scale, shift, constants.zeros, constants.ones, False, 0.0, 1e-30, False)


def _group_moments(x: torch.Tensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[groups, channels] each, for equal runs of images. Both reductions read half precision, and sum in float32."""
    runs = x.unflatten(0, (groups, -1))
    others = [1, *range(3, runs.ndim)]
    mean = runs.mean(others, dtype=torch.float32)
    length = torch.linalg.vector_norm(runs, dim=others, dtype=torch.float32)
    return mean, (length.square() / (x.numel() // mean.numel())).addcmul(mean, mean, value=-1)


def _plain_norm_with_moments(x: torch.Tensor, groups: int, constants: _Constants) -> tuple[torch.Tensor, ...]:
    """What `_NormWithMoments` computes, left to autograd."""
    mean, variance = _moments(x, constants) if groups == 1 else _group_moments(x, groups)
    return _affine(x, constants.scale, constants.shift, constants), mean, variance


class _NormWithMoments(torch.autograd.Function):
    """The gradient of both moments is `a * x + b` per channel, so `x` is all that the backward pass needs."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, groups: int, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        normalised, mean, variance = _plain_norm_with_moments(x, groups, _Constants(*values))
        context.save_for_backward(x, mean, *values)
        return normalised, mean, variance

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, mean, *values = context.saved_tensors
        constants = _Constants(*values)
        of_output, of_mean, of_variance = gradients
        count = x.numel() // mean.numel()
        a = of_variance * (2 / count)
        if mean.ndim == 1:
            of_x = _affine(x, a, of_mean / count - a * mean, constants)
        else:
            runs, shape = x.unflatten(0, (len(mean), -1)), (len(mean), 1, -1, *[1] * (x.ndim - 2))
            b = (of_mean / count).addcmul(a, mean, value=-1)
            out = None if torch.compiler.is_compiling() else torch.empty_like(runs)  # It saves a float32 copy.
            of_x = torch.addcmul(b.view(shape), runs, a.view(shape), out=out).to(x.dtype).flatten(0, 1)
        return of_x.addcmul_(of_output, _per_channel(constants.scale, x).to(x.dtype)), None, *[None] * len(values)


class _Tap(nn.Module):
    """Stands in for one BatchNorm."""

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.after = norm.after
        self.original = norm.module if norm.after is None else None
        mean = norm.module.running_mean
        zeros = torch.zeros_like(mean)
        constants = _Constants(norm.scale, norm.shift, mean.clone(), zeros, zeros + 1, zeros.clone(), zeros.clone())
        buffers = {"running_mean": mean, "running_var": norm.module.running_var, **constants._asdict()}
        for name, values in buffers.items():
            self.register_buffer(name, values.float())
        self.groups = 1
        self.seen: tuple[torch.Tensor, torch.Tensor] | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        constants = [getattr(self, name) for name in _Constants._fields]
        if torch.compiler.is_compiling() and not _COMPILES_OUR_GRADIENTS:
            normalised, mean, variance = _plain_norm_with_moments(x, self.groups, _Constants(*constants))
        else:
            normalised, mean, variance = _NormWithMoments.apply(x, self.groups, *constants)
        self.seen = mean, variance
        output: torch.Tensor = self.original(x) if self.after is None else self.after(normalised)  # type: ignore[misc]
        return output

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.seen is not None
        seen = self.seen
        self.seen = None
        return seen


class Observed(nn.Module):
    """Modifies a frozen `model` in place, and returns float32 logits with the moments."""

    def __init__(self, model: nn.Module, example: torch.Tensor) -> None:
        super().__init__()
        self.model = model
        self.taps = []
        for norm in find_norms(model, example):
            self.taps.append(_Tap(norm))
            model.set_submodule(norm.name, self.taps[-1])

    def running(self) -> Moments:
        return Moments([tap.running_mean for tap in self.taps], [tap.running_var for tap in self.taps])

    def forward(self, images: torch.Tensor, groups: int = 1) -> tuple[torch.Tensor, Moments]:
        """With several `groups`, the images are that many equal runs of images."""
        for tap in self.taps:
            tap.groups = groups
        logits = logits_of(self.model(images)).float()
        seen = [tap.take() for tap in self.taps]
        return logits, Moments([mean for mean, _ in seen], [variance for _, variance in seen])
