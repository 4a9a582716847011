"""Networks for small images."""

import torchvision
from torch import nn


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def convnet(num_classes: int, channels: int, image_size: int) -> nn.Module:
    """Four BatchNorm layers at 32 px, and one more for each doubling of the side."""
    widths = [16, 32, 64] + [128] * max(0, (image_size - 1).bit_length() - 5)
    layers: list[nn.Module] = []
    for inputs, outputs in zip([channels, *widths], widths, strict=False):
        layers += [nn.MaxPool2d(2, ceil_mode=True)] * bool(layers) + _block(inputs, outputs)
    layers += _block(widths[-1], widths[-1])
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(widths[-1] * 4, num_classes))


def conv3(num_classes: int, channels: int, image_size: int) -> nn.Module:
    """The three-block network of the dataset distillation papers."""
    layers = [layer for inputs in (channels, 128, 128) for layer in (*_block(inputs, 128), nn.AvgPool2d(2))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * (image_size // 8) ** 2, num_classes))


def resnet18_small(num_classes: int, channels: int) -> nn.Module:
    """ResNet-18 with a 3x3 stem and no max-pool."""
    model: nn.Module = torchvision.models.resnet18(num_classes=num_classes)
    model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model
