"""The kinds of value that recipe keys take."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, PlainSerializer, model_validator

from redistill.recipe.values import read_value


def _ordered(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number comes first")
    return pair


def location_text(location: Path) -> str:
    """A `Path` drops one slash of `hf://`, and this puts it back."""
    if location.parts[:1] == ("hf:",):
        return "hf://" + "/".join(location.parts[1:])
    return str(location)


Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0, lt=2**31)]
Index = Annotated[int, Field(ge=0, lt=2**31)]
Side = Annotated[int, Field(gt=0, le=4096)]
Shift = Annotated[int, Field(ge=-4096, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Tiles = Annotated[int, Field(ge=1, le=16)]
Quality = Annotated[int, Field(ge=1, le=100)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Megabytes = Annotated[float, Field(ge=0, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Area = Annotated[float, Field(gt=0, le=1)]
AreaRange = Annotated[tuple[Area, Area], AfterValidator(_ordered)]
ShiftRange = Annotated[tuple[Shift, Shift], AfterValidator(_ordered)]
Text = Annotated[str, Field(min_length=1)]
PartName = Annotated[Text, AfterValidator(lambda name: name.strip().lower())]
Options = dict[str, JsonValue]
Location = Annotated[Path, PlainSerializer(location_text, when_used="json")]

Mix = Literal["cutmix", "mixup", "none"]
Precision = Literal["fp32", "bf16", "fp16"]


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
