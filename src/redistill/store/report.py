"""What a finished student scored, and what is needed to use it."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

REPORT = "report.json"


class Report(BaseModel):
    model_config = ConfigDict(frozen=True)

    top1: float | None
    """Percent, at the last epoch. None without validation images."""
    top5: float | None
    val_images: int
    model: str
    classes: list[str]
    """The name of each of the student's outputs."""
    image_size: int
    mean: list[float]
    std: list[float]
    val_crop: float
    """The share of an image's short side that validation keeps, around its centre."""
    labels: str
    epochs: int
    views: int

    @classmethod
    def read(cls, folder: Path) -> "Report":
        return cls.model_validate_json((folder / REPORT).read_bytes())
