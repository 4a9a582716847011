"""Defaults, then each `base`, then the recipe, then overrides, into one checked `Recipe`; and back into YAML."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from redistill.errors import RedistillError, nearest
from redistill.recipe.presets import EXPERTS, METHODS, as_probe
from redistill.recipe.schema import DEFAULTS, STAGES, Recipe
from redistill.recipe.stored import (
    FORMAT_1_DEFAULTS,
    HEADER,
    MEMORY,
    SAVED_NAME,
    SIZED_FOR_A_CPU,
    UNLISTED,
    began_without_algorithms,
    has_our_header,
    is_run_folder,
    own_defaults,
    upgraded,
    with_auto_flips,
)
from redistill.recipe.text import Entry, read_file

Layer = dict[str, Entry]

SECTIONS = list(dict.fromkeys(key.split(".")[0] for key in DEFAULTS if "." in key))
_OPTIONS = ("recover.options", "train.options", "recover.student")
_OWN_SEEDS = ("data.split_seed", "squeeze.seed", "experts.seed", "recover.seed", "relabel.seed")
_SRE2L_TEACHER = [("resnet18", "IMAGENET1K_V1"), ("resnet18", "pretrained"), ("timm/resnet18.tv_in1k", "pretrained")]
_BLANK = (None, "", "~", "null", "None", "none")


@dataclass(frozen=True)
class Stated:
    """Which keys the user set, as opposed to a shipped or saved recipe. The user is told if one of these is ignored."""

    anywhere: frozenset[str] = frozenset()
    in_command: frozenset[str] = frozenset()


NOTHING_STATED = Stated()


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
    if str(name).lower() in shipped:
        return shipped[str(name).lower()]
    raise RedistillError(f"no recipe {str(name)!r}: it is neither a file nor one of {', '.join(shipped)}")


def load_recipe(
    config: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[Layer] | None = None,
) -> Recipe:
    """With no `config`, the recipe is the one saved in `run_dir`, or else the quickstart."""
    return load_with_stated(config, run_dir, overrides)[0]


def require_run(
    config: str | os.PathLike[str] | None, run_dir: str | os.PathLike[str] | None, keys: Iterable[str]
) -> None:
    """For a command that studies a run: a misspelt `run_dir` must not begin the quickstart.

    A command whose `keys` say which images to make means to begin one.
    """
    if config is not None or run_dir is None or any(key.startswith(("data.", "recover.")) for key in keys):
        return
    if not Path(os.path.expanduser(run_dir), SAVED_NAME).is_file():
        raise RedistillError(
            f"--run-dir {run_dir}: there is no such run, as it has no {SAVED_NAME}. Check the path. To begin a new run "
            "there, name its recipe with --config."
        )


def load_with_stated(
    config: str | os.PathLike[str] | None,
    run_dir: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any] | Iterable[Layer] | None,
    defaults_of: Path | None = None,
) -> tuple[Recipe, Stated]:
    """`defaults_of`: the run whose defaults hold, if not the recipe's own."""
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
    layers = [{"run_dir": Entry(default_dir, str(path))}, *files.values(), *command]
    recipe = resolve(layers)
    defaults = own_defaults(defaults_of or recipe.run_dir)
    if _has_another_teachers_r_bn(recipe, files, command):
        layers.append(layer([("recover.r_bn", (DEFAULTS | defaults)["recover.r_bn"])], "the default"))
    if of_probe := as_probe(recipe.recover, began_without_algorithms(recipe.run_dir)):
        at = max((at for at, given in enumerate(layers) if "recover.method" in given), default=0)
        layers[at] = layer(of_probe.items(), "the method") | layers[at]
    recipe = resolve([layer(defaults.items(), "the run's defaults"), *layers])
    if recipe.data.memory and (recipe.run_dir / MEMORY).is_dir():  # The run may have moved.
        recipe = changed(recipe, {"data.memory": recipe.run_dir / MEMORY})

    shipped, values = shipped_recipes().values(), recipe.flat()
    own_files = [given for file, given in files.items() if file not in shipped and not has_our_header(file)]
    in_files = {key for key in _keys_of(own_files) if values[key] != DEFAULTS[key]}
    return recipe, Stated(_keys_of(command) | in_files, _keys_of(command))


