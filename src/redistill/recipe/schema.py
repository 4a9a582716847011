"""Every key of a recipe, with its type and default. `docs/recipes.md` explains each.

A stage's identity covers the keys that differ from these defaults. So a new key may be added, but no default may
change.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from redistill.recipe.types import (
    Area,
    AreaRange,
    Auto,
    Count,
    Fraction,
    Index,
    Location,
    Megabytes,
    Mix,
    Positive,
    Precision,
    Quality,
    Section,
    Seed,
    Share,
    ShiftRange,
    Side,
    Text,
    Tiles,
    Weight,
)

STAGES = {"squeeze": "teacher", "recover": "images", "relabel": "labels", "train": "student"}
"""The stages in order, each with the kind of output that it makes, which is also its default folder."""


class Data(Section):
    name: Text | None = None
    root: Path = Path("data")
    download: bool = False
    train: Location | None = None
    val: Location | None = None
    image_column: Text | None = None
    label_column: Text | None = None
    max_unpack_gb: Positive = 500.0
    holdout: Fraction = 0.1
    image_size: Side | Auto = "auto"
    channels: Literal[1, 3, "auto"] = "auto"
    mean: tuple[float, ...] | Auto = "auto"
    std: tuple[Positive, ...] | Auto = "auto"
    val_crop: Area | Auto = "auto"
    skip_unreadable: bool = False
    cache_mb: Megabytes | Auto = "auto"


class Network(Section):
    model: Text
    weights: Text


class Teacher(Section):
    model: Text = "convnet"
    weights: Text | None = None
    ensemble: tuple[Network, ...] = ()


class Augmentation(Section):
    """How views are drawn from images."""

    batch_size: Annotated[int, Field(gt=0, le=2**20)] = 64
    crop: Literal["resized", "pad", "none"] = "resized"
    crop_scale: AreaRange = (0.08, 1.0)
    padding: Annotated[int, Field(ge=0, le=1024)] = 4
    flip: bool = True
    mix: Mix = "cutmix"
    mix_alpha: Positive | Auto = "auto"
    repetitions: Count = 1
    input_repetition: Share = 0.0
    shuffle_tiles: Tiles = 1

    @model_validator(mode="after")
    def _repetitions_fit(self) -> Self:
        if self.repetitions > self.batch_size:
            raise ValueError(f"repetitions ({self.repetitions}) must not exceed batch_size ({self.batch_size})")
        return self


class Optimisation(Section):
    """How a network is trained."""

    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: Positive = 0.001
    momentum: Fraction = 0.9
    weight_decay: Weight = 0.01
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    schedule_unit: Literal["epoch", "step"] = "epoch"
    slowdown: Annotated[float, Field(ge=1)] = 1.0
    warmup_epochs: Weight = 0.0
    accumulation: Count = 1
    ema: Fraction = 0.0
    sync_batchnorm: bool = False
    val_every: Count | Auto = "auto"


class Squeeze(Augmentation, Optimisation):
    dir: Path | None = None
    epochs: Count | Auto = "auto"
    init: Text | None = None
    label_smoothing: Fraction = 0.0
    crop_scale: AreaRange = (0.5, 1.0)
    mix: Mix = "none"
    lr: Positive = 0.003
    weight_decay: Weight = 0.05
    schedule_unit: Literal["epoch", "step"] = "step"
    warmup_epochs: Weight = 0.5


class Recover(Section):
    dir: Path | None = None
    method: Literal["sre2l", "cda", "rded", "lpld", "fadrm", "best", "random"] = "sre2l"
    ipc: Annotated[int, Field(gt=0, le=100_000)] = 10
    ipc_start: Index | None = None
    classes: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    iterations: Count = 1000
    batch_size: Count = 100
    lr: Positive = 0.25
    r_bn: Weight = 0.01
    first_bn_multiplier: Weight = 10.0
    tv_l2: Weight = 0.0
    l2_scale: Weight = 0.0
    crop_scale: AreaRange | None = (0.08, 1.0)
    flip: bool = True
    jitter: ShiftRange | Auto = "auto"
    format: Literal["png", "jpeg", "webp", "avif"] = "png"
    jpeg_quality: Quality = 95
    quality: Quality = 80
    folders: Literal["names", "upstream"] = "names"
    # The parts that a method presets.
    start: Literal["noise", "real", "patches", "spanning"] = "noise"
    optimise: bool = True
    loss: Literal["inversion", "regression"] = "inversion"
    views: Literal["shared", "own"] = "shared"
    lr_scale: Positive = 1.0
    statistics: Literal["global", "class"] = "global"
    curriculum: Literal["none", "cosine", "linear", "step"] = "none"
    rounds: Annotated[tuple[Area, ...], Field(min_length=1)] | Auto = (1.0,)
    # Settings of those parts.
    own_crop_scale: AreaRange = (0.5, 1.0)
    milestone: Positive = 1.0
    residual: Share = 0.5
    tiles: Tiles | Auto = "auto"
    candidates: Count = 300
    candidate_crops: Count = 5

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ipc_start is not None and self.ipc_start >= self.ipc:
            raise ValueError(f"ipc_start ({self.ipc_start}) must be less than ipc ({self.ipc})")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a class twice")
        return self

    @property
    def regresses(self) -> bool:
        return self.optimise and self.loss == "regression"

    @property
    def inverts(self) -> bool:
        return self.optimise and self.loss == "inversion"


_PARTS = ("start", "optimise", "loss", "views", "lr_scale", "statistics", "curriculum", "rounds")
_SRE2L = {part: Recover.model_fields[part].default for part in _PARTS}

METHODS: dict[str, dict[str, Any]] = {
    "sre2l": _SRE2L,
    "cda": _SRE2L | {"curriculum": "cosine"},
    "rded": _SRE2L | {"start": "patches", "optimise": False},
    "lpld": _SRE2L | {"statistics": "class"},
    "fadrm": _SRE2L | {"start": "patches", "rounds": "auto"},
    "best": _SRE2L | {"start": "spanning", "loss": "regression", "views": "own", "lr_scale": 0.08},
    "random": _SRE2L | {"start": "real", "optimise": False},
}
"""What `recover.method` sets. Each method states every part, so that choosing one undoes any other."""


class Encoding(Section):
    """How logits are stored."""

    codec: Literal["auto", "fp32", "fp16", "int8", "topk", "pca", "predicted"] = "auto"
    bytes_per_view: Positive | None = None
    max_mb: Positive | None = None
    temperature: Positive = 20.0
    topk: Count | Auto = "auto"
    topk_rest: Literal["spread", "drop"] = "spread"
    exact_logits: Index | Auto = "auto"


ENCODING_KEYS = [f"relabel.{key}" for key in Encoding.model_fields]


class Relabel(Augmentation, Encoding):
    dir: Path | None = None
    epochs: Count = 300
    all_logits: bool = False
    teacher_mode: Literal["eval", "train"] = "eval"
    teacher_group: Annotated[int, Field(ge=2, le=2**20)] | None = None
    shard_views: Count = 32768


class Train(Optimisation):
    dir: Path | None = None
    model: Text = "convnet"
    seed: Seed | None = None
    epochs: Count | None = None
    labels: Literal["stored", "online", "hard"] = "stored"
    loss: Literal["kl", "mse"] = "kl"
    temperature: Positive = 20.0
    hard_weight: Weight = 0.0
    reuse_epochs: bool = False


class RuntimeSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision | Auto = "auto"
    compile: bool | Auto = "auto"
    workers: Index | Auto = "auto"
    threads: Count | Auto = "auto"
    checkpoint_seconds: Weight = 300.0


class Recipe(Section):
    seed: Seed = 0
    run_dir: Path = Path("runs/run")
    data: Data = Data()
    teacher: Teacher = Teacher()
    squeeze: Squeeze = Squeeze()
    recover: Recover = Recover()
    relabel: Relabel = Relabel()
    train: Train = Train()
    runtime: RuntimeSettings = RuntimeSettings()

    def folder(self, stage: str) -> Path:
        """Where a stage writes."""
        chosen: Path | None = getattr(self, stage).dir
        return chosen or self.run_dir / STAGES[stage]

    def flat(self) -> dict[str, Any]:
        """Every value, in JSON's types, under its dotted key."""
        values = {}
        for name, value in self.model_dump(mode="json").items():
            values.update({f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value})
        return values

    def settings(self, *names: str, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """The named keys and whole sections, for a stage's identity. Folders are never part of it."""
        return {
            key: value
            for key, value in self.flat().items()
            if (key in names or key.split(".")[0] in names)
            and key not in without
            and not key.endswith(".dir")
            and not (key in _ADDED_LATER and value == DEFAULTS[key])
        }


DEFAULTS = Recipe().flat()
_ADDED_LATER = {"recover.quality"}
