"""`import`."""

import argparse

from redistill.cli.flags import AddCommand, path, recipe_flags
from redistill.cli.settings import load_plugins, overrides_of
from redistill.upstream import flags as upstream


def add_commands(command: AddCommand) -> None:
    sub = command("import", "convert an upstream label folder", _import)
    sub.add_argument("source", type=path, metavar="SRC")
    sub.add_argument("--images", type=path, metavar="DIR", required=True, help="the image folder that was relabelled")
    sub.add_argument("--out", type=path, metavar="DIR", required=True)
    sub.add_argument(
        "--image-size", type=upstream.whole_number(1, 4096), default=224, help="the crops' side (default: 224)"
    )
    sub.add_argument("--fkd-seed", type=upstream.whole_number(0, 2**63 - 1), default=42, help="relabel's (default: 42)")
    sub.add_argument("--overwrite", action="store_true", help="replace a store that was imported otherwise")
    recipe_flags(sub, "a recipe that names the teacher, to check the labels with")


def _import(options: argparse.Namespace) -> None:
    from redistill.recipe.loading import load_recipe

    recipe = (
        load_recipe(options.config or "upstream", None, overrides_of(options))
        if options.config or options.set
        else None
    )
    load_plugins(options.plugin)
    from redistill.upstream.converting import checker_of
    from redistill.upstream.importing import import_labels

    checker = checker_of(recipe, options.image_size) if recipe else None
    import_labels(
        options.source, options.images, options.out, options.image_size, options.fkd_seed, checker, options.overwrite
    )
    print(f"labels: {options.out}")
