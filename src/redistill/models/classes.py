"""A network's classes, and how a data set's class names are matched with them.

ImageNet's classes and their WordNet ids come from the lists that timm ships.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from redistill.errors import RedistillError, listed
from redistill.runtime.console import notice

_NUMBERED = re.compile(r"(?:new)?(\d{1,9})", re.ASCII)
_PLAIN_NUMBER = re.compile(r"(\d{1,9})", re.ASCII)
_WORDNET_ID = re.compile(r"n\d{8}", re.ASCII)


class Classes(BaseModel):
    """A network's or an image set's classes, in the order of their logits."""

    model_config = ConfigDict(frozen=True)

    names: Annotated[tuple[str, ...], Field(min_length=1)]
    named: bool = True
    """False when the weights came without names, and `names` are only the indices."""
    synonyms: bool = False
    """Whether a name such as `tench, Tinca tinca` lists synonyms, as only a pretrained teacher's own labels do."""

    @model_validator(mode="before")
    @classmethod
    def _as_stored(cls, given: Any) -> Any:
        """A stored record always has `named`. One without `synonyms` was made when every name could list them."""
        return {"synonyms": given["named"], **given} if isinstance(given, dict) and "named" in given else given

    @classmethod
    def numbered(cls, count: int) -> "Classes":
        return cls(names=tuple(f"{index:05d}" for index in range(count)), named=False)

    @classmethod
    def of_count(cls, count: int) -> "Classes":
        """The WordNet ids of the ImageNet release that has `count` classes, or else numbers."""
        ids = wordnet_ids(count)
        return cls(names=ids) if ids else cls.numbered(count)

    def adopt(self, folders: Sequence[str]) -> "Classes":
        """Give nameless classes the names that a training set implies."""
        count = len(self.names)
        if self.named:
            return self
        if _count_from_one(folders, count):
            _note_counting_from_one("the training set", count)
            return Classes(names=tuple(sorted(folders, key=int)))
        if len(folders) == count and not all(map(_NUMBERED.fullmatch, folders)):
            return Classes(names=tuple(folders))
        if count > 1000 and all(map(is_wordnet_id, folders)):
            return Classes.of_count(count)
        return self

    def knows_any(self, folders: Sequence[str]) -> bool:
        return any(index is not None for index in self._by_name(folders))

    def conflict(self, other: "Classes") -> str | None:
        """How two networks' recorded classes differ, in words. None if their logits may be averaged."""
        if len(self.names) != len(other.names):
            return f"one has {len(self.names)} classes, and the other {len(other.names)}"
        if self.named and other.named:
            for index, (own, theirs) in enumerate(zip(self.names, other.names, strict=True)):
                if set(_spellings(own)).isdisjoint(_spellings(theirs)):
                    return f"class {index} is {own} in one, and {theirs} in the other"
        return None

    def indices(self, folders: Sequence[str], where: object) -> list[int]:
        """The class index of each folder: by name, by number, by WordNet id, or by position in a complete set."""
        found = self._by_name(folders)
        if None in found:
            found = self._by_position(folders, where) or found
        if unknown := [folder for folder, index in zip(folders, found, strict=True) if index is None]:
            raise RedistillError(
                f"{where} has classes that the teacher lacks: {listed(unknown)}. The teacher's {len(self.names)} "
                f"are {listed(list(self.names), 4)}. Rename or remove those folders, name the teacher's outputs in "
                "teacher.classes, or train a teacher on them (teacher.weights=null, with squeeze.init=pretrained to "
                "fine-tune)."
            )
        return [index for index in found if index is not None]

    def named_by(self, folders: Sequence[str]) -> list[int] | None:
        """The class index of each folder, if every one is a class's name. Position never counts."""
        found = self._by_name(folders)
        return None if None in found else [index for index in found if index is not None]

    def _by_name(self, folders: Sequence[str]) -> list[int | None]:
        """`007` also finds a class named `7`, and `n01440764` one named `tench, Tinca tinca`."""
        exact = {composed(name): index for index, name in enumerate(self.names)}
        if all(composed(folder) in exact for folder in folders):
            return [exact[composed(folder)] for folder in folders]
        short_forms = [(form, index) for index, name in enumerate(self.names) for form in self._short_forms(name)]
        uses = Counter(form for form, _ in short_forms)
        index_of = {form: index for form, index in short_forms if uses[form] == 1} | exact
        return [next((index_of[name] for name in _spellings(folder) if name in index_of), None) for folder in folders]

    def _short_forms(self, name: str) -> set[str]:
        """A number without its leading zeros, or each of a list of synonyms."""
        if number := (_NUMBERED if self.synonyms else _PLAIN_NUMBER).fullmatch(name):
            return {str(int(number[1]))}
        return set(composed(name).split(", ")) if self.synonyms else set()

    def _by_position(self, folders: Sequence[str], where: object) -> list[int | None] | None:
        """For folders whose names are not the classes'. None if nothing gives their order."""
        count = len(self.names)
        numbers = [int(match[1]) for folder in folders if (match := _NUMBERED.fullmatch(folder))]
        if len(numbers) == len(folders):
            if self._numbers_are_names(folders):
                return None
            if _count_from_one(folders, count):
                _note_counting_from_one(str(where), count)
                return [number - 1 for number in numbers]
            return [number if number < count else None for number in numbers]
        if self.named:
            return None
        if any(map(is_wordnet_id, folders)) and wordnet_ids(count):
            return list(Classes.of_count(count).indices(folders, where))
        return list(range(count)) if len(folders) == count else None

    def _numbers_are_names(self, folders: Sequence[str]) -> bool:
        """Whether some classes are called by numbers, so that reading these folders as indices could mix them up."""
        if not self.named or all(folder.startswith("new") for folder in folders):
            return False
        numbered = [name for name in self.names if _NUMBERED.fullmatch(name)]
        # Recover numbers its folders like this when the names would not do as folders.
        stand_ins = len(numbered) < len(self.names) and tuple(folders) == Classes.numbered(len(self.names)).names
        return bool(numbered) and not stand_ins


