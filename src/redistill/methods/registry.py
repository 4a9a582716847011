"""Algorithms, starts, canvases and recover losses, registered by name, each with what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from redistill.methods.mosaics import Mosaic
from redistill.recipe.parts import Part, Registry
from redistill.recipe.schema import NO_TEACHER, Recipe, Recover


@dataclass(frozen=True)
class Distilled:
    """What an algorithm has made of one group."""

    images: torch.Tensor
    """float32 [n, channels, size, size] in the space that networks see: normalised, or whitened. n counts tiles."""
    labels: torch.Tensor | None = None
    """Logits, [n, `group.class_count`]."""
    student_lr: float | torch.Tensor | None = None
    """The rate that `train.lr: own` takes."""
    stored: dict[str, torch.Tensor] | None = None
    """What the images are decoded from, such as latent codes. It is saved with the set, and counted as its size."""


@dataclass(frozen=True)
class Needs:
    """What a part needs, so that a run can be checked and costed before any work."""

    real_images: bool = False
    batchnorm: bool = False
    classes_together: int | None = None
    """The most classes that a loss takes in one group."""
    slots_together: int = 1
    """The images of one class that a loss takes in one group, even beyond `recover.batch_size`."""
    teacher: bool = True
    distinct_images: int = 0
    """The real images of each class that it would like. With fewer, some are repeated."""
    candidates: int | None = None
    """The most real images of each class that it looks at."""
    passes: int = 0
    """How often a teacher, if there is one, is shown each of those."""
    divides_classes: bool = False
    """Whether it divides each class among `recover.ipc` images, so that every image depends on that number."""
    teacher_share: float = 1.0
    """The share of each step's views that the teacher sees."""
    teaches_alone: bool = True
    """Whether the images teach without their teacher's soft labels, so that `add` can train a student on them."""
    student: bool = False
    """Whether a built-in part makes images for `recover.student`. A plug-in always may."""
    student_passes: tuple[float, float] = (0, 0)
    """About how many forward passes of that student a step costs: for each of its images, and for each class."""
    experts: bool = False
    whole_set: bool = False
    """Whether all the images are one group."""
    has_parts: bool = False
    """Whether an algorithm is made of `recover.canvas` and `recover.loss`. It then scales its own loss in fp16."""
    shares_passes: bool = False
    """Whether it can work on several small groups at once, which keeps a GPU busy."""
    formulas: tuple[tuple[str, str], ...] = ()
    """Inputs of the images' identity, for a formula that a later release may change."""
    learns_labels: bool = False
    """Whether a built-in loss does. A plug-in's always may."""
    keys: tuple[str, ...] = ()
    """The keys of the `recover` section that it reads."""


NeedsOf = Callable[[Recover, int], Needs]
"""From the settings and the images' side."""

ALGORITHMS: Registry[NeedsOf] = Registry("recover.algorithm", arguments=2)
STARTS: Registry[NeedsOf] = Registry("recover.start", arguments=1)
CANVASES: Registry[NeedsOf] = Registry("recover.canvas", arguments=1)
LOSSES: Registry[NeedsOf] = Registry("recover.loss", arguments=1)


