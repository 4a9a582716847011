"""The manifest of an output folder: what it is, what shaped it, and the digest of each of its files."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from redistill.errors import RedistillError
from redistill.recipe.schema import STAGES, Recipe
from redistill.recipe.source_code import CODE_INPUTS
from redistill.recipe.stored import FORMAT_1_DEFAULTS, UNLISTED, upgraded
from redistill.store.files import digest, digest_of_file, digest_of_json, write_whole

FORMAT = "redistill"
VERSION = 3
MANIFEST = "manifest.json"

REAL_IMAGES = "real images"
SAMPLED_PIXELS = "sampled pixels of the real images"
"""Like `REAL_IMAGES`, the name of a stage's input."""

_INPUTS_SINCE_FORMAT_2 = (*CODE_INPUTS, SAMPLED_PIXELS)
_ABSENT = FORMAT_1_DEFAULTS | UNLISTED

Details = TypeVar("Details", bound=BaseModel)


def _inside_its_folder(name: str) -> str:
    if (
        not name
        or "\0" in name
        or any(p.anchor or ".." in p.parts for p in (PurePosixPath(name), PureWindowsPath(name)))
    ):
        raise ValueError(f"{name!r} is not a path inside the folder")
    return name


FileName = Annotated[str, AfterValidator(_inside_its_folder)]


class FileEntry(NamedTuple):
    bytes: int
    digest: str

    @classmethod
    def of(cls, data: Any) -> "FileEntry":
        return cls(len(data), digest(data))

    def problem(self, path: Path, deep: bool) -> str | None:
        """How the file at `path` differs. Only a `deep` look reads it."""
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != self.bytes:
            return f"has {size} bytes, where {self.bytes} were written"
        return "has changed since it was written" if deep and digest_of_file(path) != self.digest else None


