"""CIFAR-10, CIFAR-100 and Fashion-MNIST, through torchvision."""

import numpy as np
import torchvision

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources.source import ArraySource
from redistill.store.files import locked


def open_published(class_name: str, data: Data, split: str) -> ArraySource:
    # torchvision unpickles CIFAR's files only after they match its checksums.
    dataset_class = getattr(torchvision.datasets, class_name)
    try:
        if data.download:
            with locked(data.root, ".lock-download", wait_seconds=3600):  # Every rank comes here.
                dataset = dataset_class(data.root, train=split == "train", download=True)
        else:
            dataset = dataset_class(data.root, train=split == "train")
    except (OSError, RuntimeError) as error:
        raise RedistillError(
            f"cannot {'download' if data.download else 'find'} {data.name} in {data.root}: "
            f"{str(error).split('. ')[0]:.160}. "
            "Set data.root to the folder that torchvision keeps it in, data.download=true on a machine with a network, "
            "or data.train and data.val to image folders."
        ) from error
    return ArraySource(f"{data.name} ({split})", dataset.classes, np.asarray(dataset.data), np.asarray(dataset.targets))
