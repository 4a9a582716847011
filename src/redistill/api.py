"""`redistill.run`."""

import os
from collections.abc import Mapping
from typing import Any

from redistill.recipe.loading import load_recipe
from redistill.runtime.threads import limit_spinning
from redistill.store.report import Report


def run(
    config: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> Report:
    """Run every unfinished stage of a recipe, and return the student's report.

    `config` is a shipped recipe's name or a file; by default, the recipe saved in `run_dir`, or else the quickstart.
    `overrides` maps dotted keys to values. `overwrite` redoes the stages that were made with other settings.
    """
    recipe = load_recipe(config, run_dir, overrides)
    limit_spinning()
    from redistill.pipeline import execute

    execute(recipe, overwrite=overwrite)
    return Report.read(recipe.folder("train"))
