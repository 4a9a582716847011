"""Parts that a recipe chooses by name: starts, canvases, losses and augmentations, ours and the user's alike."""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar, get_type_hints

import xxhash
from pydantic import ValidationError, create_model

from redistill.errors import RedistillError, nearest
from redistill.recipe.source_code import code_inputs, is_ours
from redistill.recipe.types import Section
from redistill.runtime.console import notice

N = TypeVar("N")


@dataclass(frozen=True)
class Part(Generic[N]):
    name: str
    function: Callable[..., Any]
    arguments: int
    """How many leading arguments the caller gives. The function's other parameters are its options."""
    needs: N

    @cached_property
    def names_group(self) -> bool:
        """Whether a parameter after the leading ones is called `group`. It is given the group, and is no option."""
        return "group" in list(inspect.signature(self.function).parameters)[self.arguments :]

    @cached_property
    def options_type(self) -> type[Section]:
        parameters = list(inspect.signature(self.function).parameters.values())[self.arguments :]
        fields: dict[str, Any] = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name != "group":
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[parameter.name] = (self._type_of(parameter), default)
        return create_model(f"Options of {self.name}", __base__=Section, **fields)

    def _type_of(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is not parameter.empty:
            # Only this annotation is evaluated: those of the leading arguments may name types that are not imported.
            holder = type("Holder", (), {"__annotations__": {"option": parameter.annotation}})
            function = self.function.__init__ if inspect.isclass(self.function) else self.function
            return get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)["option"]
        return type(parameter.default) if isinstance(parameter.default, bool | int | float | str) else Any

    def options(self, given: Mapping[str, Any], section: str) -> Section:
        """This part's share of `given`, checked."""
        mine = {key: value for key, value in given.items() if key in self.options_type.model_fields}
        try:
            return self.options_type.model_validate(mine)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if key not in mine:
                raise RedistillError(f"{self.name} needs {section}.options.{key}, which has no default") from None
            raise RedistillError(f"{section}.options.{key} is {mine[key]!r:.80}: {problem['msg']}") from None

    def with_options(self, given: Mapping[str, Any], section: str) -> Callable[..., Any]:
        return partial(self.function, **dict(self.options(given, section)))

    def inputs(self, given: Mapping[str, Any], section: str) -> dict[str, str]:
        """For a stage's identity: digests of a plug-in's code, and of each file or folder that an option names."""
        found = dict(self.code)
        for key, value in self.options(given, section):
            values = value if isinstance(value, list | tuple) else [value]
            if paths := [one for one in values if isinstance(one, Path)]:
                found[f"content of {section}.options.{key}"] = _digest(paths, f"{section}.options.{key}")
        return found

    @cached_property
    def code(self) -> dict[str, str]:
        """For a stage's inputs, so that an edited plug-in is never served from an old run."""
        return code_inputs(self.name, self.function)


def _digest(paths: list[Path], key: str) -> str:
    total = xxhash.xxh3_64()
    for path in paths:
        if not path.exists():
            raise RedistillError(f"{key} is {path}, which does not exist")
        for file in sorted(filter(Path.is_file, [path, *path.rglob("*")])):
            with file.open("rb") as opened:
                total.update(bytes(file.relative_to(path)) + hashlib.file_digest(opened, "sha256").digest())
    return total.hexdigest()


def checked_options(parts: Sequence[Part[Any]], given: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The parts' options, in JSON's types. One that no part takes is refused."""
    known = [key for part in parts for key in part.options_type.model_fields]
    for key in given:
        if key not in known:
            names = " and ".join(part.name for part in parts)
            remedy = f"The nearest is {nearest(key, known)}." if known else f"Clear it with {section}.options={{}}."
            raise RedistillError(f"{section}.options.{key} is not an option of {names}. {remedy}")
    values: dict[str, Any] = {}
    for part in parts:
        values |= part.options(given, section).model_dump(mode="json")
    return values


class Registry(Generic[N]):
    """The parts that one recipe key chooses among."""

    def __init__(self, key: str, arguments: int) -> None:
        self._key = key
        self._arguments = arguments
        self.parts: dict[str, Part[N]] = {}

    def decorator(self, name: str, needs: N) -> Callable[[Any], Any]:
        if not isinstance(name, str):
            raise RedistillError(f'a part of {self._key} is registered under a name, as in @register_loss("mine")')
        name = name.strip().lower()

        def register(function: Callable[..., Any]) -> Callable[..., Any]:
            if name in self.parts and is_ours(self.parts[name].function):
                notice(f"your {self._key} {name} takes the place of the built-in one")
            self.parts[name] = Part(name, function, self._arguments, needs)
            return function

        return register

    def __getitem__(self, name: str) -> Part[N]:
        if name not in self.parts:
            raise RedistillError(
                f"{self._key} is {name!r}, but nothing is registered under that name. The nearest is "
                f"{nearest(name, self.parts)}. For your own, pass the module that registers it as --plugin."
            )
        return self.parts[name]
