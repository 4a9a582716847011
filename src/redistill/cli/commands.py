"""What each command does. Each imports what it needs when it runs, after the recipe has been checked."""

import argparse
import io
import json
import shlex
import sys
from collections.abc import Callable

from redistill.cli import upstream
from redistill.errors import RedistillError


def _stages(options: argparse.Namespace) -> None:
    from redistill.cli.recipes import load_plugins, recipe_of

    recipe = recipe_of(options)
    load_plugins(options.plugin)
    from redistill.cli.converting import with_converted_labels
    from redistill.pipeline import execute
    from redistill.recipe.schema import STAGES
    from redistill.runtime.console import say
    from redistill.store.report import Report

    if options.command == "train":
        converted = with_converted_labels(recipe, upstream.given_flags(options), options)
        if converted is None:
            return
        recipe = converted
    names = list(STAGES) if options.command == "run" else [options.command]
    execute(recipe, names, options.overwrite, options.dry_run)
    if options.dry_run:
        return
    say("")
    if "train" in names and (report := Report.read(recipe.folder("train"))).val_images:
        say(
            f"student accuracy: top-1 {report.top1:.2f} %, top-5 {report.top5:.2f} %, on "
            f"{report.val_images:,} validation images"
        )
    for name in names:
        if recipe.folder(name).is_dir():
            say(f"{STAGES[name] + ':':9}{recipe.folder(name)}")
    say(f"{'curves:':9}tensorboard --logdir {shlex.quote(str(recipe.run_dir / 'tensorboard'))}")


def _evaluate(options: argparse.Namespace) -> None:
    from redistill.cli.recipes import load_plugins, recipe_of

    recipe = recipe_of(options)
    load_plugins(options.plugin)
    from redistill.runtime.console import is_speaker
    from redistill.store.files import write_whole
    from redistill.tools import evaluation, pictures

    students = list(dict.fromkeys(options.students.replace(",", " ").split())) or [recipe.train.model]
    results = evaluation.evaluate(recipe, options.seeds, students, options.overwrite, options.dry_run)
    if results is not None and is_speaker():
        folder = recipe.run_dir / "evaluate"
        for path in {folder / "results.json", options.json or folder / "results.json"}:
            write_whole(path, (json.dumps(results, indent=1) + "\n").encode())
        pictures.save(evaluation.plot(results), folder / "results.png")
        print(f"\n{evaluation.as_text(results)}\nplot: {folder / 'results.png'}")


def _recipes(options: argparse.Namespace) -> None:
    from redistill.recipe.loading import find_recipe, load_recipe, shipped_recipes
    from redistill.recipe.saving import to_yaml

    if isinstance(sys.stdout, io.TextIOWrapper):  # People redirect this into a recipe, which is read as UTF-8.
        sys.stdout.reconfigure(encoding="utf-8")
    if options.name is None:
        for name, path in shipped_recipes().items():
            print(f"{name:26}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
    elif options.resolved or options.name not in shipped_recipes():
        print(to_yaml(load_recipe(options.name)), end="")
    else:
        print(find_recipe(options.name).read_text("utf-8"), end="")


def _inspect(options: argparse.Namespace) -> None:
    from redistill.tools import inspection, pictures
    from redistill.tools.outputs import Outputs

    outputs = Outputs(options.dir, options.images)
    found = inspection.describe(outputs)
    if options.picture:
        pictures.draw(outputs, options.picture)
    print(json.dumps(found, indent=1) if options.json else inspection.as_text(found))


def _verify(options: argparse.Namespace) -> None:
    from redistill.cli.recipes import load_plugins, overrides_of
    from redistill.recipe.loading import load_recipe
    from redistill.tools import verification
    from redistill.tools.outputs import Outputs

    load_plugins(options.plugin)
    outputs = Outputs(options.dir, options.images)
    verification.verify_files(outputs)
    if options.teacher:
        if options.config is None and outputs.recipe is None:
            raise RedistillError(f"{options.dir} has no saved recipe. Name the teacher with --config.")
        run_dir = None if options.config else outputs.run_dir
        verification.verify_logits(outputs, load_recipe(options.config, run_dir, overrides_of(options)))


def _import(options: argparse.Namespace) -> None:
    from redistill.cli.recipes import load_plugins, overrides_of
    from redistill.recipe.loading import load_recipe

    recipe = (
        load_recipe(options.config or "upstream", None, overrides_of(options))
        if options.config or options.set
        else None
    )
    load_plugins(options.plugin)
    from redistill.cli.converting import checker_of
    from redistill.loading.importing import import_labels

    checker = checker_of(recipe, options.image_size) if recipe else None
    import_labels(
        options.source, options.images, options.out, options.image_size, options.fkd_seed, checker, options.overwrite
    )
    print(f"labels: {options.out}")


def _compress(options: argparse.Namespace) -> None:
    from redistill.cli.recipes import overrides_of
    from redistill.recipe.loading import resolve
    from redistill.recipe.schema import ENCODING_KEYS

    (given,) = overrides = overrides_of(options)
    recipe = resolve(overrides)
    if not given or given.keys() - ENCODING_KEYS:
        raise RedistillError(
            f"compress changes only how logits are stored. --set one or more of {', '.join(ENCODING_KEYS)}."
        )
    from redistill.tools.compression import compress

    compress(options.source, options.out, recipe, options.overwrite)


COMMANDS: dict[str, Callable[[argparse.Namespace], None]] = {
    **dict.fromkeys(["run", "squeeze", "recover", "relabel", "train"], _stages),
    "evaluate": _evaluate,
    "recipes": _recipes,
    "inspect": _inspect,
    "verify": _verify,
    "import": _import,
    "compress": _compress,
}
