"""The cache folder, which holds indexes and whatever had to be unpacked. Any of it may be deleted between runs."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.runtime.console import size_text
from redistill.store.files import digest_of_json, locked

_WAIT_SECONDS = 24 * 3600  # Every rank comes here, and one of them does the work.


def cache_folder() -> Path:
    if chosen := os.environ.get("REDISTILL_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "redistill"


def entry_for(kind: str, files: Sequence[Path], settings: Any = None) -> Path:
    """The cache's folder for what is made from `files` as they are now. It exists only when it is whole."""
    places = [os.path.realpath(file) for file in files]
    states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, places)]
    return cache_folder() / kind / f"{digest_of_json([places, settings])}-{digest_of_json(states)}"


@contextmanager
def holding(entry: Path) -> Iterator[None]:
    """Keeps other processes from making `entry`, or an entry for another state of the same files."""
    locks = cache_folder() / "locks"
    try:
        locks.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RedistillError(
            f"cannot write to the cache, {cache_folder()}: {error.strerror}. Set REDISTILL_CACHE to another folder."
        ) from None
    with locked(locks, _family(entry), _WAIT_SECONDS):
        yield


@contextmanager
def making(entry: Path) -> Iterator[Path]:
    """An empty folder that becomes `entry` if all goes well, and is deleted if not. Call it while `holding`."""
    for stale in entry.parent.glob(f"{_family(entry)}-*"):
        shutil.rmtree(stale)
    unfinished = entry.with_name(f"{entry.name}.partial")
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        unfinished.rename(entry)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _family(entry: Path) -> str:
    return entry.name.partition("-")[0]


def check_unpacked_size(where: object, size: int, max_gb: float) -> None:
    if size > max_gb * 1e9:
        raise RedistillError(
            f"{where} unpacks to over {size_text(max_gb * 1e9)}. If you trust it, raise data.max_unpack_gb."
        )
