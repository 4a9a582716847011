"""All that a command reads and writes, checked together."""

import os
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from redistill.errors import RedistillError
from redistill.jobs.images import are_given
from redistill.jobs.job import Job
from redistill.recipe.schema import ALL_REAL_IMAGES, STAGES, Recipe
from redistill.recipe.stored import is_run_folder
from redistill.runtime.metrics import events_folder, metrics_file
from redistill.sources.listing import has_images
from redistill.sources.split import Split
from redistill.store.files import require_space
from redistill.store.output import is_inside, is_output, is_same, other_owner


def with_folders(recipe: Recipe, run_dir: Path, folders: Mapping[str, Path | None]) -> Recipe:
    """The recipe in another run folder, with these stages in these folders."""
    sections = {stage: getattr(recipe, stage).model_copy(update={"dir": folder}) for stage, folder in folders.items()}
    return recipe.model_copy(update={"run_dir": run_dir, **sections})


def log_name(recipe: Recipe, stage: str) -> str:
    """A stage that is sent to another folder has curves of its own."""
    folder = recipe.folder(stage)
    return stage if is_same(folder, recipe.run_dir / STAGES[stage]) else f"{stage}-{folder.resolve().name}"


def check_places(recipe: Recipe) -> None:
    """What can be told from the recipe alone."""
    if recipe.recover.dir == ALL_REAL_IMAGES:
        _require_class_folders(recipe)
    for one, other in combinations(STAGES, 2):
        if is_same(recipe.folder(one), recipe.folder(other)):
            raise RedistillError(
                f"{one}.dir and {other}.dir are both {recipe.folder(other)}. Each stage needs a folder of its own."
            )
    train, val = recipe.data.train, recipe.data.val
    if train and val and (is_inside(val, train) or is_inside(train, val)):
        split = Split(recipe.data, recipe.split_seed)
        train, val = getattr(split.listed_train, "root", None), getattr(split.listed_val, "root", None)
        if train and val and not is_same(train, val) and (is_inside(val, train) or is_inside(train, val)):
            raise RedistillError(
                f"data.train ({train}) and data.val ({val}) are one inside the other, so the inner one would be taken "
                "for a class. Move it out."
            )


def _require_class_folders(recipe: Recipe) -> None:
    named = recipe.data.train
    root = getattr(Split(recipe.data, recipe.split_seed).require_train("recover.dir"), "root", None)
    if not (named and root and is_same(root, named)):
        remedy = f"Set data.train={root}." if named and root and is_inside(root, named) else "Name such a folder."
        raise RedistillError(f"recover.dir is data.train, so data.train must itself hold the class folders. {remedy}")


def check_writes(recipe: Recipe, jobs: Mapping[str, Job]) -> None:
    """`jobs`: by the name of their stage."""
    if not jobs:
        return
    _check_run_folder(recipe)
    _check_outside_images("the run folder", recipe.run_dir, recipe)
    for stage, job in jobs.items():
        key, folder = f"{stage}.dir", job.output.folder
        if owner := other_owner(folder, recipe.run_dir):
            raise RedistillError(
                f"{key} is {folder}, which belongs to the run {owner}, and so is only read. It would need more work "
                f"({job.work.summary}). Do that in its own run, or choose another folder."
            )
        if is_run_folder(folder) and not is_same(folder, recipe.run_dir):
            raise RedistillError(f"{key} is {folder}, which is another run's folder. Choose one of its own.")
        _check_outside_images(key, folder, recipe)
        for name, weights in _weights_files(recipe).items():
            if any(is_same(folder / file, weights) for file in job.output.ours() if file.endswith(weights.name)):
                raise RedistillError(f"{name} is {weights}, which this command would replace. Copy it elsewhere first.")
        written = sum(path.stat().st_size for name in job.output.ours() if (path := folder / name).exists())
        require_space(folder, job.work.disk_bytes - written, job.work.less_disk)


def _check_run_folder(recipe: Recipe) -> None:
    run_dir = recipe.run_dir
    if run_dir.exists() and not run_dir.is_dir():
        raise RedistillError(f"{run_dir} is a file, where a run folder is needed. Choose another --run-dir.")
    if is_output(run_dir) and not any(is_same(run_dir, recipe.folder(stage)) for stage in STAGES):
        raise RedistillError(f"{run_dir} holds one stage's output, so it cannot be a run folder. Choose another.")
    if not is_run_folder(run_dir):
        for name in {*STAGES, *(log_name(recipe, stage) for stage in STAGES)}:
            for path in (metrics_file(run_dir, name), events_folder(run_dir, name)):
                if path.exists():
                    raise RedistillError(
                        f"{path} is not of a redistill run, and would be written over. Choose another --run-dir."
                    )


def _check_outside_images(name: str, written: Path, recipe: Recipe) -> None:
    """Listing a data set leaves out our folders, so one may lie inside it, as long as it hides none of its images."""
    distilled = recipe.folder("recover")
    read = {"data.train": recipe.data.train, "data.val": recipe.data.val}
    if are_given(distilled):
        read["recover.dir"] = distilled
    elif name != "recover.dir" and is_inside(written, distilled):
        raise RedistillError(f"{name} ({written}) is inside the distilled images' folder, {distilled}. Choose another.")
    for key, folder in read.items():
        if folder is None or not folder.is_dir():
            continue
        hides_images = not is_output(written) and not is_run_folder(written) and has_images(written)
        if is_same(written, folder) or (is_inside(written, folder) and hides_images):
            raise RedistillError(
                f"{name} ({written}) is among the images of {key}, which are only read. Choose another."
            )
        if name == "recover.dir" and is_inside(folder, written):
            raise RedistillError(f"{key} ({folder}) is inside recover.dir, where images are written. Choose another.")
    for parent in written.resolve().parents:
        if is_output(parent) and other_owner(parent, recipe.run_dir) and not is_inside(recipe.run_dir, parent):
            raise RedistillError(f"{name} ({written}) is inside {parent}, which is another run's. Choose another.")
        if is_output(parent) and name == "the run folder":
            raise RedistillError(f"{name} ({written}) is inside {parent}, which is a stage's output. Choose another.")


def _weights_files(recipe: Recipe) -> dict[str, Path]:
    named = {key: value for key, value in recipe.flat().items() if key.endswith((".weights", ".init"))}
    named |= {f"teacher.ensemble's {network.model}": network.weights for network in recipe.teacher.ensemble}
    return {key: Path(os.path.expanduser(value)) for key, value in named.items() if value}
