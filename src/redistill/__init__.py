"""Dataset distillation on stock PyTorch: squeeze, recover, relabel, train.

Names load on first use, so that `--help` and recipe errors do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from redistill.errors import RedistillError, Stopped

if TYPE_CHECKING:
    from redistill.api import add, compare, evaluate, run
    from redistill.batches.planner import BatchRepetitionSampler
    from redistill.batches.replay import replay
    from redistill.batches.rows import load_rows
    from redistill.fetcher import FKDDataLoader
    from redistill.methods.group import Group
    from redistill.methods.registry import Distilled, register_algorithm, register_canvas, register_loss, register_start
    from redistill.models.registry import register_model
    from redistill.recipe.presets import register_method
    from redistill.sources.registry import register_dataset
    from redistill.tools.image_set import dataset
    from redistill.tools.student import load_student
    from redistill.training.augmentations import register_augmentation
    from redistill.training.losses import register_student_loss
    from redistill.upstream.dataset import ImageFolder_FKD_MIX

__version__ = "0.2.0"

__all__ = [
    "BatchRepetitionSampler",
    "Distilled",
    "FKDDataLoader",
    "Group",
    "ImageFolder_FKD_MIX",
    "RedistillError",
    "Stopped",
    "add",
    "compare",
    "dataset",
    "evaluate",
    "load_rows",
    "load_student",
    "register_algorithm",
    "register_augmentation",
    "register_canvas",
    "register_dataset",
    "register_loss",
    "register_method",
    "register_model",
    "register_start",
    "register_student_loss",
    "replay",
    "run",
]

_HOMES = {
    "BatchRepetitionSampler": "batches.planner",
    "Distilled": "methods.registry",
    "FKDDataLoader": "fetcher",
    "Group": "methods.group",
    "ImageFolder_FKD_MIX": "upstream.dataset",
    "add": "api",
    "compare": "api",
    "dataset": "tools.image_set",
    "evaluate": "api",
    "load_rows": "batches.rows",
    "load_student": "tools.student",
    "register_algorithm": "methods.registry",
    "register_augmentation": "training.augmentations",
    "register_canvas": "methods.registry",
    "register_dataset": "sources.registry",
    "register_loss": "methods.registry",
    "register_method": "recipe.presets",
    "register_model": "models.registry",
    "register_start": "methods.registry",
    "register_student_loss": "training.losses",
    "replay": "batches.replay",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'redistill' has no attribute {name!r}")
    return getattr(import_module(f"redistill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
