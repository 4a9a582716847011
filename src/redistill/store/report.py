"""What a finished student scored, and what is needed to use it. The API imports this before torch."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from redistill.errors import listed
from redistill.recipe.types import Fit

REPORT = "report.json"


def coverage_text(scored: list[str], classes: int) -> str:
    return "" if len(scored) == classes else f", of only {len(scored)} of the {classes} classes: {listed(scored, 10)}"


class ClassGroup(BaseModel):
    classes: list[str]
    top1: float | None
    """Percent, of these classes' validation images, when the student chooses among all classes."""
    val_images: int
    without_val_images: list[str]
    unchecked: bool = False
    """Whether the earlier run's training photos are unknown, as with a pack, and so may be among these images."""


class Growth(BaseModel):
    old: ClassGroup
    """The classes that the earlier run knew, refreshed or not."""
    new: ClassGroup


class Report(BaseModel):
    model_config = ConfigDict(frozen=True)

    top1: float | None
    """Percent, at the last epoch. None without validation images."""
    top5: float | None
    val_images: int
    per_class: dict[str, float] | None = None
    """Top-1 for each class that has validation images. Like the next two, None in a report that has no such figure."""
    balanced_top1: float | None = None
    """The mean of `per_class`, in which a rare class counts as much as a common one."""
    val_overlap: int | None = None
    """How many validation images are among those that the teacher, the images or the student were made from."""
    overlap_left_out: bool = False
    """Whether those are left out of the scores and of `val_images`. False only in a report of format 1."""
    model: str
    classes: list[str]
    """The name of each of the student's outputs."""
    image_size: int
    mean: list[float]
    std: list[float]
    grey: bool = False
    """Whether images are made grey, and then repeated for a model of three channels."""
    val_crop: float
    """The share of an image's short side that validation keeps, around its centre."""
    fit: Fit = "crop"
    """How an image becomes square. This and the next three are the `data` keys of these names, with auto settled."""
    range: tuple[float, float] | None = None
    draft_size: int | None = None
    mirror: bool = True
    labels: str
    epochs: int
    views: int
    growth: Growth | None = None
    """Only for a run that `add` made."""

    @property
    def scored_classes(self) -> list[str]:
        """The classes that have validation images."""
        return list(self.per_class or self.classes)

    @property
    def coverage(self) -> str:
        """A clause that names the classes which the score covers, or nothing if it covers them all."""
        return coverage_text(self.scored_classes, len(self.classes))

    def as_json(self) -> str:
        idle: Any = {"growth": {"new": {"unchecked"}}} if self.growth else {"growth"}
        return self.model_dump_json(indent=1, exclude=idle) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Report":
        return cls.model_validate_json((folder / REPORT).read_bytes())
