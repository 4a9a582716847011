"""`redistill compare` on runs that are finished."""

import json
import re
from collections.abc import Sequence
from itertools import combinations, permutations
from pathlib import Path
from typing import Any, NamedTuple

from redistill.comparison import figures
from redistill.comparison.baselines import SHARED_KEYS
from redistill.errors import RedistillError
from redistill.jobs.order import ORDER
from redistill.planning.recorded import with_recorded_settings
from redistill.recipe.loading import NOTHING_STATED
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import STAGES, Recipe
from redistill.recipe.stored import SAVED_NAME
from redistill.store.manifest import Manifest, manifest_of
from redistill.tools.run_folder import recipe_in

_NO_RESULT = ("runtime.", "run_dir", "data.cache_mb", "data.root", "data.download")


class _Run(NamedTuple):
    recipe: Recipe
    settings: dict[str, Any]
    inputs: dict[str, str]


def compare_runs(folders: Sequence[Path]) -> list[dict[str, Any]]:
    """A row for each distinct setting and input. Runs that differ in their seeds alone are the seeds of one row."""
    distinct = {}
    for folder in folders:
        recipe, student = _finished(folder)
        run = _Run(recipe, _settings(recipe), _inputs(recipe, student))
        distinct[json.dumps([student.spec.identity, student.details, run.inputs])] = run
    runs = list(distinct.values())
    keys = [key for key in runs[0].settings if any(run.settings[key] != runs[0].settings[key] for run in runs)]
    keys = [key for key in keys if not all(_is_preset(run.settings, key) for run in runs)]

    def shown(run: _Run) -> dict[str, Any]:
        return {key: run.settings[key] for key in keys}

    # An input gets a column only where the settings would not tell two runs apart.
    alike = [(one.inputs, other.inputs) for one, other in combinations(runs, 2) if shown(one) == shown(other)]
    names = sorted({name for one, other in alike for name, _ in one.items() ^ other.items()})
    groups: dict[str, list[_Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps(shown(run) | {name: run.inputs.get(name) for name in names}), []).append(run)

    rows = [
        ({"settings": json.loads(columns), **figures.summary([run.recipe for run in seeds]), "baselines": {}}, seeds[0])
        for columns, seeds in groups.items()
    ]
    for (row, run), (baseline, random) in permutations(rows, 2):
        same_inputs = all(random.inputs.get(name, identity) == identity for name, identity in run.inputs.items())
        if same_inputs and shown(run) != shown(random) == shown(run) | {"recover.method": "random"}:
            row["improvement_over_random"] = figures.difference(row["top1"], baseline["top1"], paired=False)
    return [row for row, _ in rows]


def _finished(folder: Path) -> tuple[Recipe, Manifest]:
    """The recipe as the manifests record it, and the student's manifest."""
    if not (folder / SAVED_NAME).is_file():
        raise RedistillError(f"{folder} is not a run folder: it has no {SAVED_NAME}")
    recipe = recipe_in(folder)
    student = manifest_of(recipe, "train")
    if student is None:
        raise RedistillError(f"{folder} has no finished student. Run `redistill run --run-dir {folder}` first.")
    for stage in ORDER.values():
        recipe = with_recorded_settings(recipe, NOTHING_STATED, stage)
    values = recipe.flat()
    recorded = {
        key: value for key, value in student.spec.settings.items() if key not in ("train.epochs", "train.options")
    }
    images, labels = (manifest_of(recipe, stage) for stage in ("recover", "relabel"))
    of_images = (labels if labels and "labels" in student.spec.inputs else student).spec.inputs.get("images")
    stale = any(values.get(key) != value for key, value in recorded.items() if key.startswith("train."))
    if labels and "labels" in student.spec.inputs:
        stale |= not student.spec.inputs["labels"].startswith(labels.spec.lineage)
        stale |= student.spec.settings["train.epochs"] != (recipe.train.epochs or labels.details["epochs"])
    if images and images.spec.extent and (not labels or "teacher" in labels.spec.inputs):
        stale |= of_images != images.spec.identity
    if stale:
        raise RedistillError(
            f"the student of {folder} is out of date, so its score is not that of its recipe. "
            f"Run `redistill run --run-dir {folder} --overwrite` first."
        )
    return recipe, student


def _settings(recipe: Recipe) -> dict[str, Any]:
    """What may tell rows apart. A folder counts only where it holds the user's own images."""
    values = recipe.flat()
    settings = {
        key: value
        for key, value in values.items()
        if not key.startswith(_NO_RESULT) and not key.endswith(("seed", ".dir"))
    }
    is_ours = manifest_of(recipe, "recover") is not None
    return settings | {"recover.dir": None if is_ours else values["recover.dir"]}


def _inputs(recipe: Recipe, student: Manifest) -> dict[str, str]:
    """The digests of what came from outside the run: real images, weights and plug-ins. No seed changes them."""
    made = {kind: manifest_of(recipe, stage) for stage, kind in STAGES.items()}
    inputs = {"validation": student.details.get("validation", ""), "precision": student.runtime.get("precision", "")}
    for kind, manifest in made.items():
        for name, identity in manifest.spec.inputs.items() if manifest else ():
            is_a_stage = made.get(name) and not (name == "teacher" and recipe.teacher.ensemble)
            is_only_model_info = (kind, name) == ("student", "teacher") and recipe.train.labels != "online"
            if not is_a_stage and not is_only_model_info:
                inputs[f"{name} ({kind})"] = identity
    return {name: re.sub(r" with seed \d+", "", identity) for name, identity in inputs.items()}


def _is_preset(settings: dict[str, Any], key: str) -> bool:
    """Whether the key only follows from the run's method. The images' format never does: a baseline must share it."""
    preset = json.loads(json.dumps(METHODS.get(settings["recover.method"], {}), default=str))
    name = key.removeprefix("recover.")
    return name in preset and name not in (*SHARED_KEYS, "mosaic", "ipc") and preset[name] == settings[key]
