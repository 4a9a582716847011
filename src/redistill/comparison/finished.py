"""`redistill compare` on runs that are finished."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from redistill.comparison import figures
from redistill.errors import RedistillError
from redistill.planning.recorded import with_recorded_settings
from redistill.recipe.loading import load_recipe
from redistill.recipe.presets import METHODS
from redistill.recipe.saved import SAVED_NAME
from redistill.recipe.schema import Recipe
from redistill.stages.order import ORDER
from redistill.store.manifest import MANIFEST, Manifest, read_manifest

_NO_RESULT = ("runtime.", "run_dir", "data.cache_mb", "data.root", "data.download")


def compare_runs(folders: Sequence[Path]) -> dict[str, Any]:
    """A row for each distinct setting. Runs that differ in their seeds alone are the seeds of one row."""
    runs = {}
    for folder in folders:
        recipe, student = _finished(folder)
        runs[student.spec.identity, json.dumps(student.details)] = recipe, _settings(recipe)
    every = [settings for _, settings in runs.values()]
    keys = [key for key in every[0] if any(settings[key] != every[0][key] for settings in every)]
    keys = [key for key in keys if not all(_is_preset(settings, key) for settings in every)]

    rows: dict[str, tuple[dict[str, Any], list[Recipe]]] = {}
    for recipe, settings in runs.values():
        own = {key: settings[key] for key in keys}
        rows.setdefault(json.dumps(own), (own, []))[1].append(recipe)
    table = [{"settings": own, **figures.summary(recipes), "baselines": {}} for own, recipes in rows.values()]
    for row in table:
        wanted = row["settings"] | {"recover.method": "random"}
        for other in table:
            if other is not row and other["settings"] == wanted:
                row["improvement_over_random"] = figures.difference(row["top1"], other["top1"], paired=False)
    return {"rows": table}


def _finished(folder: Path) -> tuple[Recipe, Manifest]:
    """The recipe as the manifests record it, and the student's manifest."""
    if not (folder / SAVED_NAME).is_file():
        raise RedistillError(f"{folder} is not a run folder: it has no {SAVED_NAME}")
    recipe = load_recipe(folder / SAVED_NAME, folder)
    student = read_manifest(recipe.folder("train") / MANIFEST)
    if student is None:
        raise RedistillError(f"{folder} has no finished student. Run `redistill run --run-dir {folder}` first.")
    for stage in ORDER.values():
        recipe = with_recorded_settings(recipe, stage)
    values = recipe.flat()
    recorded = {
        key: value for key, value in student.spec.settings.items() if key not in ("train.epochs", "train.options")
    }
    images, labels = (read_manifest(recipe.folder(stage) / MANIFEST) for stage in ("recover", "relabel"))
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
    is_ours = read_manifest(recipe.folder("recover") / MANIFEST) is not None
    return settings | {"recover.dir": None if is_ours else values["recover.dir"]}


def _is_preset(settings: dict[str, Any], key: str) -> bool:
    """Whether the key only follows from the run's method."""
    preset = json.loads(json.dumps(METHODS.get(settings["recover.method"], {}), default=str))
    name = key.removeprefix("recover.")
    return name in preset and preset[name] == settings[key]
