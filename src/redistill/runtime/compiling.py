"""torch.compile where it pays, and eager code where it does not or cannot run."""

import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from redistill.runtime.console import say

# Compiling takes a minute or two, so it needs a job of five to ten minutes. Recover gains most from it.
_WORTHWHILE_CPU_FLOPS = 1e14
_WORTHWHILE_CUDA_FLOPS = 4e16  # Half as many in recover.
_WORTHWHILE_CUDA_STEPS = 60_000  # Small networks wait on kernel launches, whatever their arithmetic.
_CUDA_FLOPS_THAT_HIDE_LAUNCHES = 2e12  # Of a step: about 5 ms of an H100, in which the host launches 500 kernels.
_SHARED_BATCH_STAGES = ("squeeze", "experts", "train")

# torch writes its own default into this variable at first use.
_USER_CHOSE_CACHE = "torchinductor_" not in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")


def repays(device: torch.device, precision: str, stage: str, flops: float, steps: int, ranks: int = 1) -> bool:
    """`flops` and `steps` are the whole job's. Nothing is timed, so every rank and every restart chooses alike."""
    if device.type == "cuda":
        # Every rank compiles for itself, and then does only its share of the work.
        steps_a_rank = steps if stage in _SHARED_BATCH_STAGES else steps / ranks
        enough_flops = _WORTHWHILE_CUDA_FLOPS / (2 if stage == "recover" else 1)
        return flops / ranks >= enough_flops or steps_a_rank >= _WORTHWHILE_CUDA_STEPS
    if precision == "fp32" and stage in _SHARED_BATCH_STAGES:
        return False  # Convolutions take most of such a step, and compiled BatchNorm is no faster than torch's own.
    return flops >= _WORTHWHILE_CPU_FLOPS  # Whatever the ranks: on a CPU, their number must not change a byte.


def waits_on_launches(device: torch.device, stage: str, flops: float, steps: int, ranks: int) -> bool:
    """Whether a compiled step should be a CUDA graph. A step that ranks share has their collective calls inside it."""
    is_shared = ranks > 1 and stage in _SHARED_BATCH_STAGES
    return device.type == "cuda" and not is_shared and flops < steps * _CUDA_FLOPS_THAT_HIDE_LAUNCHES


def choose_cache_folder() -> None:
    """Keep compiled code in the user's cache: torch's default is under /tmp, which clusters and reboots clear.

    Each rank gets its own folder, since the home may be on NFS, where ranks that write one file spoil it.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if os.access(home if home.exists() else home.parent, os.W_OK) and not _USER_CHOSE_CACHE:
        folder = home / "redistill" / "compiled" / f"rank-{os.environ.get('RANK', '0')}"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


@cache
def compiler_works(device: torch.device) -> bool:
    choose_cache_folder()
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        _fall_back(error)
        return False
    return True


def first_line(error: Exception) -> str:
    text = str(getattr(error, "inner_exception", error)).strip() or type(error).__name__
    return text.splitlines()[0][:160]


def _fall_back(error: Exception) -> None:
    say(f"torch.compile does not work here, so this runs uncompiled: {first_line(error)}")


def _backward_compiled_at_once() -> AbstractContextManager[Any]:
    """Otherwise it is compiled within the first `backward()`, when it is too late to fall back."""
    from torch._functorch import config

    if hasattr(config, "force_non_lazy_backward_lowering"):
        return config.patch(force_non_lazy_backward_lowering=True)
    return nullcontext()


class Compiled:
    """Calls `function` compiled when its first argument is a batch of one of `sizes`, and eagerly otherwise.

    A short last batch is not worth a second compilation. With `cuda_graphs`, PyTorch replays the call as one launch.
    """

    def __init__(
        self, function: Callable[..., Any], sizes: Collection[int], enabled: bool, cuda_graphs: bool = False
    ) -> None:
        self._eager = function
        self._sizes = sizes
        self._cuda_graphs = cuda_graphs
        mode = "reduce-overhead" if cuda_graphs else None
        self._compiled = torch.compile(function, dynamic=False, mode=mode) if enabled else None

    def __call__(self, batch: torch.Tensor, *others: Any, **named: Any) -> Any:
        if self._compiled is not None and len(batch) in self._sizes:
            try:
                with _backward_compiled_at_once():
                    result = self._compiled(batch, *others, **named)
                # A graph's next replay overwrites its outputs, which a caller may keep.
                return tree_map_only(torch.Tensor, torch.clone, result) if self._cuda_graphs else result
            except torch._dynamo.exc.TorchDynamoException as error:
                _fall_back(error)
                self._compiled = None
        return self._eager(batch, *others, **named)
