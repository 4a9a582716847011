"""The built-in networks, for small images."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from redistill.errors import RedistillError
from redistill.models.info import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, State


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def convnet_widths(image_size: int) -> list[int]:
    """The channels at each resolution: three up to 32 px, and one more for each doubling of the image size."""
    return [16, 32, 64] + [128] * max(0, (image_size - 1).bit_length() - 5)


def convnet(num_classes: int, channels: int, image_size: int) -> nn.Module:
    """A convolution with BatchNorm at each resolution, and a second at the last."""
    widths = convnet_widths(image_size)
    layers: list[nn.Module] = []
    for inputs, outputs in zip([channels, *widths], widths, strict=False):
        if layers:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += _block(inputs, outputs)
    layers += _block(widths[-1], widths[-1])
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(widths[-1] * 4, num_classes))


def batch_norm_convnet(num_classes: int, channels: int, image_size: int, depth: int) -> nn.Module:
    """The ConvNet of RDED's paper, without the convolutions' biases, which BatchNorm cancels."""
    widths = [channels] + [128] * (depth - 1)
    layers = [layer for inputs in widths for layer in (*_block(inputs, 128), nn.AvgPool2d(2))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * (image_size >> depth) ** 2, num_classes))


def rded_depth(state: State) -> int:
    """The number of blocks, if `state` is one of RDED's released ConvNets, and else 0."""
    depth = sum(key.startswith("layers.norm.") and key.endswith(".running_mean") for key in state)
    needed = ["classifier.weight", *(f"layers.conv.{block}.bias" for block in range(depth))]
    return depth if all(key in state for key in needed) else 0


def from_rded(state: State) -> State:
    """The same function as a `batch_norm_convnet`: each bias moves into the running mean that follows it."""
    state, depth = dict(state), rded_depth(state)
    names = {"classifier": 4 * depth + 1}
    for block in range(depth):
        mean = f"layers.norm.{block}.running_mean"
        state[mean] = state[mean] - state.pop(f"layers.conv.{block}.bias")
        names |= {f"layers.conv.{block}": 4 * block, f"layers.norm.{block}": 4 * block + 1}
    parts = {key: key.rpartition(".") for key in state}
    return {f"{names.get(layer, layer)}.{role}": state[key] for key, (layer, _, role) in parts.items()}


def rded_preprocessing(state: State) -> Preprocessing:
    """RDED normalises every data set as ImageNet. The classifier's width gives the size; 224 px pools as 192 does."""
    image_size = math.isqrt(state["classifier.weight"].shape[-1] // 128) << rded_depth(state)
    return Preprocessing(image_size=224 if image_size == 192 else image_size, mean=IMAGENET_MEAN, std=IMAGENET_STD)


class InstanceNorm(nn.GroupNorm):
    """With a group for each channel. On a CPU, BatchNorm of each image alone is the same, and several times as fast."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        images = input.split(1)
        return torch.cat([F.batch_norm(one, None, None, self.weight, self.bias, True, eps=self.eps) for one in images])


def instance_norm_convnet(num_classes: int, channels: int, image_size: int, depth: int) -> nn.Module:
    """The ConvNet of the DC, DM and MTT papers, with their names for its tensors."""
    is_mnist = channels == 1 and image_size == 28  # Those papers pad such images to 32 px in the first layer.
    padded_size = 32 if is_mnist else image_size
    if padded_size < 2**depth:
        raise RedistillError(
            f"conv{depth}_in needs {2**depth} px or more. Choose a smaller depth, or raise data.image_size."
        )
    layers: list[nn.Module] = []
    for block in range(depth):
        inputs = channels if block == 0 else 128
        padding = 3 if block == 0 and is_mnist else 1
        layers += [nn.Conv2d(inputs, 128, 3, padding=padding), InstanceNorm(128, 128), nn.ReLU(), nn.AvgPool2d(2)]
    classifier = nn.Linear(128 * (padded_size // 2**depth) ** 2, num_classes)
    return nn.Sequential(OrderedDict(features=nn.Sequential(*layers), flatten=nn.Flatten(), classifier=classifier))


def resnet_small(num_classes: int, channels: int, depth: int) -> nn.Module:
    """torchvision's ResNet with a 3x3 stem and no max-pool."""
    import torchvision  # It takes over a second.

    model: nn.Module = torchvision.models.get_model(f"resnet{depth}", num_classes=num_classes)
    model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model
