"""`redistill.run`, `compare`, `evaluate` and `add`. Each checks its recipe before it imports torch."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.recipe.loading import Layer, Stated, layer, load_with_stated, require_run
from redistill.recipe.schema import Recipe
from redistill.runtime import limit_spinning
from redistill.runtime.console import is_speaker
from redistill.store.report import Report

PathLike = str | os.PathLike[str]

FULL_EPOCHS = 30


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
    full_epochs: int = FULL_EPOCHS,
    target: float | None = None,
    columns: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any] | None:
    """Run a recipe at every combination of the values in `vary`, or tabulate finished `runs`.

    Writes the table into `out`, and returns what `results.json` holds, or None for a dry run. A row that failed has an
    `error`. `random` and `full_data` add baselines. Finished stages of the run in `run_dir` are used where they fit.
    `target` is the share of the top-1 of `full_epochs` on all real images that the smallest `recover.ipc` must keep.
    `columns` is the key whose values become the table's columns.
    """
    fixed = layer((overrides or {}).items(), "overrides")
    if runs and (config or vary or fixed or run_dir or full_data or target is not None):
        raise RedistillError("compare takes either finished runs or a recipe to vary, not both")
    if twice := sorted(fixed.keys() & set(vary or ())):
        raise RedistillError(f"{twice[0]} is both set and varied. Keep one.")
    _check_full_epochs(full_epochs, is_used=full_data or target is not None)
    if target is not None and not (0 < target <= 1 and "recover.ipc" in (vary or ())):
        raise RedistillError(
            "--target takes a share of the real images' accuracy, up to 1, and needs several sizes of set, "
            "as in --vary recover.ipc=1,10,50 --target 0.9"
        )

    def load(cell: Layer, defaults_of: Path | None = None) -> tuple[Recipe, Stated]:
        """The set keys and the varied ones form one layer, so that a varied method clears no key that is set."""
        return load_with_stated(config, run_dir, [fixed | cell], defaults_of)

    if not runs:
        require_run(config, run_dir, [*load({})[1].in_command, *(vary or ())])
        _check_columns(columns, list(vary or ()))
    limit_spinning()
    from redistill.comparison import finished, grid, tables, varying

    folder = Path(out).expanduser()
    tables.require_free(folder)
    results: dict[str, Any] | None
    if runs:
        results = {"rows": finished.compare_runs([Path(run).expanduser() for run in runs])}
        _check_columns(columns, list(results["rows"][0]["settings"]))
    else:
        options = grid.Options(seeds, full_data, full_epochs, overwrite, dry_run, redraw=True)
        results = varying.compare_grid(load, vary or {}, folder, options, random, target)
    if results is not None and not dry_run and is_speaker():
        tables.write_all(results, folder, columns)
    return results


def _check_columns(columns: str | None, keys: list[str]) -> None:
    if columns is not None and columns not in keys:
        choices = f"Choose one of {', '.join(keys)}." if keys else "Vary that key too."
        raise RedistillError(f"--columns is {columns}, which is not a key that the table's rows differ in. {choices}")


def _check_full_epochs(epochs: int, is_used: bool) -> None:
    if epochs < 1 or (epochs != FULL_EPOCHS and not is_used):
        raise RedistillError(
            "--full-epochs is how long all the real images are trained on: 1 or more, with --full-data"
        )


def evaluate(
    config: PathLike | None = None,
    run_dir: PathLike | None = None,
    overrides: Mapping[str, Any] | Iterable[Layer] | None = None,
    *,
    seeds: int = 3,
    students: Sequence[str] = (),
    labels: Sequence[str] = (),
    redraw: bool = False,
    full_data: bool = False,
    full_epochs: int = FULL_EPOCHS,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any] | None:
    """Train students on a run's images and on its baselines. Returns what its `evaluate/results.json` holds.

    `labels` has any of `hard`, `image` and `view`; by default all that the run allows.
    A seed changes a student's first weights and the random baseline's images or, with `redraw`, all images and views.
    A dry run returns None.
    """
    _check_full_epochs(full_epochs, is_used=full_data)
    recipe, stated = load_with_stated(config, run_dir, overrides)
    require_run(config, run_dir, stated.in_command)
    limit_spinning()
    from redistill.comparison import evaluation, grid

    options = grid.Options(seeds, full_data, full_epochs, overwrite, dry_run, redraw)
    return evaluation.evaluate(recipe, stated, _names(students), _names(labels), options)


def _names(given: Sequence[str]) -> Sequence[str]:
    return given.replace(",", " ").split() if isinstance(given, str) else given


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
