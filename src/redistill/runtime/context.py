"""The `Runtime` that a stage runs in: its device, precision and ranks, and randomness keyed by position."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.recipe.schema import RuntimeSettings
from redistill.runtime import compiling, hardware
from redistill.runtime.ranks import Ranks, join
from redistill.runtime.signals import Watch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Runtime:
    settings: RuntimeSettings
    device: torch.device
    ranks: Ranks
    watch: Watch
    precision: str = "fp32"
    compile: bool = False
    cuda_graphs: bool = False

    @classmethod
    def start(cls, settings: RuntimeSettings) -> "Runtime":
        device = hardware.choose_device(settings.device)
        precision = _choose_precision(settings.precision, device)
        if device.type == "cuda":
            compiling.choose_cache_folder()  # For the render kernel.
        return cls(settings, device, join(device), Watch(settings.checkpoint_seconds), precision)

    def for_job(self, stage: str, flops: float, steps: int, earlier: dict[str, Any]) -> "Runtime":
        """Settle each `auto` for one stage. A stage that resumes on the same hardware keeps its `earlier` choices."""
        self.watch.begin_stage()
        precision = self.precision
        wanted = self.settings.compile
        if earlier.get("hardware") == hardware.describe(self.device):
            if self.settings.precision == "auto" and earlier.get("precision") in _DTYPES:
                precision = earlier["precision"]
            if wanted == "auto":
                wanted = bool(earlier.get("compile"))
        if wanted == "auto":
            wanted = compiling.repays(self.device, precision, stage, flops, steps, self.ranks.size)
        if wanted:
            torch.compiler.reset()  # Or, after a few students in one process, torch would stop compiling new ones.
        compiles = bool(wanted) and compiling.compiler_works(self.device)
        graphs = compiles and compiling.waits_on_launches(self.device, stage, flops, steps, self.ranks.size)
        return replace(self, precision=precision, compile=compiles, cuda_graphs=graphs)

    def compiled(self, function: Callable[..., Any], *sizes: int) -> compiling.Compiled:
        return compiling.Compiled(function, sizes, self.compile, self.cuda_graphs)

    def choices(self) -> dict[str, Any]:
        return {"hardware": hardware.describe(self.device), "precision": self.precision, "compile": self.compile}

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Set the process up for speed, and leave it, its random state included, as it was found."""
        threads = torch.get_num_threads()
        benchmark = torch.backends.cudnn.benchmark
        cuda = self.device.type == "cuda"
        wanted = self.settings.threads
        torch.set_num_threads(min(threads, hardware.cores()) if wanted == "auto" else wanted)
        torch.backends.cudnn.benchmark = True
        hardware.keep_freed_memory(not cuda)
        try:
            with torch.random.fork_rng(devices=[self.device] if cuda else []), torch.enable_grad():
                yield
        finally:
            hardware.keep_freed_memory(False)
            torch.backends.cudnn.benchmark = benchmark
            torch.set_num_threads(threads)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def has_fused_optimizers(self) -> bool:
        return self.device.type in ("cpu", "cuda")

    def without_fp16(self) -> "Runtime":
        """For code with no loss scaler."""
        return replace(self, precision="fp32") if self.precision == "fp16" else self

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler("cuda" if self.device.type == "cuda" else "cpu", enabled=self.precision == "fp16")

    def workers(self, all_cached: bool) -> int:
        """On a GPU this is the most that can help. `stream` times the first batches, and may start fewer."""
        if self.settings.workers != "auto":
            return self.settings.workers
        if self.device.type == "cpu":  # A worker would only take a core from the network.
            return 0 if all_cached else min(4, hardware.cores() // 2)
        return min(_MOST_WORKERS, hardware.cores() - 1)

    def seed_torch(self, *key: int) -> None:
        """Key dropout and initial weights by position, so that a checkpoint needs no random state."""
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    lower = None if dtype == torch.float32 else dtype
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", lower, enabled=lower is not None)


def _choose_precision(wanted: str, device: torch.device) -> str:
    if wanted == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise RedistillError(f"{hardware.describe(device)} has no bf16. Set runtime.precision=auto.")
    if wanted != "auto":
        return wanted
    if hardware.has_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting: from pageable memory, a copy to a GPU would wait for all the work queued there."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def random_state(*key: int | str) -> np.random.RandomState:
    """A stream keyed by position, so that no result depends on workers, ranks or what ran before.

    NumPy never changes `RandomState`'s streams, as it may change `Generator`'s.
    """
    numbers = [zlib.crc32(part.encode()) if isinstance(part, str) else int(part) for part in key]
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence([len(numbers), *numbers])))
