"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

Handler = Callable[[argparse.Namespace], None]
AddCommand = Callable[[str, str, Handler], argparse.ArgumentParser]
"""Takes a command's name, summary and handler, and returns its parser."""


def path(text: str) -> Path:
    return Path(text).expanduser()


def set_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help="override recipe keys"
    )


def plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module or .py file that registers methods, losses, data sets or models",
    )


def recipe_flags(parser: argparse.ArgumentParser, config_help: str) -> None:
    parser.add_argument("--config", metavar="FILE_OR_NAME", help=config_help)
    plugin_flag(parser)
    set_flag(parser)


def run_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that runs stages."""
    recipe_flags(parser, "the recipe (default: the one saved in --run-dir, or else quickstart)")
    parser.add_argument("--run-dir", metavar="DIR", help="the run folder (default: runs/RECIPE)")
    parser.add_argument(
        "--overwrite", action="store_true", help="redo stages that were made with other settings or inputs"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, and print the work, time, memory and disk needed"
    )
