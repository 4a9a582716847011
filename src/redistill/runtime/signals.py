"""A signal sets a flag, and the loop saves and stops at its next step."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from redistill.errors import Stopped
from redistill.runtime.ranks import Ranks

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
_AGREE_SECONDS = 0.5
_MOST_STEPS_BETWEEN = 100
_LONGEST_SOCKET_FOLDER = 70  # A socket's whole path has at most 103 bytes on macOS, and 107 on Linux.


class Watch:
    """Tells a loop when to save and when to stop."""

    def __init__(self, checkpoint_seconds: float) -> None:
        self.signal = 0
        self._period = checkpoint_seconds
        self._saved_at = self._signalled_at = time.monotonic()
        self.begin_stage()

    def begin_stage(self) -> None:
        """Forget the last stage's pace. Every rank calls this."""
        self._steps = 0
        self._agreed_step = 0
        self._next_agreement = 1
        self._agreed_at = time.monotonic()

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
        """Whether to save now, and the signal to stop for, or 0.

        Ranks that step together pass `ranks`, once a step. They all get the same answer, up to half a second late.
        """
        due = time.monotonic() - self._saved_at >= self._period
        stop = self.signal
        if ranks is not None and ranks.size > 1:
            due, stop = self._agree(ranks, due, stop)
        if due or stop:
            self._saved_at = time.monotonic()
        return bool(due or stop), stop

    def _agree(self, ranks: Ranks, due: bool, stop: int) -> tuple[bool, int]:
        """Agreeing blocks every rank, so they do it only now and then, and settle each time when to do it next."""
        self._steps += 1
        if self._steps < self._next_agreement:
            return False, 0
        now = time.monotonic()
        step_seconds = max(now - self._agreed_at, 1e-9) / (self._steps - self._agreed_step)
        in_time = int(min(_AGREE_SECONDS, self._period) / step_seconds)
        gap = max(1, min(in_time, self._steps // 8, _MOST_STEPS_BETWEEN))  # A few steps say little about the pace.
        any_due, stop, least_gap_negated = ranks.largest(int(due), stop, -gap)
        self._agreed_at = now
        self._agreed_step = self._steps
        self._next_agreement = self._steps - least_gap_negated
        return bool(any_due), stop

    def stop_if_asked(self) -> None:
        if self.signal:
            raise Stopped(self.signal)


def shield_worker(worker_id: int) -> None:
    """Keep a loader's worker alive until the main process has saved.

    Ctrl-C and torchrun signal a whole process group, and systemd and Slurm signal every process of the job.
    """
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER and os.access("/tmp", os.W_OK):
        # A worker hands its batches over by a socket there. With no socket, the loader hangs.
        tempfile.tempdir = "/tmp"
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    for number in _SIGNALS:
        if number != signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo") and (parent := multiprocessing.parent_process()):
        signal.signal(signal.SIGTERM, lambda number, frame: None)  # For threads that began before it is blocked.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=(parent.pid,), daemon=True).start()


def _obey_only(parent: int | None) -> None:
    """The DataLoader itself ends a stuck worker with SIGTERM, so that one sender must still be heard."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
