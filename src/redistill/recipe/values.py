"""A key's type decides how its text is read: `None` is a mix, a missing folder or a name, as the key needs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

_NOTHING = ("", "~", "null", "none")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)


def options(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from options(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from options(member)
    else:
        yield annotation


def words(annotation: Any) -> list[Any]:
    """The literal values that an annotation allows."""
    return [word for kind in options(annotation) if get_origin(kind) is Literal for word in get_args(kind)]


def read_value(value: Any, annotation: Any) -> Any:
    """The value that was meant. Anything else comes back in a form that validation refuses."""
    kinds = list(options(annotation))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        return "none" if "none" in words(annotation) else None
    if isinstance(value, bool):
        return value if bool in kinds else str(value).lower()  # Or pydantic would take True for 1.
    if isinstance(value, list | tuple | range):
        items = [get_args(kind)[0] for kind in kinds if get_origin(kind) is tuple]
        return [read_value(item, items[0]) for item in value] if items else value
    return _read_text(value, kinds, words(annotation)) if isinstance(value, str) else value


def _read_text(text: str, kinds: list[Any], allowed: list[Any]) -> Any:
    lowered = text.strip().lower()
    for word in allowed:
        if lowered == str(word):
            return word
    if lowered in _NOTHING and NoneType in kinds:
        return None
    if lowered in _NOTHING and "none" in allowed:
        return "none"
    if Path in kinds:
        return os.path.expanduser(text) if text and "\0" not in text else False
    if (int in kinds or float in kinds) and _NUMBER.fullmatch(lowered):
        digits = lowered.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() and len(digits) < 30 else float(digits)
    return text
