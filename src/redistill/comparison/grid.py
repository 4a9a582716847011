"""`redistill compare` on a grid of settings."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from redistill.comparison import baselines, figures
from redistill.comparison.listing import list_work
from redistill.comparison.study import Study, Trial
from redistill.errors import RedistillError
from redistill.recipe.loading import Layer, layer
from redistill.recipe.schema import Recipe
from redistill.runtime.console import no_repeats, notice
from redistill.runtime.context import Runtime

_MOST_TRIALS = 10_000


@dataclass
class Cell:
    settings: dict[str, Any]
    recipe: Recipe
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    """For `distilled` and for each baseline, one for each seed."""

    @property
    def title(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items()) or "the recipe"


def compare_grid(
    load: Callable[[Layer], Recipe],
    vary: Mapping[str, Sequence[Any]],
    seeds: int,
    out: Path,
    random: bool,
    full_data: bool,
    overwrite: bool,
    dry_run: bool,
) -> dict[str, Any] | None:
    """`load` gives the recipe with some further keys. Returns None for a dry run."""
    base, cells = load({}), _cells(load, vary, seeds)
    runtime = Runtime.start(base.runtime)
    study = Study(overwrite, tuple(key for key in vary if key.startswith("runtime.")))

    def add(cell: Cell, name: str, recipe: Recipe) -> Trial:
        trials = cell.trials.setdefault(name, [])
        title = f"{cell.title}, seed {len(trials) + 1} of {seeds}" + ("" if name == "distilled" else f" ({name})")
        trials.append(study.add(recipe, title, lambda stage, key: out / "runs" / f"{stage}-{key}"))
        return trials[-1]

    with no_repeats():
        for cell, number in product(cells, range(seeds)):
            trial = add(cell, "distilled", baselines.redrawn(cell.recipe, number))
            if trial.products is None:
                continue
            if trial.products.split.val is None:
                raise RedistillError("compare scores students on validation images. Set data.val.")
            if random:
                try:
                    add(cell, "random", baselines.random_images(trial, base.recover))
                except RedistillError as error:
                    notice(f"there is no improvement over random: {error}")
            if full_data:
                add(cell, "hard", baselines.hard_labels(trial))
                full = baselines.all_real_images(trial, out / "runs", write=not dry_run)
                if full.folder("recover").exists():
                    add(cell, "full", full)
                else:
                    notice("the students on all the real images are not listed, as those are yet to be copied")
        _report_refusals(cells)
        if dry_run:
            list_work(study, runtime)
            return None
        runtime.ranks.gather(None)  # No rank is still planning.
        with runtime.watch.listening():
            study.run(runtime, go_on=True)
    return {"rows": [_row(cell) for cell in cells]}


def _cells(load: Callable[[Layer], Recipe], vary: Mapping[str, Sequence[Any]], seeds: int) -> list[Cell]:
    """Every cell's recipe is read now, so that a misspelt key or value is refused before any work."""
    count = seeds
    for key, values in vary.items():
        if isinstance(values, str) or not values:
            raise RedistillError(f"{key} is varied, so it needs a list of values")
        count *= len(values)
    if not 0 < count <= _MOST_TRIALS:
        raise RedistillError(f"this grid has {count:,} students, and it must have from 1 to {_MOST_TRIALS:,}")
    cells: dict[str, Cell] = {}
    for values in product(*vary.values()):
        recipe = load(layer(zip(vary, values, strict=True), "--vary"))
        if recipe.recover.ipc_start is not None:
            raise RedistillError("compare makes whole image sets. Set recover.ipc_start=null.")
        cell = Cell({key: _value_of(recipe, key) for key in vary}, recipe)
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


def _report_refusals(cells: list[Cell]) -> None:
    refusals = [cell.trials["distilled"][0].refusal for cell in cells]
    if all(refusals):
        raise RedistillError(str(refusals[0]))
    for cell, refusal in zip(cells, refusals, strict=True):
        if refusal:
            notice(f"{cell.title} is left out: {refusal}")


def _row(cell: Cell) -> dict[str, Any]:
    errors = {name: next(filter(None, (t.error for t in trials)), None) for name, trials in cell.trials.items()}
    if errors["distilled"]:
        return {"settings": cell.settings, "top1": [], "error": errors["distilled"]}
    found = {
        name: figures.summary([trial.recipe for trial in trials])
        for name, trials in cell.trials.items()
        if not errors[name]
    }
    row = {"settings": cell.settings, **found.pop("distilled"), "baselines": found}
    if "random" in found and found["random"]["students"] != row["students"]:
        row["improvement_over_random"] = figures.difference(row["top1"], found["random"]["top1"], paired=True)
    if "full" in found and "hard" in found:
        row["hard_label_recovery"] = figures.difference(found["full"]["top1"], found["hard"]["top1"], paired=True)
    if failed := [f"the baseline {name}: {error}" for name, error in errors.items() if error]:
        row["error"] = "; ".join(failed)
    return row
