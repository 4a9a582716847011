"""`redistill evaluate`: a set, random real images and a coreset, each under three kinds of label."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from redistill.comparison import baselines, figures, tables
from redistill.comparison.grid import Cell, Grid
from redistill.errors import RedistillError, listed
from redistill.jobs.label_sources import LABEL_SOURCES
from redistill.jobs.order import read_products, stages_before
from redistill.jobs.scoring import teacher_top1, validation_images, without_overlap
from redistill.pipeline import carry_out, check
from redistill.planning.planner import Planner
from redistill.recipe.loading import NOTHING_STATED, Stated, changed
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import no_repeats, notice, say
from redistill.runtime.context import Runtime
from redistill.runtime.failures import explained
from redistill.store.files import write_whole
from redistill.store.manifest import MANIFEST, read_manifest, require_manifest
from redistill.tools import pictures

KINDS = {"hard": "hard", "image": "one an image", "view": "one a view"}
_IMAGES = {"distilled": "this set", "random": "random real", "coreset": "coreset", "full": "all the real ones"}


def evaluate(
    recipe: Recipe,
    stated: Stated,
    seeds: int,
    students: Sequence[str],
    labels: Sequence[str],
    redraw: bool,
    full_data: bool,
    overwrite: bool,
    dry_run: bool,
) -> dict[str, Any] | None:
    """Writes `results.json` and `results.png` in the run's `evaluate` folder. Returns None for a dry run."""
    if seeds < 1:
        raise RedistillError(f"evaluate needs at least one seed, not {seeds}")
    if unknown := [kind for kind in labels if kind not in KINDS]:
        raise RedistillError(f"--labels takes any of {', '.join(KINDS)}, and not {listed(unknown)}")
    wanted = [kind for kind in KINDS if kind in labels or not labels or (kind == "hard" and full_data)]
    own_stages = stages_before("train" if baselines.kind_of(recipe) in wanted else "relabel")
    runtime, planner, out = Runtime.start(recipe.runtime), Planner(overwrite), recipe.run_dir / "evaluate"
    with runtime.tuned(), no_repeats(), explained():
        own = planner.plan(recipe, stated, own_stages)
        consequences, has_teacher = check(own), own.products.teacher is not None
        kinds = wanted if has_teacher else _without_a_teacher(own.recipe, wanted)
        models = dict.fromkeys(students or [recipe.train.model])
        cells = [_cell(own.recipe, stated, model, kind, has_teacher, full_data) for model in models for kind in kinds]
        grid = Grid(planner, out, own.recipe.recover, go_on=False)
        grid.plan(cells, seeds, redraw, dry_run)
        if dry_run:
            grid.list_work(runtime)
            return None
        carry_out(own, consequences, runtime)  # On all the ranks.
        grid.run(runtime, done=own.stages)
        results = _results(grid, cells, baselines.kind_of(own.recipe), runtime)
    if runtime.ranks.first:
        write_whole(out / "results.json", tables.as_json(results).encode())
        pictures.save(tables.plot(as_rows(results)), out / "results.png")
        say(f"\n{tables.as_markdown(as_rows(results))}")
        if results["teacher_top1"] is not None:
            say(f"teacher: top-1 {results['teacher_top1']:.2f}")
        say(f"plot: {out / 'results.png'}")
    return results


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
    rivals = ["random", "coreset"] if has_teacher or kind == "hard" else []
    if full_data and kind == "hard":
        rivals.append("full")
    if (model, kind) == (recipe.train.model, baselines.kind_of(recipe)):
        return Cell(settings, recipe, stated, rivals, is_the_runs_own=True)
    other = changed(baselines.under_labels(recipe, kind), {"train.model": model, "train.dir": None})
    return Cell(settings, other, NOTHING_STATED, rivals)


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
    labels = read_manifest(recipe.folder("relabel") / MANIFEST) if recipe.train.labels == "stored" else None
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
        members |= {"full": hard["full"], "hard_label_recovery": hard["full"]["mean"] - hard["distilled"]["mean"]}
    return members


def _gain(regime: dict[str, Any], rival: str) -> dict[str, Any] | None:
    if rival not in regime:
        return None
    return figures.difference(regime["distilled"]["top1"], regime[rival]["top1"], paired=True)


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
    return teacher_top1(recipe, products, images, classes, recipe.data.val_crop, runtime, most=len(images))[0]


def as_rows(results: dict[str, Any]) -> list[tables.Row]:
    """The results as `compare`'s rows: one for each student, kind of label and set of images."""
    rows = []
    for model, found in results["students"].items():
        for kind, regime in found["regimes"].items():
            for name, scores in regime.items():
                settings = {"student": model, "labels": KINDS[kind], "images": _IMAGES[name]}
                rows.append(scores | {"settings": settings, "baselines": {}})
                for rival in ("random", "coreset"):
                    if name == "distilled" and (gain := _gain(regime, rival)):
                        rows[-1][f"improvement_over_{rival}"] = gain
                if name == "distilled" and "full" in regime:
                    rows[-1]["hard_label_recovery"] = {"mean": found["hard_label_recovery"], "interval": None}
    return rows
