"""The kinds of value that recipe keys take.

A key's type decides how its text is read: `None` is a mix, a missing folder or a name, as the key needs.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, PlainSerializer, model_validator

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Index = Annotated[int, Field(ge=0, lt=2**31)]
Side = Annotated[int, Field(gt=0, le=4096)]
Shift = Annotated[int, Field(ge=-4096, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Tiles = Annotated[int, Field(ge=1, le=16)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Area = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
PartName = Annotated[Text, AfterValidator(lambda name: name.strip().lower())]
Options = dict[str, JsonValue]
Mix = Literal["cutmix", "mixup", "none"]
Fit = Literal["crop", "stretch", "pad"]
_NOTHING = ("", "~", "null", "none")


def _ordered(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number comes first")
    return pair


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("black must be less than white")
    return pair


def location_text(location: Path) -> str:
    """A `Path` drops one slash of `hf://`, and this puts it back."""
    if location.parts[:1] == ("hf:",):
        return "hf://" + "/".join(location.parts[1:])
    return str(location)


AreaRange = Annotated[tuple[Area, Area], AfterValidator(_ordered)]
ShiftRange = Annotated[tuple[Shift, Shift], AfterValidator(_ordered)]
Location = Annotated[Path, PlainSerializer(location_text, when_used="json")]
Window = Annotated[tuple[float, float], AfterValidator(_rising)]


class Decoding(NamedTuple):
    """How an image file becomes 8-bit pixels: the `data` keys of these names. The defaults change nothing."""

    fit: Fit = "crop"
    range: tuple[float, float] | None = None
    draft_size: int | None = None


PLAIN_DECODING = Decoding()


class Condition:
    """In a key's annotation: the key acts only while another, of its section unless dotted, has one of `values`."""

    def __init__(self, key: str, *values: object) -> None:
        self.key, self.values = key, values

    def holds(self, value: object) -> bool:
        return value in self.values


class Unless(Condition):
    def holds(self, value: object) -> bool:
        return value not in self.values


class Section(BaseModel):
    """A group of keys. The docstring under a key is its description in the manual and in `recipes --explain`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _read_by_type(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        return {
            key: read_value(value, fields[key].annotation) if key in fields else value for key, value in given.items()
        }


def _members(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation


def words(annotation: Any) -> list[Any]:
    """The literal values that an annotation allows."""
    return [word for kind in _members(annotation) if get_origin(kind) is Literal for word in get_args(kind)]


def read_value(value: Any, annotation: Any) -> Any:
    """Reads what pydantic's coercion would not: words in any case, blanks, `~` in a path, and `1e3` as an integer."""
    kinds, allowed = list(_members(annotation)), words(annotation)
    if isinstance(value, bool) and bool not in kinds:
        return str(value).lower()  # Or pydantic would take True for 1.
    items = [get_args(kind)[0] for kind in kinds if get_origin(kind) is tuple]
    if items and isinstance(value, list | tuple):
        return [read_value(item, items[0]) for item in value]
    if not isinstance(value, str | os.PathLike | None):
        return value
    text = "" if value is None else os.fspath(value)
    lowered = text.strip().lower()
    for word in allowed:
        if lowered == str(word) or (word == "none" and lowered in _NOTHING):
            return word
    if value is None or (lowered in _NOTHING and NoneType in kinds):
        return None
    if Path in kinds:
        return os.path.expanduser(text) if text and "\0" not in text else False  # pydantic would take either path.
    if int in kinds and ("e" in lowered or "." in lowered):
        with suppress(ValueError):
            return float(lowered)
    return text
