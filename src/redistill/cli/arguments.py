"""The commands and their flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from redistill import __version__
from redistill.cli import upstream
from redistill.errors import RedistillError

_WITH_A_RECIPE = {
    "run": "run every unfinished stage",
    "squeeze": "train the teacher",
    "recover": "make the distilled images",
    "relabel": "store the teacher's labels of every batch",
    "train": "train a student",
    "evaluate": "compare the distilled set with its baselines, over several seeds",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RedistillError(f"{message}. See `{self.prog} --help`.")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _recipe_flags(parser: argparse.ArgumentParser, config_help: str) -> None:
    parser.add_argument("--config", metavar="FILE_OR_NAME", help=config_help)
    parser.add_argument(
        "--plugin",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module or .py file that registers data sets or models",
    )
    _set_flag(parser)


def _set_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help="override recipe keys"
    )


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="redistill", description="Dataset distillation: squeeze, recover, relabel, train.")
    parser.add_argument("--version", action="version", version=f"redistill {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, summary in _WITH_A_RECIPE.items():
        sub = command(name, summary)
        _recipe_flags(sub, "the recipe (default: the one saved in --run-dir, or else quickstart)")
        sub.add_argument("--run-dir", metavar="DIR", help="the run folder (default: runs/RECIPE)")
        sub.add_argument(
            "--overwrite", action="store_true", help="redo stages that were made with other settings or inputs"
        )
        sub.add_argument(
            "--dry-run", action="store_true", help="check everything, and print the work, disk and cache needed"
        )
        upstream.add_flags(sub, name)
    sub = commands.choices["evaluate"]
    sub.add_argument(
        "--seeds", type=upstream.whole_number(1, 1000), default=3, help="students of each kind (default: 3)"
    )
    sub.add_argument("--students", metavar="A,B", default="", help="their models (default: train.model)")
    sub.add_argument("--json", type=_path, metavar="FILE", help="also write the results here")

    sub = command("inspect", "say what a run or output folder holds")
    sub.add_argument("dir", type=_path, metavar="DIR")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--picture", type=_path, metavar="FILE", help="draw the images, or a batch with its labels")
    sub.add_argument("--images", type=_path, metavar="DIR", help="a label store's images, if they are not beside it")

    sub = command("verify", "check every digest of a run or output folder")
    sub.add_argument("dir", type=_path, metavar="DIR")
    sub.add_argument("--teacher", action="store_true", help="also recompute sampled batches' logits")
    sub.add_argument("--images", type=_path, metavar="DIR", help="a label store's images, if they are not beside it")
    _recipe_flags(sub, "the recipe that names the teacher (default: the run's)")

    sub = command("import", "convert an upstream label folder")
    sub.add_argument("source", type=_path, metavar="SRC")
    sub.add_argument("--images", type=_path, metavar="DIR", required=True, help="the image folder that was relabelled")
    sub.add_argument("--out", type=_path, metavar="DIR", required=True)
    sub.add_argument(
        "--image-size", type=upstream.whole_number(1, 4096), default=224, help="the crops' side (default: 224)"
    )
    sub.add_argument("--fkd-seed", type=upstream.whole_number(0, 2**63 - 1), default=42, help="relabel's (default: 42)")
    sub.add_argument("--overwrite", action="store_true", help="replace a store that was imported otherwise")
    _recipe_flags(sub, "a recipe that names the teacher, to check the labels with")

    sub = command("compress", "re-encode a label store without the teacher")
    sub.add_argument("source", type=_path, metavar="SRC")
    sub.add_argument("--out", type=_path, metavar="DIR", required=True)
    sub.add_argument("--overwrite", action="store_true", help="replace a store that was compressed otherwise")
    _set_flag(sub)

    sub = command("recipes", "list the shipped recipes, or print one")
    sub.add_argument("name", nargs="?", metavar="NAME")
    sub.add_argument("--resolved", action="store_true", help="print every key, with bases and defaults filled in")
    return parser.parse_args(arguments)
