"""The cache folder, which holds indexes and whatever had to be unpacked. Any of it may be deleted between runs."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from redistill.errors import RedistillError
from redistill.store.files import digest_of_json, load_checked, locked, pack_checked, write_whole

_VERSION = 4  # Raise it when the same files would give another entry.
_WAIT_SECONDS = 24 * 3600  # Every rank comes here, and one of them does the work.

Facts = tuple[dict[str, torch.Tensor], dict[str, Any]]
"""Tensors, and notes that JSON can hold."""


def cache_folder() -> Path:
    if chosen := os.environ.get("REDISTILL_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "redistill"


def _entry(kind: str, files: Sequence[Path], settings: Any) -> Path:
    return cache_folder() / kind / digest_of_json([[os.path.realpath(file) for file in files], settings, _VERSION])


def state_of(files: Sequence[Path]) -> str:
    """Changes whenever one of the files does."""
    return digest_of_json([(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, files)])


def made_once(kind: str, files: Sequence[Path], settings: Any, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills from `files`. It is made again if they change, or if some of it is gone."""
    folder = _entry(kind, files, settings)
    stamp = folder.with_suffix(".done")
    state = state_of(files)

    def contents() -> bytes:
        count = sum(len(names) for _, _, names in os.walk(folder))
        return f"{state} {count} {sum(path.stat().st_size for path in folder.glob('*') if path.is_file())}".encode()

    def is_whole() -> bool:
        return stamp.is_file() and stamp.read_bytes() == contents()

    if is_whole():
        return folder
    try:
        with locked(cache_folder() / "locks", folder.name, _WAIT_SECONDS):
            if not is_whole():
                stamp.unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                try:
                    make(folder)
                except BaseException:
                    shutil.rmtree(folder)
                    raise
                write_whole(stamp, contents())
    except OSError as error:
        if error.filename in map(str, files):
            raise
        raise RedistillError(
            f"cannot write to the cache, {cache_folder()}: {error.strerror}. Set REDISTILL_CACHE to another folder."
        ) from None
    return folder


def remembered(kind: str, place: Path, settings: Any, state: str, find: Callable[[], Facts]) -> Facts:
    """What `find` gave when `place` was last in this `state`. With no cache to write to, it is found each time."""
    path = _entry(kind, [place], settings)
    with suppress(OSError):
        if (facts := load_checked(path.read_bytes())) and facts[1]["state"] == state:
            return facts
    tensors, notes = find()
    with suppress(OSError):
        write_whole(path, pack_checked(tensors, {**notes, "state": state}))
    return tensors, notes