def _has_another_teachers_r_bn(recipe: Recipe, files: dict[Path, Layer], command: list[Layer]) -> bool:
    """Whether `recover.r_bn` is a shipped recipe's number, and the teacher is not that recipe's."""
    shipped = shipped_recipes()
    ours = [given for file, given in files.items() if file in shipped.values()]
    theirs = [given for file, given in files.items() if file not in shipped.values()] + command
    if "recover.r_bn" in _keys_of(theirs) or shipped["upstream"] in files:  # Upstream's flags keep their defaults.
        return False
    intended, used = ((teacher.model, teacher.weights) for teacher in (resolve(ours).teacher, recipe.teacher))
    return used != intended and not (used in _SRE2L_TEACHER and intended in _SRE2L_TEACHER)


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
    return resolve([layer(recipe.flat().items(), "the recipe"), layer(overrides.items(), "overrides")])


def resolve(layers: Iterable[Layer]) -> Recipe:
    entries: Layer = {}
    for given in layers:
        entries |= _implied(given, entries)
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
    if len(entries) > len(FORMAT_1_DEFAULTS) // 2 and "base" not in entries:  # No person writes that many keys.
        entries = _as_saved(entries, path)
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


def _as_saved(entries: Layer, path: Path) -> Layer:
    """A whole recipe, as any release saved it, under today's keys."""
    values = {key: None if entry.value in _BLANK else entry.value for key, entry in entries.items()}
    if values.get("squeeze.cpu_image_size"):  # Only the teacher's own record says whether that applied.
        teacher = Path(values.get("squeeze.dir") or path.parent / "teacher")
        for name in ("manifest.json", ".progress.json"):
            with suppress(OSError, ValueError, KeyError):
                values[SIZED_FOR_A_CPU] = json.loads((teacher / name).read_bytes())["spec"]["settings"][SIZED_FOR_A_CPU]
    now = with_auto_flips(upgraded(values))
    changes = {key: value for key, value in now.items() if value != values.get(key)}
    unlisted = {key: value for key, value in UNLISTED.items() if key not in now and key not in _OPTIONS}
    return {key: entries[key] for key in now if key in entries} | layer((unlisted | changes).items(), str(path))


def _implied(given: Layer, under: Layer) -> Layer:
    """The keys that a layer sets or clears by implication: a method's parts, or a base's seeds and data."""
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
        if name != under.get("recover.method", Entry(None, "")).value:
            implied |= {f"experts.{key}": Entry(value, method.origin) for key, value in EXPERTS.get(name, {}).items()}
        if parts.get("curriculum", "none") != "none" and under.get("recover.crop_scale", method).value in _BLANK:
            implied["recover.crop_scale"] = Entry(DEFAULTS["recover.crop_scale"], method.origin)
    if part := given.get("recover.loss") or given.get("recover.canvas"):  # Only the default algorithm has those.
        implied["recover.algorithm"] = Entry(DEFAULTS["recover.algorithm"], part.origin)
    if (levels := given.get("recover.levels")) and str(levels.value) != "1":
        implied["recover.canvas"] = Entry("levels", levels.origin)
    if seed := given.get("seed"):
        implied |= {key: Entry(None, seed.origin) for key in _OWN_SEEDS}
    decided = under.get("data.decided")
    if decided and isinstance(decided.value, list):  # A key that this layer states was not decided by auto.
        implied["data.decided"] = Entry([name for name in decided.value if f"data.{name}" not in given], decided.origin)
    if train := given.get("data.train"):
        implied["data.name"] = Entry(None, train.origin)
    if (named := given.get("data.name")) and named.value not in _BLANK:
        implied |= {key: Entry(None, named.origin) for key in ("data.train", "data.val")}
    return implied


def _is_setting(key: str, entry: Entry) -> bool:
    if key in DEFAULTS:
        return True
    if key in SECTIONS:
        if entry.value in _BLANK:  # A section whose keys are all commented out.
            return False
        example = next(known for known in DEFAULTS if known.startswith(f"{key}."))
        raise RedistillError(f"{entry.origin}: {key} is a section and holds keys, such as {example}")
    raise RedistillError(f"{entry.origin}: unknown key {key!r}. The nearest valid key is {nearest_key(str(key))}.")


def nearest_key(key: str) -> str:
    misplaced = [known for known in DEFAULTS if known.split(".")[-1] == key.split(".")[-1]]
    return nearest(key.lower(), misplaced or [*DEFAULTS, *SECTIONS, "base"])


def _explain(error: ValidationError, entries: Layer) -> str:
    problems = error.errors()
    place = problems[0]["loc"][: 2 if problems[0]["loc"][0] in SECTIONS else 1]
    key = ".".join(map(str, place))
    reasons = ". Or: ".join(dict.fromkeys(p["msg"] for p in problems if p["loc"][: len(place)] == place))
    given = f"{entries[key].origin}: {key} is {entries[key].value!r:.80}" if key in entries else key
    return f"{given}: {reasons}"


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
