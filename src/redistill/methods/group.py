"""The images that are made together, as an algorithm, a start or a loss sees them."""

import copy
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from redistill.batches.render import resized
from redistill.errors import RedistillError
from redistill.methods.context import RecoverContext, RecoverTeacher
from redistill.methods.grouping import GroupKey
from redistill.methods.networks import call_watched, embed, largest_activation, new_network
from redistill.methods.registry import declared_needs
from redistill.models.frozen import Embedding, frozen
from redistill.models.info import State
from redistill.recipe.schema import Student
from redistill.recipe.types import Auto
from redistill.runtime.context import to_device
from redistill.training.augmentations import Augment

_IMAGES_FOR_THE_MEAN = 1000
_CPU_ACTIVATIONS_A_PART = 1 << 22
_USUAL_REAL_BATCHES = (128, 256)


class Group:
    def __init__(
        self, key: GroupKey, context: RecoverContext, others: Sequence[GroupKey] = (), first_step: int = 0
    ) -> None:
        """`others`: groups that share this one's passes through the teacher. Only a GPU gains from that."""
        self.key = key
        """`key` indexes saved images. If those are mosaics, the other fields index tiles."""
        tiles, image_size = GroupKey(key.classes, context.mosaic.slots_of_tiles(key.slots)), context.mosaic.tile_size
        self.context = context
        self.settings = context.settings
        """The recipe's `recover` section."""
        self.classes = key.classes
        """The teacher's indices of the classes in the group."""
        self.members = tiles.members()
        """Each row's class, and its slot: which of that class's images it is, from 0."""
        self.slots = tiles.slots
        self.tiles = context.mosaic.tiles
        """How many rows share one saved image."""
        self.position = (key.classes[0], tiles.slots.start)
        self.shape = torch.Size([tiles.rows, context.preprocessing.channels, image_size, image_size])
        self.view_size = context.preprocessing.image_size
        """The teacher's side, which the views and `real` have."""
        self.device = context.runtime.device
        self.targets = torch.tensor([index for index, _ in self.members], device=self.device)
        """int64 [rows]: each row's class."""
        self.generator = torch.Generator(self.device if self.device.type == "cuda" else "cpu")
        """Seeded anew for each step, so that a resumed run draws what an unbroken one would."""
        self.host_generator = torch.Generator()
        """The same on the host, for augmentations."""
        self.class_count = context.class_count
        """Of all the teacher's classes, or the data's: the width of a label."""
        self.first_step = first_step
        """The number of steps that were taken before a resume."""
        self.together = [self, *(Group(other, context) for other in others)]
        self.has_fused_optimizers = context.runtime.has_fused_optimizers
        self.loss_scaler = context.runtime.scaler
        self.to_pixels, self.from_pixels = context.space.to_pixels, context.space.from_pixels
        """Between the space that networks see, and pixels from 0 to 1."""
        self.chosen: list[int] = []
        """If the start chose one real image for each row: their indices among the training images."""
        self._teacher_number = 0
        self._stand_in: RecoverTeacher | None = None
        self._step = [0]  # Shared with the copies that `with_teacher` makes.
        self._draws = torch.Generator()

    @property
    def teacher(self) -> RecoverTeacher:
        """With an ensemble, a loss is made once for each teacher."""
        if self._stand_in:
            return self._stand_in
        if not self.context.teachers:
            raise RedistillError("a part that calls group.teacher must not be registered with teacher=False")
        return self.context.teachers[self._teacher_number]

    @property
    def step(self) -> int:
        """The number of the step being taken, from 0."""
        return self._step[0]

    def begin_step(self, number: int) -> None:
        self._step[0] = number
        self.reseed(number)

    def with_teacher(self, number: int) -> Self:
        other = copy.copy(self)
        other._teacher_number = number
        return other

    def groups_in_this_pass(self) -> list["Group"]:
        return [one.with_teacher(self._teacher_number) for one in self.together]

    def with_each_teacher(self) -> list[Self]:
        """With no teacher, an untrained network stands in for one."""
        if self.context.teachers:
            return [self.with_teacher(number) for number in range(len(self.context.teachers))]
        other = copy.copy(self)
        other._stand_in = self.context.untrained
        return [other]

    def reseed(self, moment: int | str) -> None:
        """Key `generator`, `real` and torch's global generator by this group and a step, or another named moment."""
        key = (self.context.seed, *self.position, zlib.crc32(str(moment).encode()))
        own, draws = np.random.SeedSequence(key).generate_state(3)[1:].tolist()
        self.generator.manual_seed(own)
        self.host_generator.manual_seed(own)
        self._draws.manual_seed(draws)
        self.context.runtime.seed_torch(*key)

    def real(self, class_index: int | torch.Tensor, count: int, size: int | None = None) -> torch.Tensor:
        """float32 [count, channels, size, size]: the centres of random training images of a class.

        Each call draws anew. A class with fewer than `count` images gives them all.
        """
        real = self.context.real
        if not real.has(int(class_index)):
            raise RedistillError(f"group.real: there are no real images of class {int(class_index)}")
        return real.drawn(int(class_index), count, size or self.view_size, self._draws)

    def real_levels(self, classes: Sequence[int], most_bytes: int) -> torch.Tensor:
        """uint8 [classes, images, channels, size, size]: real images at the student's size, each decoded once.

        A class with fewer images than the largest one repeats them.
        """
        real, size = self.context.real, self.student_size
        orders = [real.shuffled(index) for index in classes]
        count = min(max(map(len, orders)), max(1, most_bytes // (len(classes) * self.shape[1] * size**2)))
        serve_a_later_group = len(self.slots) < self.settings.ipc or len(classes) > len(self.classes)
        kept_sizes = self._kept_sizes if serve_a_later_group else ()
        return torch.stack([real.levels(np.resize(order, count), size, kept_sizes) for order in orders])

    @cached_property
    def _kept_sizes(self) -> set[int]:
        """The sides at which a real image is kept once it is decoded, since the start or the algorithm will want it."""
        return {self.shape[-1], self.student_size} if declared_needs(self.settings)[-1].student else set()

    def teacher_weight(self, stated: float | Auto, if_pretrained: float) -> float:
        """The weight of `teachers_entropy`. A teacher that squeeze trained from scratch needs none."""
        weight = if_pretrained * self.context.is_pretrained if stated == "auto" else stated
        if weight and not self.context.teachers:
            raise RedistillError(
                "recover.options.teacher_weight needs a teacher. Set teacher.model, and recover.start=coreset."
            )
        return weight

    def teachers_entropy(self, views: torch.Tensor, share: float) -> torch.Tensor:
        """The teacher's cross-entropy on a random share of the views. An ensemble's teachers take turns."""
        rows = to_device(torch.randperm(len(views))[: math.ceil(len(views) * share)], self.device)
        teacher = self.context.teachers[(self.step + 1) % len(self.context.teachers)]
        return F.cross_entropy(teacher(resized(views[rows], self.view_size)).logits, self.targets[rows])

    @property
    def experts(self) -> Sequence[Sequence[State]]:
        """`experts[run][snapshot]`: state dicts that load into `network()`, from its first weights to its last.

        Their keys are in alphabetical order, which need not be the network's.
        """
        if self.context.experts is None:
            raise RedistillError("an algorithm that reads group.experts must be registered with experts=True")
        return self.context.experts

    @property
    def real_classes(self) -> list[int]:
        """All those that have real images, in this group or not."""
        return self.context.real.classes

    @property
    def student(self) -> Student:
        """`recover.student`."""
        return self.context.student

    @property
    def student_size(self) -> int:
        """The side at which `recover.student` sees images."""
        return self.student.size_for(self.view_size)

    def network(self, name: str | None = None) -> nn.Module:
        """A new, untrained network on the device: `recover.student`'s, or that of any model name."""
        name, runtime = name or self.student.model, self.context.runtime
        return new_network(name, self.class_count, self.shape[1], self.student_size, runtime.without_fp16())

    def expert(self, weights: State) -> nn.Module:
        """`network()` with these weights, frozen and in eval mode."""
        network = self.network()
        network.load_state_dict(weights)
        return frozen(network)

    @staticmethod
    def between(one: State, other: State, share: float) -> State:
        """The weights that lie that share of the way from `one` to the `other`."""
        return {
            key: value.lerp(other[key], share) if value.is_floating_point() else value for key, value in one.items()
        }

    embed = staticmethod(embed)

    def compiled(self, function: Callable[..., Any], *sizes: int, cuda_graphs: bool = False) -> Callable[..., Any]:
        """`function`, compiled if the run compiles, for calls whose first argument has one of these lengths.

        A CUDA graph is recorded anew for each network, so ask for one only if the same few networks serve every step.
        """
        runtime = self.context.runtime
        return replace(runtime, cuda_graphs=runtime.cuda_graphs and cuda_graphs).compiled(function, *sizes)

    @cached_property
    def part_size(self) -> int:
        """A CPU is fastest on so few images that their activations fit its cache."""
        if self.device.type != "cpu":
            return 1024
        with torch.random.fork_rng(devices=[]):
            largest = largest_activation(self.network(), torch.zeros(1, *self.shape[1:]))
        return max(1, _CPU_ACTIVATIONS_A_PART // largest)

    def in_parts(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Parts of a size that suits the device. The compiler, which would unroll a loop over them, gets one."""
        is_whole = torch.compiler.is_compiling() or len(images) <= self.part_size
        return (images,) if is_whole else images.split(self.part_size)

    def part_sizes(self, *counts: int) -> set[int]:
        """The lengths that `in_parts` gives batches of so many images."""
        return {min(self.part_size, count - first) for count in counts for first in range(0, count, self.part_size)}

    def mean_features(self, network: nn.Module, images: torch.Tensor) -> torch.Tensor:
        """float32 [width], for a network that treats each image alone, as one in eval mode does."""
        return torch.cat([embed(network, part, self._call_watched).features for part in self.in_parts(images)]).mean(0)

    @cached_property
    def _call_watched(self) -> Callable[..., Embedding]:
        return self.compiled(call_watched, *self.part_sizes(len(self.slots), *_USUAL_REAL_BATCHES))

    def by_class(self, rows: torch.Tensor) -> torch.Tensor:
        """A view [classes, images of a class, …] of a tensor that has a row for each of the group's images."""
        return rows.unflatten(0, (-1, len(self.classes))).transpose(0, 1)

    def augmentation(self, name: str | None, shared: bool) -> Augment:
        options = {} if name or self.student.options == "auto" else self.student.options
        return Augment(name or self.student.augmentation, options, self.context.mirror, shared, self.student_size)

    def augment(self, *batches: torch.Tensor, name: str | None = None, seed: int | None = None) -> Any:
        """`recover.student`'s augmentation, or the named one, at that student's size. It is differentiable.

        Several batches give a tuple, and all their images get one and the same draw. A lone batch gives a tensor, and
        each of its images gets a draw of its own, as in training. With a `seed`, every image gets that seed's draw.
        """
        augment = self.augmentation(name, shared=len(batches) > 1 or seed is not None)
        seed = int(torch.randint(2**62, (), generator=self._draws)) if seed is None else seed
        changed = [augment(batch, torch.Generator().manual_seed(seed)) for batch in batches]
        return changed[0] if len(batches) == 1 else tuple(changed)

    def clamp(self, images: torch.Tensor) -> torch.Tensor:
        """To between black and white. Whitened images have no such range, and stay as they are."""
        return images.clamp(*self.context.space.bounds)

    def chosen_start(self, crops: np.ndarray) -> torch.Tensor:
        """A start whose rows are these centres of real images. It records which images those are."""
        self.chosen[:] = crops[:, 0].tolist()
        if self._kept_sizes:
            return self.context.real.kept(crops[:, 0], self.shape[-1], self._kept_sizes)
        return self.context.real.cut(crops, self.shape[-1])

    def candidate_crops(self, class_index: int) -> np.ndarray:
        """int64 [n, 5]: the image and centre box of each of a class's `recover.candidates`."""
        real = self.context.real
        return real.centres(real.shuffled(class_index)[: self.settings.candidates])

    def candidates(self, class_index: int) -> Embedding:
        """The teacher's features and logits for the class's candidates. All groups of these classes share them."""
        kept: dict[int, Embedding] = self.teacher.remembered("candidates", self.classes, dict)
        if class_index not in kept:
            kept[class_index] = self.embedded(class_index, self.settings.candidates, len(self.context.teachers) > 1)
        return kept[class_index]

    def mean_feature(self) -> torch.Tensor:
        """From a few images of each class, with equal weights. A lone class has nothing to differ from but zero."""

        def compute() -> torch.Tensor:
            classes = self.context.real.classes
            each = min(self.settings.candidates, math.ceil(_IMAGES_FOR_THE_MEAN / len(classes)))
            total = torch.zeros((), device=self.device)
            for index in classes:
                total = total + self.embedded(index, each, is_read_again=True).features.mean(0)
            return total / len(classes) if len(classes) > 1 else torch.zeros_like(total)

        return self.teacher.remembered("mean feature", None, compute)

    @torch.no_grad()
    def embedded(self, class_index: int, count: int, is_read_again: bool) -> Embedding:
        """The teacher's features and logits for a class's first `count` candidates, which it may have stored."""
        self.context.runtime.watch.stop_if_asked()
        real = self.context.real
        images = real.shuffled(class_index)[:count]
        if self.context.stored_features and self.teacher is self.context.teachers[0]:
            return self.teacher.from_features(self.context.stored_features(images).to(self.device))
        batches: Iterable[torch.Tensor]
        rows, size = self.settings.batch_size, self.view_size
        if self._kept_sizes:
            kept_sizes = self._kept_sizes | {size} if is_read_again else self._kept_sizes
            batches = (real.kept(images[at : at + rows], size, kept_sizes) for at in range(0, len(images), rows))
        else:
            batches = real.in_batches(real.centres(images), size, rows)
        return Embedding.joined([self.teacher(batch) for batch in batches])
