"""The figures of finished students: scores over seeds, bytes and time. A missing figure is None, never 0."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.jobs.order import ORDER
from redistill.jobs.originals import Original, original_file
from redistill.planning.folders import log_name, with_folders
from redistill.recipe.schema import STAGES, Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.metrics import stage_seconds
from redistill.sources.folder import FolderSource
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.output import is_same, owner_of
from redistill.store.report import Report

Row = dict[str, Any]
"""A member of `rows` in `results.json`: what `summary` gives, with its `settings` and `baselines`."""

# Student's t at 97.5 %, for 1 to 10 degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def summary(recipes: Sequence[Recipe]) -> Row:
    """One recipe for each seed. Bytes and seconds are means over them."""
    reports = [Report.read(recipe.folder("train")) for recipe in recipes]
    top1 = [report.top1 for report in reports if report.top1 is not None]
    if len(top1) < len(reports):
        raise RedistillError(
            f"{recipes[0].folder('train')} has no score, as it had no validation images. Set data.val."
        )
    sizes = [stored_bytes(recipe) for recipe in recipes]
    return {
        "top1": top1,
        "mean": statistics.fmean(top1),
        "std": statistics.stdev(top1) if len(top1) > 1 else None,
        "balanced_top1": [report.balanced_top1 for report in reports],
        "val_overlap": max((r.val_overlap for r in reports if r.val_overlap is not None), default=None),
        "scored_on_overlap": any(report.val_overlap and not report.overlap_left_out for report in reports),
        "classes": len(reports[0].classes),
        "scored_classes": reports[0].scored_classes if reports[0].coverage else None,
        "labels": reports[0].labels,
        "epochs": reports[0].epochs,
        "views": reports[0].views,
        "bytes": {name: round(statistics.fmean(size[name] for size in sizes)) for name in sizes[0]},
        "stage_seconds": {stage: statistics.fmean(seconds(recipe, stage) for recipe in recipes) for stage in STAGES},
        "stage_dirs": {stage: str(recipes[0].folder(stage)) for stage in STAGES},
        "students": [str(recipe.folder("train")) for recipe in recipes],
    }


def stored_bytes(recipe: Recipe) -> dict[str, int]:
    """What a recipient needs, manifests included. Online labels need the teacher instead, which is not counted."""
    images = _folder_bytes(recipe.folder("recover"))
    labels = _folder_bytes(recipe.folder("relabel")) if recipe.train.labels == "stored" else 0
    if recipe.train.labels == "image":
        files = (recipe.folder(stage) / IMAGE_LABELS for stage in ("recover", "train"))
        labels = next((file.stat().st_size for file in files if file.is_file()), 0)
    if (original := original_file(recipe)) and is_same(original.parent, recipe.folder("recover")):
        images = Original.read(original).tensors["images"].nbytes  # The whitening follows from the real images.
    return {"images": images, "labels": labels, "total": images + labels}


def _folder_bytes(folder: Path) -> int:
    if manifest := read_manifest(folder / MANIFEST):
        sizes = (entry.bytes for name, entry in manifest.files.items() if name != IMAGE_LABELS)
        return sum(sizes) + (folder / MANIFEST).stat().st_size
    return int(FolderSource(folder).sizes.sum())


def logs_of(recipe: Recipe, stage: str) -> tuple[Path, str]:
    """The run that makes or made the stage, and the name of the stage's logs in that run."""
    folder = recipe.folder(stage)
    owner = owner_of(folder) or recipe.run_dir
    return owner, log_name(with_folders(recipe, owner, {stage: folder}), stage)


def seconds(recipe: Recipe, stage: str) -> float:
    """0 for a stage that the recipe's student does not use."""
    return stage_seconds(*logs_of(recipe, stage)) if stage == "train" or ORDER[stage].is_read(recipe) else 0.0


def times(lines: Sequence[Sequence[Row]]) -> list[tuple[float, float]]:
    """For each line of a table: the seconds of the stages that only its rows use, and of the shared ones.

    A shared stage counts once, in the first line that uses it. The teacher, which may come from elsewhere, never does.
    """
    users: dict[Path, tuple[float, set[int]]] = {}
    for number, line in enumerate(lines):
        for row in line:
            for stage, spent in row.get("stage_seconds", {}).items():
                if spent and stage != "squeeze":
                    users.setdefault(Path(row["stage_dirs"][stage]).resolve(), (spent, set()))[1].add(number)
    own, shared = [0.0] * len(lines), [0.0] * len(lines)
    for spent, numbers in users.values():
        (own if len(numbers) == 1 else shared)[min(numbers)] += spent
    return list(zip(own, shared, strict=True))


def grouped(rows: Sequence[Row], keys: Sequence[str]) -> list[tuple[dict[str, Any], list[Row]]]:
    """Each combination of these keys' values, in order of appearance, with its rows."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(json.dumps({key: row["settings"][key] for key in keys}), []).append(row)
    return [(json.loads(settings), own) for settings, own in groups.items()]


def text_of(value: Any) -> str:
    """A setting's value, on one line."""
    return " ".join((value if isinstance(value, str) else json.dumps(value)).split())


def title_of(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={text_of(value)}" for key, value in settings.items())


def difference(ones: Sequence[float], others: Sequence[float], paired: bool) -> dict[str, Any]:
    """The difference of the means, with its 95 % confidence interval: a paired t interval, or else Welch's."""
    mean = statistics.fmean(ones) - statistics.fmean(others)
    if min(len(ones), len(others)) < 2:
        return {"mean": mean, "interval": None}
    if paired:
        variance = statistics.variance(one - other for one, other in zip(ones, others, strict=True)) / len(ones)
        freedom = len(ones) - 1
    else:
        parts = [(statistics.variance(scores) / len(scores), len(scores) - 1) for scores in (ones, others)]
        variance = sum(part for part, _ in parts)
        freedom = int(variance**2 / sum(part**2 / own for part, own in parts) + 1e-9) if variance else 1
    margin = _t_quantile(freedom) * math.sqrt(variance)
    return {"mean": mean, "interval": [mean - margin, mean + margin]}


def _t_quantile(freedom: int) -> float:
    if freedom <= len(_T):
        return _T[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3  # Fisher's expansion.
