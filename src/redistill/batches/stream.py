"""Batches for a run of keys, fetched ahead by a stock DataLoader's workers."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey, KeyedBatches, WorkerFn, as_is
from redistill.runtime.context import Runtime
from redistill.runtime.signals import shield_worker

_TIMED_BATCHES = 3  # The first also reads a shard, or shuffles an epoch.
_HANDOVER_SECONDS = 0.001  # Taking a batch from a worker costs the main process about as much.
_VIEWS_A_SECOND = 35_000  # Roughly what an H100 takes through ResNet-18.


class _CarryingErrors(KeyedBatches):
    """A DataLoader would wrap an error's message in the worker's traceback, which users need not see."""

    def __getitem__(self, key: BatchKey) -> Any:
        try:
            return super().__getitem__(key)
        except RedistillError as error:
            return error


def keyed_loader(
    views: Views, keys: Iterable[BatchKey], worker_fn: WorkerFn | None = None, **options: Any
) -> DataLoader[Any]:
    # With no generator of its own, a loader draws from the global one, and a resumed run would differ.
    options = {"generator": torch.Generator(), "pin_memory": views.device.type == "cuda", **options}
    dataset: Any = _CarryingErrors(views.fetch, worker_fn)
    return DataLoader(dataset, sampler=keys, batch_size=None, collate_fn=as_is, **options)


def in_order(numbers: Iterable[int], batches_an_epoch: int) -> Iterator[BatchKey]:
    """For batches that are numbered straight through the epochs."""
    return (BatchKey(*divmod(number, batches_an_epoch)) for number in numbers)


def stream(views: Views, keys: Iterable[BatchKey], runtime: Runtime) -> Generator[Batch, None, None]:
    """For a stage. One loader serves all its epochs, so workers start once and fetch across the ends of epochs."""
    keys = iter(keys)
    workers = runtime.workers(all_cached=views.fetch.cache.complete)
    if runtime.device.type == "cuda" and runtime.settings.workers == "auto" and views.fetch.cache.complete:
        seconds = math.inf
        batch_size = 1
        for key in islice(keys, _TIMED_BATCHES):
            start = time.perf_counter()
            parcel = views.fetch(key)
            seconds = min(seconds, time.perf_counter() - start)
            batch_size = max(batch_size, parcel["rows"])
            yield views.finish(parcel)
        enough = 1 + seconds * _VIEWS_A_SECOND / batch_size  # To keep up with a fast GPU.
        workers = 0 if seconds <= _HANDOVER_SECONDS else math.ceil(min(workers, enough))
    if (first := next(keys, None)) is not None:
        loader = keyed_loader(views, chain([first], keys), num_workers=workers, worker_init_fn=shield_worker)
        for parcel in loader:
            if isinstance(parcel, RedistillError):
                raise parcel
            yield views.finish(parcel)
