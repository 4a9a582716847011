"""How long a stage will take and how much memory it needs, from a few steps on noise. For `--dry-run`."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from redistill.batches.views import Batch
from redistill.fetcher import BatchKey
from redistill.labels.plan import Plan
from redistill.models.card import Preprocessing
from redistill.models.frozen import Labeller
from redistill.recipe.schema import Optimisation
from redistill.runtime.console import size_text
from redistill.runtime.context import Runtime
from redistill.runtime.failures import is_out_of_memory
from redistill.runtime.memory import TensorMeter, TooManyRows
from redistill.runtime.ranks import Ranks
from redistill.training.learner import Learner

Step = Callable[[torch.Tensor], object]
"""Takes float32 [rows, channels, side, side]."""

_CPU_FLOPS_A_STEP = 3e10  # About half a second. A CPU's time goes by rows, so it is timed on fewer.
_TIMED_STEPS = 5
_TIMED_SECONDS = 1.0


@dataclass(frozen=True)
class Trial:
    """One kind of step that a stage repeats."""

    begin: Callable[[Runtime], Step]
    preprocessing: Preprocessing
    rows: int
    """Of one step."""
    total_rows: int
    flops_a_row: float
    shared: bool = False
    """Whether ranks share each step, rather than take whole steps."""


def training(model: nn.Module, channels: int, settings: Optimisation) -> Callable[[Runtime], Step]:
    def begin(runtime: Runtime) -> Step:
        learner = Learner(copy.deepcopy(model), channels, settings, lambda logits, _: logits.logsumexp(1), 0, runtime)
        return lambda images: learner.step(_batch_of(images), 0, 0.0)

    return begin


def labelling(
    models: Sequence[nn.Module], preprocessing: Preprocessing, train_mode: bool = False
) -> Callable[[Runtime], Step]:
    return lambda runtime: Labeller(copy.deepcopy(models), preprocessing, runtime, train_mode=train_mode)


def _batch_of(images: torch.Tensor) -> Batch:
    rows = len(images)
    zeros = torch.zeros(rows, dtype=torch.int64, device=images.device)
    plan = Plan(np.zeros(rows, np.int64), np.zeros((rows, 4), np.int64), np.zeros(rows, bool))
    return Batch(images, images.new_zeros(rows, 0), zeros, zeros, zeros, 1.0, BatchKey(0, 0), plan, rows)


def estimate_text(trials: Sequence[Trial], runtime: Runtime) -> str:
    try:
        estimates = [estimate(trial, runtime) for trial in trials if trial.total_rows]
    except TooManyRows as error:
        return f"it will not fit: {error}"
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return "it will not fit: a step ran out of memory"
    if not estimates:
        return "no network runs, so it takes little time or memory"
    seconds = sum(seconds for seconds, _ in estimates)
    memory = max(memory for _, memory in estimates)
    where = runtime.device.type if runtime.ranks.size == 1 else f"each of {runtime.ranks.size} ranks"
    return f"time about {duration_text(seconds)}; memory about {size_text(memory)} on {where}"


def estimate(trial: Trial, runtime: Runtime) -> tuple[float, int]:
    """The seconds of all the steps, uncompiled, and the bytes of one step's tensors."""
    ranks = runtime.ranks.size
    rows = math.ceil(trial.rows / ranks) if trial.shared else trial.rows
    runtime = replace(runtime, ranks=Ranks(), compile=False)
    if runtime.device.type == "cuda":
        seconds_a_row, memory = _on_gpu(trial, rows, runtime)
    else:
        seconds_a_row, memory = _on_cpu(trial, rows, runtime)
    return seconds_a_row * trial.total_rows / ranks, memory


def _on_gpu(trial: Trial, rows: int, runtime: Runtime) -> tuple[float, int]:
    before = torch.cuda.memory_allocated()
    step = trial.begin(runtime)
    images = _noise(trial, rows, runtime)
    step(images)  # cuDNN tries its algorithms out, with all the memory that it can get.
    torch.cuda.reset_peak_memory_stats()
    seconds = _seconds(step, images, torch.cuda.synchronize)
    return seconds / rows, torch.cuda.max_memory_allocated() - before


def _on_cpu(trial: Trial, rows: int, runtime: Runtime) -> tuple[float, int]:
    """Memory is measured at two sizes, since the weights' share of it does not grow with the rows."""
    affordable = int(_CPU_FLOPS_A_STEP / max(trial.flops_a_row, 1))
    some = min(rows, max(2, affordable))
    few = 2 if some >= 4 else 1
    with TensorMeter() as meter:
        step = trial.begin(runtime)
        step(_noise(trial, few, runtime))  # An optimiser makes its state.
        with_few = meter.peak_of(lambda: step(_noise(trial, few, runtime)))
        with_some = meter.peak_of(lambda: step(_noise(trial, some, runtime)))
    a_row = (with_some - with_few) / max(1, some - few)
    images = _noise(trial, some, runtime)
    at_once = min(rows, step.chunk) if isinstance(step, Labeller) and not step.train_mode else rows
    memory = with_some + a_row * max(0, at_once - some) + images[0].nbytes * (rows - max(at_once, some))
    return _seconds(step, images, lambda: None) / some, int(memory)


def _noise(trial: Trial, rows: int, runtime: Runtime) -> torch.Tensor:
    side = trial.preprocessing.image_size
    return torch.randn(rows, side, side, trial.preprocessing.channels, device=runtime.device).permute(0, 3, 1, 2)


def _seconds(step: Step, images: torch.Tensor, wait: Callable[[], None]) -> float:
    """The mean of a few steps."""
    wait()
    start = time.perf_counter()
    count = 0
    while count < _TIMED_STEPS and time.perf_counter() - start < _TIMED_SECONDS:
        step(images)
        wait()
        count += 1
    return (time.perf_counter() - start) / count


def duration_text(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(1, round(seconds))} s"
