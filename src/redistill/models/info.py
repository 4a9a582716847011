"""What must be known of a network to feed it and to read its output: its preprocessing and its classes."""

from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from redistill.models.classes import Classes
from redistill.recipe.schema import PLAIN_IMAGES
from redistill.recipe.types import Count, Decoding, Fit, Window

State = dict[str, torch.Tensor]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    image_size: Annotated[int, Field(gt=0, le=4096)]
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    mirror: bool = True
    """`mirror`, `fit`, `range` and `draft_size` are the `data` keys of those names, with auto settled."""
    fit: Fit = "crop"
    range: Window | None = None
    draft_size: Count | None = None

    @model_serializer(mode="wrap")
    def _without_plain_values(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Identities are digests of this dump, and a stored one lacks those keys."""
        return {key: value for key, value in dump(self).items() if (key, value) not in PLAIN_IMAGES.items()}

    @model_validator(mode="after")
    def _one_value_a_channel(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise ValueError("mean and std need one value a channel")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.fit, self.range, self.draft_size)

    def tensors(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Mean and std as float32 [channels, 1, 1]."""
        both = torch.tensor([self.mean, self.std], device=device)[:, :, None, None]
        return both[0], both[1]

    def as_settings(self) -> dict[str, Any]:
        """The recipe keys that state this preprocessing."""
        return {f"data.{key}": getattr(self, key) for key in ("image_size", "channels", "mean", "std", *PLAIN_IMAGES)}

    def to_pixels(self, images: torch.Tensor) -> torch.Tensor:
        """Normalised [n, channels, h, w] back to the range 0 to 1."""
        mean, std = self.tensors(images.device)
        return images * std + mean


class Published(NamedTuple):
    """What a library says of its weights. The last three are its validation transform, in timm's terms."""

    preprocessing: Preprocessing
    classes: Classes | None
    """None for a backbone without a classifier."""
    crop_pct: float
    crop_mode: str
    interpolation: str


class ModelInfo(BaseModel):
    """A network's name, classes and preprocessing, as stored with a teacher, its labels and a student."""

    model_config = ConfigDict(frozen=True)

    model: str
    classes: Classes
    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, int, int]:
        """The classes, channels and image size that the network is built for."""
        return len(self.classes.names), self.preprocessing.channels, self.preprocessing.image_size
