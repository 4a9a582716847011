"""`redistill add`: a new run that knows an earlier run's classes, and those of some new photos.

The earlier images are copied into the new run's `memory` folder, and the rest is an ordinary run. Its training set is
the new photos, with the memory standing in for the old classes. Recover makes only the classes that have photos.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from redistill.errors import RedistillError, listed
from redistill.jobs.images import are_given
from redistill.jobs.originals import ORIGINAL
from redistill.methods.registry import declared_needs
from redistill.pipeline import execute
from redistill.planning.image_choices import for_added_images
from redistill.recipe.loading import Stated, changed
from redistill.recipe.schema import DEFAULTS, STAGES, Recipe
from redistill.recipe.stored import MEMORY, RUN_MARKER, SAVED_NAME, STORED, own_defaults
from redistill.runtime.console import no_repeats, say
from redistill.sources.memory import RECORD, SPLITS, Memory, MemoryRecord
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.store.files import locked, write_whole
from redistill.store.manifest import MANIFEST, manifest_of, read_manifest
from redistill.store.output import Differs, is_inside
from redistill.tools.image_set import ImageSet, open_images
from redistill.tools.pack_format import READING_KEYS
from redistill.tools.pulling import unpack
from redistill.tools.real_content import RealContent

_SCRATCH, _LOCK = ".adding-", ".lock-memory"
_CHECKED_PHOTOS = 1000
_MOST_TINT = 16  # The gap between a pixel's channels that compression may leave in a grey photo.

_OLD_IMAGE_KEYS = (
    "recover.ipc",
    "recover.image_size",
    "recover.mosaic",
    "recover.format",
    "data.fit",
    "data.draft_size",
)
_OLD_DATA_KEYS = ("data.name", "data.split_seed", *READING_KEYS)
_SET_BY_ADD = (
    "run_dir",
    "data.train",
    "data.val",
    "data.memory",
    "recover.classes",
    "recover.ipc_start",
    "recover.dir",
)


def add(
    run: Path, data: Path, val: Path | None, out: Path, overrides: Mapping[str, Any], dry_run: bool = False
) -> Recipe:
    """Returns the new run's recipe. A refusal or a dry run leaves `out` as it was."""
    if fixed := [key for key in (*_OLD_IMAGE_KEYS, *_SET_BY_ADD) if key in overrides]:
        raise RedistillError(f"{listed(fixed)} must follow from the old run and the arguments. Leave it out of --set.")
    if is_inside(out, run) or is_inside(run, out):
        raise RedistillError(f"--out {out} must lie apart from {run}, which is never changed. Choose a new folder.")
    is_taken = RedistillError(f"--out {out} is a file, or holds other files. Choose a new or empty folder.")
    holds_files = any(not path.name.startswith((_SCRATCH, ".lock", RUN_MARKER)) for path in out.glob("*"))
    if out.is_file() or (holds_files and not (out / MEMORY / RECORD).is_file()):
        raise is_taken

    with no_repeats(), _undone_unless_begun(out) as undo, ExitStack() as scratch_in_use:
        scratch = scratch_in_use.enter_context(_scratch_in(out))
        if run.is_file():
            unpack(run, str(run), scratch / "pack", max_gb=500)
        old = open_images(scratch / "pack" if run.is_file() else run)
        places = {"run_dir": out, "data.train": data, "data.val": val}
        recipe = changed(changed(_extending(old, run, DEFAULTS | own_defaults(out)), places), overrides)
        memory = _write_memory(old, recipe, scratch / MEMORY)
        photos = Split(recipe.data, recipe.split_seed).require_train("add")
        if (out / MEMORY).exists():  # The same command began it, or another rank did.
            if Memory(out / MEMORY).fingerprint() != memory.fingerprint():
                raise is_taken
            memory = Memory(out / MEMORY)
        if not (out / SAVED_NAME).exists():
            _require_same_colours(old, photos, recipe, asked="data.channels" in overrides)
        _announce(memory, photos)
        if not dry_run:
            _keep(memory, out, undo)
            scratch_in_use.close()
        recipe = changed(recipe, {"data.memory": memory.folder if dry_run else out / MEMORY})
        recipe = for_added_images(recipe, overrides)
        try:
            execute(recipe, dry_run=dry_run, stated=Stated(frozenset(overrides) & DEFAULTS.keys()))
        except Differs as error:
            raise RedistillError(f"{error.problem}\nGive the command that began {out}, or another --out.") from None
    return recipe


