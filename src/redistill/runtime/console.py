"""What the user reads while a run goes on. Only rank 0 prints."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_LINE_SECONDS = 15.0
_told: ContextVar[set[str] | None] = ContextVar("told", default=None)


def is_speaker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_speaker():
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


def warn(text: str) -> None:
    """For something that may make the result wrong."""
    _remark(f"warning: {text}")


def notice(text: str) -> None:
    """For something that is not as the user may expect."""
    _remark(f"notice: {text}")


def _remark(line: str) -> None:
    if first_time(line) and is_speaker():
        tqdm.write(line, file=sys.stderr)


@contextmanager
def no_repeats() -> Iterator[None]:
    """Within one command, each warning and notice is given once."""
    told = _told.get()
    token = _told.set(set() if told is None else told)
    try:
        yield
    finally:
        _told.reset(token)


def first_time(topic: str) -> bool:
    told = _told.get()
    if told is None:
        return True
    is_new = topic not in told
    told.add(topic)
    return is_new


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


class Progress:
    """A bar with rate and time left on a terminal; a plain line now and then in a log file or notebook."""

    def __init__(self, name: str, total: int, done: int = 0, unit: str = "step") -> None:
        self._name, self._total, self._done, self._unit = name, total, done, unit
        self._start = self._last_line = time.monotonic()
        self._after_first: tuple[int, float] | None = None
        self._note = ""
        has_bar = is_speaker() and sys.stderr.isatty()
        self._bar = tqdm(desc=name, total=total, initial=done, unit=unit, dynamic_ncols=True, disable=not has_bar)

    def advance(self, count: int = 1) -> None:
        self._bar.update(count)
        self._done += count
        now = time.monotonic()
        first, since = self._after_first = self._after_first or (self._done, now)
        if self._bar.disable and (self._done >= self._total or now - self._last_line >= _LINE_SECONDS):
            self._last_line = now
            line = f"{self._name}: {self._done}/{self._total}, {tqdm.format_interval(now - self._start)} gone"
            if self._done > first:  # The rate leaves out the first step, which may have compiled for minutes.
                rate = (self._done - first) / max(now - since, 1e-9)
                line += f", {tqdm.format_interval((self._total - self._done) / rate)} left, {rate:.3g} {self._unit}/s"
            say(f"{line}, {self._note}" if self._note else line)

    def note(self, text: str) -> None:
        self._note = text
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()
