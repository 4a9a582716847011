"""`redistill compare` on a recipe: a row for each combination of the values of `--vary`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from redistill.comparison import figures, worth
from redistill.comparison.grid import Cell, Grid, Options
from redistill.errors import RedistillError
from redistill.jobs.order import ORDER
from redistill.planning.planner import Planner
from redistill.recipe.loading import Layer, Stated, layer
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import own_defaults
from redistill.runtime.console import no_repeats, notice
from redistill.runtime.context import Runtime
from redistill.store.output import is_inside

_MOST_TRIALS = 10_000

Load = Callable[[Layer, Path | None], tuple[Recipe, Stated]]
"""Gives the recipe with some further keys, and perhaps with the defaults that another run began with."""


def compare_grid(
    load: Load, vary: Mapping[str, Sequence[Any]], out: Path, options: Options, random: bool, target: float | None
) -> dict[str, Any] | None:
    """Returns what `results.json` holds, or None for a dry run. `target`: the share of the converged top-1 to keep."""
    baselines = ["random"] * random + ["hard", "full"] * options.full_data
    if options.full_data or target is not None:
        baselines.append("converged")
    runtime = Runtime.start(load({}, None)[0].runtime)

    def planned(defaults_of: Path | None) -> tuple[Grid, list[Cell]]:
        base, _ = load({}, defaults_of)
        cells = _cells(lambda keys: load(keys, defaults_of), base, vary, options.seeds, baselines)
        planner = Planner(options.overwrite, runtime_keys=[key for key in vary if key.startswith("runtime.")])
        grid = Grid(planner, out, base.recover, options, go_on=True)
        grid.plan(cells)
        return grid, cells

    with no_repeats():
        # Like a run, a table keeps the defaults that it began with, unless it has no use for any of its stages.
        began = next(filter(own_defaults, sorted(out.glob("runs/*"))), None)
        grid, cells = planned(began)
        if began and not any(is_inside(task.recipe.run_dir, out) and not task.job for task in grid.tasks()):
            grid, cells = planned(began := None)
        if not grid.trials:
            raise RedistillError(grid.errors[cells[0], "distilled"])
        for cell in cells:
            if refusal := grid.errors.get((cell, "distilled")):
                notice(f"{cell.title} is left out: {refusal}")
        if options.dry_run:
            grid.list_work(runtime)
            return None
        if guessed := [task for task in grid.tasks() if not task.inputs.are_certain]:
            grid.run(runtime, skip=guessed)
            grid, cells = planned(began)
        grid.run(runtime)
    rows = [{"settings": cell.settings, **_row(grid, cell)} for cell in cells]
    results: dict[str, Any] = {"rows": rows}
    if agreement := worth.agreement(rows):
        results["agreement"] = agreement
    if target is not None:
        results["target"] = worth.target(rows, target)
    return results


def _cells(
    load: Callable[[Layer], tuple[Recipe, Stated]],
    base: Recipe,
    vary: Mapping[str, Sequence[Any]],
    seeds: int,
    baselines: Sequence[str],
) -> list[Cell]:
    """Every cell's recipe is read now, so that a misspelt key or value is refused before any work."""
    for key, values in vary.items():
        if isinstance(values, str) or not values:
            raise RedistillError(f"{key} is varied, so it needs a list of values")
    if not 0 < (count := seeds * math.prod(map(len, vary.values()))) <= _MOST_TRIALS:
        raise RedistillError(f"this grid has {count:,} students, and it must have from 1 to {_MOST_TRIALS:,}")
    cells: dict[str, Cell] = {}
    for values in product(*vary.values()):
        recipe, stated = load(layer(zip(vary, values, strict=True), "--vary"))
        if recipe.recover.ipc_start is not None:
            raise RedistillError("compare makes whole image sets. Set recover.ipc_start=null.")
        settings = {key: _value_of(recipe, key) for key in vary}
        for stage in ORDER.values():
            recipe = stage.settle(recipe, base)
        cell = Cell(settings, recipe, stated, baselines)
        cells.setdefault(cell.title, cell)
    return list(cells.values())


def _value_of(recipe: Recipe, key: str) -> Any:
    values = recipe.flat()
    if key in values:
        return values[key]
    options, _, name = key.rpartition(".")
    if options not in values:
        raise RedistillError(f"--vary takes keys, and {key} is a section")
    for kind in (int, float):
        with suppress(TypeError, ValueError):
            if isinstance(values[options][name], str):
                return kind(values[options][name])
    return values[options][name]


def _row(grid: Grid, cell: Cell) -> dict[str, Any]:
    if error := grid.errors.get((cell, "distilled")):
        return {"top1": [], "error": error}
    found = grid.scores(cell)
    row = {**found.pop("distilled"), "baselines": found}
    if "random" in found and found["random"]["students"] != row["students"]:
        row["improvement_over_random"] = figures.difference(row["top1"], found["random"]["top1"], paired=True)
    if "converged" in found and "hard" in found:
        row["hard_label_recovery"] = figures.difference(found["converged"]["top1"], found["hard"]["top1"], paired=True)
    if failed := [f"the baseline {name}: {error}" for (of, name), error in grid.errors.items() if of is cell]:
        row["error"] = "; ".join(failed)
    return row
