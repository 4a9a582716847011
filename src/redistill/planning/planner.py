"""The one planner: recipes in, tasks out. It writes nothing.

    planner = Planner(overwrite=False)
    planner.plan(recipe).jobs                      # `run`: what is left to do in the recipe's own folders
    planner.plan(other, pool=Path("table/runs"))   # `compare`: a stage that both recipes need is one task

A task is found by its stage's identity, which does not depend on any folder.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from redistill.errors import RedistillError
from redistill.jobs.job import Asked, Job, Products, Stage, Status, with_own_labels
from redistill.jobs.order import ORDER, stages_before
from redistill.planning.folders import check_places, with_folders
from redistill.planning.image_choices import Splits, with_image_choices
from redistill.planning.recorded import with_recorded_settings, with_recorded_split
from redistill.recipe.loading import NOTHING_STATED, Stated
from redistill.recipe.schema import STAGES, Recipe
from redistill.runtime.console import notice
from redistill.store.files import digest_of_json
from redistill.store.manifest import MANIFEST, REAL_IMAGES, Spec, read_manifest
from redistill.store.output import Output, other_owner

_OTHER_IMAGES = (
    "To add classes or images, run `redistill add THIS_RUN NEW_PHOTOS --out NEW_RUN`. This run stays as it is, and "
    "may hold the only copy of what its real images taught: --overwrite would delete that."
)

_Reasons = dict[Stage, str | None]
"""Why each stage is used as it is. None for one that must be done."""


@dataclass(frozen=True, eq=False)
class Task:
    """One stage in one folder, which any number of recipes may need."""

    stage: Stage
    recipe: Recipe
    """Its run folder is the one that the stage runs in."""
    inputs: Products
    outputs: Products
    verdict: str | None
    """The stage's line in the printed plan, if it has one."""
    output: Output | None = None
    """None for a stage whose folder is used as it is, or not at all."""
    job: Job | None = None
    """None for a stage that will not run."""
    redo: bool = False


@dataclass(frozen=True)
class RunPlan:
    """One recipe's tasks, in order."""

    recipe: Recipe
    """With the settings of the stages that are used as they are, and the folders of those that are shared."""
    stated: Stated
    stages: list[Task]
    products: Products
    """The teacher, images and labels once every task has run."""
    overwrite: bool

    @property
    def jobs(self) -> list[tuple[Task, Job]]:
        return [(task, task.job) for task in self.stages if task.job]


