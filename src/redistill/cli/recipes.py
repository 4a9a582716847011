"""`recipes`."""

import argparse
import io
import sys

from redistill.cli.flags import AddCommand


def add_commands(command: AddCommand) -> None:
    sub = command("recipes", "list the shipped recipes, or print one", _recipes)
    sub.add_argument("name", nargs="?", metavar="NAME")
    sub.add_argument("--resolved", action="store_true", help="print every key, with bases and defaults filled in")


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