def composed(name: str) -> str:
    """The form in which names are compared. macOS spells the accents in a folder's name decomposed."""
    return unicodedata.normalize("NFC", name)


def _spellings(name: str) -> list[str]:
    """The name, and then other names that mean the same class."""
    if _PLAIN_NUMBER.fullmatch(name):
        return [name, str(int(name))]
    if is_wordnet_id(name):
        return [name, *wordnet_names(name)]
    return [composed(name)]


def _count_from_one(folders: Sequence[str], count: int) -> bool:
    return all(map(_PLAIN_NUMBER.fullmatch, folders)) and sorted(map(int, folders)) == list(range(1, count + 1))


def _note_counting_from_one(where: str, count: int) -> None:
    notice(
        f"{where} has folders 1 to {count}, which are taken in numeric order as the teacher's classes 0 to {count - 1}"
    )


def is_wordnet_id(name: str) -> bool:
    return _WORDNET_ID.fullmatch(name) is not None


@cache
def wordnet_ids(count: int) -> tuple[str, ...]:
    """The WordNet ids of the ImageNet release that has `count` classes, in order. Empty if there is none."""
    if count < 1000:
        return ()
    from timm.data import ImageNetInfo, infer_imagenet_subset

    release = infer_imagenet_subset({"num_classes": count})
    return tuple(ImageNetInfo(release).label_names()) if release else ()


@cache
def _synonyms() -> dict[str, str]:
    from timm.data import ImageNetInfo

    releases = map(ImageNetInfo, ("imagenet-21k-goog", "imagenet-1k"))  # The larger lacks a class of the smaller.
    return {key: value for info in releases for key, value in info.label_descriptions(as_dict=True).items()}


def wordnet_names(wordnet_id: str) -> list[str]:
    """What a class with this id may be called: `crane (n02012849)`, then `crane`."""
    synonyms = _synonyms().get(wordnet_id)
    return [f"{synonyms} ({wordnet_id})", synonyms] if synonyms else []


def recognise_imagenet(names: list[str]) -> tuple[str, ...]:
    """The id of each name, if these are an ImageNet release's classes in words. Otherwise empty."""
    candidates = wordnet_ids(len(names))
    if not candidates:
        return ()
    agreeing = sum(name in wordnet_names(wordnet_id) for name, wordnet_id in zip(names, candidates, strict=True))
    return candidates if agreeing > 0.9 * len(names) else ()
