"""What the pipeline knows of a stage, and the products that stages hand on.

Each product has one shape, whether a plan predicts it or it is read from disk.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from redistill.errors import RedistillError
from redistill.jobs.images import ImagesInfo, PlannedImages, are_given
from redistill.jobs.snapshots import Snapshots
from redistill.jobs.teachers import TeacherInfo
from redistill.labels.store import Layout
from redistill.recipe.loading import changed
from redistill.recipe.schema import NO_TEACHER, Network, Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.listing import has_images
from redistill.sources.split import Split
from redistill.store.manifest import Spec, manifest_of
from redistill.store.output import Output, is_output


@dataclass(frozen=True)
class LabelsInfo:
    spec: Spec
    layout: Layout


@dataclass(frozen=True)
class Products:
    split: Split
    teacher: TeacherInfo | None = None
    experts: Snapshots | None = None
    images: ImagesInfo | None = None
    labels: LabelsInfo | None = None
    are_certain: bool = True
    """False after a planned job whose result cannot be foreseen. Later stages are planned again once it has run."""

    def require_teacher(self, recipe: Recipe) -> TeacherInfo:
        if self.teacher is None and recipe.teacher.model == NO_TEACHER:
            raise RedistillError(
                f"teacher.model is {NO_TEACHER}, but train.labels {recipe.train.labels} needs a teacher. "
                "Name one, or set train.labels=hard."
            )
        if self.teacher is None:
            raise _missing(recipe, "squeeze", "teacher", "`redistill run`")
        return self.teacher

    def require_images(self, recipe: Recipe) -> ImagesInfo:
        if self.images is None:
            raise _missing(recipe, "recover", "images", "set recover.dir to an image folder")
        return self.images

    def require_labels(self, recipe: Recipe) -> LabelsInfo:
        if self.labels is None:
            raise _missing(recipe, "relabel", "labels", "`redistill run`")
        return self.labels


def _missing(recipe: Recipe, stage: str, kind: str, otherwise: str) -> RedistillError:
    return RedistillError(
        f"{recipe.folder(stage)} holds no finished {kind}. Run `redistill {stage}` first, or {otherwise}."
    )


def with_own_labels(recipe: Recipe, products: Products | None = None) -> Recipe:
    """Settles `train.labels: own`: `image` if the images have labels, or are sure to get them, and else `hard`.

    With no `products`, the images are those on disk.
    """
    if recipe.train.labels != "own":
        return recipe
    has_labels = (recipe.folder("recover") / IMAGE_LABELS).is_file()
    if products and isinstance(products.images, PlannedImages):
        has_labels = products.images.made_with_labels and products.are_certain
    return changed(recipe, {"train.labels": "image" if has_labels else "hard"})


def needs_no_teacher(recipe: Recipe) -> str | None:
    """A run with images and labels but no teacher, as a published one has, needs only its student."""
    if recipe.teacher.weights or is_output(recipe.folder("squeeze")):
        return None
    images, labels = recipe.folder("recover"), recipe.train.labels
    has_labels = (images / IMAGE_LABELS).is_file() if labels == "image" else labels in ("hard", "own")
    if are_given(images) and has_labels:
        return f"{labels} labels need no teacher"
    if labels == "stored" and manifest_of(recipe, "relabel") and has_images(images):
        return "the images and labels are used as they are, without their teacher"
    return None


_DEEP_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Asked:
    """How a command asks for a stage."""

    alone: bool = False
    keys: frozenset[str] = frozenset()
    """The recipe keys that the user set."""


@dataclass(frozen=True)
class Status:
    """How a stage's folder compares with what the recipe asks for."""

    output: Output
    differences: list[str]
    """The reasons why the stored result cannot be kept."""
    done: bool

    @property
    def is_current(self) -> bool:
        return self.done and not self.differences


