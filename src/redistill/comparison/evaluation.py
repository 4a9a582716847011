"""`redistill evaluate`: a set, random real images and a coreset, each under three kinds of label."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from redistill.comparison import baselines, figures, plots, tables
from redistill.comparison.grid import Cell, Grid, Options
from redistill.errors import RedistillError, listed
from redistill.jobs.job import with_own_labels
from redistill.jobs.label_sources import LABEL_SOURCES
from redistill.jobs.order import read_products, stages_before
from redistill.jobs.scoring import teacher_scores, validation_images, without_overlap
from redistill.pipeline import carry_out, check
from redistill.planning.planner import Planner
from redistill.recipe.loading import NOTHING_STATED, Stated, changed
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import no_repeats, notice, say
from redistill.runtime.context import Runtime
from redistill.runtime.failures import explained
from redistill.store.manifest import manifest_of, require_manifest
from redistill.tools import pictures
from redistill.tools.outputs import is_recorded, replacing, require_replaceable

KINDS = {"hard": "hard", "image": "one an image", "view": "one a view"}
_IMAGES = {"distilled": "this set", "random": "random real", "coreset": "coreset"}
_FOLDER = "evaluate"


def evaluate(
    recipe: Recipe, stated: Stated, students: Sequence[str], labels: Sequence[str], options: Options
) -> dict[str, Any] | None:
    """Writes `results.json` and `results.png` in the run's `evaluate` folder. Returns None for a dry run."""
    if options.seeds < 1:
        raise RedistillError(f"evaluate needs at least one seed, not {options.seeds}")
    if unknown := [kind for kind in labels if kind not in KINDS]:
        raise RedistillError(f"--labels takes any of {', '.join(KINDS)}, and not {listed(unknown)}")
    wanted = [kind for kind in KINDS if kind in (labels or KINDS) or (kind == "hard" and options.full_data)]
    out, runtime = recipe.run_dir / _FOLDER, Runtime.start(recipe.runtime)
    _require_free(out)
    with runtime.tuned(), no_repeats(), explained():
        results = _train_students(recipe, stated, students or [recipe.train.model], wanted, options, runtime)
    if results is not None and runtime.ranks.first:
        rows = as_rows(results)
        _require_free(out)
        with replacing(out / "results.json", overwrite=True) as new:
            new.write_bytes(tables.as_json(results).encode())
            pictures.save(plots.bars(rows), new.with_suffix(".png"))
        say(f"\n{tables.as_markdown({'rows': rows})}")
        if results["teacher_top1"] is not None:
            say(f"teacher: top-1 {results['teacher_top1']:.2f}, on the same validation images")
        say(f"plot: {out / 'results.png'}")
    return results


def _require_free(out: Path) -> None:
    """Results from before their digests were recorded are known by their exact form."""
    table = out / "results.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        results = json.loads(text := table.read_text("utf-8"))
        if not is_recorded(table) and results["students"] and "bytes" in results and text == tables.as_json(results):
            return
    for file in (table, out / "results.png"):
        require_replaceable(file)


def _train_students(
    recipe: Recipe, stated: Stated, models: Sequence[str], wanted: list[str], options: Options, runtime: Runtime
) -> dict[str, Any] | None:
    """Plans the run's own stages and every student together, and only then runs them."""
    planner = Planner(options.overwrite)
    own = planner.plan(recipe, stated, stages_before("train" if "view" in wanted else "relabel"))
    consequences, has_teacher = check(own), own.products.teacher is not None
    planned = with_own_labels(own.recipe, own.products)
    kinds = wanted if has_teacher else _without_a_teacher(planned, wanted)
    pairs = product(dict.fromkeys(models), kinds)
    cells = [_cell(planned, stated, *pair, has_teacher, options.full_data) for pair in pairs]
    grid = Grid(planner, recipe.run_dir / _FOLDER, planned.recover, options, go_on=False)
    grid.plan(cells)
    if options.dry_run:
        grid.list_work(runtime)
        return None
    carry_out(own, consequences, runtime)  # On all the ranks.
    if not own.products.are_certain:  # The students were planned on a guess, and the images are now on disk.
        return _train_students(recipe, stated, models, wanted, options, runtime)
    grid.run(runtime, skip=own.stages)
    return _results(grid, cells, baselines.kind_of(planned), runtime)


def _without_a_teacher(recipe: Recipe, wanted: list[str]) -> list[str]:
    """Hard labels, and those that the set brings."""
    possible = {"hard", baselines.kind_of(recipe)}
    if (recipe.folder("recover") / IMAGE_LABELS).is_file():
        possible.add("image")
    remedy = "Set teacher.weights, or run `redistill squeeze` first."
    if not (kinds := [kind for kind in wanted if kind in possible]):
        raise RedistillError(f"{listed(wanted)} labels need a teacher, and this run has none. {remedy}")
    if wanted != ["hard"]:
        notice(f"there is no teacher, so the baselines have only hard labels, and the set those and its own. {remedy}")
    return kinds


