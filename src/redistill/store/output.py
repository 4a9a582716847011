"""A stage's output folder: its state, which of its files are ours to replace, and which run owns it.

A stage first writes a claim, `.progress.json`, with its spec and the files that it may write. The manifest comes last.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import STAGES
from redistill.recipe.stored import is_run_folder
from redistill.store.files import locked, remove_leftovers, write_whole
from redistill.store.manifest import MANIFEST, FileEntry, Manifest, Spec, read_manifest

_CHECKPOINTS = ".checkpoint{job}-*.safetensors"
_OVERWRITE = (
    "Undo the change, choose another folder, or pass --overwrite to redo it. "
    "With --run-dir and no other flag, a run goes on as it was saved."
)

_OWNER = ".owner"


class Differs(RedistillError):
    """A folder holds a result that was made with other settings or inputs."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem}\n{advice}".rstrip())
        self.problem = problem


def is_claimed(folder: Path) -> bool:
    """Whether a stage has begun here and not finished."""
    return any(folder.glob(".progress*.json"))


def records_in(folder: Path) -> list[Manifest]:
    """The folder's manifest, and then the claims of its unfinished jobs."""
    paths = [folder / MANIFEST, *sorted(folder.glob(".progress*.json"))]
    return [record for path in paths if (record := read_manifest(path))]


class Output:
    def __init__(self, folder: Path, spec: Spec, job: str = "") -> None:
        """Several jobs may fill one folder at once, if each has its own `job` name.

        If the folder already holds what `spec` asks for, its stored lineage is kept, since other files refer to it.
        """
        self.folder, self.spec, self.job = folder, spec, job
        self._claim_path = folder / f".progress{job}.json"
        for record in records_in(self.folder):
            if not record.spec.model_copy(update={"extent": {}}).differences(spec):
                self.spec = spec.model_copy(update={"lineage": record.spec.lineage})
                break

    def manifest(self) -> Manifest | None:
        return read_manifest(self.folder / MANIFEST)

    def claim(self) -> Manifest | None:
        return read_manifest(self._claim_path)

    def differences(self) -> list[str]:
        """The reasons why the folder's contents cannot be kept for `spec`."""
        claim = self.claim()
        has_work = claim and (any(self._checkpoints()) or any((self.folder / name).exists() for name in claim.planned))
        records = [record for record in records_in(self.folder) if has_work or record != claim]
        return list(dict.fromkeys(line for record in records for line in record.spec.differences(self.spec)))

    def _checkpoints(self) -> Iterator[Path]:
        return self.folder.glob(_CHECKPOINTS.format(job=self.job))

    def refusal(self, differences: list[str], advice: str = _OVERWRITE) -> Differs:
        shown = differences[:12]
        if len(differences) > 12:
            shown.append(f"and {len(differences) - 12} more")
        lines = "\n  ".join(shown)
        return Differs(f"what is in {self.folder} differs from what was asked for:\n  {lines}", advice)

    def is_finished(self, deep: bool = False) -> bool:
        """Whether the manifest is for `spec`, and its files match it: in size or, if `deep`, in digest."""
        manifest = self.manifest()
        return bool(
            manifest and manifest.spec.identity == self.spec.identity and not manifest.problems(self.folder, deep)
        )

    def earlier_choices(self) -> dict[str, Any]:
        record = self.claim() or self.manifest()
        return record.runtime if record else {}

    def ours(self) -> set[str]:
        return {name for record in records_in(self.folder) for name in (*record.files, *record.planned)}

    def check_free(self, planned: Iterable[str]) -> None:
        """Refuse to write over anything that is not ours."""
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise RedistillError(f"{self.folder} is a file, where a folder is needed. Choose another dir.")
        taken = [name for name in planned if (self.folder / name).exists()]
        if (self.folder / MANIFEST).exists() and self.manifest() is None:
            taken.append(MANIFEST)
        if theirs := sorted(set(taken) - self.ours()):
            raise RedistillError(
                f"{self.folder} holds files that redistill did not write, and would be written over: "
                f"{listed(theirs)}. Move them, or choose another dir."
            )
        if other := next((record for record in records_in(self.folder) if record.spec.kind != self.spec.kind), None):
            raise RedistillError(f"{self.folder} holds another stage's {other.spec.kind}. Choose another dir.")

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.folder, f".lock{self.job}-{self.spec.kind}")

    def begin(self, planned: Iterable[str], choices: dict[str, Any]) -> None:
        names = sorted({*planned, *(() if self.job else self.ours())})
        if not self.job:
            remove_leftovers(self.folder)
        Manifest(spec=self.spec, runtime=choices, planned=names).write(self._claim_path)

    def write(self, name: str, data: bytes) -> FileEntry:
        write_whole(self.folder / name, data)
        return FileEntry.of(data)

    def checkpoint(self, part: object = 0) -> Path:
        return self.folder / _CHECKPOINTS.format(job=self.job).replace("*", str(part))

    def finish(self, files: Mapping[str, FileEntry], details: dict[str, Any]) -> None:
        """Write the manifest, then drop what it does not list."""
        claim = self.claim()
        assert claim is not None
        manifest = Manifest(spec=self.spec, runtime=claim.runtime, details=details, files=dict(sorted(files.items())))
        manifest.write(self.folder / MANIFEST)
        self.tidy()

    def tidy(self) -> None:
        """Drop the claim of a finished stage, with its checkpoints and any file that an extension replaced."""
        claim, manifest = self.claim(), self.manifest()
        if claim is not None and manifest is not None:
            self._delete(set(claim.planned) - set(manifest.files))
            for path in self._checkpoints():
                path.unlink()
            self._claim_path.unlink()

    def clear(self) -> None:
        """Delete the files that our manifests list, and nothing else."""
        names, manifest = self.ours(), self.manifest()
        if manifest is not None:
            # Were this killed half way, the folder must look unfinished, and its files must still be known as ours.
            Manifest(spec=manifest.spec, planned=sorted(names)).write(self._claim_path)
            (self.folder / MANIFEST).unlink()
        self._delete(names)
        for pattern in (_CHECKPOINTS.format(job="*"), ".progress*.json"):
            for path in self.folder.glob(pattern):
                path.unlink()

    def _delete(self, names: set[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
        for parent in {(self.folder / name).parent for name in names} - {self.folder}:
            with suppress(OSError):  # It holds something of the user's.
                parent.rmdir()


def is_inside(inner: Path, outer: Path) -> bool:
    """Whether `inner` is `outer` or lies under it, however either is spelt or linked."""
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