class Planner:
    def __init__(
        self,
        overwrite: bool,
        splits: Splits | None = None,
        runtime_keys: Sequence[str] = (),
    ) -> None:
        """`splits`: an earlier planner's, to spare reading the real images again.

        `runtime_keys`: the `runtime.*` keys that are varied. They are no part of an identity, yet set tasks apart.
        """
        self.overwrite = overwrite
        self.splits = splits or Splits()
        self._runtime_keys = runtime_keys
        self._tasks: dict[str, Task] = {}
        self._specs_in = cache(_specs_in)

    def plan(
        self,
        recipe: Recipe,
        stated: Stated = NOTHING_STATED,
        names: Sequence[str] = tuple(STAGES),
        pool: Path | None = None,
    ) -> RunPlan:
        """The named stages, after those before them, which are used as they are.

        With a `pool`, a stage that is not done in the recipe's own folder gets a run folder of its own in the pool.
        """
        if pool is None:
            check_places(recipe)
        stages = list(ORDER.values())[: max(map(list(ORDER).index, names)) + 1]
        asked = Asked(alone=len(names) == 1, keys=stated.anywhere)
        names = [*names, *(stage.name for stage in stages if stage.runs_with in names)]
        reasons = {stage: stage.unneeded(recipe, asked.alone) if stage.name in names else "" for stage in stages}
        recipe = self._settled(recipe, stated, names, reasons)

        products, tasks = Products(self.splits(recipe.data, recipe.split_seed)), []
        for stage, reason in reasons.items():
            if reason is None:
                task, outputs = self._shared_task(stage, recipe, products, asked, pool)
                if (folder := task.recipe.folder(stage.name)) != recipe.folder(stage.name):
                    recipe = with_folders(recipe, recipe.run_dir, {stage.name: folder})
            else:
                outputs = stage.read(recipe, products)
                task = Task(stage, recipe, products, outputs, reason and f"not needed: {reason}")
            tasks.append(task)
            products = outputs
            if products.images and products.are_certain:
                recipe = with_own_labels(recipe, products)
        return RunPlan(recipe, stated, tasks, products, self.overwrite)

    def _settled(self, recipe: Recipe, stated: Stated, names: Sequence[str], reasons: _Reasons) -> Recipe:
        """The recipe with what stored stages record, and with each `auto` that must be the same in every stage."""
        split = self.splits(recipe.data, recipe.split_seed)
        recipe = with_recorded_split(recipe, stated, split, list(reasons), names, self.overwrite)
        is_asked = {stage.name: reason is None for stage, reason in reasons.items()}
        recipe = with_image_choices(recipe, self.splits, is_asked, self.overwrite)
        for stage, reason in reasons.items():
            if reason is not None:
                recipe = with_recorded_settings(recipe, stated, stage)
        for stage in reasons:
            recipe = stage.settle(recipe, recipe)
        return recipe

    def _shared_task(
        self, stage: Stage, recipe: Recipe, inputs: Products, asked: Asked, pool: Path | None
    ) -> tuple[Task, Products]:
        """The one task that has this identity, and this recipe's products once that task has run."""
        spec = stage.spec(recipe, inputs)
        parts = [spec.identity, recipe.settings(*self._runtime_keys)]
        key = f"{stage.name}-{digest_of_json(parts + stage.scored_on(recipe, inputs))[:10]}"
        if key not in self._tasks:
            run_dir = pool and pool / key
            if run_dir and not run_dir.exists() and not self._runtime_keys:
                older = (_moved(recipe, stage, folder) for folder in self._renamed(run_dir.parent, stage, spec))
                run_dir = next((one.run_dir for one in older if stage.status(one, inputs, asked).is_current), run_dir)
            self._tasks[key] = self._task(stage, recipe, inputs, asked, run_dir)
        task = self._tasks[key]
        made = task.outputs
        if task.recipe.teacher != recipe.teacher:  # An ensemble is part of the product, though squeeze trains none.
            made = self._task(stage, task.recipe.model_copy(update={"teacher": recipe.teacher}), inputs, asked).outputs
        product = {kind: value for kind, value in vars(made).items() if kind == STAGES[stage.name]}
        return task, replace(inputs, are_certain=inputs.are_certain and made.are_certain, **product)

    def _renamed(self, pool: Path, stage: Stage, spec: Spec) -> Iterator[Path]:
        """The pool's folders that hold this result under another identity, as a release with fewer keys made it."""
        for folder, stored in self._specs_in(pool, stage.name).items():
            if stored.lineage != spec.lineage and stored.extent == spec.extent and not stored.differences(spec):
                yield folder

    def _task(self, stage: Stage, recipe: Recipe, inputs: Products, asked: Asked, run_dir: Path | None = None) -> Task:
        """In the recipe's own folder if the stage is done there, or if there is no other `run_dir` to run in."""
        status = stage.status(recipe, inputs, asked)
        if run_dir and (not status.is_current or self._runtime_keys):
            if status.differences and getattr(recipe, stage.name).dir:
                notice(f"{status.output.folder} was made with other settings, so some rows get a folder in its place")
            recipe = _moved(recipe, stage, run_dir)
            status = stage.status(recipe, inputs, asked)
        output = status.output
        if status.is_current:
            return Task(stage, recipe, inputs, stage.read(recipe, inputs), f"done, in {output.folder}", output)
        if status.differences:
            self._require_redo(stage, recipe, status)
        job = stage.plan(recipe, inputs, output)
        if output.folder.exists():
            output.check_free(job.work.files())
        verb = "will run"
        if output.ours():
            verb = "will redo" if status.differences else "will go on"
        verdict = f"{verb}: {job.work.summary}"
        return Task(stage, recipe, inputs, job.outputs, verdict, output, job, redo=bool(status.differences))

    def _require_redo(self, stage: Stage, recipe: Recipe, status: Status) -> None:
        """Refuse, unless what is in the stage's folder may be cleared."""
        output, differences = status.output, status.differences
        output.check_free([])
        if owner := other_owner(output.folder, recipe.run_dir):
            raise output.refusal(differences, f"It belongs to the run {owner}, so it is only read. {stage.reuse}")
        if not self.overwrite and f"its input changed: the {REAL_IMAGES}" in differences:
            raise output.refusal(differences, _OTHER_IMAGES)
        if not self.overwrite:
            raise output.refusal(differences)


def _moved(recipe: Recipe, stage: Stage, run_dir: Path) -> Recipe:
    """The recipe with this stage, and those after it, in another run folder."""
    earlier = {name: recipe.folder(name) for name in stages_before(stage.name)}
    return with_folders(recipe, run_dir, dict.fromkeys(STAGES) | earlier)


def _specs_in(pool: Path, stage: str) -> dict[Path, Spec]:
    """The spec of each finished run folder of the stage. A damaged folder is refused only if a recipe needs it."""
    found = {}
    for folder in sorted(pool.glob(f"{stage}-*")):
        with suppress(RedistillError):
            if manifest := read_manifest(folder / STAGES[stage] / MANIFEST):
                found[folder] = manifest.spec
    return found
