"""For each stage up to the last one asked for: is it used as it is, done, or to be run?"""

from collections.abc import Sequence
from dataclasses import dataclass

from redistill.planning.recorded import with_recorded_settings, with_recorded_split
from redistill.recipe.schema import Recipe
from redistill.sources.split import Split
from redistill.stages.order import ORDER
from redistill.stages.products import Products
from redistill.stages.stage import Job, Stage
from redistill.store.output import Output
from redistill.store.places import other_owner


@dataclass(frozen=True)
class Decision:
    stage: Stage
    before: Products
    after: Products
    verdict: str | None
    """None for a stage that was not asked for."""
    output: Output | None = None
    """None for a stage whose folder is used as it is, or not at all."""
    job: Job | None = None
    """None for a stage that will not run."""
    redo: bool = False


@dataclass(frozen=True)
class Decisions:
    recipe: Recipe
    """The command's, with the settings and the split of whatever is used as it is."""
    stages: list[Decision]
    overwrite: bool

    @property
    def jobs(self) -> list[tuple[Decision, Job]]:
        return [(decision, decision.job) for decision in self.stages if decision.job]


def decide(recipe: Recipe, names: Sequence[str], overwrite: bool, split: Split) -> Decisions:
    stages = list(ORDER.values())[: max(map(list(ORDER).index, names)) + 1]
    recipe, split = with_recorded_split(recipe, split, stages, names, overwrite)
    products = Products(split)
    alone = len(names) == 1
    decisions = []
    for stage in stages:
        reason = stage.unneeded(recipe, products, alone) if stage.name in names else None
        if stage.name in names and reason is None:
            decision = _decide_on(stage, recipe, products, alone, overwrite)
        else:
            recipe = with_recorded_settings(recipe, stage)
            verdict = None if reason is None else f"not needed: {reason}"
            decision = Decision(stage, products, stage.read(recipe, products), verdict)
        decisions.append(decision)
        products = decision.after
    return Decisions(recipe, decisions, overwrite)


def _decide_on(stage: Stage, recipe: Recipe, before: Products, alone: bool, overwrite: bool) -> Decision:
    status = stage.status(recipe, before, alone)
    output, differences = status.output, status.differences
    if status.done and not differences:
        return Decision(stage, before, stage.read(recipe, before), f"done, in {output.folder}", output)
    if differences:
        output.check_free([])
        if owner := other_owner(output.folder, recipe.run_dir):
            raise output.refusal(differences, f"It belongs to the run {owner}, so it is only read. {stage.reuse}")
        if not overwrite:
            raise output.refusal(differences)

    job = stage.plan(recipe, before)
    if output.folder.exists():
        output.check_free(job.work.files())
    verb = "will run"
    if output.ours():
        verb = "will redo" if differences else "will go on"
    return Decision(stage, before, job.after, f"{verb}: {job.work.summary}", output, job, redo=bool(differences))
