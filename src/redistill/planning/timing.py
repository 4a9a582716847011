"""The time and memory of a repeated step, from a few tries."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from redistill.runtime.context import Runtime
from redistill.runtime.ranks import Ranks

_CPU_FLOPS_A_STEP = 3e10  # About half a second. A CPU's time goes by rows, so it is timed on fewer.
_TIMED_STEPS = 5
_TIMED_SECONDS = 0.25


@dataclass(frozen=True)
class Trial:
    """One kind of step that a stage repeats. Its unit is an image, or in recover a class with its images."""

    begin: Callable[[Runtime, int], Callable[[], object]]
    """Builds the stage for so many units a step, and gives its step."""
    units: int
    """Of one step."""
    total_units: float
    flops_a_unit: float
    shared: bool = False
    """Whether ranks share each step, rather than take whole steps."""
    most_at_once: float = math.inf
    """The units of a step that are in the network at one time."""


def estimate(trial: Trial, runtime: Runtime) -> tuple[float, int]:
    """The seconds of all the steps, uncompiled, and the bytes of one step's tensors."""
    ranks = runtime.ranks.size
    units = math.ceil(trial.units / ranks) if trial.shared else trial.units
    runtime = replace(runtime, ranks=Ranks(), compile=False)
    seconds_a_unit, memory = (_on_gpu if runtime.device.type == "cuda" else _on_cpu)(trial, units, runtime)
    return seconds_a_unit * trial.total_units / ranks, memory


def _on_gpu(trial: Trial, units: int, runtime: Runtime) -> tuple[float, int]:
    before = torch.cuda.memory_allocated()
    step = trial.begin(runtime, units)
    step()  # cuDNN tries its algorithms out, with all the memory that it can get.
    torch.cuda.reset_peak_memory_stats()
    return _seconds(step, torch.cuda.synchronize) / units, torch.cuda.max_memory_allocated() - before


def _on_cpu(trial: Trial, units: int, runtime: Runtime) -> tuple[float, int]:
    """A step that is cut down has its memory measured at two sizes, since the weights' share does not grow."""

    def begun(count: int) -> tuple[Callable[[], object], int]:
        with TensorMeter() as meter:
            step = trial.begin(runtime, count)
            step()  # An optimiser makes its state.
            return step, meter.peak_of(step)

    some = min(units, max(2, int(_CPU_FLOPS_A_STEP / max(trial.flops_a_unit, 1))))
    step, memory = begun(some)
    if (more := min(units, trial.most_at_once) - some) > 0:
        few = 2 if some >= 4 else 1
        memory += int(more * (memory - begun(few)[1]) / (some - few))
    return _seconds(step, lambda: None) / some, memory


def _seconds(step: Callable[[], object], wait: Callable[[], None]) -> float:
    """The mean of a few steps."""
    wait()
    start = time.perf_counter()
    count = 0
    while count < _TIMED_STEPS and time.perf_counter() - start < _TIMED_SECONDS:
        step()
        wait()
        count += 1
    return (time.perf_counter() - start) / count


class TensorMeter(TorchDispatchMode):
    """Counts the bytes of the tensors made inside it, while they live. torch keeps such a count only for GPUs."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._bytes = 0
        self._peak = 0

    def peak_of(self, action: Callable[[], object]) -> int:
        self._peak = self._bytes
        action()
        return self._peak

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if torch.is_tensor(tensor) and not tensor.is_sparse:
                self._note(tensor.untyped_storage())
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes and storage.device.type != "meta":
            self._sizes[id(storage)] = storage.nbytes()
            self._bytes += storage.nbytes()
            self._peak = max(self._peak, self._bytes)
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key: int) -> None:
        self._bytes -= self._sizes.pop(key)
