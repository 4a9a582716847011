"""OpenMP's idle threads. Nothing here imports torch, since OpenMP reads its settings once, when torch is imported."""

import os

_SPINS = 10_000  # Fewer put threads to sleep between a small network's operators, which slows an idle machine.


def limit_spinning() -> None:
    """Let a waiting thread sleep within a millisecond, unless the user has chosen otherwise.

    By default it spins 300,000 times. On a shared machine, that keeps the thread it waits for off the core.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
