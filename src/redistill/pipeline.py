"""Plan every stage, check the whole plan, and only then run it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from redistill.jobs import origins
from redistill.jobs.job import Job
from redistill.jobs.order import read_products
from redistill.jobs.scoring import check_teacher
from redistill.models.weights import fetch_state
from redistill.planning.consequences import Consequences, consequences_of
from redistill.planning.costs import cost_of, duration_text
from redistill.planning.folders import check_writes, log_name
from redistill.planning.idle_keys import tell_of_idle_keys
from redistill.planning.planner import Planner, RunPlan
from redistill.recipe.loading import NOTHING_STATED, Stated, to_yaml
from redistill.recipe.schema import DEFAULTS, STAGES, Recipe
from redistill.recipe.stored import RUN_MARKER, is_run_folder
from redistill.runtime.console import no_repeats, say
from redistill.runtime.context import Runtime
from redistill.runtime.failures import explained
from redistill.runtime.metrics import Monitor
from redistill.store.files import locked, write_whole
from redistill.store.output import mark_owner, other_owner


def execute(
    recipe: Recipe,
    names: Sequence[str] = tuple(STAGES),
    overwrite: bool = False,
    dry_run: bool = False,
    stated: Stated = NOTHING_STATED,
) -> RunPlan:
    """Run those of the named stages that have work to do."""
    runtime = Runtime.start(recipe.runtime)
    with runtime.tuned(), no_repeats(), explained():
        plan = Planner(overwrite).plan(recipe, stated, names)
        carry_out(plan, check(plan), runtime, dry_run)
    return plan


def check(plan: RunPlan) -> Consequences:
    """Every check of a whole plan that can be made before any work. It writes nothing."""
    check_writes(plan.recipe, {task.stage.name: job for task, job in plan.jobs})
    consequences = consequences_of(plan)
    tell_of_idle_keys(plan)
    return consequences


def carry_out(plan: RunPlan, consequences: Consequences, runtime: Runtime, dry_run: bool = False) -> None:
    """Print a checked plan, and run its jobs."""
    _announce(plan, dry_run, runtime)
    if dry_run:
        return
    _prepare(plan, runtime)
    with runtime.watch.listening(), _taking_over(plan, consequences, runtime):
        for task, job in plan.jobs:
            stage = task.stage
            if not task.inputs.are_certain:
                inputs = read_products(task.recipe, stage.name, task.inputs.split)
                job = stage.plan(task.recipe, inputs, stage.output(task.recipe, inputs))
                say(f"{stage.name:8} planned again, from what is now on disk: {job.work.summary}")
            if job.work.uses_teacher:  # A teacher that squeeze has just trained is yet to see the user's own images.
                check_teacher(job.recipe, job.inputs, runtime)
            with explained(stage.name):
                _run(stage.name, job, runtime)


def _announce(plan: RunPlan, dry_run: bool, runtime: Runtime) -> None:
    total = 0.0
    for task in plan.stages:
        if task.verdict:
            say(f"{task.stage.name:8} {task.verdict}")
        if dry_run and task.job:
            seconds, lines = cost_of(task.job, runtime)
            total += seconds
            say("\n".join(f"{'':8} {line}" for line in lines))
    if total:
        say(f"{'total':8} about {duration_text(total)}")


def _prepare(plan: RunPlan, runtime: Runtime) -> None:
    """Before anything is cleared, so that a machine with no network, or a wrong teacher, loses nothing."""
    for network in {network for _, job in plan.jobs for network in job.work.downloads}:
        fetch_state(network.model, network.weights)
    for _, job in plan.jobs[:1]:
        if job.work.uses_teacher:
            check_teacher(job.recipe, job.inputs, runtime)


@contextmanager
def _taking_over(plan: RunPlan, consequences: Consequences, runtime: Runtime) -> Iterator[None]:
    """Rank 0 locks the folders, clears what is to be redone, and saves the recipe."""
    run_dir = plan.recipe.run_dir

    def take_over() -> None:
        written = [job.output for _, job in plan.jobs]
        cleared = [job.output for task, job in plan.jobs if task.redo] + consequences.stale
        # A stage that was killed between its manifest and its clean-up still has its claim.
        done = [task.output for task in plan.stages if task.output and not task.job]
        untidy = [output for output in done if output.claim() and not other_owner(output.folder, run_dir)]
        if written or untidy:
            is_new = not is_run_folder(run_dir)
            locks.enter_context(locked(run_dir))
            if is_new and not (run_dir / RUN_MARKER).exists():
                write_whole(run_dir / RUN_MARKER, json.dumps(DEFAULTS).encode())
            (run_dir / RUN_MARKER).touch()
        for output in written + untidy + consequences.stale:
            locks.enter_context(output.locked())
        for output in untidy:
            output.tidy()
        for output in reversed(cleared):
            output.clear()
        for path, recipe in consequences.recipes.items():
            write_whole(path, to_yaml(recipe).encode())

    with ExitStack() as locks:
        runtime.ranks.gather(None)  # No rank is still deciding.
        runtime.ranks.from_first(take_over)
        yield


def _run(name: str, job: Job, runtime: Runtime) -> None:
    """Settle the job's precision, claim its folder, open its logs, and run it on the ranks that take part."""
    recipe, ranks = job.recipe, runtime.ranks
    runtime.watch.stop_if_asked()
    flops = job.work.flops - job.work.eager_cpu_flops * (runtime.device.type == "cpu")
    runtime = runtime.for_job(name, flops, job.work.steps, job.output.earlier_choices())
    ranks.gather(None)
    ranks.from_first(lambda: _claim(job, runtime))
    device = runtime.device.type if ranks.size == 1 else f"{runtime.device.type} x {ranks.size}"
    say(f"{name}: on {device}, {runtime.precision}{', compiled' if runtime.compile else ''}")
    monitor = Monitor(recipe.run_dir, log_name(recipe, name), to_yaml(recipe), writes=ranks.first)
    with closing(monitor), job.work.on_its_ranks(runtime) as working:
        if working is not None:
            job.run(working, monitor)
    ranks.gather(None)  # The manifest is written.


def _claim(job: Job, runtime: Runtime) -> None:
    output, run_dir = job.output, job.recipe.run_dir
    output.begin(job.work.files(), runtime.choices())
    if not output.job:  # A folder that several jobs fill is no one run's.
        mark_owner(output.folder, run_dir)
    for origin in origins.origins_of(output.spec, output.folder):
        origins.record(origin, job.inputs.split, run_dir)