class Spec(BaseModel):
    """What a stage's result is. Paths, `runtime.*` and the number of ranks are no part of it."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["teacher", "experts", "images", "labels", "student"]
    settings: dict[str, Any]
    """Every recipe key that shaped it."""
    inputs: dict[str, str]
    """The identity of each input."""
    extent: dict[str, int] = {}
    """The settings that may grow without changing what is already there."""
    lineage: str = ""
    """Its name at every extent: a digest of the kind, settings and inputs when it is first made, and then only data."""

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, dict) and "lineage" not in given:
            return given | {"lineage": digest_of_json([given.get(key) for key in ("kind", "settings", "inputs")])}
        return given

    @property
    def identity(self) -> str:
        return digest_of_json([self.lineage, self.extent])

    def differences(self, wanted: "Spec") -> list[str]:
        """How `wanted` differs, other than by a larger extent."""
        if self.kind != wanted.kind:
            return [f"it holds a stage's {self.kind}, not its {wanted.kind}"]
        pairs = {
            key: (self.settings.get(key, _ABSENT.get(key)), wanted.settings.get(key, _ABSENT.get(key)))
            for key in self.settings | wanted.settings
        }
        pairs |= {
            key: (had, wanted.extent[key]) for key, had in self.extent.items() if had > wanted.extent.get(key, had)
        }
        found = [
            f"{k} was {json.dumps(had)}, and is now {json.dumps(now)}" for k, (had, now) in pairs.items() if had != now
        ]
        for name in self.inputs | wanted.inputs:
            before, now = self.inputs.get(name), wanted.inputs.get(name)
            is_unrecorded = name.startswith(_INPUTS_SINCE_FORMAT_2) and None in (before, now)
            if before != now and not is_unrecorded:
                found.append(f"its input changed: the {name}")
        return found


def _from_format_1(spec: Spec) -> Spec:
    """Format 1 stores no lineage, and leaves some keys out."""
    stated = {key: value for key, value in spec.settings.items() if FORMAT_1_DEFAULTS.get(key) != value}
    lineage = digest_of_json([spec.kind, stated, spec.inputs])
    stage = next(name for name, kind in STAGES.items() if kind == spec.kind)
    settings, inputs = upgraded(spec.settings), spec.inputs
    if f"{stage}.batch_size" in settings or "train.model" in settings:  # Imported labels list no such keys.
        settings |= {k: v for k, v in UNLISTED.items() if k.startswith(f"{stage}.") and k not in settings}
    if [settings.get(f"recover.{key}") for key in ("r_bn", "loss", "optimise")] == ["auto", "inversion", True]:
        inputs = inputs | {"formula of recover.r_bn": "2 × standardised distance"}
    return Spec(kind=spec.kind, settings=settings, inputs=inputs, extent=spec.extent, lineage=lineage)


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    spec: Spec
    runtime: dict[str, Any] = {}
    """The hardware, and the precision and compiling that were chosen on it."""
    details: dict[str, Any] = {}
    files: dict[FileName, FileEntry] = {}
    planned: list[FileName] = []
    """Only while a stage is under way: the files that it may write."""

    def write(self, path: Path) -> None:
        body = {"format": FORMAT, "version": VERSION, **self.model_dump(mode="json", exclude_defaults=True)}
        members = [
            f" {json.dumps(key)}: {_lines(value)}" for key, value in {**body, "digest": digest_of_json(body)}.items()
        ]
        write_whole(path, ("{\n" + ",\n".join(members) + "\n}\n").encode())

    def details_as(self, shape: type[Details], folder: Path) -> Details:
        try:
            return shape.model_validate(self.details)
        except ValidationError as error:
            raise RedistillError(f"{folder / MANIFEST} is damaged: {_first_problem(error)}") from None

    def read_file(self, folder: Path, name: str) -> bytes:
        """A listed file's bytes, checked against its digest."""
        path = folder / name
        data = path.read_bytes() if name in self.files and path.is_file() else None
        if data is None or FileEntry.of(data) != self.files[name]:
            raise RedistillError(f"{path} is missing or damaged. Copy it again, or redo its stage with --overwrite.")
        return data

    def problems(self, folder: Path, deep: bool) -> dict[str, str]:
        found = {name: entry.problem(folder / name, deep) for name, entry in self.files.items()}
        return {name: problem for name, problem in found.items() if problem}

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.files.values())


def _lines(value: Any) -> str:
    """One line a member: readable, yet short for 50,000 files."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(member)}" for key, member in value.items()) + "\n }"


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"


def read_manifest(path: Path) -> Manifest | None:
    """None if there is no such file, or if it is some other program's."""
    if not path.is_file():
        return None
    damaged = f"{path} is damaged. Copy it again, or move its folder away and redo the stage"
    try:
        body = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RedistillError(f"{damaged}: {error!s:.100}") from None
    if not isinstance(body, dict) or (body.get("format") != FORMAT and not {"spec", "digest"} <= set(body)):
        return None
    if isinstance(version := body.get("version"), int) and version > VERSION:
        raise RedistillError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade redistill."
        )
    if body.pop("digest", None) != digest_of_json(body):
        raise RedistillError(f"{damaged}: its digest does not match.")
    try:
        manifest = Manifest.model_validate(body)
    except ValidationError as error:
        raise RedistillError(f"{damaged}: {_first_problem(error)}") from None
    return manifest.model_copy(update={"spec": _from_format_1(manifest.spec)}) if version == 1 else manifest


def manifest_of(recipe: Recipe, stage: str) -> Manifest | None:
    """None unless the stage has finished in the recipe's folder for it."""
    manifest = read_manifest(recipe.folder(stage) / MANIFEST)
    return manifest if manifest and manifest.spec.kind == STAGES[stage] else None


def require_manifest(folder: Path, kind: str, command: str) -> Manifest:
    """The manifest of a finished stage, which `command` makes."""
    manifest = read_manifest(folder / MANIFEST)
    if manifest is None or manifest.spec.kind != kind:
        raise RedistillError(f"{folder} holds no finished {kind}. Run `redistill {command}` first, or `redistill run`.")
    return manifest
