"""Decide which stages have work, check them all, and only then run them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from redistill.errors import RedistillError
from redistill.recipe.saving import copies_to_save, to_yaml
from redistill.recipe.schema import STAGES, Recipe
from redistill.runtime.console import say, size_text
from redistill.runtime.context import Runtime
from redistill.runtime.failures import explained
from redistill.runtime.metrics import Monitor
from redistill.stages.inputs import Inputs
from redistill.stages.recover import Recover
from redistill.stages.relabel import Relabel
from redistill.stages.squeeze import Squeeze
from redistill.stages.stage import Needs, Stage
from redistill.stages.train import Train
from redistill.store.files import locked, require_space, write_whole
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.output import is_claimed

_STAGES: dict[str, type[Stage]] = {stage.name: stage for stage in (Squeeze, Recover, Relabel, Train)}


@dataclass
class Decision:
    stage: Stage
    verdict: str
    needs: Needs | None = None
    """None if the stage will not run."""
    redo: bool = False
    done: bool = False


def execute(
    recipe: Recipe,
    names: Sequence[str] = tuple(STAGES),
    overwrite: bool = False,
    dry_run: bool = False,
    runtime: Runtime | None = None,
) -> None:
    runtime = runtime or Runtime.start(recipe.runtime)
    with runtime.tuned():
        with explained():
            inputs = Inputs(recipe)
            decisions = _decide(inputs, names, overwrite)
            _announce(decisions, inputs.cache_bytes, dry_run)
            pending = [decision for decision in decisions if decision.needs]
            _require_disk(pending)
        if dry_run:
            return
        with explained(), runtime.watch.listening(), _taking_over(recipe, decisions, runtime):
            for decision in pending:
                # After the first, each stage reads its inputs from disk, where it had only been told what to expect.
                stage = decision.stage if decision is pending[0] else type(decision.stage)(Inputs(recipe, inputs))
                runtime.watch.stop_if_asked()
                with explained(stage.name):
                    _run(stage, decision.needs if stage is decision.stage else None, runtime)


def _decide(inputs: Inputs, names: Sequence[str], overwrite: bool) -> list[Decision]:
    decisions: list[Decision] = []
    alone = len(names) == 1
    for stage in (_STAGES[name](inputs) for name in names):
        reason = stage.unneeded() if alone else _teacher_unneeded(stage) or stage.unneeded()
        if reason and alone and stage.name == "recover":
            raise RedistillError(f"{reason}, so recover will not write there. Choose another recover.dir.")
        if reason and not (alone and stage.name == "relabel"):
            decisions.append(Decision(stage, f"not needed: {reason}"))
            continue
        differences = stage.differences()
        if differences and not overwrite:
            stage.output.check_free([])
            raise stage.output.refusal(differences)
        if not differences and stage.is_done(thorough=alone):
            decisions.append(Decision(stage, f"done, in {stage.folder}", done=True))
            continue
        needs = stage.prepare()
        stage.output.check_free(needs.files)
        verb = "will redo" if differences else "will go on" if stage.output.ours() else "will run"
        decisions.append(Decision(stage, f"{verb}: {needs.work}", needs, redo=bool(differences)))
    return decisions


def _teacher_unneeded(stage: Stage) -> str | None:
    """A run with images and labels but no teacher, as a published one has, needs only its student."""
    recipe, inputs = stage.recipe, stage.inputs
    if stage.name == "train" or inputs.teachers.available or is_claimed(recipe.folder("squeeze")):
        return None
    if recipe.train.labels == "hard" and inputs.images_are_given:
        return "hard labels need no teacher"
    published = recipe.train.labels == "stored" and read_manifest(recipe.folder("relabel") / MANIFEST)
    return "the images and labels are used as they are, without their teacher" if published else None


def _announce(decisions: list[Decision], capacity: int, dry_run: bool) -> None:
    for decision in decisions:
        say(f"{decision.stage.name:8} {decision.verdict}")
        if dry_run and (needs := decision.needs):
            cache = size_text(min(needs.cache_bytes, capacity))
            streamed = f" of {size_text(needs.cache_bytes)} (the rest is read from disk)" * (
                needs.cache_bytes > capacity
            )
            say(
                f"{'':8} {needs.steps:,} steps, {needs.flops / 1e12:,.1f} TFLOP; disk "
                f"{size_text(needs.disk_bytes)}; cache {cache}{streamed}"
            )


def _require_disk(pending: list[Decision]) -> None:
    for decision in pending:
        assert decision.needs is not None
        folder = decision.stage.folder
        written = sum(path.stat().st_size for name in decision.stage.output.ours() if (path := folder / name).exists())
        require_space(folder, decision.needs.disk_bytes - written, decision.needs.less_disk)


@contextmanager
def _taking_over(recipe: Recipe, decisions: list[Decision], runtime: Runtime) -> Iterator[None]:
    """Rank 0 locks the folders, clears what is to be redone, and saves the recipe."""
    pending = [decision for decision in decisions if decision.needs]
    running = [decision.stage.name for decision in pending]

    def take_over() -> None:
        # A stage that was killed between its manifest and its clean-up still has its claim.
        untidy = [d.stage for d in decisions if d.done and d.stage.output.claim()]
        if pending or untidy:
            locks.enter_context(locked(recipe.run_dir))
        for stage in [decision.stage for decision in pending] + untidy:
            locks.enter_context(stage.output.locked())
        for stage in untidy:
            stage.output.tidy()
        for decision in reversed(pending):
            if decision.redo:
                decision.stage.output.clear()
        finished = [name for name in STAGES if name not in running and (recipe.folder(name) / MANIFEST).exists()]
        for path, copy in copies_to_save(recipe, running, finished).items() if pending else ():
            write_whole(path, to_yaml(copy).encode())

    with ExitStack() as locks:
        runtime.ranks.gather(None)  # No rank is still deciding.
        runtime.ranks.from_first(take_over)
        yield


def _run(stage: Stage, needs: Needs | None, runtime: Runtime) -> None:
    recipe, ranks = stage.recipe, runtime.ranks
    needs = needs or stage.prepare()
    runtime = runtime.for_job(stage.name, needs.flops, needs.steps, stage.output.earlier_choices())
    ranks.gather(None)
    ranks.from_first(lambda: stage.output.begin(needs.files, runtime.choices()))
    where = f"{runtime.device.type}{f' x {ranks.size}' * (ranks.size > 1)}"
    say(f"{stage.name}: on {where}, {runtime.precision}{', compiled' * runtime.compile}")
    elsewhere = stage.folder.resolve() != (recipe.run_dir / STAGES[stage.name]).resolve()
    name = f"{stage.name}-{stage.folder.resolve().name}" if elsewhere else stage.name
    with closing(Monitor(recipe.run_dir, name, to_yaml(recipe), writes=ranks.first)) as monitor:
        stage.run(runtime, monitor)
    ranks.gather(None)  # The manifest is written.