def register_algorithm(
    name: str,
    *,
    experts: bool = False,
    whole_set: bool = False,
    real_images: bool = False,
    batchnorm: bool = False,
    classes_together: int | None = None,
    teacher: bool = True,
    teacher_share: float | None = None,
    student_passes: tuple[float, float] = (0, 0),
    needs: NeedsOf | None = None,
) -> Callable[..., Any]:
    """A decorator that lets `recover.algorithm` name a module, built from a `Group` and the start's images.

    Its `step()` makes one whole update, and gives a dict of scalars to log. Its `result()` gives a `Distilled`. Its
    `state_dict`, and each optimiser among its attributes, is saved with each checkpoint. Its keywords are set by
    `recover.options`. The other arguments are fields of `Needs`. `needs` is for those that depend on the settings.
    """

    def declared(settings: Recover, image_size: int) -> Needs:
        """All the images of a class are in one group, with as many classes as `recover.batch_size` has room for."""
        room = max(1, settings.batch_size // settings.ipc)
        return Needs(
            real_images,
            batchnorm,
            classes_together=min(room, classes_together or room),
            slots_together=settings.ipc,
            teacher=teacher,
            divides_classes=True,
            teacher_share=float(teacher) if teacher_share is None else teacher_share,
            student=True,
            student_passes=student_passes,
            experts=experts,
            whole_set=whole_set,
            keys=("iterations",),
        )

    return ALGORITHMS.decorator(name, needs or declared)


def register_start(
    name: str, *, real_images: bool = False, teacher: bool = True, needs: NeedsOf | None = None
) -> Callable[..., Any]:
    """A decorator that lets `recover.start` name a function of a `Group`, which gives its normalised images.

    Its keywords are set by `recover.options`. `needs` is for a start whose needs depend on the settings.
    """
    return STARTS.decorator(name, needs or (lambda settings, image_size: Needs(real_images, teacher=teacher)))


def register_canvas(name: str, *, needs: NeedsOf | None = None) -> Callable[..., Any]:
    """A decorator that lets `recover.canvas` name a module, whose parameters are optimised in place of the pixels.

    It is built from the start's normalised images, and its `forward()` gives images of the same shape. If it has
    `clamp_(black, white)`, that is called after each step. With the class attribute `takes_pixels = True`, its images
    run from 0 to 1 instead. If it names `group`, it gets that. Its other keywords are set by `recover.options`.
    """
    return CANVASES.decorator(name, needs or (lambda settings, image_size: Needs(teacher=False)))


def register_loss(
    name: str,
    *,
    real_images: bool = False,
    batchnorm: bool = False,
    classes_together: int | None = None,
    teacher: bool = True,
    needs: NeedsOf | None = None,
) -> Callable[..., Any]:
    """A decorator that lets `recover.loss` name a function of a `Group`, which gives a function of its views.

    That one returns a scalar, or a dict of named scalars, which are summed and logged. If it is a module, its state is
    saved with each checkpoint, and its `labels`, if it has any, are learnt with the images. The keywords of the outer
    function are set by `recover.options`. `needs` is for a loss whose needs depend on the settings.
    """
    return LOSSES.decorator(
        name, needs or (lambda settings, image_size: Needs(real_images, batchnorm, classes_together, teacher=teacher))
    )


def chosen_parts(settings: Recover) -> list[Part[NeedsOf]]:
    """The start and, if there are steps to take, the algorithm with any canvas and loss. The last one shapes groups."""
    start, algorithm = STARTS[settings.start], ALGORITHMS[settings.algorithm]
    canvas, loss = CANVASES[settings.canvas], LOSSES[settings.loss]
    if not settings.optimise:
        return [start]
    return [start, algorithm, canvas, loss] if algorithm.needs(settings, 224).has_parts else [start, algorithm]


def declared_needs(settings: Recover) -> list[Needs]:
    """For a question that does not depend on the images' size."""
    return [part.needs(settings, 224) for part in chosen_parts(settings)]


def needs_teacher(recipe: Recipe) -> bool:
    """A part that would like a teacher gets it, and so do images that are merely chosen, to match their rivals."""
    needs = declared_needs(recipe.recover)
    would_like = not recipe.recover.optimise or any(part.passes for part in needs)
    return any(part.teacher for part in needs) or (would_like and recipe.teacher.model != NO_TEACHER)


def needs_of(settings: Recover, teacher_size: int) -> list[Needs]:
    mosaic = Mosaic.of(settings, teacher_size)
    return [part.needs(mosaic.settings_of_tiles(settings), mosaic.tile_size) for part in chosen_parts(settings)]
