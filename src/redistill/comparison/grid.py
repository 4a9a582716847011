"""A grid of cells: each is a recipe, trained with several seeds, beside its baselines.

`compare` has a cell for each combination of settings, and `evaluate` one for each student and kind of label.
"""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from redistill.comparison import baselines, figures
from redistill.comparison.curves import link_curves
from redistill.errors import RedistillError
from redistill.jobs.job import with_own_labels
from redistill.pipeline import carry_out, check
from redistill.planning.costs import estimated_seconds
from redistill.planning.planner import Planner, RunPlan, Task
from redistill.recipe.loading import NOTHING_STATED, Stated
from redistill.recipe.schema import STAGES, Recipe, Recover
from redistill.runtime.console import notice, say, size_text
from redistill.runtime.context import Runtime
from redistill.runtime.failures import explained
from redistill.runtime.ranks import Ranks


@dataclass(eq=False)
class Cell:
    settings: dict[str, Any]
    recipe: Recipe
    stated: Stated
    baselines: Sequence[str]
    """Any of `random`, `coreset`, `hard`, `full` and `converged`."""
    is_the_runs_own: bool = False
    """Whether its first seed is trained in the recipe's own folders, rather than in the grid's."""

    @property
    def title(self) -> str:
        return figures.title_of(self.settings) or "the recipe"


@dataclass
class Trial:
    """One student, with all that leads to it."""

    cell: Cell
    images: str
    """`distilled`, or the name of a baseline."""
    seed: int
    """From 1."""
    title: str
    plan: RunPlan


@dataclass(frozen=True)
class Options:
    """The flags that `compare` and `evaluate` share."""

    seeds: int
    full_data: bool
    full_epochs: int
    overwrite: bool
    dry_run: bool
    redraw: bool
    """Whether a seed changes the set's images and views too, or only its student's first weights."""


