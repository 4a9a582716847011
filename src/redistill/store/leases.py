"""Locks for a file system that has no `flock`, such as Lustre mounted without it.

Each contender writes a marker of its own, and holds the lock if it then sees no other live one. The holder keeps
touching its marker, so that of a killed run expires: at once on the same machine, and within a minute on any other.
"""

import errno
import os
import random
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from redistill.errors import RedistillError

_TOUCH_SECONDS = 5
_EXPIRY_SECONDS = 60


def has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".lock") as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


@contextmanager
def leased(folder: Path, name: str, wait_seconds: float) -> Iterator[None]:
    mine = folder / f"{name}@{socket.gethostname()}@{os.getpid()}@{uuid.uuid4().hex[:8]}"
    deadline = time.monotonic() + wait_seconds
    while not _take(mine, name):
        if time.monotonic() >= deadline:
            raise RedistillError(
                f"another run is using {folder}. Wait for it, or choose another folder. "
                f"If it was killed on another machine, its lock ends within {_EXPIRY_SECONDS} seconds."
            )
        time.sleep(random.SystemRandom().uniform(0.02, 0.2))  # Two that withdrew together must not return together.
    released = threading.Event()
    toucher = threading.Thread(target=_keep_fresh, args=(mine, released), daemon=True)
    toucher.start()
    try:
        yield
    finally:
        released.set()
        toucher.join()
        mine.unlink(missing_ok=True)


def _take(mine: Path, name: str) -> bool:
    mine.touch()
    now = mine.stat().st_mtime  # By the file system's clock, which the other markers follow too.
    for marker in mine.parent.glob(f"{name}@*@*@*"):
        if marker == mine:
            continue
        if _is_live(marker, now):
            mine.unlink()
            return False
        marker.unlink(missing_ok=True)
    return True


def _is_live(marker: Path, now: float) -> bool:
    host, process = marker.name.split("@")[-3:-1]
    if host == socket.gethostname() and process.isdecimal() and not psutil.pid_exists(int(process)):
        return False
    try:
        return now - marker.stat().st_mtime < _EXPIRY_SECONDS
    except FileNotFoundError:
        return False


def _keep_fresh(marker: Path, released: threading.Event) -> None:
    while not released.wait(_TOUCH_SECONDS):
        with suppress(OSError):
            os.utime(marker)
