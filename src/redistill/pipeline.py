"""Plan every stage, check the whole plan, and only then run it. Nothing here names a stage."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from redistill.batches.cache import capacity_bytes
from redistill.models.weights import fetch_state
from redistill.planning.consequences import Consequences, consequences_of
from redistill.planning.decisions import Decisions, decide
from redistill.planning.folders import check_places, check_writes, log_name
from redistill.planning.relevance import tell_of_idle_keys
from redistill.recipe.saved import RUN_MARKER
from redistill.recipe.saving import to_yaml
from redistill.recipe.schema import STAGES, Recipe
from redistill.runtime.console import no_repeats, say, size_text
from redistill.runtime.context import Runtime
from redistill.runtime.failures import explained
from redistill.runtime.metrics import Monitor
from redistill.sources.split import Split
from redistill.stages import origins
from redistill.stages.order import read_products
from redistill.stages.stage import Job, Stage, Work
from redistill.store.files import locked, require_space, write_whole
from redistill.store.places import mark_owner, other_owner
from redistill.training.trials import estimate, estimate_text


def execute(
    recipe: Recipe,
    names: Sequence[str] = tuple(STAGES),
    overwrite: bool = False,
    dry_run: bool = False,
    runtime: Runtime | None = None,
    split: Split | None = None,
) -> Decisions:
    """Run those of the named stages that have work to do. `split` spares reading the recipe's real images again."""
    runtime = runtime or Runtime.start(recipe.runtime)
    with runtime.tuned(), no_repeats(), explained():
        decisions, consequences = plan_command(recipe, names, overwrite, split)
        _announce(decisions, dry_run, runtime)
        if dry_run:
            return decisions
        _download(decisions)
        with runtime.watch.listening(), _taking_over(decisions, consequences, runtime):
            for place, (decision, job) in enumerate(decisions.jobs):
                stage = decision.stage
                runtime.watch.stop_if_asked()
                with explained(stage.name):
                    if place:  # What was a prediction is now on disk, and the job is planned from that.
                        job = stage.plan(job.recipe, read_products(job.recipe, stage.name, job.before.split))
                    _run(stage, job, runtime)
    return decisions


def plan_command(
    recipe: Recipe, names: Sequence[str], overwrite: bool, split: Split | None = None
) -> tuple[Decisions, Consequences]:
    """Every check that can be made before any work. It writes nothing."""
    check_places(recipe)
    decisions = decide(recipe, names, overwrite, split or Split(recipe.data, recipe.split_seed))
    check_writes(decisions)
    for _, job in decisions.jobs:
        folder = job.output.folder
        written = sum(path.stat().st_size for name in job.output.ours() if (path := folder / name).exists())
        require_space(folder, job.work.disk_bytes - written, job.work.less_disk)
    consequences = consequences_of(decisions)
    tell_of_idle_keys(decisions)
    return decisions, consequences


def _announce(decisions: Decisions, dry_run: bool, runtime: Runtime) -> None:
    for decision in decisions.stages:
        if decision.verdict:
            say(f"{decision.stage.name:8} {decision.verdict}")
        if dry_run and decision.job:
            say(f"{'':8} {_cost_text(decision.job.work, capacity_bytes(decisions.recipe.data.cache_mb))}")
            if decision.stage.trials:
                say(f"{'':8} {estimate_text(decision.stage.trials(decision.job, runtime), runtime)}")


def estimated_seconds(stage: Stage, job: Job, runtime: Runtime) -> float:
    """On this machine, from a few timed steps. It takes a few seconds, and writes nothing."""
    with runtime.tuned():
        trials = stage.trials(job, runtime) if stage.trials else []
        return sum(estimate(trial, runtime)[0] for trial in trials if trial.total_rows)


def _cost_text(work: Work, cache_capacity: int) -> str:
    cache = size_text(work.cache_bytes)
    if work.cache_bytes > cache_capacity:
        cache = f"{size_text(cache_capacity)} of {cache} (the rest is read from disk)"
    return f"{work.steps:,} steps, {work.flops / 1e12:,.1f} TFLOP; disk {size_text(work.disk_bytes)}; cache {cache}"


def _download(decisions: Decisions) -> None:
    """Before anything is cleared, so that a machine with no network loses nothing."""
    for network in {network for _, job in decisions.jobs for network in job.work.downloads}:
        fetch_state(network.model, network.weights, 224)


@contextmanager
def _taking_over(decisions: Decisions, consequences: Consequences, runtime: Runtime) -> Iterator[None]:
    """Rank 0 locks the folders, clears what is to be redone, and saves the recipe."""
    run_dir = decisions.recipe.run_dir

    def take_over() -> None:
        written = [job.output for _, job in decisions.jobs]
        cleared = [job.output for decision, job in decisions.jobs if decision.redo] + consequences.stale
        # A stage that was killed between its manifest and its clean-up still has its claim.
        done = [decision.output for decision in decisions.stages if decision.output and not decision.job]
        untidy = [output for output in done if output.claim() and not other_owner(output.folder, run_dir)]
        if written or untidy:
            locks.enter_context(locked(run_dir))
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


def _run(stage: Stage, job: Job, runtime: Runtime) -> None:
    recipe, ranks = job.recipe, runtime.ranks
    runtime = runtime.for_job(stage.name, job.work.flops, job.work.steps, job.output.earlier_choices())
    ranks.gather(None)
    ranks.from_first(lambda: _claim(job, runtime))
    device = runtime.device.type if ranks.size == 1 else f"{runtime.device.type} x {ranks.size}"
    say(f"{stage.name}: on {device}, {runtime.precision}{', compiled' if runtime.compile else ''}")
    monitor = Monitor(recipe.run_dir, log_name(recipe, stage.name), to_yaml(recipe), writes=ranks.first)
    with closing(monitor), job.on_its_ranks(runtime) as working:
        if working is not None:
            stage.run(job, working, monitor)
    ranks.gather(None)  # The manifest is written.


def _claim(job: Job, runtime: Runtime) -> None:
    output, run_dir = job.output, job.recipe.run_dir
    output.begin(job.work.files(), runtime.choices())
    if not output.job:  # A folder that several jobs fill is no one run's.
        mark_owner(output.folder, run_dir)
    for origin in origins.origins_of(output.spec, output.folder):
        origins.record(origin, job.before.split, run_dir)
