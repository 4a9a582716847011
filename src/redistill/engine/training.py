"""Drives a network's training on its batches, and validates it. Squeeze, the experts and train all use it."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from redistill.engine.driver import Driver
from redistill.models.info import Preprocessing
from redistill.recipe.schema import Optimisation
from redistill.runtime.metrics import Monitor
from redistill.stages.train import Train
from redistill.store.files import background_writes
from redistill.training.learner import Batches, Learner, Scalars
from redistill.training.validation import Scores, Validation


@dataclass
class Training:
    learner: Learner
    settings: Optimisation
    seed: int
    epochs: int
    steps_an_epoch: int
    batches: Batches
    validation: Validation | None
    checkpoint: Path
    preprocessing: Preprocessing | None
    """None if the batches hold features, of which there is no picture."""
    scores: Scores = field(default_factory=Scores, init=False)

    def run(self, kind: type[Train], monitor: Monitor, looks: Mapping[int, Callable[[], None]] | None = None) -> None:
        """`looks` are as the driver takes them. Whoever gives any has also started the monitor, and validates."""
        learner, runtime, settings = self.learner, self.learner.runtime, self.settings
        stage, total = kind(learner, settings, self.steps_an_epoch, self.epochs), self.epochs * self.steps_an_epoch
        remedy = f"Lower {monitor.stage}.lr, raise {monitor.stage}.warmup_epochs, or set runtime.precision=fp32."
        driver = Driver(total, self.checkpoint, runtime, monitor, min(max(1, total // 100), 100), remedy)
        if looks is None:
            monitor.start(total, driver.done)
            val_epochs = max(1, self.epochs // 5) if settings.val_every == "auto" else settings.val_every
            looks = dict.fromkeys(
                [*range(0, total, val_epochs * self.steps_an_epoch), total], lambda: self.validate(monitor)
            )

        def step(number: int) -> tuple[int, Scalars]:
            batch = next(batches)
            if number == 0 and self.preprocessing is not None:
                monitor.picture("batch", self.preprocessing.to_pixels(batch.images))
            runtime.seed_torch(self.seed, number, runtime.ranks.rank)
            return batch.total_views, stage.step(number, batch)

        with background_writes(), closing(self.batches(range(driver.done, total))) as batches:
            driver.run(step, learner.state, looks)
        self.scores.log_confusion(monitor)

    def validate(self, monitor: Monitor) -> None:
        self.scores = self.learner.validate(self.validation)
        self.scores.log(monitor)

    def result(self) -> tuple[nn.Module, Scores]:
        """The trained network, and its scores after the last epoch."""
        return self.learner.result, self.scores
