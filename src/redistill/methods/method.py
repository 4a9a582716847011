"""A method: a start, losses and a schedule, put together as the recipe says."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from redistill.methods import inversion, regression, schedules, starts
from redistill.methods.candidates import Candidates
from redistill.methods.groups import Group
from redistill.methods.starts import RealImages
from redistill.methods.synthesis import Objective, Synthesis
from redistill.models.card import Preprocessing
from redistill.models.features import Embedder
from redistill.models.folding import fold_norms
from redistill.models.frozen import Labeller, example_for, frozen, place
from redistill.models.statistics import Moments, Observed
from redistill.models.stem import speed_up_stem
from redistill.recipe.schema import Recover
from redistill.runtime.console import Progress
from redistill.runtime.context import Runtime


def needs_real_images(settings: Recover) -> bool:
    return settings.start != "noise" or settings.regresses or (settings.inverts and settings.statistics == "class")


def needs_batchnorm(settings: Recover) -> bool:
    return settings.inverts and settings.r_bn > 0


@torch.no_grad()
def class_moments(teacher: Observed, real: RealImages, index: int, rows: int, runtime: Runtime) -> Moments:
    """The moments of all of one class's real images together, in one pass over them."""
    crops = real.centres(np.sort(real.shuffled(index)))
    means, squares = [], []
    for images in real.in_batches(crops, real.preprocessing.image_size, rows):
        with runtime.autocast():
            seen = teacher(images)[1]
        mean, share = torch.cat(seen.means).double(), len(images) / len(crops)
        means.append(share * mean)
        squares.append(share * (torch.cat(seen.variances) + mean.square()))
    mean, widths = torch.stack(means).sum(0), [len(layer) for layer in teacher.running().means]
    variance = torch.stack(squares).sum(0) - mean.square()
    return Moments(list(mean.float().split(widths)), list(variance.float().split(widths)))


class Method:
    def __init__(
        self,
        settings: Recover,
        teachers: Callable[[], Sequence[nn.Module]],
        real: RealImages | None,
        preprocessing: Preprocessing,
        seed: int,
        rows: int,
        runtime: Runtime,
    ) -> None:
        """`teachers` gives new copies, on the CPU. `rows`: of a full group."""
        self._settings, self._teachers, self._real, self._preprocessing = settings, teachers, real, preprocessing
        self._seed, self._runtime = seed, runtime
        self._patches: dict[int, np.ndarray] = {}
        self.loss_names = regression.LOSS_NAMES if settings.regresses else inversion.LOSS_NAMES
        self._inversions, self._regressions = [], []
        if settings.inverts:
            self._inversions = [inversion.Inversion(self._observed(m), settings, rows, runtime) for m in teachers()]
        if settings.regresses or settings.start == "spanning":
            assert real is not None
            embedders = [self._embedder(model) for model in teachers()]
            self._candidates = Candidates(real, embedders, settings, runtime)
            self._regressions = [regression.Regression(embedder, rows, runtime) for embedder in embedders]

    def _observed(self, model: nn.Module) -> Observed:
        observed = Observed(frozen(model), example_for(self._preprocessing))
        self._make_fast(observed)
        return observed

    def _embedder(self, model: nn.Module) -> Embedder:
        fold_norms(frozen(model), example_for(self._preprocessing))
        embedder = Embedder(model, example_for(self._preprocessing))
        self._make_fast(embedder)
        return embedder

    def _make_fast(self, teacher: Observed | Embedder) -> None:
        if self._runtime.device.type == "cpu":
            speed_up_stem(teacher.model)
        place(teacher, self._runtime.device)

    def survey(self, classes: Sequence[int]) -> None:
        """Select the real patches of `classes`, if the start needs them. All ranks call this, and share the work."""
        if self._settings.start != "patches" or not classes:
            return
        assert self._real is not None
        runtime, mine = self._runtime, {}
        teacher = Labeller(self._teachers(), self._preprocessing, runtime)
        progress = Progress("selecting patches", len(runtime.ranks.share(classes)), unit="class")
        for index in runtime.ranks.share(classes):
            runtime.watch.stop_if_asked()
            mine[index] = starts.select_patches(self._real, index, teacher, self._settings, self._seed)
            progress.advance()
        progress.close()
        for found in runtime.ranks.gather(mine):
            self._patches |= found

    def start(self, group: Group) -> torch.Tensor:
        if self._settings.start == "noise":
            return starts.noise_start(group, self._preprocessing, self._seed, self._runtime.device)
        assert self._real is not None
        if self._settings.start == "real":
            return starts.real_start(group, self._real)
        if self._settings.start == "spanning":
            return starts.patch_start(group, self._real, self._candidates.spanning(group.classes, group.slots.stop), 1)
        tiles = schedules.tiles(self._settings, self._preprocessing.image_size)
        return starts.patch_start(group, self._real, self._patches, tiles)

    def synthesis(self, group: Group) -> Synthesis:
        start, objectives = self.start(group), self._objectives(group)
        return Synthesis(group, start, objectives, self._settings, self._preprocessing, self._seed, self._runtime)

    def _objectives(self, group: Group) -> list[Objective]:
        if self._settings.regresses:
            embeddings = self._candidates.embeddings(group.classes)
            return [partial(loss, real=real) for loss, real in zip(self._regressions, embeddings, strict=True)]
        targets = torch.tensor([index for index, _ in group.members()], device=self._runtime.device)
        return [partial(loss, targets=targets, wanted=self._wanted(loss.teacher, group)) for loss in self._inversions]

    def _wanted(self, teacher: Observed, group: Group) -> Moments:
        if self._settings.statistics == "global" or not teacher.taps:
            return teacher.running()
        assert self._real is not None
        return class_moments(teacher, self._real, group.classes[0], self._settings.batch_size, self._runtime)
