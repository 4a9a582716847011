"""Defaults, then each `base`, then the recipe, then overrides, into one checked `Recipe`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from redistill.errors import RedistillError, nearest
from redistill.recipe.presets import METHODS
from redistill.recipe.saved import SAVED_NAME, has_our_header, is_run_folder
from redistill.recipe.schema import DEFAULTS, Recipe, Stated
from redistill.recipe.text import Entry, read_file

Layer = dict[str, Entry]

_SECTIONS = {key.split(".")[0] for key in DEFAULTS if "." in key}
_OPTIONS = ("recover.options", "train.options")
_OWN_SEEDS = ("data.split_seed", "squeeze.seed", "recover.seed", "relabel.seed")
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
    in_its_run = path.name == SAVED_NAME and is_run_folder(path.parent)
    default_dir = path.parent if in_its_run else Path("runs", path.stem)
    files = _with_bases(path, ())
    command = [layer(overrides.items(), "overrides")] if isinstance(overrides, Mapping) else list(overrides or [])
    if run_dir is not None:
        command.append(layer([("run_dir", run_dir)], "--run-dir"))
    recipe = resolve([{"run_dir": Entry(default_dir, str(path))}, *files.values(), *command])

    shipped, values = shipped_recipes().values(), recipe.flat()
    own_files = [given for file, given in files.items() if file not in shipped and not has_our_header(file)]
    in_files = {key for key in _keys_of(own_files) if values[key] != DEFAULTS[key]}
    return recipe.with_stated(Stated(_keys_of(command) | in_files, _keys_of(command)))


def layer(pairs: Iterable[tuple[str, Any]], origin: str) -> Layer:
    """Dotted keys, or whole sections as mappings, that come from one place."""
    found: Layer = {}
    for key, value in pairs:
        if isinstance(value, Mapping) and _options_key(key) is None:
            found |= {f"{key}.{name}": Entry(member, origin) for name, member in value.items()}
        else:
            found[key] = Entry(value, origin)
    return found


def changed(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """A copy with other values, which do not count as stated by the user."""
    changes = layer(overrides.items(), "overrides")
    copy, keys = resolve([layer(recipe.flat().items(), "the recipe"), changes]), _keys_of([changes])
    return copy.with_stated(Stated(recipe.stated.anywhere - keys, recipe.stated.in_command - keys))


def resolve(layers: Iterable[Layer]) -> Recipe:
    entries: Layer = {}
    for given in layers:
        entries |= _implied(given)
        for key, entry in given.items():
            if (options := _options_key(key)) and key != options:
                earlier = entries.get(options, Entry({}, "")).value
                earlier = earlier if isinstance(earlier, Mapping) else {}
                entries[options] = Entry({**earlier, key.removeprefix(f"{options}."): entry.value}, entry.origin)
            elif options and entry.value in _BLANK:
                entries[key] = Entry({}, entry.origin)
            elif _is_setting(key, entry):
                entries[key] = entry
    tree: dict[str, Any] = {}
    for key, entry in entries.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = entry.value
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise RedistillError(_explain(error, entries)) from None


def _options_key(key: str) -> str | None:
    """`recover.options`, for that key and for `recover.options.weight`."""
    return next((options for options in _OPTIONS if f"{key}.".startswith(f"{options}.")), None)


def _keys_of(layers: Iterable[Layer]) -> frozenset[str]:
    keys = {_options_key(key) or key for given in layers for key in given}
    return frozenset(keys & DEFAULTS.keys())


def _with_bases(path: Path, children: tuple[Path, ...]) -> dict[Path, Layer]:
    """Each file with its keys, the furthest base first."""
    if path.resolve() in [child.resolve() for child in children]:
        raise RedistillError(f"base: goes round in a cycle: {' -> '.join(map(str, (*children, path)))}")
    entries = read_file(path)
    base = entries.pop("base", None)
    if base is None or base.value in _BLANK:
        return {path: entries}
    if not isinstance(base.value, str):
        raise RedistillError(f"{base.origin}: base must name one recipe")
    try:
        parent = find_recipe(base.value, beside=path.parent)
    except RedistillError as error:
        raise RedistillError(f"{base.origin}: base: {error}") from None
    return _with_bases(parent, (*children, path)) | {path: entries}


def _implied(given: Layer) -> Layer:
    """What a layer's choices undo in the layers under it."""
    implied: Layer = {}
    if method := given.get("recover.method"):
        name = str(method.value).strip().lower()
        # A saved recipe states a plug-in method's parts too, so it opens without the plug-in.
        if name not in METHODS and not {"recover.start", "recover.loss", "recover.views"} <= given.keys():
            raise RedistillError(
                f"{method.origin}: recover.method is {method.value!r:.80}, but there is no such method. The nearest is "
                f"{nearest(name, METHODS)}. For your own, pass the module that registers it as --plugin."
            )
        parts = METHODS.get(name, {})
        implied |= {f"recover.{key}": Entry(value, method.origin) for key, value in parts.items()}
    if seed := given.get("seed"):
        implied |= {key: Entry(None, seed.origin) for key in _OWN_SEEDS}
    if train := given.get("data.train"):
        implied["data.name"] = Entry(None, train.origin)
    if (named := given.get("data.name")) and named.value not in _BLANK:
        implied |= {key: Entry(None, named.origin) for key in ("data.train", "data.val")}
    return implied


def _is_setting(key: str, entry: Entry) -> bool:
    if key in DEFAULTS:
        return True
    if key in _SECTIONS:
        if entry.value in _BLANK:  # A section whose keys are all commented out.
            return False
        example = next(known for known in DEFAULTS if known.startswith(f"{key}."))
        raise RedistillError(f"{entry.origin}: {key} is a section and holds keys, such as {example}")
    raise RedistillError(f"{entry.origin}: unknown key {key!r}. The nearest valid key is {nearest_key(str(key))}.")


def nearest_key(key: str) -> str:
    misplaced = [known for known in DEFAULTS if known.split(".")[-1] == key.split(".")[-1]]
    return nearest(key.lower(), misplaced or [*DEFAULTS, *_SECTIONS, "base"])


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
