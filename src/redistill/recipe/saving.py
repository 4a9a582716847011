"""The resolved recipe as text, and the copy of it that a run keeps."""

from pathlib import Path

import yaml

from redistill.errors import RedistillError
from redistill.recipe.loading import load_recipe
from redistill.recipe.saved import HEADER, SAVED_NAME, has_our_header
from redistill.recipe.schema import STAGES, Recipe


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: object) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)  # type: ignore[arg-type]


_Dumper.add_representer(list, _Dumper.represent_list)


def to_yaml(recipe: Recipe, header: str = HEADER) -> str:
    """Folders at their defaults are left out, so that a run folder can move."""
    tree = recipe.model_dump(mode="json", exclude={"run_dir"})
    for stage in STAGES:
        if recipe.folder(stage).resolve() == (recipe.run_dir / STAGES[stage]).resolve():
            del tree[stage]["dir"]
    return header + yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def may_replace(path: Path) -> bool:
    """Whether the file is absent, or a recipe that we saved and that has gained no comments since."""
    if not path.exists():
        return True
    if not has_our_header(path):
        return False
    body = path.read_text("utf-8", errors="replace").partition("\n")[2]
    if "#" not in body:
        return True
    try:
        in_values = sum(token.value.count("#") for token in yaml.scan(body) if isinstance(token, yaml.ScalarToken))
    except yaml.YAMLError:
        return False
    return body.count("#") == in_values


def saved_recipe(run_dir: Path) -> Recipe | None:
    try:
        return load_recipe(run_dir / SAVED_NAME, run_dir)
    except RedistillError:
        return None
