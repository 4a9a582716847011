"""Dataset distillation on stock PyTorch: squeeze, recover, relabel, train.

Names load on first use, so that `--help` and recipe errors do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from redistill.errors import RedistillError, Stopped

if TYPE_CHECKING:
    from redistill.api import run
    from redistill.batches.replay import replay
    from redistill.batches.rows import load_rows
    from redistill.batches.sampler import BatchRepetitionSampler
    from redistill.fetcher import FKDDataLoader
    from redistill.models.registry import register_model
    from redistill.sources.registry import register_dataset
    from redistill.upstream.dataset import ImageFolder_FKD_MIX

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
    "BatchRepetitionSampler": "batches.sampler",
    "FKDDataLoader": "fetcher",
    "ImageFolder_FKD_MIX": "upstream.dataset",
    "load_rows": "batches.rows",
    "register_dataset": "sources.registry",
    "register_model": "models.registry",
    "replay": "batches.replay",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'redistill' has no attribute {name!r}")
    return getattr(import_module(f"redistill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
