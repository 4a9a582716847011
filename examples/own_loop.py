"""A plain PyTorch loop on a distilled set:  python examples/own_loop.py RUN VAL_FOLDER [EPOCHS]"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import redistill

torch.manual_seed(0)
to_tensor = [transforms.Lambda(lambda image: image.convert("RGB")), transforms.ToTensor()]
augment = [transforms.RandomResizedCrop(48, (0.5, 1)), transforms.RandomHorizontalFlip()]
train = redistill.dataset(sys.argv[1], transform=transforms.Compose(augment + to_tensor))
val = datasets.ImageFolder(
    sys.argv[2], transforms.Compose([transforms.Resize(48), transforms.CenterCrop(48), *to_tensor])
)
val.target_transform = lambda target: train.classes.index(val.classes[target])  # The set has its own order.
epochs = int(sys.argv[3]) if len(sys.argv) > 3 else 150

blocks = [
    (nn.LazyConv2d(width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2))
    for width in (16, 32, 64, 128)
]
model = nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(128 * 3 * 3, len(train.classes)))
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
for epoch in range(epochs):
    optimizer.param_groups[0]["lr"] = 0.003 * (1 - epoch / epochs)
    for images, targets in DataLoader(train, 25, shuffle=True):
        nn.functional.cross_entropy(model(images), targets, label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()

right = sum((model.eval()(images).argmax(1) == targets).sum() for images, targets in DataLoader(val, 100))
print(f"top-1 {100 * right / len(val):.1f} % on {len(val)} images")
