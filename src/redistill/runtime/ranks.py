"""The processes of a torchrun job. A lone process is a job of one rank, and none of this costs it anything."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from redistill.errors import Stopped

T = TypeVar("T")

# A rank with less recover or relabel work waits for the others, perhaps for hours.
_PATIENCE = timedelta(days=7)
_STEP_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    control: Any = None
    """A gloo group for flags and small objects, so that agreeing on them never waits for a GPU."""
    store: Any = None
    tensors: Any = None
    """The group for gradients and statistics. None for all ranks."""

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def part(self) -> tuple[int, int]:
        return self.rank, self.size

    def share(self, work: Sequence[T]) -> Sequence[T]:
        return work[self.rank :: self.size]

    def first_few(self, count: int) -> "Ranks | None":
        """The first `count` ranks as a job of their own, or None on the others. Every rank calls this."""
        if count >= self.size:
            return self
        if count == 1:
            return Ranks() if self.first else None
        members = list(range(count))
        control = dist.new_group(members, backend="gloo", timeout=_PATIENCE)
        tensors = dist.new_group(members, timeout=_STEP_PATIENCE)
        return Ranks(self.rank, count, control, self.store, tensors) if self.rank < count else None

    def gather(self, mine: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [mine]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, mine, group=self.control)
        return values

    def from_first(self, action: Callable[[], T]) -> T:
        """Rank 0 alone does `action`; every rank waits for it and gets the result."""
        return self.gather(action() if self.first else None)[0]  # type: ignore[return-value]

    def largest(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.control)
        return values.tolist()

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, on the CPU."""
        values = values.detach().to("cpu", torch.float64, copy=True)
        if self.size > 1:
            dist.all_reduce(values, group=self.control)
        return values

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For work that the ranks do each at its own pace. They meet at its end, and if one was stopped, all are."""
        signal = 0
        try:
            yield
        except Stopped as stopped:
            signal = stopped.signal_number
        if signal := self.largest(signal)[0]:
            raise Stopped(signal)

    def fails_first(self) -> bool:
        """Whether this rank's error is the cause. The others only see their peer vanish."""
        with suppress(RuntimeError):
            return self.size == 1 or self.store.add("failures", 1) == 1
        return True


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


joined: Ranks | None = None
"""The job that this process is a rank of, between `join` and `leave`."""


def join(device: torch.device) -> Ranks:
    global joined
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Ranks()
    if joined is None:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
        # torchrun's store outlives a restart of its workers, and with it their old keys.
        store = dist.PrefixStore(f"redistill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_STEP_PATIENCE)
        joined = Ranks(rank, size, dist.new_group(backend="gloo", timeout=_PATIENCE), store)
    return joined


def leave() -> None:
    global joined
    if joined is not None:
        joined = None
        dist.destroy_process_group()
        # A group's threads last while anything holds it, and one that frees a tensor as Python exits aborts the rank.
        gc.collect()