def _extending(old: ImageSet, run: Path, defaults: dict[str, Any]) -> Recipe:
    """The old recipe, as the images were made, with their size and colours stated, and no folder of the old run."""
    recipe, model_info = old.recipe, old.layout.model_info
    manifest = manifest_of(recipe, "recover")
    refusal = f"{run} cannot be added to"
    if manifest is None or are_given(recipe.folder("recover")):
        raise RedistillError(f"{refusal}: recover did not make its images, so there is no method to make more with.")
    if problems := manifest.problems(recipe.folder("recover"), deep=True):
        raise RedistillError(f"{refusal}: {listed([f'{name} {problem}' for name, problem in problems.items()])}.")
    if tensors := [name for name in (ORIGINAL, STORED) if name in manifest.files]:
        raise RedistillError(
            f"{refusal}: the set is the tensors in {listed(tensors)}, and only its image files could be carried over. "
            "Distil all the classes together, or use a method and a recover.format whose set is its image files."
        )
    made_with = {
        key: value for key, value in (manifest.spec.settings | manifest.spec.extent).items() if key in DEFAULTS
    }
    recipe = changed(recipe, {key: value for key, value in made_with.items() if key.startswith("recover.")})
    if set(old.images.targets.bincount().tolist()) != {recipe.recover.ipc}:
        raise RedistillError(f"{refusal}: its classes do not each have {recipe.recover.ipc} images.")
    if not model_info.classes.named:
        raise RedistillError(f"{refusal}: its classes have no names to match the new ones by. Set teacher.classes.")

    changes: dict[str, Any] = {key: defaults[key] for key in _OLD_DATA_KEYS}
    changes |= model_info.preprocessing.as_settings()
    changes |= {f"{stage}.dir": None for stage in STAGES} | {"recover.classes": None, "recover.ipc_start": None}
    side = recipe.recover.image_size or model_info.preprocessing.image_size
    if spare := side % manifest.spec.settings.get("recover.mosaic", 1):  # `auto` saved a side that its tiles divide.
        changes["recover.image_size"] = side - spare
    changes["data.holdout"] = recipe.data.holdout or defaults["data.holdout"]
    if recipe.teacher.weights is None:  # A new teacher sees few images of the old classes, and would label them badly.
        if not all(needs.teaches_alone for needs in declared_needs(recipe.recover)):
            raise RedistillError(
                f"{refusal}: {recipe.recover.method}'s images teach only with their teacher's soft labels, and that "
                "teacher does not know the new classes. Distil with the recipe custom or photos, whose sets can grow."
            )
        changes |= {"train.labels": "hard", "train.options": {}}
    return changed(recipe, changes)


def _write_memory(old: ImageSet, recipe: Recipe, folder: Path) -> Memory:
    images = old.images
    for number, (position, target) in enumerate(zip(images.positions.tolist(), images.targets.tolist(), strict=True)):
        file = Path(images.path(position))
        (folder / f"{target:06d}").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / f"{target:06d}" / f"{number:08d}{file.suffix}")
    for records in (old.recipe.run_dir / "splits", old.recipe.run_dir / MEMORY / SPLITS):
        if records.is_dir():
            shutil.copytree(records, folder / SPLITS, dirs_exist_ok=True)
    earlier = old.recipe.data.memory
    real_content = RealContent.of(old.recipe, read_manifest(images.root / MANIFEST))
    record = MemoryRecord(
        classes=images.classes,
        mosaic=old.across,
        version=2,
        teacher=old.layout.model_info.classes if recipe.teacher.weights else None,
        photos_unknown=bool(earlier and earlier.is_dir() and Memory(earlier).photos_unknown),
        real_content=real_content.made or real_content.earlier,
    )
    (folder / RECORD).write_text(record.model_dump_json(), "utf-8")
    return Memory(folder)


def _require_same_colours(old: ImageSet, photos: Source, recipe: Recipe, asked: bool) -> None:
    """`asked`: whether the command states `data.channels`."""
    channels = old.layout.model_info.preprocessing.channels
    if recipe.data.channels != channels:
        raise RedistillError(f"data.channels must stay {channels}, as the old images have. Leave it out of --set.")
    if channels == 1 and not asked:
        photos = photos.readable(recipe.data.skip_unreadable)
        sample = photos.spread(_CHECKED_PHOTOS)
        if coloured := sum(int(np.ptp(pixels, axis=2).max()) > _MOST_TINT for pixels in photos.read(sample, 3)):
            raise RedistillError(
                f"the old images are grey, but {coloured:,} of {len(sample):,} photos in {photos.where} have colour, "
                "which would be lost. To make them grey, add --set data.channels=1. Or distil them in a new run."
            )


def _announce(memory: Memory, photos: Source) -> None:
    names, known = dict.fromkeys(memory.matched(photos.classes)), set(memory.classes)
    if new := [name for name in names if name not in known]:
        say(f"new classes: {listed(new, 20)}")
    if refreshed := [name for name in names if name in known]:
        say(f"known classes, whose images are refreshed with the new photos: {listed(refreshed, len(refreshed))}")


@contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """A hidden folder for this rank. What a kill leaves there stays with the run, and the same command clears it."""
    scratch = out / f"{_SCRATCH}{os.environ.get('RANK', 0)}"
    with locked(scratch):
        shutil.rmtree(scratch / "files", ignore_errors=True)
        try:
            yield scratch / "files"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _keep(memory: Memory, out: Path, undo: ExitStack) -> None:
    """Moves the memory into the run, unless it is there."""
    with locked(out, _LOCK, wait_seconds=3600):  # Every rank comes here.
        if (out / MEMORY).exists():
            return
        # The marker comes first, so that a data set around `out` never takes the memory for its own images.
        write_whole(out / RUN_MARKER, json.dumps(DEFAULTS).encode())
        memory.folder.rename(out / MEMORY)
    for name in (RUN_MARKER, _LOCK):
        undo.callback((out / name).unlink, missing_ok=True)
    undo.callback(shutil.rmtree, out / MEMORY)


@contextmanager
def _undone_unless_begun(out: Path) -> Iterator[ExitStack]:
    """Gives a stack of clean-ups. They run, and any new folders are removed, unless a stage has begun."""
    new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
    undo = ExitStack()
    try:
        yield undo
    finally:
        if not (out / SAVED_NAME).exists():
            undo.close()
            for folder in new_folders:
                with suppress(OSError):  # Another rank is still using it.
                    folder.rmdir()
