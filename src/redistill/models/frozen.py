"""The frozen teacher, as relabel and online training call it."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from redistill.models.card import Preprocessing
from redistill.models.folding import fold_norms
from redistill.models.registry import logits_of
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime
from redistill.runtime.memory import Passes, refusing_too_many_rows

_CPU_PIXELS_A_CALL = 16 * 224 * 224  # Larger calls are no faster on a CPU, and need far more memory.
_GPU_ROWS_A_CALL = 2048


def frozen(model: nn.Module) -> nn.Module:
    return model.eval().requires_grad_(False)


def place(model: nn.Module, device: torch.device) -> nn.Module:
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def example_for(preprocessing: Preprocessing) -> torch.Tensor:
    return torch.zeros(2, preprocessing.channels, preprocessing.image_size, preprocessing.image_size)


def use_batch_statistics(model: nn.Module, use: bool) -> None:
    """Switch BatchNorm alone; dropout stays as it is."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.train(use)


class Labeller:
    """Normalised images [n, channels, side, side] in, float32 logits [n, columns] out, averaged over the teachers.

    Modifies `models` in place. With `train_mode`, BatchNorm uses the statistics of each `group` of rows.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        preprocessing: Preprocessing,
        runtime: Runtime,
        columns: Sequence[int] | None = None,
        rows: int = 0,
        train_mode: bool = False,
    ) -> None:
        self._runtime = runtime
        self.train_mode = train_mode
        self._columns = None if columns is None else torch.tensor(columns, device=runtime.device)
        self._models = nn.ModuleList(frozen(model) for model in models)
        for model in self._models:
            if not train_mode:
                fold_norms(model, example_for(preprocessing))
            for norm in (module for module in model.modules() if isinstance(module, _BatchNorm)):
                norm.momentum = 0.0  # A label must not depend on the batches before it.
        place(self._models, runtime.device)
        self.chunk = _GPU_ROWS_A_CALL
        if runtime.device.type == "cpu":
            self.chunk = max(1, _CPU_PIXELS_A_CALL // preprocessing.image_size**2)
        self._passes = Passes(self.chunk)
        self._rows = rows
        self._calls: dict[int, Compiled] = {}

    def _forward(self, images: torch.Tensor) -> torch.Tensor:
        with self._runtime.autocast():
            logits = torch.stack([logits_of(model(images)).float() for model in self._models]).mean(0)
        return logits if self._columns is None else logits[:, self._columns]

    def _call(self, images: torch.Tensor) -> torch.Tensor:
        usual = self._rows if self.train_mode else min(self._rows, self._passes.rows)
        if usual not in self._calls:
            self._calls[usual] = Compiled(self._forward, usual, self._runtime.compile)
        return self._calls[usual](images)

    @torch.no_grad()
    def __call__(self, images: torch.Tensor, group: int = 0) -> torch.Tensor:
        if not self.train_mode:
            return torch.cat(self._passes(self._call, images))
        return torch.cat([self._with_own_statistics(part) for part in images.split(group or len(images))])

    def _with_own_statistics(self, images: torch.Tensor) -> torch.Tensor:
        use_batch_statistics(self._models, len(images) > 1)  # One row has no statistics of its own.
        return refusing_too_many_rows(
            lambda: self._call(images),
            rows=len(images),
            attempt=lambda rows: self._forward(images[:rows]),
            remedy=lambda rows: f"Set relabel.teacher_group={rows}",
        )
