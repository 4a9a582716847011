"""How a run folder is recognised, and what its stored settings mean under today's keys.

`format1.json` holds the defaults of format 1, and never changes. A default in the schema may change freely. A new key
goes into `UNLISTED`, and a key that is dropped or renamed into `upgraded`.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.recipe.schema import DEFAULTS, MIRRORING_STAGES, PLAIN_IMAGES, STAGES, flattened

FORMAT_1_DEFAULTS = flattened(json.loads(Path(__file__).with_name("format1.json").read_text()))

SIZED_FOR_A_CPU = "sized for a CPU"
"""In a teacher's settings of format 1: whether `squeeze.cpu_image_size` applied."""

_OF_VIEWS = {"within_tiles": 1, "within_tiles_share": 1.0, "each_tile": False, "mix_share": 1.0}
UNLISTED: dict[str, Any] = {
    "data.group_column": None,
    "data.listing": 1,
    "data.unlabelled": "auto",
    "data.memory": None,
    "data.whiten": "none",
    **{f"{stage}.{key}": value for stage in ("squeeze", "relabel") for key, value in _OF_VIEWS.items()},
    "recover.algorithm": "default",
    "recover.score_among": "all",
    "recover.student": "auto",
    "data.decided": [],
    **{f"data.{name}": value for name, value in PLAIN_IMAGES.items()},
    "squeeze.balance": False,
    "squeeze.decay_norms": False,
    "squeeze.freeze": False,
    "recover.canvas": "pixels",
    "recover.image_size": None,
    "recover.levels": 1,
    "recover.mosaic": 1,
    "recover.options": {},
    "train.augmentation": "none",
    "train.decay_norms": False,
    "train.first_image_size": None,
    "train.freeze": False,
    "train.image_size": None,
    "train.options": {},
    "train.original": "auto",
}
"""The keys that a stored record may lack, each with the value that its absence stands for."""

SAVED_NAME = "recipe.yaml"
HEADER = "# Saved by redistill. Every key is resolved, so this file gives the same run again.\n"
IMAGE_LABELS = "labels.safetensors"
STORED = "stored.safetensors"
CHOSEN = "chosen.json"
MEMORY = "memory"
RUN_MARKER = ".redistill-run"
"""Holds, as JSON, the defaults that the run began with. In format 1 it is empty, or absent."""


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, of a manifest or a saved recipe, without the keys that format 2 dropped."""
    settings = dict(settings)
    if (jpeg_quality := settings.pop("recover.jpeg_quality", None)) is not None:
        is_jpeg = settings.get("recover.format") == "jpeg"
        settings["recover.quality"] = jpeg_quality if is_jpeg else settings.get("recover.quality", 80)
    cpu_image_size = settings.pop("squeeze.cpu_image_size", None)
    if settings.pop(SIZED_FOR_A_CPU, True) and cpu_image_size and settings.get("data.image_size") == "auto":
        settings["data.image_size"] = cpu_image_size
    if str(settings.get("recover.levels", 1)) != "1":
        settings.setdefault("recover.canvas", "levels")
    return settings


def with_auto_flips(settings: dict[str, Any]) -> dict[str, Any]:
    """A saved recipe or a run's defaults, in which each `flip` that agrees with `data.mirror` follows it again."""
    mirror = str(settings.get("data.mirror", True)).lower()
    flips = [f"{stage}.flip" for stage in MIRRORING_STAGES]
    return settings | {key: "auto" for key in flips if str(settings.get(key)).lower() == mirror}


def has_our_header(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(21) == HEADER.encode()[:21]


def is_run_folder(folder: Path) -> bool:
    if (folder / RUN_MARKER).is_file():
        return True
    # A folder of format version 1 may lack the marker.
    stages = [folder / kind for kind in STAGES.values()]
    has_stage = any((stage / name).is_file() for stage in stages for name in ("manifest.json", ".progress.json"))
    has_recipe = (folder / SAVED_NAME).is_file()
    return has_recipe and (has_stage or (folder / ".lock").is_file())


def own_defaults(run_dir: Path) -> dict[str, Any]:
    """The old values of the defaults that have changed since the run began, so that its command keeps its meaning."""
    if not is_run_folder(run_dir):
        return {}
    marker = run_dir / RUN_MARKER
    try:
        recorded = json.loads((marker.read_bytes() if marker.is_file() else b"") or "null")
        then = UNLISTED | (FORMAT_1_DEFAULTS if recorded is None else recorded)
    except (ValueError, TypeError):
        raise RedistillError(f"{marker} is damaged. Copy it again, or replace its text with {{}}.") from None
    if recorded is None:
        del then["recover.quality"]  # Today's `auto` is format 1's default for each image format.
    return {key: value for key, value in with_auto_flips(then).items() if key in DEFAULTS and value != DEFAULTS[key]}


def began_without_algorithms(run_dir: Path) -> bool:
    """Whether its images were begun in format 2 by the loss `pool_probe`, which `best` then stood for."""
    files = (run_dir / STAGES["recover"] / name for name in ("manifest.json", ".progress.json"))
    for file in filter(Path.is_file, files):
        with suppress(ValueError, KeyError, TypeError):  # Planning says what is wrong with a damaged one.
            settings = json.loads(file.read_bytes())["spec"]["settings"]
            return settings["recover.loss"] == "pool_probe" and "recover.algorithm" not in settings
    return False
