"""Batches for a run of keys, fetched ahead by a stock DataLoader's workers."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from redistill.batches.views import Batch, Views
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey, KeyedBatches, as_is
from redistill.runtime.context import Runtime
from redistill.runtime.signals import shield_worker

_BYTES_A_BURST = 1 << 23
_TIMED_BATCHES = 3  # The first also reads a shard, or shuffles an epoch.
_HANDOVER_SECONDS = 0.001  # Taking a batch from a worker costs the main process about as much.
_VIEWS_A_SECOND = 35_000  # Roughly what an H100 takes through ResNet-18.


@dataclass
class _CarryingErrors:
    """A DataLoader would wrap an error's message in the worker's traceback, which users need not see."""

    fetch: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.fetch(key)
        except RedistillError as error:
            return error


def keyed_loader(fetch: Callable[[Any], Any], keys: Iterable[Any], *, device: torch.device, **options: Any) -> Any:
    """A DataLoader of `fetch(key)` for each key. Read it through `raising`."""
    # With no generator of its own, a loader draws from the global one, and a resumed run would differ.
    options = {"generator": torch.Generator(), "pin_memory": device.type == "cuda", **options}
    dataset: Any = _CarryingErrors(fetch)
    return DataLoader(dataset, sampler=keys, batch_size=None, collate_fn=as_is, **options)


def raising(loader: Iterable[Any]) -> Iterator[Any]:
    """The loader's items, up to any error that a worker met."""
    for item in loader:
        if isinstance(item, RedistillError):
            raise item
        yield item


def in_order(numbers: Iterable[int], batches_an_epoch: int) -> Iterator[BatchKey]:
    """The keys of batches that are numbered straight through the epochs."""
    return (BatchKey(*divmod(number, batches_an_epoch)) for number in numbers)


def stream(views: Views, keys: Iterable[BatchKey], runtime: Runtime) -> Generator[Batch, None, None]:
    """The batches of `keys`. One loader serves all epochs, so workers start once and fetch across their ends."""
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
        options: dict[str, Any] = {"device": runtime.device, "num_workers": workers, "worker_init_fn": shield_worker}
        loader = keyed_loader(KeyedBatches(views.fetch).__getitem__, chain([first], keys), **options)
        batches = map(views.finish, raising(loader))
        yield from _in_bursts(batches) if runtime.device.type == "cpu" and not workers else batches


def _in_bursts(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Small batches are made several in a row, since each pass of a network evicts their code from the CPU's caches."""
    for first in batches:
        yield from [first, *islice(batches, _BYTES_A_BURST // first.images.nbytes)]