class Grid:
    def __init__(self, planner: Planner, out: Path, base: Recover, options: Options, go_on: bool) -> None:
        """`base`: what the cells' recover settings were varied from. With `go_on`, a failure is only recorded."""
        self._planner, self._out, self._base, self._options, self._go_on = planner, out, base, options, go_on
        self.trials: list[Trial] = []
        self.errors: dict[tuple[Cell, str], str] = {}
        """By cell, and `distilled` or a baseline's name: why a seed was refused, or failed."""

    def plan(self, cells: Sequence[Cell]) -> None:
        options = self._options
        seeded = ["recover", "relabel", "train"] if options.redraw else ["train"]
        for cell, number in product(cells, range(options.seeds)):
            if trial := self._add(cell, "distilled", number + 1, baselines.reseeded(cell.recipe, number, seeded)):
                self._add_baselines(trial)
        # These come last, as they may copy the real images, and a command that is refused must write nothing.
        for trial in [trial for trial in self.trials if trial.images == "distilled"]:
            for name, epochs in (("full", None), ("converged", options.full_epochs)):
                if name not in trial.cell.baselines:
                    continue
                recipe = baselines.all_real_images(trial.plan, epochs, self._out / "runs", write=not options.dry_run)
                if recipe.folder("recover").exists():
                    self._add(trial.cell, name, trial.seed, recipe)
                else:
                    notice("the students on all the real images are not listed, as those are yet to be copied")

    def _add_baselines(self, trial: Trial) -> None:
        cell, plan = trial.cell, trial.plan
        if plan.products.split.val is None:
            raise RedistillError("students are compared on validation images. Set data.val.")
        for method in (name for name in ("random", "coreset") if name in cell.baselines):
            try:
                recipe = baselines.real_images(plan, self._base, method)
            except RedistillError as error:
                if not self._go_on:
                    raise
                notice(f"there is no improvement over {method}: {error}")
                continue
            if method == "random" and not self._options.redraw:  # Which images were drawn is most of its spread.
                recipe = baselines.reseeded(recipe, trial.seed - 1, ["recover"])
            self._add(cell, method, trial.seed, recipe)
        if "hard" in cell.baselines:
            self._add(cell, "hard", trial.seed, baselines.under_labels(plan.recipe, "hard"))

    def _add(self, cell: Cell, images: str, seed: int, recipe: Recipe) -> Trial | None:
        is_baseline = images != "distilled"
        pool = None if cell.is_the_runs_own and seed == 1 and not is_baseline else self._out / "runs"
        try:
            plan = self._planner.plan(recipe, NOTHING_STATED if is_baseline else cell.stated, pool=pool)
        except RedistillError as error:
            if not self._go_on:
                raise
            self.errors.setdefault((cell, images), str(error))
            return None
        title = f"{cell.title}, seed {seed} of {self._options.seeds}" + f" ({images})" * is_baseline
        plan = replace(plan, recipe=with_own_labels(plan.recipe, plan.products))
        self.trials.append(Trial(cell, images, seed, title, plan))
        return self.trials[-1]

    def tasks(self) -> dict[Task, list[Trial]]:
        """Every stage that is done or will run, in order, with the trials that need it."""
        found: dict[Task, list[Trial]] = {}
        for trial in self.trials:
            for task in trial.plan.stages:
                if task.output:
                    found.setdefault(task, []).append(trial)
        return dict(sorted(found.items(), key=lambda pair: list(STAGES).index(pair[0].stage.name)))

    def list_work(self, runtime: Runtime) -> None:
        """For `--dry-run`."""
        tasks = self.tasks()
        jobs = [(task.stage.name, task.job, trials[0].title) for task, trials in tasks.items() if task.job]
        timed: dict[str, float] = {}  # By summary, as seeds and learning rates do not change the time.
        for stage, job, title in jobs:
            if (summary := job.work.summary) not in timed:
                timed[summary] = estimated_seconds(job, runtime)
            say(f"{stage:8} will run: {summary}, in about {tqdm.format_interval(timed[summary])}, for {title}")
        time = tqdm.format_interval(sum(timed[job.work.summary] for _, job, _ in jobs))
        say(
            f"{len(jobs)} stages will run, and {len(tasks) - len(jobs)} are done. They take about {time} on one rank, "
            f"and {size_text(sum(job.work.disk_bytes for _, job, _ in jobs))} of disk."
        )

    def run(self, runtime: Runtime, skip: Sequence[Task] = ()) -> None:
        """Each task runs on one rank, so that no result depends on the number of ranks."""
        ranks, tasks = runtime.ranks, self.tasks()
        pending = [task for task in tasks if task.job and task not in skip]
        blocked: set[Task] = set()
        ranks.gather(None)  # No rank is still planning.
        if ranks.first:
            link_curves(self._out / "tensorboard", {task: _shared_title(trials) for task, trials in tasks.items()})
        for stage in STAGES:
            ready = [task for task in pending if task.stage.name == stage and task not in blocked]
            errors: list[str | None] = [None] * len(ready)
            with runtime.watch.listening(), ranks.apart():
                for at, task in ranks.share(list(enumerate(ready))):
                    trial = tasks[task][0]
                    print(f"[{pending.index(task) + 1}/{len(pending)}] {stage} for {trial.title}", flush=True)
                    errors[at] = self._run(task, trial, runtime)
            for task, *of_ranks in zip(ready, *ranks.gather(errors), strict=True):
                for trial, error in product(tasks[task], filter(None, of_ranks)):
                    self.errors.setdefault((trial.cell, trial.images), error)
                    blocked.update(trial.plan.stages[trial.plan.stages.index(task) :])

    def _run(self, task: Task, trial: Trial, runtime: Runtime) -> str | None:
        """Runs the stage as its own command would, in its own run folder. Returns why it failed."""
        recipe, planner = task.recipe, Planner(self._planner.overwrite, self._planner.splits)
        try:
            own = runtime if recipe.runtime == runtime.settings else Runtime.start(recipe.runtime)
            alone = replace(own, ranks=Ranks(), watch=runtime.watch)
            with alone.tuned(), explained():
                plan = planner.plan(recipe, Stated(trial.plan.stated.anywhere), [task.stage.name])
                carry_out(plan, check(plan), alone)
        except Exception as error:
            if not self._go_on:
                raise
            if not isinstance(error, RedistillError):  # Most likely in a plug-in, whose author needs to see where.
                traceback.print_exc()
            text = str(error) if isinstance(error, RedistillError) else f"{type(error).__name__}: {error}"
            print(f"failed: {task.stage.name} for {trial.title}: {text}", file=sys.stderr, flush=True)
            return text
        return None

    def scores(self, cell: Cell) -> dict[str, dict[str, Any]]:
        """The figures of `distilled` and of each baseline, where every seed has been trained."""
        recipes: dict[str, list[Recipe]] = {}
        for trial in self.trials:
            if trial.cell is cell and (cell, trial.images) not in self.errors:
                recipes.setdefault(trial.images, []).append(trial.plan.recipe)
        return {images: figures.summary(seeds) for images, seeds in recipes.items()}


def _shared_title(trials: list[Trial]) -> str:
    """What the trials that need one stage have in common: their settings, their seed, and their baseline's name."""
    first = trials[0]
    shared = {k: v for k, v in first.cell.settings.items() if all(trial.cell.settings[k] == v for trial in trials)}
    parts = [figures.title_of(shared)]
    if all(trial.seed == first.seed for trial in trials):
        parts.append(f"seed {first.seed}")
    if all(trial.images != "distilled" for trial in trials):
        parts.append(first.images)
    return ", ".join(filter(None, parts)) or "all"
