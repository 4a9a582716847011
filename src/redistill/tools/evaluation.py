"""`redistill evaluate`: the distilled set beside random real images and beside hard labels, over several seeds."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from redistill.errors import RedistillError
from redistill.models.registry import family
from redistill.pipeline import execute
from redistill.recipe.loading import changed
from redistill.recipe.schema import Recipe
from redistill.runtime.console import size_text
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import stage_seconds
from redistill.runtime.ranks import Ranks
from redistill.stages.inputs import Inputs
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.report import Report
from redistill.training.validation import Validation

VARIANTS = {"distilled": "distilled", "random": "random real", "hard": "distilled, hard labels"}
_BEFORE_TRAINING = ("squeeze", "recover", "relabel")


def seeded_students(recipe: Recipe, model: str, seeds: int, folder: Path) -> list[Recipe]:
    """Students of the recipe's images and labels. The seed changes a student's first weights, not what it is shown."""
    first = recipe.seed if recipe.train.seed is None else recipe.train.seed
    shared = {f"{stage}.dir": recipe.folder(stage) for stage in _BEFORE_TRAINING} | {"train.dir": None}
    name = re.sub(r"[^\w.-]", "-", model)
    return [
        changed(recipe, {**shared, "run_dir": folder / f"{name}-seed{seed}", "train.model": model, "train.seed": seed})
        for seed in range(first, first + seeds)
    ]


def _random_baseline(recipe: Recipe, inputs: Inputs, folder: Path) -> Recipe:
    """As many real images of the same classes, shown as many times."""
    images = inputs.images
    classes = sorted(set(inputs.teachers.card.classes.indices(images.classes, images.where)))
    ipc = max(1, round(len(images) / len(classes)))
    longer = len(images) / (ipc * len(classes))  # Other than 1 only for a folder of unequal classes.
    changes: dict[str, Any] = {"run_dir": folder, "squeeze.dir": recipe.folder("squeeze")}
    changes |= {"recover.dir": None, "relabel.dir": None, "recover.method": "random", "recover.ipc_start": None}
    changes |= {"recover.ipc": ipc, "relabel.epochs": max(1, round(recipe.relabel.epochs * longer))}
    if inputs.images_are_given:
        changes["recover.classes"] = classes
    if recipe.train.epochs:
        changes["train.epochs"] = max(1, round(recipe.train.epochs * longer))
    return changed(recipe, changes)


def evaluate(
    recipe: Recipe, seeds: int, students: Sequence[str], overwrite: bool, dry_run: bool
) -> dict[str, Any] | None:
    runtime, inputs, folder = Runtime.start(recipe.runtime), Inputs(recipe), recipe.run_dir / "evaluate"
    for student in students:
        family(student)
    inputs.data.require_train("evaluate's random baseline")
    if recipe.train.labels == "hard" or inputs.data.val is None:
        raise RedistillError(
            "evaluate compares students of soft labels on validation images. Set train.labels and data.val."
        )
    execute(recipe, _BEFORE_TRAINING, overwrite, dry_run, runtime)
    if dry_run:
        return None
    random = _random_baseline(recipe, inputs, folder / "random")
    execute(random, ("recover", "relabel"), overwrite, runtime=runtime)

    recipes = {"distilled": recipe, "random": random, "hard": changed(recipe, {"train.labels": "hard"})}
    jobs = {(m, name): seeded_students(r, m, seeds, folder / name) for m in students for name, r in recipes.items()}
    if recipe.train.model in students:  # The run's own student is the first seed.
        jobs[recipe.train.model, "distilled"][0] = recipe
    with runtime.ranks.apart():
        for job in runtime.ranks.share([job for group in jobs.values() for job in group]):
            execute(job, ["train"], overwrite, runtime=replace(runtime, ranks=Ranks()))

    by_student = {m: {name: _summary(jobs[m, name]) for name in VARIANTS} for m in students}
    for results in by_student.values():
        results["improvement_over_random"] = results["distilled"]["mean"] - results["random"]["mean"]
    labels = read_manifest(recipe.folder("relabel") / MANIFEST) if recipe.train.labels == "stored" else None
    return {
        **by_student[students[0]],
        "students": by_student,
        "teacher_top1": _teacher_top1(inputs, runtime),
        "bytes": {"images": int(inputs.images.sizes.sum()), "labels": labels.bytes if labels else 0},
        "seconds": {stage: stage_seconds(recipe.run_dir, stage) for stage in _BEFORE_TRAINING},
    }


def _summary(jobs: list[Recipe]) -> Any:
    reports = [Report.read(job.folder("train")) for job in jobs]
    top1 = [report.top1 or 0.0 for report in reports]
    spread = statistics.stdev(top1) if len(top1) > 1 else 0.0
    seconds = statistics.mean(stage_seconds(job.run_dir, "train") for job in jobs)
    return {"top1": top1, "mean": statistics.mean(top1), "std": spread, "views": reports[0].views, "seconds": seconds}


def _teacher_top1(inputs: Inputs, runtime: Runtime) -> float | None:
    """On the students' validation images, among the students' classes."""
    layout = inputs.layout(inputs.teachers.card).model_copy(update={"teacher_mode": "eval"})
    images = inputs.validation_images(layout.card.classes, layout.columns, chosen=True)
    assert images is not None
    with runtime.tuned():
        validation = Validation(images, layout.card.preprocessing, inputs.recipe.data.val_crop, 0, runtime)
        return validation(inputs.labeller(layout, runtime)).top1


def as_text(results: dict[str, Any]) -> str:
    lines = []
    for student, found in results["students"].items():
        lines.append(f"{student}: top-1 at the last epoch, mean ± standard deviation over seeds")
        for name, title in VARIANTS.items():
            row = found[name]
            lines.append(
                f"  {title:24}{row['mean']:6.2f} ± {row['std']:.2f}  {row['views']:,} views, "
                f"{row['seconds']:.0f} s each"
            )
        lines.append(f"  {'improvement over random':24}{found['improvement_over_random']:+6.2f}")
    lines.append(f"teacher: top-1 {results['teacher_top1']:.2f}")
    lines.append("size: " + ", ".join(f"{name} {size_text(count)}" for name, count in results["bytes"].items()))
    lines.append("time: " + ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in results["seconds"].items()))
    return "\n".join(lines)


def plot(results: dict[str, Any]) -> Figure:
    students = results["students"]
    figure = Figure(figsize=(3.5 + 2 * len(students), 3.5), layout="constrained")
    axes = figure.subplots()
    for place, (name, title) in enumerate(VARIANTS.items()):
        rows, at = [found[name] for found in students.values()], [n + (place - 1) / 4 for n in range(len(students))]
        bars = axes.bar(at, [row["mean"] for row in rows], 0.23, yerr=[row["std"] for row in rows], label=title)
        axes.bar_label(bars, fmt="%.1f", label_type="center", color="white")
    axes.axhline(results["teacher_top1"], color="black", linestyle="--", label="teacher")
    axes.set_xticks(range(len(students)), list(students), parse_math=False)
    axes.set_ylabel("top-1 (%)")
    figure.legend(loc="outside right upper")
    return figure
