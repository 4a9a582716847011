"""Writing files on another thread, so that the device does not wait for the disk."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

_MOST_WAITING = 2  # Each holds its data in memory until it is written.
_writer: ContextVar[tuple[ThreadPoolExecutor, deque[Future[object]]] | None] = ContextVar("writer", default=None)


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
