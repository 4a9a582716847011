"""A pack: a zip of a run's images, labels and recipe, with a card, and `pack.json`, which has each file's SHA-256."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError, model_validator

from redistill.errors import RedistillError
from redistill.recipe.saved import SAVED_NAME
from redistill.sources.members import members
from redistill.store.manifest import FileName

FORMAT = "redistill pack"
VERSION = 1
LISTING = "pack.json"
CARD = "README.md"
PICTURE = "preview.png"
FOLDERS = ("images/", "labels/")

_LARGEST_LISTING_BYTES = 1_000_000_000

Contents = Mapping[str, Path | bytes]
"""By its name in the pack, each file: where it lies, or its bytes."""


class Entry(NamedTuple):
    size: int
    sha256: str

    @classmethod
    def of(cls, chunks: Iterable[bytes]) -> "Entry":
        state = hashlib.sha256()
        size = 0
        for chunk in chunks:
            state.update(chunk)
            size += len(chunk)
        return cls(size, state.hexdigest())

    def matches(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.size and Entry.of(chunks_of(path)) == self


class PackListing(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    files: dict[FileName, Entry]
    parts: dict[FileName, Entry] = {}
    """On the Hub, the zips among which the files are shared out."""

    @model_validator(mode="after")
    def _only_a_packs_files(self) -> Self:
        for name in self.files:
            if name not in (CARD, PICTURE, SAVED_NAME) and not name.startswith(FOLDERS):
                raise ValueError(f"{name} has no place in a pack")
        if SAVED_NAME not in self.files:
            raise ValueError(f"{SAVED_NAME} is missing")
        return self

    def to_bytes(self) -> bytes:
        return (self.model_dump_json() + "\n").encode()

    @classmethod
    def parse(cls, data: bytes, where: object) -> Self:
        try:
            body = json.loads(data)
            if not isinstance(body, dict) or body.get("format") != FORMAT:
                raise not_a_pack(where)
            if isinstance(version := body.get("version"), int) and version > VERSION:
                raise RedistillError(
                    f"{where} has format version {version}, and this release reads up to {VERSION}. Upgrade redistill."
                )
            return cls.model_validate(body)
        except (ValueError, RecursionError) as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            raise RedistillError(f"the {LISTING} of {where} is damaged: {reason:.200}. Fetch it again.") from None


def not_a_pack(where: object) -> RedistillError:
    return RedistillError(
        f"{where} is not a pack: it has no {LISTING} of ours. `redistill import` reads other people's distilled sets."
    )


def listing_in(archive: Path) -> PackListing:
    found = None
    for member in members(archive):
        if member.name == LISTING and member.link is None and member.size <= _LARGEST_LISTING_BYTES:
            found = b"".join(member.chunks())
    if found is None:
        raise not_a_pack(archive)
    return PackListing.parse(found, archive)


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def chunks_of(content: Path | bytes) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as file:
        while chunk := file.read(1 << 22):
            yield chunk


def listing_of(contents: Contents) -> PackListing:
    return PackListing(files={name: Entry.of(chunks_of(content)) for name, content in contents.items()})


def write_zip(path: Path, contents: Contents) -> None:
    """Uncompressed, as images and labels hardly shrink, and without dates, so that the same run gives the same zip."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            info.file_size = size_of(content)  # From this, zipfile knows if it needs 64-bit sizes.
            with archive.open(info, "w") as member:
                for chunk in chunks_of(content):
                    member.write(chunk)
