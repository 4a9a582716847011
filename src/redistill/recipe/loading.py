"""Defaults, then each `base`, then the recipe, then overrides, into one checked `Recipe`."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from redistill.errors import RedistillError
from redistill.recipe.schema import DEFAULTS, METHODS, Recipe
from redistill.recipe.text import Entry, read_file

SAVED_NAME = "recipe.yaml"
Layer = dict[str, Entry]

_SECTIONS = {key.split(".")[0] for key in DEFAULTS if "." in key}
_BLANK = (None, "", "~", "null", "None", "none")


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel carries the recipes inside the package; a clone keeps them at its top.
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_recipe(name: str | os.PathLike[str], beside: Path | None = None) -> Path:
    """The file that a name means. A `base` is looked for beside its recipe too."""
    shipped = shipped_recipes()
    if isinstance(name, str) and name in shipped:
        return shipped[name]
    path = Path(os.path.expanduser(name))
    for candidate in (path, *([beside / path] if beside else [])):
        if os.path.exists(candidate) and not os.path.isdir(candidate):
            return candidate
    if path.parent == Path("configs") and path.stem in shipped:  # The documented commands, run outside the clone.
        return shipped[path.stem]
    raise RedistillError(f"no recipe {str(name)!r}: it is neither a file nor one of {', '.join(shipped)}")


def load_recipe(
    config: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[Layer] | None = None,
) -> Recipe:
    """With no `config`, the recipe is the one saved in `run_dir`, or else the quickstart."""
    if config is None:
        saved = Path(os.path.expanduser(run_dir), SAVED_NAME) if run_dir else None
        config = saved if saved and saved.is_file() else "quickstart"
    path = find_recipe(config)
    default_dir = path.parent if path.name == SAVED_NAME else Path("runs", path.stem)
    layers = [{"run_dir": Entry(default_dir, str(path))}, *_with_bases(path, ())]
    layers += [layer(overrides.items(), "overrides")] if isinstance(overrides, Mapping) else list(overrides or [])
    if run_dir is not None:
        layers.append(layer([("run_dir", run_dir)], "--run-dir"))
    return resolve(layers)


def layer(pairs: Iterable[tuple[str, Any]], origin: str) -> Layer:
    """Dotted keys, or whole sections as mappings, that come from one place."""
    found = {}
    for key, value in pairs:
        members = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {key: value}
        found.update({name: Entry(member, origin) for name, member in members.items()})
    return found


def changed(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    return resolve([layer(recipe.flat().items(), "the recipe"), layer(overrides.items(), "overrides")])


def resolve(layers: Iterable[Layer]) -> Recipe:
    entries: Layer = {}
    for given in layers:
        entries |= _implied(given) | {key: entry for key, entry in given.items() if _is_setting(key, entry)}
    tree: dict[str, Any] = {}
    for key, entry in entries.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = entry.value
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise RedistillError(_explain(error, entries)) from None


def _with_bases(path: Path, children: tuple[Path, ...]) -> list[Layer]:
    if path.resolve() in [child.resolve() for child in children]:
        raise RedistillError(f"base: goes round in a cycle: {' -> '.join(map(str, (*children, path)))}")
    entries = read_file(path)
    base = entries.pop("base", None)
    if base is None or base.value in _BLANK:
        return [entries]
    if not isinstance(base.value, str):
        raise RedistillError(f"{base.origin}: base must name one recipe")
    try:
        parent = find_recipe(base.value, beside=path.parent)
    except RedistillError as error:
        raise RedistillError(f"{base.origin}: base: {error}") from None
    return [*_with_bases(parent, (*children, path)), entries]


def _implied(given: Layer) -> Layer:
    """What a layer's choices undo in the layers under it."""
    implied: Layer = {}
    if method := given.get("recover.method"):
        parts = METHODS.get(str(method.value).strip().lower(), {})
        implied |= {f"recover.{key}": Entry(value, method.origin) for key, value in parts.items()}
    if train := given.get("data.train"):
        implied["data.name"] = Entry(None, train.origin)
    if (name := given.get("data.name")) and name.value not in _BLANK:
        implied |= {key: Entry(None, name.origin) for key in ("data.train", "data.val")}
    return implied


def _is_setting(key: str, entry: Entry) -> bool:
    if key in DEFAULTS:
        return True
    if key in _SECTIONS:
        if entry.value in _BLANK:  # A section whose keys are all commented out.
            return False
        example = next(known for known in DEFAULTS if known.startswith(f"{key}."))
        raise RedistillError(f"{entry.origin}: {key} is a section and holds keys, such as {example}")
    misplaced = [known for known in DEFAULTS if known.split(".")[-1] == str(key).split(".")[-1]]
    nearest = difflib.get_close_matches(str(key).lower(), misplaced or [*DEFAULTS, *_SECTIONS, "base"], 1, 0)
    raise RedistillError(f"{entry.origin}: unknown key {key!r}. The nearest valid key is {nearest[0]}.")


def _explain(error: ValidationError, entries: Layer) -> str:
    problems = error.errors()
    place = problems[0]["loc"][: 2 if problems[0]["loc"][0] in _SECTIONS else 1]
    key = ".".join(map(str, place))
    messages = [problem["msg"] for problem in problems if problem["loc"][: len(place)] == place]
    wishes = dict.fromkeys(m.removeprefix("Value error, ").removeprefix("Input should be ") for m in messages)
    if key not in entries:
        return f"{key}: {'; '.join(wishes)}"
    verb = "must be " if messages[0].startswith("Input should be ") else "is refused: "
    wish = ", or ".join(wishes).replace("a valid tuple", "a list such as [1, 2]")
    wish = wish.split(" for <class")[0] if "<class" in wish else wish
    return f"{entries[key].origin}: {key} is {entries[key].value!r:.80}, but {verb}{wish}"
