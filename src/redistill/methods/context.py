"""What all the groups of one recover job share: the frozen teachers, as starts and losses call them, and the data."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from redistill.errors import RedistillError
from redistill.methods.mosaics import Mosaic
from redistill.methods.real_images import RealImages
from redistill.models.convnets import convnet
from redistill.models.cpu_layers import use_cpu_layers
from redistill.models.folding import fold_norms
from redistill.models.frozen import Embedder, Embedding, Labeller, example_for, frozen, place
from redistill.models.info import Preprocessing, State
from redistill.models.registry import takes_size
from redistill.models.statistics import Moments, Observed
from redistill.models.whitening import Space
from redistill.recipe.schema import Recover, Student
from redistill.runtime.compiling import Compiled
from redistill.runtime.context import Runtime

T = TypeVar("T")


class RecoverTeacher:
    """It takes normalised [n, channels, size, size] on the device. Gradients flow to the images, never to weights."""

    def __init__(
        self, load: Callable[[], nn.Module], preprocessing: Preprocessing, batch_size: int, runtime: Runtime
    ) -> None:
        """`load` gives a new copy of the network, on the CPU. `batch_size`: of a full pass."""
        self._load = load
        self._example = example_for(preprocessing)
        self._batch_size = batch_size
        self._runtime = runtime
        self._compiled: dict[Callable[..., Any], Compiled] = {}
        self._remembered: dict[str, tuple[Hashable, Any]] = {}

    def __call__(self, images: torch.Tensor) -> Embedding:
        """Float32 `.logits`, and `.features`, which are what the last linear layer is given."""
        call = self.compiled(_embed) if images.requires_grad else _embed  # Only the steps repay compiling.
        seen: Embedding = call(images, self._embedder, self._runtime)
        return seen

    def from_features(self, features: torch.Tensor) -> Embedding:
        """The same, for images whose features are known."""
        return self._embedder.from_features(features)

    def with_moments(self, images: torch.Tensor, groups: int = 1) -> tuple[torch.Tensor, Moments]:
        """Float32 logits, and the mean and variance of the input of every BatchNorm, for each of `groups`."""
        with self._runtime.autocast():
            logits, moments = self.observed(images, groups)
        return logits, moments

    def compiled(self, function: Callable[..., Any]) -> Compiled:
        """`function`, whose first argument is the views, compiled once for all groups if the run compiles."""
        if function not in self._compiled:
            self._compiled[function] = self._runtime.compiled(function, self._batch_size)
        return self._compiled[function]

    def remembered(self, topic: str, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, kept until the topic is asked for with another key. So memory does not grow with the data."""
        if topic not in self._remembered or self._remembered[topic][0] != key:
            self._remembered[topic] = key, compute()
        value: T = self._remembered[topic][1]
        return value

    @cached_property
    def observed(self) -> Observed:
        observed = Observed(frozen(self._load()), self._example)
        self._make_fast(observed)
        return observed

    @cached_property
    def _embedder(self) -> Embedder:
        model = frozen(self._load())
        fold_norms(model, self._example)
        embedder = Embedder(model, self._example)
        self._make_fast(embedder)
        return embedder

    def _make_fast(self, network: Observed | Embedder) -> None:
        if self._runtime.device.type == "cpu":
            use_cpu_layers(network.model)
        place(network, self._runtime.device)


def _embed(images: torch.Tensor, embedder: Embedder, runtime: Runtime) -> Embedding:
    with runtime.autocast():
        seen: Embedding = embedder(images)
    return seen


@dataclass
class RecoverContext:
    recover: Recover
    seed: int
    loaders: Sequence[Callable[[], nn.Module]]
    """Each gives a new copy of one teacher, on the CPU."""
    space: Space
    class_count: int
    real_images: RealImages | None
    batch_size: int
    """Of a full pass."""
    runtime: Runtime
    student: Student = field(default_factory=lambda: Student(model="convnet", augmentation="none"))
    mirror: bool = True
    """Whether a mirrored image keeps its class."""
    experts: Sequence[Sequence[State]] | None = None
    stored_features: Callable[[np.ndarray], torch.Tensor] | None = None
    """Gives the first teacher's features of the real images of these numbers, if it keeps them."""
    is_pretrained: bool = False
    """Whether the first teacher has weights that squeeze did not train from scratch."""

    def __post_init__(self) -> None:
        self.preprocessing = preprocessing = self.space.preprocessing
        self.mosaic = Mosaic.of(self.recover, preprocessing.image_size)
        self.settings = self.mosaic.settings_of_tiles(self.recover)
        self.teachers = [RecoverTeacher(load, preprocessing, self.batch_size, self.runtime) for load in self.loaders]
        self._takes = {preprocessing.image_size: True}

    @property
    def real(self) -> RealImages:
        if self.real_images is None:
            raise RedistillError("a part that reads real images must be registered with real_images=True")
        return self.real_images

    def close(self) -> None:
        if self.real_images is not None:
            self.real_images.close()

    @cached_property
    def labeller(self) -> Labeller:
        """All the teachers' mean logits, with no gradient."""
        return Labeller([load() for load in self.loaders], self.preprocessing, self.runtime)

    @cached_property
    def untrained(self) -> RecoverTeacher:
        """A `convnet` with random weights, the same for every group."""

        def load() -> nn.Module:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                return convnet(self.class_count, self.preprocessing.channels, self.preprocessing.image_size)

        return RecoverTeacher(load, self.preprocessing, 0, self.runtime)

    def takes(self, image_size: int) -> bool:
        """Whether every teacher runs on images of this side. A transformer or Conv3 may take only its own."""
        if image_size not in self._takes:
            channels = self.preprocessing.channels
            self._takes[image_size] = all(takes_size(load(), channels, image_size) for load in self.loaders)
        return self._takes[image_size]
