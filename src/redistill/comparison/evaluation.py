"""`redistill evaluate`: the distilled set beside random real images and beside hard labels, over several seeds."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from redistill.comparison import baselines, figures
from redistill.comparison.listing import list_work
from redistill.comparison.study import Study, Trial
from redistill.comparison.tables import difference_text, score_text
from redistill.errors import RedistillError
from redistill.models.registry import family
from redistill.pipeline import execute, plan_command
from redistill.recipe.loading import changed
from redistill.recipe.schema import Recipe, Stated
from redistill.runtime.console import no_repeats, size_text
from redistill.runtime.context import Runtime
from redistill.stages.label_sources import LABEL_SOURCES
from redistill.stages.order import read_products
from redistill.stages.products import Products
from redistill.stages.scoring import teacher_top1, validation_images
from redistill.store.files import write_whole
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.tools import pictures

VARIANTS = {
    "distilled": "distilled",
    "random": "random real",
    "hard": "distilled, hard labels",
    "full": "all real, hard labels",
}
_BEFORE_TRAINING = ("squeeze", "recover", "relabel")
Trials = dict[tuple[str, str], list[Trial]]
"""For each student's model and each variant, one for each seed."""


def evaluate(
    recipe: Recipe, seeds: int, students: Sequence[str], redraw: bool, full_data: bool, overwrite: bool, dry_run: bool
) -> dict[str, Any] | None:
    """Writes `results.json` and `results.png` in the run's `evaluate` folder. Returns None for a dry run."""
    if seeds < 1:
        raise RedistillError(f"evaluate needs at least one seed, not {seeds}")
    for student in students:
        family(student)
    runtime = Runtime.start(recipe.runtime)
    with no_repeats():
        decisions, _ = plan_command(recipe, _BEFORE_TRAINING, overwrite)
        split = decisions.stages[0].before.split
        split.require_train("evaluate's random baseline")
        if split.val is None:
            raise RedistillError("evaluate compares students on validation images. Set data.val.")

        def plan(write: bool) -> tuple[Study, Trials]:
            study = Study(overwrite)
            return study, _trials(study, decisions.recipe, seeds, students, redraw, full_data, write)

        study, trials = plan(write=False)  # Whatever is wrong with a student is refused before any work.
        if dry_run:
            list_work(study, runtime)
            return None
        execute(recipe, _BEFORE_TRAINING, overwrite, runtime=runtime)  # All the ranks share each of these.
        study, trials = plan(write=True)
        runtime.ranks.gather(None)  # No rank is still planning.
        with runtime.watch.listening():
            study.run(runtime, go_on=False)
        results = _results(decisions.recipe, trials, students, runtime)
    if runtime.ranks.first:
        write_json(results, recipe.run_dir / "evaluate" / "results.json")
        pictures.save(plot(results), recipe.run_dir / "evaluate" / "results.png")
    return results


def write_json(results: dict[str, Any], file: Path) -> None:
    write_whole(file, (json.dumps(results, indent=1) + "\n").encode())


def _trials(
    study: Study, recipe: Recipe, seeds: int, students: Sequence[str], redraw: bool, full_data: bool, write: bool
) -> Trials:
    """Unless `redraw`, a seed changes a student's first weights, and not what it is shown."""
    folder = recipe.run_dir / "evaluate"
    trials: Trials = {}

    def add(model: str, variant: str, number: int, wanted: Recipe, in_run: Sequence[str] = ()) -> Trial:
        seed = recipe.seed_of("train") + number
        shared = folder / variant / f"seed{seed}" if redraw and number else folder / variant
        own = shared / _student_name(model, seed)
        homes = dict.fromkeys(_BEFORE_TRAINING, shared) | {"train": own}
        title = f"{model}, {VARIANTS[variant]}, seed {seed}"
        trial = study.add(wanted, title, lambda stage, key: None if stage in in_run else homes[stage])
        if trial.refusal:
            raise RedistillError(trial.refusal)
        trials.setdefault((model, variant), []).append(trial)
        return trial

    for model in students:
        for number in range(seeds):
            student = {"train.model": model, "train.seed": recipe.seed_of("train") + number, "train.dir": None}
            if model == recipe.train.model and number == 0:  # The run's own student is the first seed.
                trial = add(model, "distilled", 0, recipe, (*_BEFORE_TRAINING, "train"))
            else:
                drawn = baselines.redrawn(recipe, number if redraw else 0)
                wanted = changed(drawn, student).with_stated(Stated())
                trial = add(model, "distilled", number, wanted, ("squeeze",) if redraw and number else _BEFORE_TRAINING)
            add(model, "random", number, changed(baselines.random_images(trial, recipe.recover), student))
            hard = baselines.hard_labels(trial)
            add(model, "hard", number, hard if hard is trial.recipe else changed(hard, student))
            if full_data:
                full = baselines.all_real_images(trial, folder, write)
                if full.folder("recover").exists():
                    add(model, "full", number, changed(full, student))
    return trials


