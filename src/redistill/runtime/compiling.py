"""torch.compile where it pays, and eager code where it does not or cannot run."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from redistill.runtime.console import say

# Compiling takes a minute or two. These are jobs of about ten minutes and more.
_WORTHWHILE_FLOPS = {"cpu": 1e14, "cuda": 2e16}
_WORTHWHILE_CUDA_STEPS = 30_000  # Small networks wait on kernel launches, whatever their arithmetic.


def repays(device: torch.device, precision: str, stage: str, flops: float, steps: int) -> bool:
    """A function of the job alone, so that every rank and every restart chooses alike."""
    if device.type == "cpu" and precision == "fp32" and stage in ("squeeze", "train"):
        return False  # Convolutions take most of such a step, and compiled BatchNorm is no faster than torch's own.
    return flops >= _WORTHWHILE_FLOPS[device.type] or (device.type == "cuda" and steps >= _WORTHWHILE_CUDA_STEPS)


@cache
def compiler_works(device: torch.device) -> bool:
    # torch's default is under /tmp, which clusters and reboots clear.
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if os.access(home if home.exists() else home.parent, os.W_OK) and not _USER_CHOSE_CACHE:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(home / "redistill" / "compiled")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        _fall_back(error)
        return False
    return True


# torch writes its own default into this variable at first use.
_USER_CHOSE_CACHE = "torchinductor_" not in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")


def _fall_back(error: Exception) -> None:
    reason = (str(getattr(error, "inner_exception", error)).strip() or type(error).__name__).splitlines()[0]
    say(f"torch.compile does not work here, so this runs uncompiled: {reason:.160}")


class Compiled:
    """Calls `function` compiled when its first argument has one of the usual shapes, and eagerly otherwise.

    A short last batch is not worth a second compilation.
    """

    def __init__(self, function: Callable[..., Any], rows: int, enabled: bool) -> None:
        self._eager = function
        self._rows = rows
        self._compiled = torch.compile(function, dynamic=False) if enabled else None

    def __call__(self, batch: torch.Tensor, *others: Any) -> Any:
        if self._compiled is not None and len(batch) == self._rows:
            try:
                return self._compiled(batch, *others)
            except torch._dynamo.exc.TorchDynamoException as error:
                _fall_back(error)
                self._compiled = None
        return self._eager(batch, *others)
