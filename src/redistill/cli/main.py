"""Entry points, and how a failure reaches the user."""

import io
import os
import signal
import sys
import time
from collections.abc import Sequence

from redistill.cli.arguments import parse
from redistill.cli.settings import load_plugins
from redistill.errors import RedistillError, Stopped
from redistill.runtime import limit_spinning
from redistill.runtime.console import is_speaker
from redistill.runtime.failures import explained

_RANK_0_HEAD_START_SECONDS = 5


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for what the user can mend, or 128 + the number of the signal that stopped it."""
    limit_spinning()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse(arguments)
        with explained():
            load_plugins(options.plugin)  # First, as they may register what the recipe names.
            options.handler(options)
    except (Stopped, KeyboardInterrupt) as stop:
        number = stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT
        if is_speaker():
            print(f"stopped by {signal.Signals(number).name}. The same command goes on from here.", file=sys.stderr)
        return 128 + number
    except BrokenPipeError:  # `redistill recipes | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not _is_the_cause():
            return 1
        if not isinstance(error, RedistillError):
            raise
        print(f"error: {error}", file=sys.stderr, flush=True)
        return 2
    if ranks := sys.modules.get("redistill.runtime.ranks"):
        ranks.leave()
    return 0


def _is_the_cause() -> bool:
    """Under torchrun every rank may fail, alike or in turn, and only the first should speak."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return True
    joined = getattr(sys.modules.get("redistill.runtime.ranks"), "joined", None)  # Importing it would import torch.
    if joined is not None and joined.fails_first():
        return True
    if joined is not None or os.environ.get("RANK") != "0":
        time.sleep(_RANK_0_HEAD_START_SECONDS)  # torchrun ends this rank as soon as the one that speaks has exited.
    return joined is None


def launch(stage: str) -> None:
    """For `recover/recover.py`, `relabel/relabel.py` and `train/train_FKD.py`."""
    raise SystemExit(main([stage, *sys.argv[1:]]))
