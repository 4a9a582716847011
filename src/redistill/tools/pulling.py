"""`redistill pull`: a pack, from a zip or the Hub, as a run folder that only lacks its student."""

import shlex
import shutil
import zlib
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

from huggingface_hub import HfApi, snapshot_download

from redistill.errors import RedistillError, listed
from redistill.recipe.loading import load_recipe
from redistill.recipe.schema import DEFAULTS
from redistill.recipe.stored import RUN_MARKER, SAVED_NAME
from redistill.runtime.console import say, size_text
from redistill.sources.class_list import CLASS_LIST
from redistill.sources.hub import address_of, hub_errors, repository_name
from redistill.store.files import locked, remove_leftovers, require_space, write_whole
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.tools.older_packs import regained_class_list
from redistill.tools.pack_format import (
    CARD,
    FOLDERS,
    LISTING,
    PLACE_KEYS,
    REPOSITORY_ZIPS,
    Damaged,
    NotAPack,
    PackListing,
)

_LARGEST_LISTING_BYTES = 1_000_000_000


def pull(source: str, out: Path, max_gb: float) -> None:
    path = Path(source).expanduser()
    if path.is_file() or (path / LISTING).is_file():
        unpack(path, source, out, max_gb)
    elif source.lower().endswith(".zip") or source.startswith(("/", ".", "~")) or "/" not in source:
        raise RedistillError(f"there is no pack {source}. Give a .zip, or a Hub repository as OWNER/NAME.")
    else:
        try:
            unpack(_download(source, out, max_gb), source, out, max_gb)
        except Damaged:  # The Hub's cache would give the same damaged copy for ever.
            unpack(_download(source, out, max_gb, again=True), source, out, max_gb)
    say(f"pulled: the files in {out} match their digests. {out / CARD} describes them.")
    say(f"To train the author's student: redistill train --run-dir {shlex.quote(str(out))}")


def _download(source: str, out: Path, max_gb: float, again: bool = False) -> Path:
    """The repository's folder in the Hub's cache. Its listing comes first, so that a refusal costs no download."""
    address, _, revision = address_of(source).partition("@")
    name = repository_name(address)

    with hub_errors(source):
        # Asked for a branch that it cannot reach, `snapshot_download` would give an older copy in silence.
        commit = HfApi().dataset_info(name, revision=unquote(revision) or None).sha
        fetch = partial(snapshot_download, name, repo_type="dataset", revision=commit, force_download=again)
        listing = Path(fetch(allow_patterns=LISTING), LISTING)
        if not listing.is_file():
            raise NotAPack(source)
        _wanted(PackListing.parse(listing.read_bytes(), source), out, max_gb)
        return Path(fetch(allow_patterns=REPOSITORY_ZIPS))


def unpack(path: Path, source: str, out: Path, max_gb: float) -> None:
    """`path` is a zip, or a repository's folder. Nothing is written until every file has been checked."""
    zips = [path] if path.is_file() else [file for pattern in REPOSITORY_ZIPS for file in path.glob(pattern)]
    with ExitStack() as stack:
        try:
            archives = [stack.enter_context(ZipFile(file)) for file in zips]
            archive_of = {name: archive for archive in archives for name in archive.namelist()}
            listing = PackListing.parse(_listing_bytes(path, archive_of), source)
            wanted = _wanted(listing, out, max_gb)
            for name in wanted:
                _check_member(archive_of, name, listing, source)
        except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise Damaged(f"{source} is cut short, damaged, or not a zip: {error}") from None
        if SAVED_NAME in wanted:
            _check_recipe(archive_of[SAVED_NAME], source)

        with locked(out):
            remove_leftovers(out)
            # The listing comes first, so that the folder is known as this pack's, and the recipe last.
            write_whole(out / LISTING, listing.model_dump_json().encode())
            unfinished = out / ".member.partial"
            for name in sorted(wanted, key=lambda name: name == SAVED_NAME):
                if name == SAVED_NAME and listing.version < 3 and (class_list := regained_class_list(out)):
                    write_whole(out / "images" / CLASS_LIST, class_list.pack())
                with archive_of[name].open(name) as member, unfinished.open("wb") as file:
                    shutil.copyfileobj(member, file)
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                unfinished.replace(out / name)
            (out / RUN_MARKER).touch()


def _listing_bytes(path: Path, archive_of: dict[str, ZipFile]) -> bytes:
    if path.is_dir():
        return (path / LISTING).read_bytes()
    if LISTING not in archive_of:
        raise NotAPack(path)
    with archive_of[LISTING].open(LISTING) as member:
        return member.read(_LARGEST_LISTING_BYTES)


def _check_member(archive_of: dict[str, ZipFile], name: str, listing: PackListing, source: str) -> None:
    if name not in archive_of:
        raise Damaged(f"{source} lacks {name}")
    with archive_of[name].open(name) as member:
        if not listing.describes(name, archive_of[name].getinfo(name).file_size, member):
            raise Damaged(f"{name} of {source} does not match its digest")


def _check_recipe(archive: ZipFile, source: str) -> None:
    """Someone else's recipe must not send a command outside the run folder."""
    with TemporaryDirectory() as scratch:
        try:
            values = load_recipe(Path(archive.extract(SAVED_NAME, scratch)), scratch).flat()
        except RedistillError as error:
            raise RedistillError(
                f"the recipe of {source} cannot be used. If it is newer, upgrade redistill. {error}"
            ) from None
    if keys := [key for key in PLACE_KEYS if values[key] not in (DEFAULTS[key], None)]:
        raise RedistillError(
            f"the recipe of {source} sets {listed(keys)}, which no pack does. Ask its author to run `redistill pack`."
        )


def _wanted(listing: PackListing, out: Path, max_gb: float) -> list[str]:
    """The files that `out` lacks. If it holds this pack already, those that are missing or damaged."""
    if (total := sum(size for size, _ in listing.files.values())) > max_gb * 1e9:
        raise RedistillError(
            f"the pack unpacks to {size_text(total)}, which is over {max_gb:g} GB. If you trust it, raise --max-gb."
        )
    # A pull that was killed at its start leaves only a lock and an unfinished listing.
    is_empty = all(path.name == ".lock" or path.match(".*.partial") for path in out.glob("*"))
    if out.is_file() or not (is_empty or _holds(out, listing)):
        raise RedistillError(f"--out {out} is a file, or holds other files. Choose a new or empty folder.")
    # The recipe and the card may have been edited on purpose.
    wanted = [
        name
        for name in listing.files
        if not (listing.matches(out, name) if name.startswith(FOLDERS) else (out / name).exists())
    ]
    require_space(out, sum(listing.files[name][0] for name in wanted), "Choose another --out.")
    return wanted


def _holds(out: Path, listing: PackListing) -> bool:
    """Whether this pack was pulled there, and no stage has been redone since."""
    if not (out / LISTING).is_file() or PackListing.parse((out / LISTING).read_bytes(), out).files != listing.files:
        return False
    for name in (folder + MANIFEST for folder in FOLDERS):
        with suppress(RedistillError):  # A damaged manifest is restored.
            if name in listing.files and read_manifest(out / name) and not listing.matches(out, name):
                return False
    return True
