"""Dataset distillation on stock PyTorch: squeeze, recover, relabel, train.

Names load on first use, so that `--help` and recipe errors do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from redistill.errors import RedistillError, Stopped

if TYPE_CHECKING:
    from redistill.api import run
    from redistill.data.registry import register_dataset
    from redistill.data.rows import load_rows
    from redistill.data.sampler import BatchRepetitionSampler
    from redistill.fetcher import FKDDataLoader
    from redistill.loading.replaying import ImageFolder_FKD_MIX, replay
    from redistill.models.registry import register_model

__version__ = "0.1.0"

__all__ = [
    "BatchRepetitionSampler",
    "FKDDataLoader",
    "ImageFolder_FKD_MIX",
    "RedistillError",
    "Stopped",
    "load_rows",
    "register_dataset",
    "register_model",
    "replay",
    "run",
]

_HOMES = {
    "BatchRepetitionSampler": "data.sampler",
    "FKDDataLoader": "fetcher",
    "ImageFolder_FKD_MIX": "loading.replaying",
    "load_rows": "data.rows",
    "register_dataset": "data.registry",
    "register_model": "models.registry",
    "replay": "loading.replaying",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'redistill' has no attribute {name!r}")
    return getattr(import_module(f"redistill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
