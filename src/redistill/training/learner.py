"""A network being trained: one optimiser step for each batch, however many ranks and passes share it."""

import copy
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from redistill.batches.planner import share_of
from redistill.batches.views import Batch
from redistill.models.frozen import place, use_batch_statistics
from redistill.models.registry import logits_of
from redistill.recipe.schema import Optimisation
from redistill.runtime.console import say
from redistill.runtime.context import Runtime
from redistill.training.optimiser import make_optimizer
from redistill.training.validation import Scores, Validation

_LEAST_FOR_BATCHNORM = 16  # Images at a time. With fewer, its statistics are noisy enough to cost accuracy.

Scalars = Mapping[str, torch.Tensor | float]
"""What a step gives for the logs."""
State = Mapping[str, Any]
"""All that a stage needs to resume: modules, optimisers and the like, each with a `state_dict`."""
Batches = Callable[[range], Generator[Batch, None, None]]
"""Gives this rank's share of the batches of the given steps."""


def floats_of(module: nn.Module) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]


def forward(model: nn.Module, images: torch.Tensor, channels: int, runtime: Runtime) -> torch.Tensor:
    """Float32 logits. Grey images are repeated for a model of three channels."""
    with runtime.autocast():
        return logits_of(model(images.expand(-1, channels, -1, -1))).float()


def has_batchnorm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def _ranks_fed(batch_size: int, settings: Optimisation) -> int:
    """The most ranks that each get enough images for BatchNorm."""
    return max(1, batch_size // settings.accumulation // _LEAST_FOR_BATCHNORM)


def _syncs_batchnorm(batch_size: int, settings: Optimisation, runtime: Runtime) -> bool:
    if runtime.device.type != "cuda" or runtime.ranks.size == 1:  # torch can do it only on GPUs.
        return False
    if settings.sync_batchnorm == "auto":
        return runtime.ranks.size > _ranks_fed(batch_size, settings)
    return settings.sync_batchnorm


@contextmanager
def ranks_for_batchnorm(batch_size: int, settings: Optimisation, runtime: Runtime) -> Iterator[Runtime | None]:
    """The runtime of as many ranks as can share a batch without spoiling BatchNorm, or None on the others."""
    ranks = runtime.ranks
    count = batch_size if _syncs_batchnorm(batch_size, settings, runtime) else _ranks_fed(batch_size, settings)
    if count < ranks.size:
        say(f"batches of {batch_size} keep only {count} of the {ranks.size} ranks busy, for BatchNorm's sake")
    chosen = ranks.first_few(count)
    with ranks.apart():
        yield None if chosen is None else replace(runtime, ranks=chosen)


class _Network(nn.Module):
    """What DistributedDataParallel wraps, so that the model's own state dict keeps its plain keys."""

    def __init__(self, model: nn.Module, channels: int, batch_size: int, runtime: Runtime) -> None:
        super().__init__()
        self.model = model
        self._call = runtime.compiled(lambda images: forward(model, images, channels, runtime), batch_size)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._call(images)


class Learner:
    """Call it with normalised images, for float32 logits."""

    def __init__(
        self, model: nn.Module, channels: int, settings: Optimisation, batch_size: int, runtime: Runtime
    ) -> None:
        """`channels`: those that the model takes. `batch_size`: over all ranks."""
        self._channels = channels
        self._settings = settings
        self.runtime = runtime
        ranks = runtime.ranks
        # Copied first: SyncBatchNorm holds a process group, which cannot be copied.
        self._average = place(copy.deepcopy(model), runtime.device).requires_grad_(False) if settings.ema else None
        self._synced = _syncs_batchnorm(batch_size, settings, runtime)
        if self._synced:
            model = with_synced_batchnorm(model, ranks.tensors)
        self.model = place(model, runtime.device).train()
        self.optimizer = make_optimizer(self.model, settings, runtime)
        self._scaler = runtime.scaler()  # In fp16 it scales the loss, so that the gradient does not underflow.
        mine = len(share_of(batch_size, ranks.part))
        if settings.accumulation > 1:  # A graph's next replay would overwrite the gradients that are being summed.
            runtime = replace(runtime, cuda_graphs=False)
        self._network: nn.Module = _Network(self.model, channels, -(-mine // self._pass_count(batch_size)), runtime)
        if ranks.size > 1:
            some_unused = getattr(model, "aux_logits", False) or getattr(model, "has_unused_parameters", False)
            self._network = _across_ranks(self._network, ranks.tensors, bool(some_unused))

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return self._network(images)

    def _pass_count(self, batch_size: int) -> int:
        """The same on every rank, as SyncBatchNorm needs."""
        return max(1, min(self._settings.accumulation, batch_size // self.runtime.ranks.size))

    def micro_batches(self, batch: Batch) -> Iterator[Batch]:
        """This rank's images, in `accumulation` parts. The ranks average their gradients in the last one."""
        count = self._pass_count(batch.total_views)
        for number in range(count):
            part = batch.sliced(share_of(len(batch), (number, count)))
            lone = len(part) == 1 and not self._synced  # One image has no statistics, and BatchNorm may refuse it.
            if lone:
                use_batch_statistics(self.model, False)
            waits = self.runtime.ranks.size > 1 and number < count - 1
            with self._network.no_sync() if waits else nullcontext():  # type: ignore[operator]
                yield part
            if lone:
                use_batch_statistics(self.model, True)

    def backward(self, losses: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Adds the gradient of one pass's losses. Summed over passes, and averaged over ranks, it is the mean's."""
        ranks = self.runtime.ranks
        has_images = ranks.rank < batch.total_views  # A rank with none was given a spare one.
        share = losses.sum() * (has_images * ranks.size / batch.total_views)
        self._scaler.scale(share).backward(inputs=[p for group in self.optimizer.param_groups for p in group["params"]])
        return share.detach()

    def update(self, lr: float, step: int) -> None:
        """The optimiser's step of that number, and then the moving average's."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        if self._average is not None:
            # A short run's average must not be held back by the random first weights.
            share = max(1 - self._settings.ema, 1 / (step + 1))
            get_ema_multi_avg_fn(1 - share)(floats_of(self._average), floats_of(self.model), None)

    def state(self) -> State:
        average = {} if self._average is None else {"average": self._average}
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self._scaler, **average}

    @property
    def result(self) -> nn.Module:
        """The network to validate and save."""
        return self.model if self._average is None else self._average

    def validate(self, validation: Validation | None) -> Scores:
        """Each rank's BatchNorm has seen its own images. Rank 0's statistics are the ones that are scored and saved."""
        if self.runtime.ranks.size > 1:
            for buffer in self.result.buffers():
                torch.distributed.broadcast(buffer, 0, self.runtime.ranks.tensors)
        if validation is None:
            return Scores()
        model = self.result.eval()
        scores = validation(lambda images: forward(model, images, self._channels, self.runtime))
        model.train()
        return scores


def with_synced_batchnorm(model: nn.Module, group: Any = None) -> nn.Module:
    """torch's own converter would drop the activation that is inside timm's BatchNorm layers."""
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model, group)


def _across_ranks(network: nn.Module, group: Any, some_unused: bool) -> DistributedDataParallel:
    """Buffers are not sent before each pass: `validate` sends them when they are needed."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # In torch 2.14.
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(network, process_group=group, find_unused_parameters=some_unused, **options)
