"""`redistill push`: a pack as a data set repository on the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from redistill.errors import RedistillError, listed
from redistill.recipe.saved import SAVED_NAME
from redistill.runtime.console import notice, say
from redistill.sources.cache import cache_folder
from redistill.sources.hub import hub_errors, repository_name
from redistill.store.files import require_space
from redistill.tools.distilled_set import read_set
from redistill.tools.pack_format import (
    CARD,
    LISTING,
    PICTURE,
    Contents,
    Entry,
    chunks_of,
    listing_of,
    size_of,
    write_zip,
)
from redistill.tools.packing import contents_of, tell_of_real_images

_PART_BYTES = 200_000_000  # What a transfer that is stopped can lose.
_PARTS = "parts/"
_SHOWN = (CARD, PICTURE, SAVED_NAME)
"""These are also outside the parts, for the repository's page."""


def push(
    run_dir: Path, repository: str, public: bool, overwrite: bool, confirm: Callable[[str], bool] | None = None
) -> None:
    """`confirm` is asked before images that show real ones are made public."""
    name = repository_name(repository)
    found = read_set(run_dir)
    tell_of_real_images(found)
    if public and found.real_content() and confirm is not None and not confirm("Make them public?"):
        raise RedistillError("nothing was pushed. Leave out --public for a private repository.")
    contents = contents_of(found, name.partition("/")[2], name)
    require_space(cache_folder(), sum(map(size_of, contents.values())), "Set REDISTILL_CACHE to another folder.")

    api = HfApi()
    with hub_errors(name):
        url = api.create_repo(name, repo_type="dataset", private=not public, exist_ok=True)
        info = api.dataset_info(name)
    there = [file.rfilename for file in info.siblings or []]
    _check_repository(name, there, bool(info.private), public, overwrite)

    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="push-", dir=cache_folder()) as scratch:
        files = _repository_files(contents, Path(scratch))
        stale = [file for file in there if LISTING in there and file.startswith(_PARTS) and file not in files]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(file, content) for file, content in files.items()),
            *map(CommitOperationDelete, stale),
        ]
        with hub_errors(name):  # One commit, so that nobody sees half a pack.
            api.create_commit(name, operations, commit_message="Add a distilled set", repo_type="dataset")
    say(f"pushed: {url} ({'private' if info.private else 'public'})\nTo fetch it: redistill pull {name} --out DIR")


def _check_repository(name: str, files: list[str], is_private: bool, public: bool, overwrite: bool) -> None:
    if not is_private and not public:
        raise RedistillError(f"{name} exists, and is public. Pass --public to push there, or choose another name.")
    theirs = [file for file in files if file in _SHOWN or file.startswith(_PARTS)]
    if theirs and LISTING not in files and not overwrite:
        raise RedistillError(
            f"{name} holds {listed(theirs)}, which a pack would replace. Choose another name, or pass --overwrite."
        )
    if is_private and public:
        notice(f"{name} exists, and stays private, since making it public shows its history too. Do that on its page.")


def _repository_files(contents: Contents, scratch: Path) -> Contents:
    """The Hub is slow with many small files, and cannot go on with a large one, so they are shared out among zips."""
    listing = listing_of(contents)
    files = {name: contents[name] for name in _SHOWN}
    for number, part in enumerate(_parts(contents)):
        path = scratch / f"part-{number:05d}.zip"
        write_zip(path, part)
        files[_PARTS + path.name] = path
        listing.parts[_PARTS + path.name] = Entry.of(chunks_of(path))
    return {**files, LISTING: listing.to_bytes()}


def _parts(contents: Contents) -> Iterator[Contents]:
    part: dict[str, Path | bytes] = {}
    size = 0
    for name, content in contents.items():
        if part and size + size_of(content) > _PART_BYTES:
            yield part
            part = {}
            size = 0
        part[name] = content
        size += size_of(content)
    yield part
