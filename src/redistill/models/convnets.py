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
        if layers:  # A max-pool and a ReLU commute, and this order leaves the ReLU a quarter of the work.
            layers.insert(-1, nn.MaxPool2d(2, ceil_mode=True))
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
    padded_size = image_size + 2 * _mnist_padding(channels, image_size)
    if padded_size < 2**depth:
        raise RedistillError(
            f"conv{depth}_in needs {2**depth} px or more. Choose a smaller depth, or raise data.image_size."
        )
    layers: list[nn.Module] = []
    for block in range(depth):
        inputs = channels if block == 0 else 128
        padding = 1 + (0 if block else _mnist_padding(channels, image_size))
        layers += [nn.Conv2d(inputs, 128, 3, padding=padding), InstanceNorm(128, 128), nn.ReLU(), nn.AvgPool2d(2)]
    return _classifier(layers, 128 * (padded_size // 2**depth) ** 2, num_classes)


def alexnet_dc(num_classes: int, channels: int, image_size: int) -> nn.Module:
    """The small AlexNet of the DC paper's tables of other architectures."""
    layers: list[nn.Module] = []
    for width, kernel, pools in ((128, 5, True), (192, 5, True), (256, 3, False), (192, 3, False), (192, 3, True)):
        padding = kernel // 2 + (0 if layers else _mnist_padding(channels, image_size))
        layers += [nn.Conv2d(channels, width, kernel, padding=padding), nn.ReLU(), *[nn.MaxPool2d(2)] * pools]
        channels, image_size = width, (image_size + 2 * padding - kernel + 1) >> pools
    return _classifier(layers, channels * image_size**2, num_classes, "fc")


def vgg11_dc(num_classes: int, channels: int, image_size: int) -> nn.Module:
    """Their VGG-11, with instance norm."""
    layers: list[nn.Module] = []
    for number, width in enumerate((64, 128, 256, 256, 512, 512, 512, 512)):
        padding, pools = 1 + (0 if layers else _mnist_padding(channels, image_size)), number in (0, 1, 3, 5, 7)
        layers += [nn.Conv2d(channels, width, 3, padding=padding), InstanceNorm(width, width), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * pools
        channels, image_size = width, (image_size + 2 * padding - 2) >> pools
    return _classifier(layers, channels * image_size**2, num_classes)


def _mnist_padding(channels: int, image_size: int) -> int:
    """Those papers pad grey images of 28 px to 32 in the first layer."""
    return 2 if (channels, image_size) == (1, 28) else 0


def _classifier(layers: list[nn.Module], features: int, num_classes: int, name: str = "classifier") -> nn.Module:
    parts = {"features": nn.Sequential(*layers), "flatten": nn.Flatten(), name: nn.Linear(features, num_classes)}
    return nn.Sequential(OrderedDict(parts))


def resnet_small(num_classes: int, channels: int, depth: int) -> nn.Module:
    """torchvision's ResNet with a 3x3 stem and no max-pool."""
    import torchvision  # It takes over a second.

    model: nn.Module = torchvision.models.get_model(f"resnet{depth}", num_classes=num_classes)
    model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model
