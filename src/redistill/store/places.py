"""Whose a folder is, and whether a command may write there."""

import os
from collections.abc import Sequence
from pathlib import Path

from redistill.errors import RedistillError
from redistill.recipe.saved import is_run_folder
from redistill.recipe.schema import STAGES
from redistill.store.files import write_whole
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.store.output import is_claimed

_OWNER = ".owner"


def is_inside(inner: Path, outer: Path) -> bool:
    """Or the same folder, however either is spelt or linked."""
    return inner.resolve().is_relative_to(outer.resolve())


def is_same(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve()


def is_output(folder: Path) -> bool:
    """Whether a stage has begun or finished there."""
    return is_claimed(folder) or read_manifest(folder / MANIFEST) is not None


def owner_of(folder: Path) -> Path | None:
    """The run that made a stage's folder, if that run still exists."""
    folder = folder.resolve()
    if (folder / _OWNER).is_file() and is_output(folder):
        recorded = (folder / os.fsdecode((folder / _OWNER).read_bytes())).resolve()
        if is_run_folder(recorded):
            return recorded
    if is_output(folder):
        return next((parent for parent in folder.parents if is_run_folder(parent)), None)
    return folder.parent if folder.name in STAGES.values() and is_run_folder(folder.parent) else None


def other_owner(folder: Path, run_dir: Path) -> Path | None:
    """The other run whose folder this is. `run_dir` may only read it."""
    owner = owner_of(folder)
    if owner is None or is_same(owner, run_dir):
        return None
    # A run folder inside another owns what is inside itself, even before it has been marked as a run.
    return None if is_inside(run_dir, owner) and is_inside(folder, run_dir) else owner


def mark_owner(folder: Path, run_dir: Path) -> None:
    """A stage's folder at its usual place in the run needs no mark."""
    if not is_same(folder.resolve().parent, run_dir):
        write_whole(folder / _OWNER, os.fsencode(os.path.relpath(run_dir.resolve(), folder.resolve())))


def require_separate(out: Path, reads: Sequence[Path]) -> None:
    """For a tool that writes a folder of its own: refuse one that is mixed up with its inputs, or with a run."""
    for folder in reads:
        if is_inside(out, folder):
            raise RedistillError(f"--out must be outside {folder}, which is never changed. Choose another folder.")
        if is_inside(folder, out):
            raise RedistillError(f"--out {out} holds {folder}, which is only read. Choose another folder.")
    if is_run_folder(out):
        raise RedistillError(f"--out {out} is a run folder. Choose a folder of its own.")
    manifest = read_manifest(out / MANIFEST)
    if manifest is not None and (manifest.spec.kind != "labels" or "teacher" in manifest.spec.inputs):
        raise RedistillError(f"--out {out} holds the {manifest.spec.kind} that a run made. Choose another folder.")
    for parent in out.resolve().parents:
        outer = read_manifest(parent / MANIFEST)
        if outer is not None and outer.spec.kind == "images":
            raise RedistillError(f"--out {out} is inside the images in {parent}. Choose another folder.")
