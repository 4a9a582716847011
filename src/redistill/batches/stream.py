"""Batches for a run of keys, fetched ahead by a stock DataLoader's workers."""

from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from redistill.batches.views import Batch, Views, map_parcels
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey, KeyedBatches, WorkerFn, as_is
from redistill.runtime.context import Runtime
from redistill.runtime.signals import shield_worker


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


def finished(views: Views, loader: Iterable[Any]) -> Generator[Any, None, None]:
    for item in loader:
        if isinstance(item, RedistillError):
            raise item
        yield map_parcels(item, views.finish)


def stream(views: Views, keys: Iterable[BatchKey], runtime: Runtime) -> Generator[Batch, None, None]:
    """For a stage. One loader serves all its epochs, so workers start once and fetch across the ends of epochs."""
    workers = runtime.workers(all_cached=views.fetch.cache.complete)
    return finished(views, keyed_loader(views, keys, num_workers=workers, worker_init_fn=shield_worker))
