"""`compress`."""

import argparse

from redistill.cli.flags import AddCommand, path, set_flag
from redistill.cli.settings import overrides_of
from redistill.errors import RedistillError


def add_commands(command: AddCommand) -> None:
    sub = command("compress", "re-encode a label store without the teacher", _compress)
    sub.add_argument("source", type=path, metavar="SRC")
    sub.add_argument("--out", type=path, metavar="DIR", required=True)
    sub.add_argument("--overwrite", action="store_true", help="replace a store that was compressed otherwise")
    set_flag(sub)


def _compress(options: argparse.Namespace) -> None:
    from redistill.recipe.loading import resolve
    from redistill.recipe.schema import ENCODING_KEYS

    overrides = overrides_of(options)
    (given,) = overrides
    recipe = resolve(overrides)
    if not given or given.keys() - ENCODING_KEYS:
        raise RedistillError(
            f"compress changes only how logits are stored. --set one or more of {', '.join(ENCODING_KEYS)}."
        )
    from redistill.tools.compression import compress

    compress(options.source, options.out, recipe, options.overwrite)
