"""The one loop that takes every stage's steps. It resumes, logs, checks for NaN, saves and stops.

driver = Driver(total, checkpoint, runtime, monitor, log_every=10, remedy="Lower the rate.")
driver.run(lambda number: (batch_size, stage.step(number)), stage.state)
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import nn

from redistill.errors import RedistillError, Stopped
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.store.checkpoints import load_checkpoint, save_checkpoint
from redistill.training.learner import Scalars, State, floats_of

Step = Callable[[int], tuple[int, Scalars]]
"""Takes the step of that number, from 0. Returns how many images it saw, and what to log."""


class Driver:
    def __init__(
        self, total: int, checkpoint: Path, runtime: Runtime, monitor: Monitor, log_every: int = 1, remedy: str = ""
    ) -> None:
        """`runtime.ranks` take each step together. `remedy`: the advice for a loss that is not finite."""
        self.total = total
        self._path = checkpoint
        self._checkpoint = load_checkpoint(checkpoint)
        self.done = self._checkpoint.step if self._checkpoint else 0
        self._runtime = runtime
        self._monitor = monitor
        self._log_every = log_every
        self._remedy = remedy
        self._unlogged: dict[str, list[torch.Tensor]] = defaultdict(list)

    def run(
        self, step: Step, state: Callable[[], State] = dict, looks: Mapping[int, Callable[[], None]] | None = None
    ) -> None:
        """Takes the steps that are still to take. `state` gives all that a checkpoint must hold, if anything.

        `looks[n]` is called after n steps, once the state is known to be finite.
        """
        if self._checkpoint:
            self._checkpoint.restore(state(), self._runtime.device)
            self._checkpoint = None
        ranks = self._runtime.ranks
        for number in range(self.done, self.total):
            images, scalars = step(number)
            self.done = number + 1
            for name, value in scalars.items():
                if torch.is_tensor(value):
                    self._unlogged[name].append(value.detach().float())
            self._monitor.advance(images)
            save, signal = self._runtime.watch.poll(ranks)
            look = (looks or {}).get(self.done)
            is_kept = save or look or self.done == self.total
            if is_kept or self.done % self._log_every == 0:  # Only here does the host wait for the device.
                self._log(scalars, state() if is_kept else {})
            if look:
                look()
            if save and self.done < self.total:
                self._monitor.flush()
                if saved := state():
                    ranks.from_first(lambda: save_checkpoint(self._path, self.done, saved))
                if signal:
                    raise Stopped(signal)

    def _log(self, last: Scalars, checked: State) -> None:
        """Tensors are averaged over the ranks, and the steps since the last log. Plain numbers are the last step's."""
        modules = [part for part in checked.values() if isinstance(part, nn.Module)]
        # NaN fails this test, as does infinity. Minus infinity passes, since an attention mask may hold it.
        flaws = [~(tensor < math.inf).all() for module in modules for tensor in floats_of(module)]
        means = [torch.stack(values).mean() for values in self._unlogged.values()]
        ranks, device = self._runtime.ranks, self._runtime.device
        totals = []
        if means or flaws:
            totals = (ranks.total(torch.stack([part.to(device) for part in means + flaws])) / ranks.size).tolist()
        values = dict(zip(self._unlogged, totals, strict=False))
        self._unlogged.clear()
        if any(totals[len(means) :]) or not math.isfinite(values.get("loss", 0)):
            raise RedistillError(
                f"{self._monitor.stage}: the loss, or what it optimises, became NaN or infinite by step "
                f"{self.done}. The last good checkpoint is kept. {self._remedy}"
            )
        if values := values | {name: value for name, value in last.items() if not torch.is_tensor(value)}:
            self._monitor.numbers(**values)