def status_of_files(recipe: Recipe, inputs: Products, output: Output, asked: Asked) -> Status:
    """The usual status: other settings or inputs are differences, and so are files that changed after writing."""
    manifest = output.manifest()
    if manifest is None or output.claim():  # A stage that was stopped while it rewrote a file will write it again.
        return Status(output, output.differences(), output.is_finished())
    problems = manifest.problems(output.folder, deep=manifest.bytes <= _DEEP_BYTES)
    changes = [f"{output.folder / name} {problem}" for name, problem in problems.items()]
    return Status(output, output.differences() + changes, done=manifest.spec.identity == output.spec.identity)


@dataclass(frozen=True)
class Work:
    summary: str
    files: Callable[[], list[str]]
    """The names of the files that the job will write. There may be millions, so they are listed only when needed."""
    disk_bytes: int
    cache_bytes: int
    """The size of the decoded images, were they all cached."""
    flops: float
    steps: int
    eager_cpu_flops: float = 0
    """The `flops` of a network that learns with BatchNorm, which a CPU does faster uncompiled.

    Compiling pays by fusing a network's norms, but BatchNorm is fast already, and a compiled max-pool is slow.
    """
    downloads: Sequence[Network] = ()
    uses_teacher: bool = False
    less_disk: str = "Free some space, or choose another run folder."
    on_its_ranks: Callable[[Runtime], AbstractContextManager[Runtime | None]] = nullcontext
    """Gives the runtime of the ranks that do the work, or None on a rank that sits it out."""


@dataclass(frozen=True)
class Job(ABC):
    """All that a stage will do. It has been checked as far as it can be before any stage has run."""

    recipe: Recipe
    inputs: Products
    output: Output
    work: Work
    outputs: Products
    """The products once the job has run."""

    @abstractmethod
    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        """Builds the stage, drives its steps, and stores its result."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """How a stage is planned, from the recipe and the products of the stages before it. None of these writes."""

    name: str
    spec: Callable[[Recipe, Products], Spec]
    """What the result is, whichever folder holds it."""
    plan: Callable[[Recipe, Products, Output], Job]
    compare: Callable[[Recipe, Products, Output, Asked], Status] = status_of_files
    reuse: str
    """Advice for someone whose recipe differs from what another run has made here."""
    unneeded: Callable[[Recipe, bool], str | None] = lambda recipe, alone: None
    """Why the recipe has no use for the stage, or "" to skip it in silence. The flag: it alone was asked for."""
    is_read: Callable[[Recipe], bool] = lambda recipe: False
    """Whether later stages use what is in its folder."""
    read: Callable[[Recipe, Products], Products] = lambda recipe, inputs: inputs
    """Adds what is on disk of this stage to the products, under the name that `STAGES` gives its kind of output."""
    settle: Callable[[Recipe, Recipe], Recipe] = lambda recipe, base: recipe
    """Replaces the stage's `auto` values before planning. `base` is the recipe without the keys of `--vary`."""
    runs_with: str | None = None
    """A later stage that brings this one along, even where it is asked for alone."""
    scored_on: Callable[[Recipe, Products], list[Any]] = lambda recipe, inputs: []
    """What changes the stage's score, though not its result. Stages that differ in it are separate tasks."""
    job_name: Callable[[Recipe], str] = lambda recipe: ""
    """Tells apart the jobs that may fill one folder at once."""

    def output(self, recipe: Recipe, inputs: Products) -> Output:
        """Ignores `data.skip_unreadable` if the stored stage finished without it, and so had nothing to skip."""
        spec = self.spec(recipe, inputs)
        if spec.settings.get("data.skip_unreadable") and (manifest := manifest_of(recipe, self.name)):
            strict = spec.model_copy(update={"settings": spec.settings | {"data.skip_unreadable": False}})
            if not manifest.spec.differences(strict):
                spec = strict
        return Output(recipe.folder(self.name), spec, self.job_name(recipe))

    def status(self, recipe: Recipe, inputs: Products, asked: Asked) -> Status:
        return self.compare(recipe, inputs, self.output(recipe, inputs), asked)
