"""The one driver of steps, for recover and for training. It resumes, logs, checks for NaN, saves and stops.

steps = Steps(state, total, checkpoint, runtime, monitor, log_every=10, remedy="Lower the rate.")
for step in steps:
    step.record(state.step(step.number), images=64)
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from redistill.errors import RedistillError, Stopped
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.runtime.ranks import Ranks


class State(Protocol):
    """What the steps change."""

    def resume(self, path: Path) -> int:
        """Load the checkpoint, if there is one. Returns the number of steps already done."""

    def save(self, path: Path, step: int) -> None: ...

    def is_finite(self) -> bool: ...


@dataclass
class Step:
    number: int
    """From 0."""
    steps: "Steps"

    @property
    def is_last(self) -> bool:
        return self.number + 1 == self.steps.total

    def ends(self, period: int) -> bool:
        """Whether this step completes a period of so many steps."""
        return (self.number + 1) % period == 0

    def record(self, losses: Mapping[str, torch.Tensor], images: int, lr: float, check: bool = False) -> None:
        """Call it once the step is taken. `losses` are scalars on the device, of which `loss` must stay finite.

        With `check`, the state is known to be finite when this returns.
        """
        self.steps.record(self, losses, images, lr, check)


class Steps:
    def __init__(
        self,
        state: State,
        total: int,
        checkpoint: Path,
        runtime: Runtime,
        monitor: Monitor,
        log_every: int,
        remedy: str,
        ranks: Ranks | None = None,
    ) -> None:
        """`remedy`: for a loss that is not finite. `ranks`: those that share each step, if this one is not alone."""
        self.total = total
        self.first = state.resume(checkpoint)
        self._state = state
        self._checkpoint = checkpoint
        self._watch = runtime.watch
        self._monitor = monitor
        self._log_every = log_every
        self._remedy = remedy
        self._ranks = ranks or Ranks()
        self._unlogged: list[torch.Tensor] = []
        self._save = False
        self._signal = 0

    def __iter__(self) -> Iterator[Step]:
        for number in range(self.first, self.total):
            step = Step(number, self)
            yield step
            if self._save and not step.is_last:
                self._monitor.flush()
                self._ranks.from_first(partial(self._state.save, self._checkpoint, number + 1))
                if self._signal:
                    raise Stopped(self._signal)

    def record(self, step: Step, losses: Mapping[str, torch.Tensor], images: int, lr: float, check: bool) -> None:
        self._unlogged.append(torch.stack(list(losses.values())))
        self._monitor.advance(images)
        self._save, self._signal = self._watch.poll(self._ranks)
        check = check or self._save or step.is_last
        if not check and not step.ends(self._log_every):
            return
        # Only from here on does the host wait for the device.
        means = torch.stack(self._unlogged).mean(0)
        self._unlogged.clear()
        if check and not self._state.is_finite():
            means = means + math.nan  # The other ranks learn of it through the sum.
        values = dict(zip(losses, self._ranks.total(means).tolist(), strict=True))
        if not math.isfinite(values["loss"]):
            raise RedistillError(
                f"{self._monitor.stage}: the loss, or what it optimises, became NaN or infinite by step "
                f"{step.number + 1}. The last good checkpoint is kept. {self._remedy}"
            )
        self._monitor.numbers(**(values | {"lr": lr}))
