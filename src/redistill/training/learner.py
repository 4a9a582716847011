"""A network being trained: one optimiser step for each batch, however many ranks and passes share its rows."""

import copy
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from redistill.batches.planner import rows_of
from redistill.batches.views import Batch
from redistill.models.frozen import place, use_batch_statistics
from redistill.models.registry import logits_of
from redistill.recipe.schema import Optimisation
from redistill.runtime.compiling import Compiled
from redistill.runtime.console import warn
from redistill.runtime.context import Runtime
from redistill.store.checkpoints import load_checkpoint, save_checkpoint
from redistill.training.losses import Loss
from redistill.training.optimiser import make_optimizer

_FEW_ROWS = 8


def forward(model: nn.Module, images: torch.Tensor, channels: int, runtime: Runtime) -> torch.Tensor:
    """Float32 logits. Grey images are repeated for a model of three channels."""
    with runtime.autocast():
        return logits_of(model(images.expand(-1, channels, -1, -1))).float()


class _Network(nn.Module):
    """What DistributedDataParallel wraps, so that the model's own state dict keeps its plain keys."""

    def __init__(self, model: nn.Module, channels: int, rows: int, runtime: Runtime) -> None:
        super().__init__()
        self.model = model
        self._call = Compiled(lambda images: forward(model, images, channels, runtime), rows, runtime.compile)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._call(images)
        return logits


class Learner:
    def __init__(
        self, model: nn.Module, channels: int, settings: Optimisation, loss: Loss, rows: int, runtime: Runtime
    ) -> None:
        """`rows`: of a full batch, over all ranks."""
        self.channels, self._settings, self._loss, self._runtime = channels, settings, loss, runtime
        ranks = runtime.ranks
        self._synced = settings.sync_batchnorm and ranks.size > 1 and runtime.device.type == "cuda"
        if self._synced:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        elif ranks.size > 1 and any(isinstance(module, _BatchNorm) for module in model.modules()):
            _warn_about_batchnorm(settings, rows // ranks.size // self._passes(rows))
        self.model = place(model, runtime.device).train()
        self._average = copy.deepcopy(self.model).requires_grad_(False) if settings.ema else None
        self.optimizer, self._scaler = make_optimizer(self.model, settings, runtime.device), runtime.scaler()
        mine = len(rows_of(rows, ranks.part))
        self._network: nn.Module = _Network(self.model, channels, -(-mine // self._passes(rows)), runtime)
        if ranks.size > 1:
            unused = bool(getattr(model, "aux_logits", False))
            self._network = DistributedDataParallel(
                self._network, broadcast_buffers=False, find_unused_parameters=unused
            )

    @property
    def result(self) -> nn.Module:
        """The network to validate and save."""
        return self.model if self._average is None else self._average

    def _passes(self, total_rows: int) -> int:
        """The same on every rank, as SyncBatchNorm needs."""
        return max(1, min(self._settings.accumulation, total_rows // self._runtime.ranks.size))

    def backward(self, batch: Batch) -> torch.Tensor:
        """Leave the gradient of the whole batch's mean loss. Returns this rank's part of that mean, on the device."""
        ranks, passes = self._runtime.ranks, self._passes(batch.total_rows)
        weight = (ranks.rank < batch.total_rows) / batch.total_rows
        losses = []
        for number in range(passes):
            part = batch.rows(rows_of(len(batch), (number, passes)))
            lone = len(part) == 1 and not self._synced  # One row has no statistics, and BatchNorm may refuse it.
            if lone:
                use_batch_statistics(self.model, False)
            with self._network.no_sync() if ranks.size > 1 and number < passes - 1 else nullcontext():  # type: ignore[operator]
                loss = self._loss(self._network(part.images), part).sum() * weight
                self._scaler.scale(loss * ranks.size).backward()  # The ranks' gradients are averaged, not summed.
            if lone:
                use_batch_statistics(self.model, True)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def step(self, batch: Batch, number: int, lr: float) -> torch.Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        loss = self.backward(batch)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        if self._average is not None:
            # A short run's average must not be held back by the random first weights.
            share = max(1 - self._settings.ema, 1 / (number + 1))
            torch._foreach_lerp_(_floats(self._average), _floats(self.model), share)
        return loss

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in _floats(self.model)]).all())

    def share_statistics(self) -> None:
        """Each rank's BatchNorm has seen its own rows. Rank 0's statistics are the ones that are saved."""
        if self._runtime.ranks.size > 1:
            for buffer in self.result.buffers():
                torch.distributed.broadcast(buffer, 0)

    def _networks(self) -> dict[str, nn.Module]:
        return {"model": self.model} | ({} if self._average is None else {"average": self._average})

    def save(self, path: Path, step: int) -> None:
        groups = {name: dict(network.state_dict()) for name, network in self._networks().items()}
        save_checkpoint(path, step, groups, self.optimizer, self._scaler)

    def resume(self, path: Path) -> int:
        """The number of steps already done."""
        if (checkpoint := load_checkpoint(path)) is None:
            return 0
        for name, network in self._networks().items():
            network.load_state_dict(checkpoint.group(name))
        checkpoint.restore(self.optimizer, self._scaler)
        return checkpoint.step


def _floats(model: nn.Module) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


def _warn_about_batchnorm(settings: Optimisation, rows: int) -> None:
    if settings.sync_batchnorm:
        warn("sync_batchnorm needs GPUs, so each rank's BatchNorm sees only its own rows")
    if rows < _FEW_ROWS:
        warn(
            f"a rank gets only {rows} rows at a time, fewer than {_FEW_ROWS}, and "
            "BatchNorm's accuracy suffers from that. "
            "Use fewer ranks, a larger batch, or sync_batchnorm: true."
        )
