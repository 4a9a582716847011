"""A digest of a plug-in function's code, with the user's own functions, classes and constants that it refers to."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import xxhash

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def is_ours(thing: Any) -> bool:
    return _module_name(thing).split(".")[0] == "redistill"


def source_digest(function: Callable[..., Any]) -> str:
    texts = _texts(function, _module_name(function).split(".")[0], {})
    return xxhash.xxh3_64_hexdigest("\n".join(texts).encode(errors="replace"))


def _module_name(thing: Any) -> str:
    return thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) or ""


def _is_the_users(thing: Any, package: str) -> bool:
    name = _module_name(thing)
    if name.split(".")[0] in (package, "__main__"):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file) and not is_ours(thing) and not str(file).startswith(_LIBRARIES) and "-packages" not in str(file)


def _texts(thing: Any, package: str, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(thing, bool | int | float | str | bytes | None):
        yield repr(thing)
        return
    if id(thing) in seen:
        return
    seen[id(thing)] = thing  # Kept alive, so that its id is not used again.
    inner: list[Any] = []
    if isinstance(thing, tuple):  # A list or dict may be a cache, which changes while the function runs.
        inner = list(thing)
    elif isinstance(thing, partial):
        inner = [thing.func, *thing.args, *thing.keywords.values()]
    elif hasattr(thing, "__wrapped__") and not _is_the_users(thing, package):
        inner = [thing.__wrapped__]
    elif not _is_the_users(thing, package):
        return
    elif inspect.isfunction(thing):
        yield _source(thing)
        inner = _references(thing)
    elif inspect.isclass(thing) or inspect.ismodule(thing):
        yield _source(thing)
        inner = [member for member in vars(thing).values() if inspect.isfunction(member)]
    else:
        inner = [type(thing)]
    for member in inner:
        yield from _texts(member, package, seen)


def _references(function: Any) -> list[Any]:
    names = sorted({name for code in _codes(function.__code__) for name in code.co_names})
    found = []
    for name in (name for name in names if name in function.__globals__):
        value = function.__globals__[name]
        if name.isupper() and isinstance(value, list | dict):  # By its name, a constant.
            value = tuple(value.items() if isinstance(value, dict) else value)
        found.append(value)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*found, *defaults, *inspect.getclosurevars(function).nonlocals.values()]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _source(thing: Any) -> str:
    try:
        return inspect.getsource(thing)
    except (OSError, TypeError):  # It was typed at a prompt, so its compiled form must do.
        codes = _codes(thing.__code__) if inspect.isfunction(thing) else ()
        plain = [(c.co_code, c.co_names, [k for k in c.co_consts if not isinstance(k, CodeType)]) for c in codes]
        return repr(plain)
