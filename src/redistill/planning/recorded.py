"""A stage that is used as it is cannot be changed by a recipe. So the recipe takes on what its manifest records.

A value on the command line that contradicts the record is refused.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from redistill.errors import RedistillError, listed
from redistill.jobs.job import Stage
from redistill.jobs.origins import Origin, origin_of_weights, origins_of
from redistill.jobs.teachers import TeacherDetails
from redistill.labels.store import Layout
from redistill.methods.grouping import slots_of
from redistill.models.info import ModelInfo
from redistill.recipe.loading import Stated, changed
from redistill.recipe.schema import DEFAULTS, Recipe
from redistill.runtime.console import notice
from redistill.sources.split import Split
from redistill.store.manifest import Manifest, manifest_of
from redistill.store.output import other_owner

_SKIP = "data.skip_unreadable"
_TEMPERATURE = "relabel.temperature"


def used_manifest(recipe: Recipe, stage: Stage) -> Manifest | None:
    return manifest_of(recipe, stage.name) if stage.is_read(recipe) else None


def with_recorded_split(
    recipe: Recipe, stated: Stated, split: Split, stages: Sequence[Stage], names: Sequence[str], overwrite: bool
) -> Recipe:
    """Hold out the images that were held out when the teacher and the images were made. `names` were asked for."""
    origins = origin_of_weights(recipe.teacher.weights)
    with suppress(RedistillError):
        if origins and not split.holds_out:  # Then no held-out image could be one that this teacher has seen.
            origins = []
    for stage in stages:
        folder = recipe.folder(stage.name)
        for own in origins_of(manifest.spec, folder) if (manifest := used_manifest(recipe, stage)) else []:
            may_be_redone = overwrite and not other_owner(folder, recipe.run_dir)
            same_draw = (own.holdout, own.seed) == (recipe.data.holdout, recipe.split_seed)
            # A stage that was asked for with another draw is stale, and is refused or redone as such.
            if stage.name not in names or (same_draw and not may_be_redone):
                origins.append(own)
    origin = next((origin for origin in reversed(origins) if origin.holdout and _is_of(origin, split)), None)
    if origin is None:
        return recipe

    changes: dict[str, Any] = {}
    if origin.holdout != recipe.data.holdout:
        changes["data.holdout"] = origin.holdout
    if origin.seed != recipe.split_seed:
        changes["data.split_seed"] = origin.seed
    if origin.group_column != recipe.data.group_column and origin.grouping != split.groups.identity:
        changes["data.group_column"] = origin.group_column
    if split.listed_val is not None and not recipe.data.always_hold_out:
        changes["data.always_hold_out"] = True
    if not changes:
        return recipe
    _refuse_contradictions(recipe, stated, changes, origin.folder)
    draw = f"{origin.holdout}, seed {origin.seed}"
    if "data.group_column" in changes:
        draw += f", data.group_column {origin.group_column or 'null'}"
    notice(f"the held-out images stay those that {origin.folder} was made without: {draw}")
    return changed(recipe, changes)


def _is_of(origin: Origin, split: Split) -> bool:
    with suppress(RedistillError):  # A stage that needs the real images will say what is wrong with them.
        return origin.fingerprint == split.fingerprint
    return False


def with_recorded_settings(recipe: Recipe, stated: Stated, stage: Stage) -> Recipe:
    if (manifest := used_manifest(recipe, stage)) is None:
        return recipe
    folder, values = recipe.folder(stage.name), recipe.flat()
    recorded = _recorded_settings(manifest, recipe, stage.name)
    seed = recorded.pop("seed", recipe.seed_of(stage.name))
    if seed != recipe.seed_of(stage.name):
        recorded[f"{stage.name}.seed"] = seed
    if values[_SKIP]:  # A stage that finished without it had nothing to skip.
        recorded.pop(_SKIP, None)
    for key, value in {"recover.quality": recipe.recover.image_quality, _TEMPERATURE: recipe.train.temperature}.items():
        if values[key] == "auto" and recorded.get(key) == value:
            del recorded[key]
    actual = _actual_values(manifest, recipe, stage.name)
    _refuse_contradictions(recipe, stated, recorded | actual, folder)

    different = {key: value for key, value in recorded.items() if not _same(values[key], value)}
    own = [key for key in different if key in stated.anywhere - {"recover.ipc_start"}]
    if ignored := [key for key in own if not _same(values[key], actual.get(key))]:
        pairs = [f"{key} {json.dumps(different[key])}, not {json.dumps(values[key])}" for key in ignored]
        notice(f"{folder} is used as it is, and was made with {listed(pairs)}")
    theirs = different.get(_TEMPERATURE)
    if theirs not in (None, "auto", recipe.train.temperature):
        notice(
            f"the labels in {folder} record a temperature of {theirs:g}, but train.temperature is "
            f"{recipe.train.temperature:g}. To train as their author did, set train.temperature={theirs:g}."
        )
    return changed(recipe, recorded) if different else recipe


def _recorded_settings(manifest: Manifest, recipe: Recipe, stage: str) -> dict[str, Any]:
    spec = manifest.spec
    recorded = spec.settings | spec.extent
    if spec.kind == "images" and not spec.extent:  # Jobs that each made some slots.
        slots = slots_of(list(manifest.files))
        recorded |= {"recover.ipc_start": slots.start, "recover.ipc": max(slots.stop, 1)}
    elif spec.kind == "images":
        recorded["recover.ipc_start"] = None
    elif spec.kind == "labels" and "relabel.mix" not in recorded:  # Imported.
        layout = manifest.details_as(Layout, recipe.folder(stage))
        recorded |= {"relabel.epochs": layout.epochs, "relabel.mix": layout.mix}
        if min(recipe.relabel.batch_size, layout.views) != layout.batch_size:
            recorded["relabel.batch_size"] = layout.batch_size
    return {key: value for key, value in recorded.items() if key in DEFAULTS}


def _actual_values(manifest: Manifest, recipe: Recipe, stage: str) -> dict[str, Any]:
    """What each `auto` turned out to be, for those keys that the recipe does not leave at auto."""
    model_info: ModelInfo
    if manifest.spec.kind == "teacher":
        model_info = manifest.details_as(TeacherDetails, recipe.folder(stage)).model_info
    elif manifest.spec.kind == "labels":
        model_info = manifest.details_as(Layout, recipe.folder(stage)).model_info
    else:
        return {}
    values = recipe.flat()
    sized = {"image_size": model_info.preprocessing.image_size, **model_info.preprocessing.decoding._asdict()}
    actual = {f"data.{name}": list(value) if isinstance(value, tuple) else value for name, value in sized.items()}
    for name in ("mean", "std"):
        channels = list(getattr(model_info.preprocessing, name))
        one_for_all = len(values[f"data.{name}"]) == len(set(channels)) == 1
        actual[f"data.{name}"] = channels[:1] if one_for_all else channels
    stated: dict[str, Any] = {key: value for key, value in actual.items() if values[key] != "auto"}
    return stated if model_info.model == "unknown" else stated | {"teacher.model": model_info.model}


def _same(given: Any, recorded: Any) -> bool:
    """Options are text until their part reads them, and a record also holds the options that were left out."""
    if isinstance(given, dict) and isinstance(recorded, dict):
        return all(key in recorded and _same(value, recorded[key]) for key, value in given.items())
    if isinstance(given, list) and isinstance(recorded, list):
        return len(given) == len(recorded) and all(map(_same, given, recorded))
    with suppress(ValidationError):
        return bool(given == recorded or TypeAdapter(type(recorded)).validate_python(given) == recorded)
    return False


def _refuse_contradictions(recipe: Recipe, stated: Stated, recorded: dict[str, Any], folder: object) -> None:
    values = recipe.flat()
    lines = [
        f"{key} is {json.dumps(values[key])}, but {folder} was made with {json.dumps(value)}"
        for key, value in recorded.items()
        if key in stated.in_command and not _same(values[key], value)
    ]
    if lines:
        raise RedistillError(
            "; ".join(lines) + ". This command uses that folder as it is. Leave the setting out, or use it with "
            "`redistill run` in a new run folder."
        )
