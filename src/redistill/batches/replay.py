"""Stored batches for the user's own training loop."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from redistill.batches.cache import capacity_bytes
from redistill.batches.stream import keyed_loader, raising
from redistill.batches.views import PARCEL_FIELDS, Parcel, Views, labelled_images
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey, KeyedBatches, WorkerFn
from redistill.labels.store import LabelStore

PathLike = str | os.PathLike[str]


class StoredBatches:
    """A label store with its images, and the epoch that the next pass reads.

    Each pass gives the next epoch, and after the last they begin again. Once `set_epoch` is called, only it changes
    the epoch.
    """

    def __init__(self, labels: Path, root: Path, cache_mb: float | str, device: torch.device | str) -> None:
        self.store = LabelStore(labels)
        images = labelled_images(self.store, root)
        self.views = Views(images, self.store, self.store.preprocessing, torch.device(device), capacity_bytes(cache_mb))
        self.classes = images.classes
        self.targets = images.targets
        self.epochs = self.store.layout.epochs
        self.epoch = 0
        self._epoch_is_chosen = False

    def set_epoch(self, epoch: int) -> None:
        stored = self.store.layout.epochs
        if not 0 <= epoch < stored:
            raise RedistillError(f"{self.store.folder} has epochs 0 to {stored - 1}, so no epoch {epoch}")
        self.epoch, self._epoch_is_chosen = epoch, True

    def move_past(self, epoch: int) -> None:
        if not self._epoch_is_chosen:
            self.epoch = (epoch + 1) % self.epochs


def rank_and_size() -> tuple[int, int]:
    """This process's place in the user's own torch.distributed job."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def _map_parcels(item: Any, convert: Callable[[Parcel], Any]) -> Any:
    """Convert what `fetch` returned, wherever a `worker_fn` put it."""
    if isinstance(item, dict) and item.keys() >= PARCEL_FIELDS:
        return convert(item)
    if type(item) is dict:
        return {name: _map_parcels(value, convert) for name, value in item.items()}
    return type(item)(_map_parcels(value, convert) for value in item) if type(item) in (list, tuple) else item


class View(dict[str, Any]):
    """One view, for a `collate_fn`.

    Its keys are attributes too, so `default_collate` gives `batch.images` and the rest.
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class _ViewLists(KeyedBatches):
    """Finishes each batch in the worker, and hands its views to the loader's `collate_fn`."""

    def __init__(self, views: Views, worker_fn: WorkerFn | None) -> None:
        super().__init__(views.fetch, worker_fn)
        self._views = views

    def __getitem__(self, key: BatchKey) -> Any:
        return _map_parcels(super().__getitem__(key), self._split)

    def _split(self, parcel: Parcel) -> list[View]:
        batch = self._views.finish(parcel)
        fields = ("images", "logits", "targets", "indices")
        return [View({name: getattr(batch, name)[at] for name in fields}, **batch.extras) for at in range(len(batch))]


@dataclass
class _EpochKeys:
    """A sampler of the current epoch's keys. As a batch sampler, it gives each key in a list of its own."""

    dataset: StoredBatches
    in_lists: bool

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each epoch."""
        self.dataset.set_epoch(epoch % self.dataset.epochs)

    def __len__(self) -> int:
        return self.dataset.store.layout.batches

    def __iter__(self) -> Iterator[Any]:
        keys = [BatchKey(self.dataset.epoch, batch) for batch in range(len(self))]
        return iter([[key] for key in keys] if self.in_lists else keys)


class Replay:
    """A loader of exactly the batches that the teacher labelled.

    Each pass gives the next of its `epochs`, unless you choose them with `set_epoch`. In a torch.distributed job, each
    process gets its share of every batch, unless `distributed` is false.

    Each batch has `images` (mixed and normalised), `logits`, `targets` and `indices`, on `device`. `worker_fn(fetch,
    key)` runs in the worker for each batch. `fetch(key)` gives a dict, and any key that you add to it becomes an
    attribute of the batch. With a `loader_class` or `collate_fn`, the collate gets a list of finished views on the CPU,
    and the loader yields what it returns. Other keywords go to the loader.
    """

    def __init__(
        self,
        images: PathLike,
        labels: PathLike,
        workers: int = 0,
        *,
        device: torch.device | str = "cpu",
        cache_mb: float | str = "auto",
        distributed: bool = True,
        worker_fn: WorkerFn | None = None,
        loader_class: Callable[..., Any] | None = None,
        collate_fn: Callable[[list[View]], Any] | None = None,
        **options: Any,
    ) -> None:
        if fixed := sorted(options.keys() & {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}):
            raise RedistillError(
                f"replay takes no {fixed[0]}: the labels belong to the stored batches, in their stored order"
            )
        labels = Path(labels).expanduser()
        if any(labels.glob("epoch_*/batch_*.tar")):
            raise RedistillError(f"{labels} holds upstream's labels. Convert them first, with `redistill import`.")
        if workers:
            options.setdefault("num_workers", workers)
        if collate_fn is not None:
            options["collate_fn"] = collate_fn
            loader_class = loader_class or DataLoader
        if loader_class is not None and torch.device(device).type != "cpu":
            raise RedistillError("a loader_class or collate_fn gets its batches on the CPU. Leave out device=.")
        self.dataset = dataset = StoredBatches(labels, Path(images).expanduser(), cache_mb, device)
        self.epochs = dataset.epochs
        self.classes = dataset.classes
        self.preprocessing = dataset.store.preprocessing
        self.set_epoch = dataset.set_epoch
        self.sampler = _EpochKeys(dataset, in_lists=loader_class is not None)
        self._worker_fn, self._loader_class, self._options = worker_fn, loader_class, options
        self._distributed = distributed
        self._loader: Any = None

    def _new_loader(self) -> Any:
        views = self.dataset.views
        if self._loader_class is None:
            fetch = KeyedBatches(views.fetch, self._worker_fn).__getitem__
            return keyed_loader(fetch, self.sampler, device=views.device, **self._options)
        options = {"generator": torch.Generator(), **self._options}
        return self._loader_class(_ViewLists(views, self._worker_fn), batch_sampler=self.sampler, **options)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        # Rank and epoch are read at the first batch. Lightning starts its processes after the loader is made, and
        # calls `iter` before `set_epoch`.
        fetch, epoch = self.dataset.views.fetch, self.dataset.epoch
        part = rank_and_size() if self._distributed else (0, 1)
        if self._loader is None or fetch.part != part:  # Persistent workers would keep their old share.
            fetch.part = part
            self._loader = self._new_loader()
        for item in raising(self._loader):
            item = _map_parcels(item, self.dataset.views.finish)
            _leave_shared_memory(item, set())
            yield item
            self.dataset.move_past(epoch)  # After the yield, so that `next(iter(loader))` uses up no epoch.

    def __getstate__(self) -> dict[str, Any]:
        """For a job that spawns its processes: each starts its own workers."""
        return {**vars(self), "_loader": None}


def _leave_shared_memory(item: Any, seen: set[int]) -> None:
    """Move the tensors in `item` to ordinary memory, in place.

    A tensor from a worker holds a file handle for as long as it lives, so a loop that keeps its batches would run out.
    """
    if id(item) in seen or callable(item):
        return
    seen.add(id(item))
    if torch.is_tensor(item):
        if item.is_cpu and item.is_shared():
            item.data = item.clone()
    elif isinstance(item, Mapping | list | tuple):
        for member in item.values() if isinstance(item, Mapping) else item:
            _leave_shared_memory(member, seen)
    elif hasattr(item, "__dict__"):
        _leave_shared_memory(vars(item), seen)


replay = Replay
