"""A faster first convolution and faster pools on a CPU, for a frozen network whose input needs a gradient.

With three input channels, the kernel for a convolution's input gradient leaves most of each vector idle. The same
numbers come from an ordinary convolution of the output gradient, with one output channel for each input channel and
each of the four *phases*, or places in a 2x2 block of pixels. An average pool's gradient is an enlargement, which is
twice as fast as the pool's own kernel. The compiler's max-pool is several times slower than torch's, so it is hidden.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor, stem: "_Stem") -> torch.Tensor:
        return F.conv2d(x, stem.weight, stem.bias, stem.stride, stem.padding)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[torch.Tensor, "_Stem"], output: torch.Tensor) -> None:
        context.size, context.stem = inputs[0].shape[2:], inputs[1]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        stem, (height, width), (gradient,) = context.stem, context.size, gradients
        phases, first = stem.phases.to(gradient.dtype), stem.padding
        if stem.stride == 2:
            blocks = F.conv2d(gradient, phases, None, 1, first)
        elif height % 2 or width % 2:
            blocks, first = F.conv2d(gradient, phases, None, 2, first + 1), 1
        else:
            blocks, first = F.conv2d(gradient, phases, None, 2, first), 0
        return F.pixel_shuffle(blocks, 2)[:, :, first : first + height, first : first + width], None


class _Stem(nn.Module):
    weight: torch.Tensor
    bias: torch.Tensor | None
    phases: torch.Tensor

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.stride, self.padding = convolution.stride[0], int(convolution.padding[0])
        self.register_buffer("weight", convolution.weight.detach())
        self.register_buffer("bias", None if convolution.bias is None else convolution.bias.detach())
        if self.stride == 2:
            phases = F.pixel_unshuffle(F.pad(self.weight, (0, 1, 0, 1)), 2)
        else:
            shifted = [F.pad(self.weight, (1 - x, x, 1 - y, y)) for y in (0, 1) for x in (0, 1)]
            phases = torch.stack(shifted, 2).flatten(1, 2)
        self.register_buffer("phases", phases.transpose(0, 1).flip(2, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _Convolution.apply(x, self)
        return output


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(x, 2)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        pass

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return F.interpolate(gradients[0].contiguous(memory_format=torch.channels_last) / 4, scale_factor=2)


class _AveragePool(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() or x.ndim != 4 or x.shape[2] % 2 or x.shape[3] % 2:
            return F.avg_pool2d(x, 2)
        output: torch.Tensor = _Average.apply(x)
        return output


@torch.library.custom_op("redistill::max_pool", mutates_args=())
def _pool(x: torch.Tensor, size: int, stride: int, padding: int, ceil: bool) -> tuple[torch.Tensor, torch.Tensor]:
    return _plain_pool(x, size, stride, padding, ceil)


def _plain_pool(x: torch.Tensor, size: int, stride: int, padding: int, ceil: bool) -> tuple[torch.Tensor, torch.Tensor]:
    return F.max_pool2d_with_indices(x, [size], [stride], [padding], [1], ceil)


@torch.library.custom_op("redistill::max_pool_gradient", mutates_args=())
def _pool_gradient(
    gradient: torch.Tensor, x: torch.Tensor, winners: torch.Tensor, size: int, stride: int, padding: int, ceil: bool
) -> torch.Tensor:
    return torch.ops.aten.max_pool2d_with_indices_backward(gradient, x, size, stride, padding, 1, ceil, winners)


def _keep_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.settings = inputs[1:]


_pool.register_fake(_plain_pool)
_pool_gradient.register_fake(lambda gradient, x, *others: torch.empty_like(x))
_pool.register_autograd(
    lambda ctx, gradient, _: (_pool_gradient(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None, None),
    setup_context=_keep_for_gradient,
)


class _MaxPool(nn.Module):
    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.settings: Any = pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pool = _pool if torch.compiler.is_compiling() else _plain_pool
        return pool(x, *self.settings)[0]


def _only_halves(pool: nn.AvgPool2d) -> bool:
    return (pool.kernel_size, pool.stride, pool.padding, pool.divisor_override, pool.ceil_mode) == (
        2,
        2,
        0,
        None,
        False,
    )


def use_cpu_layers(model: nn.Module) -> None:
    """Change `model`, which is frozen, in place."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Conv2d and module.in_channels <= 3 and module.padding_mode == "zeros":
            size = module.kernel_size[0]
            is_square = module.kernel_size == (size, size) and module.padding == (size // 2, size // 2)
            is_plain = module.stride in ((1, 1), (2, 2)) and (module.dilation, module.groups) == ((1, 1), 1)
            if is_square and size % 2 and is_plain:
                model.set_submodule(name, _Stem(module))
        elif type(module) is nn.MaxPool2d and module.dilation == 1 and not module.return_indices:
            if all(isinstance(setting, int) for setting in (module.kernel_size, module.stride, module.padding)):
                model.set_submodule(name, _MaxPool(module))
        elif type(module) is nn.AvgPool2d and _only_halves(module):
            model.set_submodule(name, _AveragePool())
