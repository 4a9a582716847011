"""`redistill pull`: a pack, from a zip or the Hub, as a run folder that only lacks its student."""

import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from redistill.errors import RedistillError, listed
from redistill.recipe.loading import load_recipe
from redistill.recipe.saved import RUN_MARKER, SAVED_NAME
from redistill.recipe.schema import DEFAULTS
from redistill.runtime.console import say, size_text
from redistill.sources import hub
from redistill.sources.members import is_archive, members
from redistill.store.files import locked, require_space, write_whole
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.tools.pack_format import CARD, FOLDERS, LISTING, Entry, PackListing, listing_in, not_a_pack
from redistill.tools.portable import PLACE_KEYS

_STAGING = ".pull.partial"
"""Files wait here until all have been verified. A pull that was killed goes on from them."""


class _Pack(NamedTuple):
    where: str
    listing: PackListing
    archives: Callable[[], list[Path]]
    """Fetches them, if need be."""


def pull(source: str, out: Path, max_gb: float) -> None:
    pack = _find(source)
    files = pack.listing.files
    size = sum(entry.size for entry in files.values())
    if size > max_gb * 1e9:
        raise RedistillError(
            f"{source} unpacks to {size_text(size)}, which is over {max_gb:g} GB. If you trust it, raise --max-gb."
        )
    wanted = _wanted(pack.listing, out)
    if wanted:
        require_space(out, sum(entry.size for entry in wanted.values()), "Choose another --out.")
        _unpack(pack, pack.archives(), wanted, out)
    say(f"pulled: {len(files):,} files in {out} match their digests. {out / CARD} describes them.")
    say(f"To train the author's student: redistill train --run-dir {shlex.quote(str(out))}")


def _find(source: str) -> _Pack:
    path = Path(source).expanduser()
    if path.is_file():
        return _Pack(source, listing_in(path), lambda: [path])
    if (path / LISTING).is_file():  # A clone of its repository.
        listing = PackListing.parse((path / LISTING).read_bytes(), source)
        return _Pack(source, listing, lambda: [path / name for name in listing.parts])
    if is_archive(source) or source.startswith(("/", ".", "~")) or "/" not in source:
        raise RedistillError(f"there is no pack {source}. Give a .zip, or a Hub repository as OWNER/NAME.")
    repository, _ = hub.find_dataset(hub.address_of(source))
    if LISTING not in repository.files:
        raise not_a_pack(source)
    try:
        listing = PackListing.parse(repository.fetch([LISTING])[0].read_bytes(), source)
    except hub.Unreachable:
        raise
    except RedistillError:  # The Hub's cache would give the same damaged copy for ever.
        listing = PackListing.parse(repository.fetch([LISTING], again=True)[0].read_bytes(), source)
    return _Pack(source, listing, lambda: _fetch_parts(repository, listing))


def _fetch_parts(repository: hub.Repository, listing: PackListing) -> list[Path]:
    if missing := sorted(set(listing.parts) - set(repository.files)):
        raise RedistillError(f"{repository.name} lacks {listed(missing)}. Ask its author to push it again.")
    paths = repository.fetch(list(listing.parts))
    for path, (name, entry) in zip(paths, listing.parts.items(), strict=True):
        if not entry.matches(path) and not entry.matches(repository.fetch([name], again=True)[0]):
            raise _damaged(repository.name, name)
    return paths


def _damaged(where: str, name: str) -> RedistillError:
    return RedistillError(f"{name} of {where} does not match its digest. Fetch it again, or ask its author for a copy.")


def _wanted(listing: PackListing, out: Path) -> dict[str, Entry]:
    """The files that `out` lacks. If it holds this pack already, those that are missing or damaged."""
    if out.exists() and not out.is_dir():
        raise RedistillError(f"--out {out} is a file. Choose a new folder.")
    if not out.exists() or all(path.name in (_STAGING, ".lock") for path in out.iterdir()):
        return listing.files
    if not _holds(out, listing):
        raise RedistillError(f"--out {out} holds other files. Choose a new or empty folder.")
    # The recipe and the card may have been edited on purpose.
    return {
        name: entry
        for name, entry in listing.files.items()
        if not (entry.matches(out / name) if name.startswith(FOLDERS) else (out / name).exists())
    }


def _holds(out: Path, listing: PackListing) -> bool:
    """Whether this pack was pulled there, and no stage has been redone since."""
    if not (out / LISTING).is_file() or PackListing.parse((out / LISTING).read_bytes(), out).files != listing.files:
        return False
    for name in (folder + MANIFEST for folder in FOLDERS):
        with suppress(RedistillError):  # A damaged manifest is restored.
            if name in listing.files and read_manifest(out / name) and not listing.files[name].matches(out / name):
                return False
    return True


def _unpack(pack: _Pack, archives: list[Path], wanted: dict[str, Entry], out: Path) -> None:
    is_new = not out.exists()
    staging = out / _STAGING
    with locked(out):
        try:
            _stage(pack, archives, wanted, staging)
            if SAVED_NAME in wanted:
                _check_recipe(staging, pack.where)
        except RedistillError:
            shutil.rmtree(out if is_new else staging, ignore_errors=True)
            raise
        # The listing comes first, so that the folder is known as this pack's, and the recipe last.
        write_whole(out / LISTING, pack.listing.to_bytes())
        for name in sorted(wanted, key=lambda name: name == SAVED_NAME):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(out / name)
        (out / RUN_MARKER).touch()
        shutil.rmtree(staging)


def _stage(pack: _Pack, archives: list[Path], wanted: dict[str, Entry], staging: Path) -> None:
    left = {name: entry for name, entry in wanted.items() if not entry.matches(staging / name)}
    for member in (member for archive in archives for member in members(archive)):
        if (entry := left.pop(member.name, None)) is None:
            continue
        if member.link is not None or member.size != entry.size:
            raise _damaged(pack.where, member.name)
        (staging / member.name).parent.mkdir(parents=True, exist_ok=True)
        with (staging / member.name).open("wb") as file:
            if Entry.of(_written(member.chunks(), file)) != entry:
                raise _damaged(pack.where, member.name)
    if left:
        raise RedistillError(f"{pack.where} lacks {listed(list(left))}. Fetch it again, or ask its author for a copy.")


def _written(chunks: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        file.write(chunk)
        yield chunk


def _check_recipe(staging: Path, where: str) -> None:
    """Someone else's recipe must not send a command outside the run folder."""
    try:
        values = load_recipe(staging / SAVED_NAME, staging).flat()
    except RedistillError as error:
        raise RedistillError(
            f"the recipe of {where} cannot be used. If it is newer, upgrade redistill. {error}"
        ) from None
    if keys := [key for key in PLACE_KEYS if values[key] != DEFAULTS[key]]:
        raise RedistillError(
            f"the recipe of {where} sets {listed(keys)}, which no pack does. Ask its author to run `redistill pack`."
        )
