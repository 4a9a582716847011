"""Files that are whole or absent, their digests, writing them in the background, and locks on folders."""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
import torch
import xxhash

from redistill.errors import RedistillError
from redistill.runtime.console import size_text

_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
_LEASE_SECONDS = 30.0
_leases: dict[str, filelock.SoftFileLease] = {}
"""The leases that this process holds, by their tokens."""

_MOST_WAITING = 2  # Each holds its data in memory until it is written.
_writer: ContextVar[tuple[ThreadPoolExecutor, deque[Future[object]]] | None] = ContextVar("writer", default=None)


def digest(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def digest_of_json(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())


def digest_of_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def write_whole(path: Path, data: bytes) -> None:
    """Write, sync, rename: a reader sees the old file or the new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _require_leases()
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed writer left of its files."""
    for path in folder.rglob(".*.partial"):
        if _TEMPORARY.fullmatch(path.name):
            path.unlink(missing_ok=True)


def pack_tensors(tensors: Mapping[str, torch.Tensor], notes: Any = None) -> bytes:
    """Safetensors bytes. Its metadata has no fixed order, so `notes` go under one key to keep the bytes repeatable."""
    metadata = None if notes is None else {"redistill": json.dumps(notes, sort_keys=True)}
    return safetensors.torch.save(dict(tensors), metadata)


def pack_checked(tensors: Mapping[str, torch.Tensor], notes: dict[str, Any]) -> bytes:
    """For a file that no manifest lists yet, and so carries its own digest."""
    return pack_tensors(tensors, {**notes, "digest": _digest_of_tensors(tensors, notes)})


def load_checked(data: bytes) -> tuple[dict[str, torch.Tensor], dict[str, Any]] | None:
    """None if `data` is not what `pack_checked` gave."""
    with suppress(safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        tensors = safetensors.torch.load(data)
        notes = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["redistill"])
        if notes.pop("digest") == _digest_of_tensors(tensors, notes):
            return tensors, notes
    return None


def _digest_of_tensors(tensors: Mapping[str, torch.Tensor], notes: dict[str, Any]) -> str:
    contents = {
        name: [
            str(tensor.dtype),
            tensor.shape,
            xxhash.xxh3_64_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy().data),
        ]
        for name, tensor in tensors.items()
    }
    return digest_of_json([notes, contents])


def read_notes(path: Path) -> Any:
    """The notes of a safetensors file of ours, or None for any other file."""
    with suppress(safetensors.SafetensorError, OSError, ValueError), safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("redistill", "null"))
    return None


@contextmanager
def locked(folder: Path, name: str = ".lock", wait_seconds: float = 0.5) -> Iterator[None]:
    """A lock that ends with its process, however that dies.

    Without `flock`, as on some Lustre mounts, it is a lease that its holder renews. To tell a run on another machine
    from one that was killed there, a newcomer watches the lease for its whole term.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock: filelock.BaseFileLock
    if _has_flock(folder):
        lock = filelock.FileLock(folder / name)
    else:
        lock = filelock.SoftFileLease(folder / f"{name}-lease", lease_duration=_LEASE_SECONDS)
        wait_seconds += 1.5 * _LEASE_SECONDS
    try:
        lock.acquire(timeout=wait_seconds)
    except filelock.Timeout:
        raise RedistillError(f"another run is using {folder}. Wait for it, or choose another folder.") from None
    with ExitStack() as held:
        held.callback(lock.release)
        if isinstance(lock, filelock.SoftFileLease) and lock.token:
            _leases[lock.token] = lock
            held.callback(_leases.pop, lock.token)
        yield


def _require_leases() -> None:
    """A holder that was suspended may wake and write before its heartbeat sees the loss, so each write looks itself."""
    for token, lease in list(_leases.items()):
        if (owner := lease.owner) is None or owner.token != token:
            raise RedistillError(
                f"this run has lost its lock on {Path(lease.lock_file).parent}, perhaps while it was suspended, and "
                "stops before it writes over another run's work. Once that run has ended, give the same command again."
            )


def _has_flock(folder: Path) -> bool:
    """`FileLock`'s own fallback never expires, so a job that was killed on another machine would block its restart."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder, prefix=".lock") as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def require_space(folder: Path, needed: int, remedy: str) -> None:
    existing = next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise RedistillError(f"{folder} needs {size_text(needed)}, but its disk has {size_text(free)} free. {remedy}")


@contextmanager
def background_writes() -> Iterator[None]:
    """Inside it, `in_background` does not wait. At its end, all is written, or the first failure is raised."""
    waiting: deque[Future[object]] = deque()
    with ThreadPoolExecutor(1) as thread:
        token = _writer.set((thread, waiting))
        try:
            yield
        finally:
            _writer.reset(token)
            for write in waiting:
                write.result()


def in_background(write: Callable[[], object]) -> None:
    """Writes happen in the order in which they were asked for."""
    if (writer := _writer.get()) is None:
        write()
        return
    thread, waiting = writer
    while waiting and (len(waiting) >= _MOST_WAITING or waiting[0].done()):
        waiting.popleft().result()
    waiting.append(thread.submit(write))
