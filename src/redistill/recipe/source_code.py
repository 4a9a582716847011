"""Digests of a plug-in's code, so that an edited plug-in is never served from an old run.

One covers its source file and every file of the user's that this imports. The other follows the live function to the
functions, classes and constants that it refers to: a notebook has no file, and a closure's values are in none.
"""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import xxhash

CODE_INPUTS = ("code of ", "source files of ", "content of ")
"""How the names of a stage's inputs begin, if they are such digests, or those of a file that an option names."""

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def is_ours(thing: Any) -> bool:
    return _module_name(thing).split(".")[0] == "redistill"


def code_inputs(name: str, function: Callable[..., Any]) -> dict[str, str]:
    """For a stage's inputs. Our own parts have none."""
    if is_ours(getattr(function, "func", function)):
        return {}
    of_objects = _texts(function, _module_name(function).split(".")[0], {})
    return {f"code of {name}": _digest(of_objects), f"source files of {name}": _digest(_sources(function))}


def _digest(texts: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\n".join(texts).encode(errors="replace"))


def _sources(function: Callable[..., Any]) -> list[str]:
    """The code, without comments, of the function's file and of the user's files that it imports, even lazily."""
    function = inspect.unwrap(getattr(function, "func", function))
    module = getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {})
    if not module.get("__file__"):
        return []
    first = Path(module["__file__"]).resolve()
    top = first.parents[len((module.get("__package__") or "").replace(".", " ").split())]
    roots = [top, *(Path(entry).resolve() for entry in sys.path if not _is_a_library(entry))]
    codes: dict[Path, str] = {}
    waiting = [first]
    while waiting:
        if (file := waiting.pop()) not in codes and file.suffix == ".py" and file.is_file():
            tree = ast.parse(file.read_bytes())
            codes[file] = ast.unparse(tree)
            waiting += _imported_files(tree, file, roots, own_package=str(module["__name__"]).split(".")[0])
    return sorted(codes.values())


def _imported_files(tree: ast.AST, file: Path, roots: list[Path], own_package: str) -> Iterator[Path]:
    """Each file that an import may mean. Nothing is imported to find out."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = getattr(node, "level", 0), getattr(node, "module", None)
        for parts in ([*(package or "").split("."), *alias.name.split(".")] for alias in node.names):
            parts = [part for part in parts if part]
            places = list(file.parents[level - 1 : level]) if level else roots
            for root in places:
                if level or parts[0] == own_package or (parts[0] != "redistill" and not _is_a_library(root)):
                    for path in (root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
                        yield from (path.with_name(f"{path.name}.py"), path / "__init__.py")


def _is_a_library(place: object) -> bool:
    return str(place).startswith(_LIBRARIES) or "-packages" in str(place)


def _module_name(thing: Any) -> str:
    return thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) or ""


def _is_the_users(thing: Any, package: str) -> bool:
    name = _module_name(thing)
    if name.split(".")[0] in (package, "__main__"):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file) and not is_ours(thing) and not _is_a_library(file)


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
