"""Dataset distillation on stock PyTorch: squeeze, recover, relabel, train.

Names load on first use, so that `--help` and recipe errors do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from redistill.errors import RedistillError as RedistillError
from redistill.errors import Stopped as Stopped

if TYPE_CHECKING:  # To a type checker, `as` marks a name as public.
    from redistill.api import add as add
    from redistill.api import compare as compare
    from redistill.api import evaluate as evaluate
    from redistill.api import run as run
    from redistill.batches.planner import BatchRepetitionSampler as BatchRepetitionSampler
    from redistill.batches.replay import replay as replay
    from redistill.batches.rows import load_rows as load_rows
    from redistill.fetcher import FKDDataLoader as FKDDataLoader
    from redistill.methods.group import Group as Group
    from redistill.methods.registry import Distilled as Distilled
    from redistill.methods.registry import register_algorithm as register_algorithm
    from redistill.methods.registry import register_canvas as register_canvas
    from redistill.methods.registry import register_loss as register_loss
    from redistill.methods.registry import register_start as register_start
    from redistill.models.registry import register_model as register_model
    from redistill.recipe.presets import register_method as register_method
    from redistill.sources.registry import register_dataset as register_dataset
    from redistill.tools.image_set import dataset as dataset
    from redistill.tools.student import load_student as load_student
    from redistill.training.augmentations import register_augmentation as register_augmentation
    from redistill.training.losses import register_student_loss as register_student_loss
    from redistill.upstream.dataset import ImageFolder_FKD_MIX as ImageFolder_FKD_MIX

__version__ = "0.3.0"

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
if not TYPE_CHECKING:
    __all__ = ["RedistillError", "Stopped", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'redistill' has no attribute {name!r}")
    return getattr(import_module(f"redistill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return ["RedistillError", "Stopped", *_HOMES, "__version__"]
