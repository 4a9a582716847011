"""A signal sets a flag, and the loop saves and stops at its next step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from redistill.errors import Stopped
from redistill.runtime.ranks import Ranks

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Watch:
    """Tells a loop when to save and when to stop."""

    def __init__(self, checkpoint_seconds: float) -> None:
        self.signal = 0
        self._period = checkpoint_seconds
        self._saved_at = self._signalled_at = time.monotonic()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.

    def poll(self, ranks: Ranks | None = None) -> tuple[bool, int]:
        """Whether to save now, and the signal to stop for, or 0. Ranks that step together pass `ranks`, and agree."""
        due, stop = int(time.monotonic() - self._saved_at >= self._period), self.signal
        if ranks is not None:
            due, stop = ranks.largest(due, stop)
        if due or stop:
            self._saved_at = time.monotonic()
        return bool(due or stop), stop

    def stop_if_asked(self) -> None:
        if self.signal:
            raise Stopped(self.signal)


def shield_worker(worker_id: int) -> None:
    """Keep Ctrl-C and torchrun's signals, which go to a whole process group, from killing a loader's worker."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    for number in _SIGNALS:
        if number != signal.SIGTERM:  # The loader itself ends a stuck worker with SIGTERM.
            signal.signal(number, signal.SIG_IGN)
