"""What a command does to the rest of its run, so that the saved recipe goes on describing what is on disk."""

from dataclasses import dataclass, field
from pathlib import Path

from redistill.errors import RedistillError, listed
from redistill.jobs.job import Asked
from redistill.jobs.order import ORDER
from redistill.planning.folders import with_folders
from redistill.planning.planner import RunPlan, Task
from redistill.planning.recorded import used_manifest
from redistill.recipe.loading import may_replace, saved_recipe
from redistill.recipe.schema import STAGES, Recipe
from redistill.recipe.stored import SAVED_NAME
from redistill.runtime.console import notice, warn
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.output import Output, is_output, is_same, owner_of

_INPUT_KEYS = ("data.", "teacher.", "squeeze.init", "squeeze.dir", "recover.dir", "recover.classes")


@dataclass
class Consequences:
    recipes: dict[Path, Recipe] = field(default_factory=dict)
    """The recipes to save, by their files."""
    stale: list[Output] = field(default_factory=list)
    """Later stages that --overwrite clears."""


def consequences_of(plan: RunPlan) -> Consequences:
    """The run's recipe follows the command up to the last stage that runs in the run's own folder for it.

    A stage that is sent to another folder keeps its recipe there.
    """
    recipe, found = plan.recipe, Consequences()
    own_file = recipe.run_dir / SAVED_NAME
    saved = saved_recipe(recipe.run_dir)
    running = [task for task, _ in plan.jobs]
    if saved is None:
        found.recipes[own_file] = recipe
    else:
        at_home = [task for task in running if is_same(recipe.folder(task.stage.name), saved.folder(task.stage.name))]
        _check_kept_stages(plan, saved, must_agree=bool(at_home) or not running)
        if at_home:
            found.recipes[own_file] = _with_later_stages(plan, at_home[-1], saved, found.stale)
        for task in running:
            folder = recipe.folder(task.stage.name)
            if task not in at_home and not is_same(folder, recipe.run_dir):
                found.recipes[folder / SAVED_NAME] = with_folders(recipe, folder, {s: recipe.folder(s) for s in STAGES})
        _tell_of_later_settings(plan, saved, found)

    for file in [file for file in found.recipes if not running or not may_replace(file)]:
        unsaved = found.recipes.pop(file)
        if running and (saved is None or unsaved.flat() != saved.flat()):
            notice(f"{file} is your own, so this command's settings are not saved. Give them again with each command.")
    return found


def _is_own(folder: Path, run_dir: Path) -> bool:
    owner = owner_of(folder)
    return owner is not None and is_same(owner, run_dir)


def _check_kept_stages(plan: RunPlan, saved: Recipe, must_agree: bool) -> None:
    """Other real images or another teacher do not reach a stage that is used as it is."""
    recipe = plan.recipe
    then, now = saved.flat(), recipe.flat()
    keys = [key for key in now if key.startswith(_INPUT_KEYS) and now[key] != then[key]]
    for task in plan.stages if keys else []:
        stage, folder = task.stage, recipe.folder(task.stage.name)
        is_used = task.output is None and stage.is_read(recipe)
        is_elsewhere = not is_same(folder, saved.folder(stage.name)) and is_output(saved.folder(stage.name))
        if must_agree and is_used and is_elsewhere and task.outputs == task.inputs:
            raise RedistillError(
                f"{stage.name}.dir is {folder}, which holds no finished {STAGES[stage.name]}, but this run's is in "
                f"{saved.folder(stage.name)}. Leave the setting out."
            )
        if task.output or not used_manifest(recipe, stage) or not _is_own(folder, recipe.run_dir):
            continue
        differences = []
        try:
            if stage.unneeded(recipe, False) is None:
                differences = stage.output(recipe, task.inputs).differences()
        except RedistillError:  # What it was made from need not be on this machine, but newly named weights must.
            if "teacher.weights" in keys and recipe.teacher.weights:
                raise
        if not differences:
            continue
        changes = listed([f"{key} (was {then[key]}, is now {now[key]})" for key in keys])
        problem = f"this command uses {folder} as it is, but changes {changes}, and {differences[0]}"
        if must_agree:
            raise RedistillError(f"{problem}. Undo the change, or send the stage to another folder with its `dir`.")
        notice(problem)


def _with_later_stages(plan: RunPlan, last: Task, saved: Recipe, stale: list[Output]) -> Recipe:
    """The run's recipe. A later stage keeps its saved settings, unless it is cleared, which adds it to `stale`."""
    recipe, products = plan.recipe, last.outputs
    later = list(ORDER.values())[list(ORDER).index(last.stage.name) + 1 :]
    kept = {stage.name: getattr(saved, stage.name) for stage in later if is_output(saved.folder(stage.name))}
    own = recipe.model_copy(update=kept)
    follows_stale = False
    for stage in later:
        folder = own.folder(stage.name)
        manifest = read_manifest(folder / MANIFEST)
        try:
            is_kept = stage.name in kept and stage.unneeded(own, False) is None
            if not is_kept or not stage.status(own, products, Asked()).differences:
                products = stage.read(own, products)
                continue
        except RedistillError:
            if manifest is None or not (follows_stale or last.redo):
                continue
        follows_stale = True
        record = manifest or read_manifest(folder / ".progress.json")
        if plan.overwrite and record and _is_own(folder, recipe.run_dir):
            stale.append(Output(folder, record.spec))
            notice(f"{folder} was made from what is redone, so --overwrite clears it too")
            if is_same(folder, recipe.folder(stage.name)):
                own = own.model_copy(update={stage.name: getattr(recipe, stage.name)})
        else:
            warn(
                f"{folder} is left as it is, but is out of date after this command. "
                "`redistill run --overwrite` redoes it."
            )
    return own


def _tell_of_later_settings(plan: RunPlan, saved: Recipe, found: Consequences) -> None:
    recipe = plan.recipe
    later = list(STAGES)[len(plan.stages) :]
    now, kept = recipe.flat(), found.recipes.get(recipe.run_dir / SAVED_NAME, saved).flat()
    for key in sorted(plan.stated.in_command):
        if key.split(".")[0] in later and now[key] != kept[key]:
            notice(f"{key} has no effect on this command, and the saved recipe keeps {kept[key]}")
