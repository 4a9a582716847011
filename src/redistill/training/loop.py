"""The training loop of squeeze and train."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from redistill.batches.views import Batch
from redistill.errors import RedistillError, Stopped
from redistill.models.card import Preprocessing
from redistill.recipe.schema import Optimisation
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.training.learner import Learner, forward
from redistill.training.optimiser import learning_rate
from redistill.training.validation import Scores, Validation


@dataclass
class Course:
    """What a network is taught."""

    stage: str
    settings: Optimisation
    seed: int
    epochs: int
    steps_an_epoch: int
    batches: Callable[[range], Generator[Batch, None, None]]
    """The batches of the given steps."""
    preprocessing: Preprocessing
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
    settings, ranks, total = course.settings, runtime.ranks, course.epochs * course.steps_an_epoch
    val_epochs = max(1, course.epochs // 5) if settings.val_every == "auto" else settings.val_every
    log_steps = min(max(1, total // 100), 100)
    first = learner.resume(checkpoint)
    monitor.start(total, first)
    scores, losses = Scores(), []
    with closing(course.batches(range(first, total))) as batches:
        for step, batch in enumerate(batches, first):
            runtime.seed_torch(course.seed, step, ranks.rank)
            lr = learning_rate(settings, step, course.steps_an_epoch, course.epochs)
            losses.append(learner.step(batch, step, lr))
            monitor.advance(batch.total_rows)
            if step == 0:
                monitor.picture("batch", course.preprocessing.to_pixels(batch.images))

            done = step + 1
            save, signal = runtime.watch.poll(ranks)
            validating = done == total or done % (val_epochs * course.steps_an_epoch) == 0
            if save or validating or done % log_steps == 0:  # Only here does the host wait for the device.
                broken = (save or validating) and not learner.is_finite()
                loss = float(ranks.total(torch.stack(losses).mean() + (math.nan if broken else 0)))
                _require_finite(loss, course.stage, done)
                monitor.numbers(loss=loss, lr=lr)
                losses.clear()
            if validating:
                scores = validate(learner, course.validation, runtime)
                if scores.top1 is not None and scores.top5 is not None:
                    monitor.numbers(top1=scores.top1, top5=scores.top5)
            if save and done < total:
                monitor.flush()
                ranks.from_first(lambda: learner.save(checkpoint, done))  # noqa: B023 (called at once)
                if signal:
                    raise Stopped(signal)
    return scores


def _require_finite(loss: float, stage: str, step: int) -> None:
    if not math.isfinite(loss):
        raise RedistillError(
            f"{stage}: the loss or the weights became NaN or infinite by step {step}. "
            "The last good checkpoint is kept. "
            f"Lower {stage}.lr, raise {stage}.warmup_epochs, or set runtime.precision=fp32."
        )
