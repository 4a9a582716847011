"""What must be known of a network to feed it and to read its output."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator

from redistill.errors import RedistillError, listed

_NUMBERED = re.compile(r"(?:new)?(\d{1,9})", re.ASCII)
_WORDNET = re.compile(r"n\d{8}", re.ASCII)


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    image_size: Annotated[int, Field(gt=0, le=4096)]
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise ValueError("mean and std need one value a channel")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def tensors(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Mean and std as float32 [channels, 1, 1]."""
        both = torch.tensor([self.mean, self.std], device=device)[:, :, None, None]
        return both[0], both[1]

    def to_pixels(self, images: torch.Tensor) -> torch.Tensor:
        """Normalised [n, channels, h, w] back to the range 0 to 1."""
        mean, std = self.tensors(images.device)
        return images * std + mean


class Classes(BaseModel):
    """A teacher's classes, in the order of its logits."""

    model_config = ConfigDict(frozen=True)

    names: Annotated[tuple[str, ...], Field(min_length=1)]
    named: bool = True
    """False when the weights came without names, and `names` are only the indices."""

    @classmethod
    def numbered(cls, count: int) -> "Classes":
        return cls(names=tuple(f"{index:05d}" for index in range(count)), named=False)

    @classmethod
    def imagenet(cls) -> "Classes":
        from timm.data import ImageNetInfo

        return cls(names=tuple(ImageNetInfo("imagenet-1k").label_names()))

    def adopt(self, folders: Sequence[str]) -> "Classes":
        """Give nameless classes the names of a training set that has them all."""
        if self.named or len(folders) != len(self.names) or all(map(_NUMBERED.fullmatch, folders)):
            return self
        return Classes(names=tuple(folders))

    def indices(self, folders: Sequence[str], where: object) -> list[int]:
        """The class index of each folder: by name, by number, by WordNet id, or by position in a complete set."""
        by_name = {_same(name): index for index, name in enumerate(self.names)}
        found = [by_name.get(_same(folder)) for folder in folders]
        numbers = [int(match[1]) for folder in folders if (match := _NUMBERED.fullmatch(folder))]
        if None in found and len(numbers) == len(folders):
            own = {int(match[1]): i for i, name in enumerate(self.names) if (match := _NUMBERED.fullmatch(name))}
            upstream = all(folder.startswith("new") for folder in folders)
            table = own if len(own) == len(self.names) and not upstream else {i: i for i in range(len(self.names))}
            found = [table.get(number) for number in numbers]
        elif None in found and not self.named:
            if len(self.names) == 1000 and any(map(_WORDNET.fullmatch, folders)):
                return Classes.imagenet().indices(folders, where)
            if len(folders) == len(self.names):
                return list(range(len(folders)))
        if unknown := [folder for folder, index in zip(folders, found, strict=True) if index is None]:
            raise RedistillError(
                f"{where} has classes that the teacher lacks: {listed(unknown)}. The teacher's {len(self.names)} "
                f"are {listed(list(self.names), 4)}. Rename or remove those folders, or train a teacher on them "
                "(teacher.weights=null, with squeeze.init=pretrained to fine-tune)."
            )
        return [index for index in found if index is not None]


def _same(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents decomposed.


class Card(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str
    classes: Classes
    preprocessing: Preprocessing
