"""Telling a run folder and its saved recipe from the user's own files."""

from pathlib import Path

from redistill.recipe.schema import STAGES

SAVED_NAME = "recipe.yaml"
HEADER = "# Saved by redistill. Every key is resolved, so this file gives the same run again.\n"
RUN_MARKER = ".redistill-run"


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