def _cell(recipe: Recipe, stated: Stated, model: str, kind: str, has_teacher: bool, full_data: bool) -> Cell:
    """The run's own student is the first seed of its model and kind of label."""
    settings = {"train.model": model, "labels": kind}
    baseline_names = ["random", "coreset"] if has_teacher or kind == "hard" else []
    if full_data and kind == "hard":
        baseline_names += ["full", "converged"]
    if (model, kind) == (recipe.train.model, baselines.kind_of(recipe)):
        return Cell(settings, recipe, stated, baseline_names, is_the_runs_own=True)
    other = changed(baselines.under_labels(recipe, kind), {"train.model": model, "train.dir": None})
    return Cell(settings, other, NOTHING_STATED, baseline_names)


def _results(grid: Grid, cells: list[Cell], own_kind: str, runtime: Runtime) -> dict[str, Any]:
    """The members beside `regimes` are of the run's own kind of label, or else of the first that was asked for."""
    regimes: dict[str, dict[str, Any]] = {}
    for cell in cells:
        regimes.setdefault(cell.settings["train.model"], {})[cell.settings["labels"]] = {
            name: scores | {"seconds": scores["stage_seconds"]["train"]} for name, scores in grid.scores(cell).items()
        }
    kinds = list(next(iter(regimes.values())))
    kind = own_kind if own_kind in kinds else kinds[0]
    students = {model: _members(own, kind) for model, own in regimes.items()}
    first = next(iter(students.values()))
    recipe = next(trial.plan.recipe for trial in grid.trials if trial.cell.settings["labels"] == kind)
    labels = manifest_of(recipe, "relabel") if recipe.train.labels == "stored" else None
    return {
        **first,
        "students": students,
        "labels": labels.spec.lineage if labels else None,
        "teacher_top1": _teacher_top1(recipe, runtime),
        "bytes": {name: first["distilled"]["bytes"][name] for name in ("images", "labels")},
        "seconds": {stage: first["distilled"]["stage_seconds"][stage] for stage in stages_before("train")},
    }


def _members(regimes: dict[str, Any], kind: str) -> dict[str, Any]:
    own, hard = regimes[kind], regimes.get("hard", {})
    student = require_manifest(Path(own["distilled"]["students"][0]), "student", "train")
    gain = _gain(own, "random") or {"mean": None, "interval": None}
    members = {
        "distilled": own["distilled"] | {"identity": student.spec.identity},
        "random": own.get("random"),
        "coreset": own.get("coreset"),
        "hard": hard.get("distilled"),
        "improvement_over_random": gain["mean"],
        "improvement_interval": gain["interval"],
        "regimes": regimes,
    }
    if "full" in hard:
        members |= {name: hard[name] for name in ("full", "converged")}
        members["hard_label_recovery"] = hard["converged"]["mean"] - hard["distilled"]["mean"]
    return members


def _gain(regime: dict[str, Any], baseline: str) -> dict[str, Any] | None:
    if baseline not in regime:
        return None
    return figures.difference(regime["distilled"]["top1"], regime[baseline]["top1"], paired=True)


def _teacher_top1(recipe: Recipe, runtime: Runtime) -> float | None:
    """The teacher's top-1 on the students' validation images, among the students' classes."""
    products = read_products(recipe, "train")
    if products.teacher is None:
        return None
    labels = LABEL_SOURCES[recipe.train.labels](recipe, products)
    classes = labels.layout.columns
    images = validation_images(products.split, products.teacher.model_info.classes, classes, chosen=True)
    images, _ = without_overlap(images, labels.origins(), labels.given_images(), products.split, recipe.run_dir)
    assert images is not None
    return teacher_scores(products.teacher, images, classes, recipe.data.val_crop, runtime).top1


def as_rows(results: dict[str, Any]) -> list[figures.Row]:
    """The results as `compare`'s rows: one for each student, kind of label and set of images."""
    rows = []
    for model, found in results["students"].items():
        for kind, regime in found["regimes"].items():
            for name, scores in regime.items():
                images = _IMAGES.get(name) or tables.real_data_title(name, scores["epochs"])
                settings = {"student": model, "labels": KINDS[kind], "images": images}
                rows.append(scores | {"settings": settings, "baselines": {}})
                for baseline in ("random", "coreset"):
                    if name == "distilled" and (gain := _gain(regime, baseline)):
                        rows[-1][f"improvement_over_{baseline}"] = gain
                if name == "distilled" and "full" in regime:
                    rows[-1]["hard_label_recovery"] = {"mean": found["hard_label_recovery"], "interval": None}
    return rows
