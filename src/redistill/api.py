"""`redistill.run`, `compare`, `evaluate` and `add`. Each checks its recipe before it imports torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.recipe.loading import Layer, Stated, layer, load_with_stated, require_run
from redistill.recipe.schema import Recipe
from redistill.runtime import limit_spinning
from redistill.runtime.console import is_speaker
from redistill.store.report import Report

PathLike = str | os.PathLike[str]


def run(
    config: PathLike | None = None,
    run_dir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> Report:
    """Run every unfinished stage of a recipe, and return the student's report.

    `config` is a shipped recipe's name or a file; by default, the recipe saved in `run_dir`, or else the quickstart.
    `overrides` maps dotted keys to values. `overwrite` redoes the stages that were made with other settings.
    """
    recipe, stated = load_with_stated(config, run_dir, overrides)
    limit_spinning()
    from redistill.pipeline import execute

    execute(recipe, overwrite=overwrite, stated=stated)
    return Report.read(recipe.folder("train"))


def compare(
    config: PathLike | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 3,
    *,
    out: PathLike,
    runs: Sequence[PathLike] = (),
    run_dir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    random: bool = True,
    full_data: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any] | None:
    """Run a recipe at every combination of the values in `vary`, or tabulate finished `runs`.

    Writes the table into `out`, and returns what `results.json` holds, or None for a dry run. A row that failed has an
    `error`. `random` and `full_data` add baselines. Finished stages of the run in `run_dir` are used where they fit.
    """
    fixed = layer((overrides or {}).items(), "overrides")
    if runs and (config or vary or fixed or run_dir or full_data):
        raise RedistillError("compare takes either finished runs or a recipe to vary, not both")
    if twice := sorted(fixed.keys() & set(vary or ())):
        raise RedistillError(f"{twice[0]} is both set and varied. Keep one.")

    def load(cell: Layer) -> tuple[Recipe, Stated]:
        """In one layer, a varied method undoes no key that is set."""
        return load_with_stated(config, run_dir, [fixed | cell])

    if not runs:
        require_run(config, run_dir)
        load({})
    limit_spinning()
    from redistill.comparison import finished, tables, varying

    folder = Path(out).expanduser()
    tables.require_free(folder)
    rows: list[dict[str, Any]] | None
    if runs:
        rows = finished.compare_runs([Path(run).expanduser() for run in runs])
    else:
        baselines = ["random"] * random + ["hard", "full"] * full_data
        rows = varying.compare_grid(load, vary or {}, seeds, folder, baselines, overwrite, dry_run)
    if rows is None:
        return None
    results = {"rows": rows}
    if not dry_run and is_speaker():
        tables.write_all(results, folder)
    return results


def evaluate(
    config: PathLike | None = None,
    run_dir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    seeds: int = 3,
    students: Sequence[str] = (),
    labels: Sequence[str] = (),
    redraw: bool = False,
    full_data: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any] | None:
    """Train students on a run's images and on its baselines. Returns what its `evaluate/results.json` holds.

    `labels` has any of `hard`, `image` and `view`; by default all that the run allows.
    A seed changes a student's first weights and the random baseline's images or, with `redraw`, all images and views.
    A dry run returns None.
    """
    require_run(config, run_dir)
    recipe, stated = load_with_stated(config, run_dir, overrides)
    limit_spinning()
    from redistill.comparison import evaluation

    kinds = labels.replace(",", " ").split() if isinstance(labels, str) else labels
    options = evaluation.Options(seeds, students, kinds, redraw, full_data, overwrite, dry_run)
    return evaluation.evaluate(recipe, stated, options)


def add(
    run: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    val: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Report:
    """Distil the photos in `data` beside the images of `run`, a run folder or a pack, which is only read.

    `out` becomes a run of all the classes. Returns its student's report, whose `growth` gives old and new apart.
    """
    limit_spinning()
    from redistill.tools import adding

    changes = {key: entry.value for key, entry in layer((overrides or {}).items(), "overrides").items()}
    places = Path(run).expanduser(), Path(data), Path(val) if val else None, Path(out).expanduser()
    return Report.read(adding.add(*places, changes).folder("train"))
