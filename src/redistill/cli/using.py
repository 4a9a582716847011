"""`predict` and `export`."""

from redistill.cli.flags import AddCommand


def add_commands(command: AddCommand) -> None:
    """Adds the commands of this module."""
