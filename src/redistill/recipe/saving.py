"""The resolved recipe as text, and which copy of it a command should update."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from redistill.errors import RedistillError
from redistill.recipe.loading import SAVED_NAME, load_recipe
from redistill.recipe.schema import STAGES, Recipe

_HEADER = "# Saved by redistill. Every key is resolved, so this file gives the same run again.\n"


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: object) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)  # type: ignore[arg-type]


_Dumper.add_representer(list, _Dumper.represent_list)


def to_yaml(recipe: Recipe) -> str:
    """Folders at their defaults are left out, so that a run folder can move."""
    tree = recipe.model_dump(mode="json", exclude={"run_dir"})
    for stage in STAGES:
        if recipe.folder(stage).resolve() == (recipe.run_dir / STAGES[stage]).resolve():
            del tree[stage]["dir"]
    return _HEADER + yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def copies_to_save(recipe: Recipe, running: Sequence[str], finished: Sequence[str]) -> dict[Path, Recipe]:
    """Which files to write when the `running` stages start and the `finished` ones are left as they are.

    The run's own recipe goes on describing the run: a stage sent to another folder keeps its settings there.
    """
    path = recipe.run_dir / SAVED_NAME
    copies = {path: recipe}
    if (saved := _saved(path)) is not None:
        away = [stage for stage in running if recipe.folder(stage).resolve() != saved.folder(stage).resolve()]
        kept = {stage: getattr(saved, stage) for stage in finished if recipe.folder(stage) == saved.folder(stage)}
        copies = {recipe.folder(stage) / SAVED_NAME: recipe for stage in away} or {path: recipe.model_copy(update=kept)}
    return {file: copy for file, copy in copies.items() if not file.exists() or _is_ours(file)}


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _HEADER[:21].encode() in file.read(32)


def _saved(path: Path) -> Recipe | None:
    try:
        return load_recipe(path, path.parent)
    except RedistillError:
        return None
