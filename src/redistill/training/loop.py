"""The training loop of squeeze and train."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from redistill.batches.views import Batch
from redistill.models.card import Preprocessing
from redistill.recipe.schema import Optimisation
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.store.background import background_writes
from redistill.training.driver import Steps
from redistill.training.learner import Learner, forward
from redistill.training.optimiser import learning_rate
from redistill.training.validation import Scores, Validation


@dataclass(frozen=True)
class Course:
    """The schedule, batches and validation set of one training run."""

    settings: Optimisation
    seed: int
    epochs: int
    steps_an_epoch: int
    batches: Callable[[range], Generator[Batch, None, None]]
    """Gives the batches of the given steps."""
    preprocessing: Preprocessing | None
    """None if the batches hold features, of which there is no picture."""
    validation: Validation | None


def validate(learner: Learner, validation: Validation | None, runtime: Runtime) -> Scores:
    learner.share_statistics()
    if validation is None:
        return Scores()
    model = learner.result.eval()
    scores = validation(lambda images: forward(model, images, learner.channels, runtime))
    model.train()
    return scores


def fit(learner: Learner, course: Course, checkpoint: Path, runtime: Runtime, monitor: Monitor) -> Scores:
    """Train from the checkpoint, if there is one, to the end. Returns the last epoch's scores."""
    settings = course.settings
    total = course.epochs * course.steps_an_epoch
    val_epochs = max(1, course.epochs // 5) if settings.val_every == "auto" else settings.val_every
    log_every = min(max(1, total // 100), 100)
    remedy = f"Lower {monitor.stage}.lr, raise {monitor.stage}.warmup_epochs, or set runtime.precision=fp32."
    steps = Steps(learner, total, checkpoint, runtime, monitor, log_every, remedy, runtime.ranks)
    monitor.start(total, steps.first)

    scores = Scores()
    with background_writes(), closing(course.batches(range(steps.first, total))) as batches:
        for step, batch in zip(steps, batches, strict=True):
            runtime.seed_torch(course.seed, step.number, runtime.ranks.rank)
            lr = learning_rate(settings, step.number, course.steps_an_epoch, course.epochs)
            loss = learner.step(batch, step.number, lr)
            validating = step.is_last or step.ends(val_epochs * course.steps_an_epoch)
            step.record({"loss": loss}, batch.total_rows, lr, check=validating)
            if step.number == 0 and course.preprocessing is not None:
                monitor.picture("batch", course.preprocessing.to_pixels(batch.images))
            if validating:
                scores = validate(learner, course.validation, runtime)
                scores.log(monitor)
    scores.log_confusion(monitor)
    return scores
