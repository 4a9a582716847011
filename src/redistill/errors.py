"""The exceptions that leave the package."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class RedistillError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class Stopped(BaseException):  # Not an Exception: like KeyboardInterrupt, it must pass through `except Exception`.
    """A signal asked the run to stop, and its progress is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def listed(names: list[str], most: int = 5) -> str:
    """The first few names for a message, and how many more there are."""
    shown = ", ".join(f'"{name}"' if "," in name else name for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def nearest(name: str, known: Iterable[str]) -> str:
    """The known name that a misspelt one most likely meant."""
    return difflib.get_close_matches(name, list(known), 1, 0)[0]


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse, with the install command, if an optional dependency is missing."""
    if find_spec(module) is None:
        raise RedistillError(f'{purpose} needs {module}. In a clone of redistill, run: pip install ".[{extra}]"')
