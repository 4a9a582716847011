"""The parser of all commands. A command's module imports torch only when it runs, so that `--help` is quick."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from redistill import __version__
from redistill.cli import comparing, compressing, importing, inspecting, recipes, running, sharing, using
from redistill.cli.flags import Handler
from redistill.errors import RedistillError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RedistillError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="redistill", description="Dataset distillation: squeeze, recover, relabel, train.")
    parser.add_argument("--version", action="version", version=f"redistill {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, handler: Handler) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(handler=handler)
        return sub

    for module in (running, comparing, using, inspecting, importing, compressing, sharing, recipes):
        module.add_commands(command)
    return parser.parse_args(arguments)