def _student_name(model: str, seed: int) -> str:
    return re.sub(r"[^\w.-]", "-", model) + f"-seed{seed}"


def _results(recipe: Recipe, trials: Trials, students: Sequence[str], runtime: Runtime) -> dict[str, Any]:
    by_student: dict[str, dict[str, Any]] = {model: {} for model in students}
    for (model, variant), own in trials.items():
        found = figures.summary([trial.recipe for trial in own])
        by_student[model][variant] = found | {"seconds": found["stage_seconds"]["train"]}
    for found in by_student.values():
        gain = figures.difference(found["distilled"]["top1"], found["random"]["top1"], paired=True)
        found |= {"improvement_over_random": gain["mean"], "improvement_interval": gain["interval"]}
        if "full" in found:
            found["hard_label_recovery"] = found["full"]["mean"] - found["hard"]["mean"]
    products = read_products(recipe, "train")
    labels = read_manifest(recipe.folder("relabel") / MANIFEST) if recipe.train.labels == "stored" else None
    return {
        **by_student[students[0]],
        "students": by_student,
        "labels": labels.spec.lineage if labels else None,
        "teacher_top1": _teacher_top1(recipe, products, runtime),
        "bytes": {
            "images": int(products.require_images(recipe).open().sizes.sum()),
            "labels": labels.bytes if labels else 0,
        },
        "seconds": {stage: figures.seconds(recipe, stage) for stage in _BEFORE_TRAINING},
    }


def _teacher_top1(recipe: Recipe, products: Products, runtime: Runtime) -> float | None:
    """On the students' validation images, among the students' classes."""
    if products.teacher is None:
        return None
    columns = LABEL_SOURCES[recipe.train.labels](recipe, products).layout.columns
    images = validation_images(products.split, products.teacher.card.classes, columns, chosen=True)
    assert images is not None
    with runtime.tuned():
        return teacher_top1(recipe, products, images, columns, recipe.data.val_crop, runtime, most=len(images))[0]


def as_text(results: dict[str, Any]) -> str:
    lines = []
    for student, found in results["students"].items():
        several = len(found["distilled"]["top1"]) > 1
        spread = "mean ± standard deviation over seeds" if several else "one seed"
        lines.append(f"{student}: top-1 at the last epoch, {spread}")
        for name in (name for name in VARIANTS if name in found):
            row = found[name]
            lines.append(
                f"  {VARIANTS[name]:24}{score_text(row, 2):15} {row['views']:,} views, {row['seconds']:.0f} s each"
            )
        gain = difference_text({"mean": found["improvement_over_random"], "interval": found["improvement_interval"]})
        lines.append(f"  {'improvement over random':24}{gain}{', with 95 % confidence' if several else ''}")
        if "hard_label_recovery" in found:
            lines.append(f"  {'hard-label recovery':24}{found['hard_label_recovery']:+.1f}")
        if overlap := found["distilled"]["val_overlap"]:
            lines.append(f"  {overlap:,} validation images were trained on, so these scores are too high")
    if results["teacher_top1"] is not None:
        lines.append(f"teacher: top-1 {results['teacher_top1']:.2f}")
    lines.append("size: " + ", ".join(f"{name} {size_text(count)}" for name, count in results["bytes"].items()))
    lines.append("time: " + ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in results["seconds"].items()))
    return "\n".join(lines)


def plot(results: dict[str, Any]) -> Figure:
    students = results["students"]
    figure = Figure(figsize=(3.5 + 2 * len(students), 3.5), layout="constrained")
    axes = figure.subplots()
    variants = [name for name in VARIANTS if name in results]
    width = 0.8 / len(variants)
    for place, name in enumerate(variants):
        rows = [found[name] for found in students.values()]
        at = [number + (place + 0.5) * width - 0.4 for number in range(len(students))]
        spreads = None if rows[0]["std"] is None else [row["std"] for row in rows]
        bars = axes.bar(at, [row["mean"] for row in rows], 0.9 * width, yerr=spreads, label=VARIANTS[name])
        axes.bar_label(bars, fmt="%.1f", label_type="center", color="white")
    if results["teacher_top1"] is not None:
        axes.axhline(results["teacher_top1"], color="black", linestyle="--", label="teacher")
    axes.set_xticks(range(len(students)), list(students), parse_math=False)
    axes.set_ylabel("top-1 (%)")
    figure.legend(loc="outside right upper")
    return figure
