"""Stored batches for the user's own training loop."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from redistill.batches.cache import capacity_bytes
from redistill.batches.stored import labelled_images, stored_views
from redistill.batches.stream import keyed_loader
from redistill.batches.views import Batch, Parcel, Views, map_parcels
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey, KeyedBatches, WorkerFn
from redistill.labels.plan import Plan
from redistill.labels.store import LabelStore

PathLike = str | os.PathLike[str]


class StoredBatches(Dataset[Any]):
    """A label store with its images, and the epoch that loaders read from it."""

    mode = "fkd_load"
    """Tells `FKDDataLoader` to ask for whole batches."""

    def __init__(self, labels: Path, root: Path, cache_mb: float | str, device: torch.device | str) -> None:
        self.root = root
        self.store = LabelStore(labels)
        images = labelled_images(self.store, root)
        self.views = stored_views(self.store, images, capacity_bytes(cache_mb), torch.device(device))
        self.classes = images.classes
        self.targets = images.targets
        self.stored_batches = self.store.layout.batches
        self.epochs = self.store.layout.epochs
        self.epoch = 0
        self.set_epoch_calls = 0

    def set_epoch(self, epoch: int) -> None:
        stored = self.store.layout.epochs
        if not 0 <= epoch < stored:
            raise RedistillError(f"{self.store.folder} has epochs 0 to {stored - 1}, so no epoch {epoch}")
        self.epoch = epoch
        self.set_epoch_calls += 1

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Any:
        raise RedistillError(
            f"{type(self).__name__} serves whole stored batches, which a plain DataLoader cannot ask for. "
            "Use redistill.fetcher.FKDDataLoader, with the same arguments, or redistill.replay."
        )

    def fetch_stored(self, key: BatchKey) -> tuple[list[Any], tuple[Any, ...]]:
        """For `FKDDataLoader`: a batch's samples, not yet mixed, and then its partners, λ, box and logits."""
        parcel = self.views.fetch(key)
        plan = parcel["plan"]
        batch = self.views.finish({**parcel, "plan": replace(plan, partners=None)})
        shapes = self.views.fetch.cache.shapes(plan.indices)
        crops = torch.from_numpy(plan.boxes / shapes[:, [0, 1, 0, 1]]).float()
        samples = list(zip(batch.images, batch.targets.tolist(), plan.flips.tolist(), crops, strict=True))
        if plan.partners is None:
            return samples, (None, None, None, batch.logits)
        box = None if plan.mix_box is None else list(plan.mix_box)
        return samples, (torch.from_numpy(plan.partners), plan.lam, box, batch.logits)


class View(dict[str, Any]):
    """One row, for a `collate_fn`.

    Its keys are attributes too, so `default_collate` gives `batch.images` and the rest.
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class _RowsOfBatches(KeyedBatches):
    """Finishes each batch in the worker, and hands its rows to the loader's `collate_fn`."""

    def __init__(self, views: Views, worker_fn: WorkerFn | None) -> None:
        super().__init__(views.fetch, worker_fn)
        self._views = views

    def __getitem__(self, key: BatchKey) -> Any:
        return map_parcels(super().__getitem__(key), self._rows)

    def _rows(self, parcel: Parcel) -> list[View]:
        batch = self._views.finish(parcel)
        fields = ("images", "logits", "targets", "indices")
        return [View({name: getattr(batch, name)[row] for name in fields}, **batch.extras) for row in range(len(batch))]


class _EpochKeys:
    """A sampler of the current epoch's keys. As a batch sampler, it gives each key in a list of its own."""

    def __init__(self, dataset: StoredBatches, in_lists: bool) -> None:
        self._dataset = dataset
        self._in_lists = in_lists

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this before each epoch."""
        self._dataset.set_epoch(_stored_epoch(self._dataset, epoch))

    def __len__(self) -> int:
        return self._dataset.stored_batches

    def __iter__(self) -> Iterator[Any]:
        keys = [BatchKey(self._dataset.epoch, batch) for batch in range(len(self))]
        return iter([[key] for key in keys] if self._in_lists else keys)


def _stored_epoch(dataset: StoredBatches, epoch: int) -> int:
    """The stored epoch that a loop's `epoch` replays."""
    if epoch == dataset.epochs:
        warnings.warn(
            f"all {dataset.epochs} epochs of {dataset.store.folder} have been replayed, so they begin again. "
            "For new views, raise relabel.epochs.",
            stacklevel=2,
        )
    return epoch % dataset.epochs


class _AssignablePlan(Plan):
    """Lightning moves a batch by assigning to every field of every dataclass in it, which a frozen one refuses."""

    __setattr__ = object.__setattr__


class Replay:
    """What `replay` returns. Until `set_epoch` is first called, each pass over it gives the next epoch."""

    def __init__(
        self,
        dataset: StoredBatches,
        worker_fn: WorkerFn | None,
        loader_class: Callable[..., Any] | None,
        options: dict[str, Any],
    ) -> None:
        self.dataset = dataset
        self.epochs = dataset.epochs
        self.classes = dataset.classes
        self.preprocessing = dataset.views.preprocessing
        self._by_rows = loader_class is not None
        self.sampler = _EpochKeys(dataset, in_lists=self._by_rows)
        if loader_class is None:
            self.loader = keyed_loader(dataset.views, self.sampler, worker_fn, **options)
        else:
            rows = _RowsOfBatches(dataset.views, worker_fn)
            self.loader = loader_class(rows, batch_sampler=self.sampler, **{"generator": torch.Generator(), **options})
        self._last_pass: tuple[int, int] | None = None
        """The data set's epoch and count of `set_epoch` calls when the last pass began."""
        self._only_peeked = False
        """Whether the last pass stopped at its first batch, as `next(iter(loader))` does. That uses up no epoch."""
        self._repeats = 0

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return self.dataset.stored_batches

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this chooses its epoch at the first batch: Lightning calls `iter` before `set_epoch`.
        self._begin_pass()
        self._only_peeked = True
        for item in self.loader:
            if isinstance(item, RedistillError):
                raise item
            if not self._by_rows:
                item = map_parcels(item, self._finish)
            _leave_shared_memory(item, set())
            yield item
            self._only_peeked = False

    def _begin_pass(self) -> None:
        dataset = self.dataset
        if (dataset.epoch, dataset.set_epoch_calls) != self._last_pass:
            self._repeats = 0
        elif dataset.set_epoch_calls == 0 and not self._only_peeked:
            dataset.epoch = _stored_epoch(dataset, dataset.epoch + 1)
            self._repeats = 0
        else:
            self._repeats += 1
            if self._repeats > 1 or not self._only_peeked:
                warnings.warn(
                    f"epoch {dataset.epoch} is replayed again. Call set_epoch before each epoch.", stacklevel=3
                )
        self._last_pass = (dataset.epoch, dataset.set_epoch_calls)

    def _finish(self, parcel: Parcel) -> Batch:
        batch = self.dataset.views.finish(parcel)
        return replace(batch, plan=_AssignablePlan(**vars(batch.plan)))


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


def replay(
    images: PathLike,
    labels: PathLike,
    workers: int = 0,
    *,
    device: torch.device | str = "cpu",
    cache_mb: float | str = "auto",
    worker_fn: WorkerFn | None = None,
    loader_class: Callable[..., Any] | None = None,
    collate_fn: Callable[[list[View]], Any] | None = None,
    **options: Any,
) -> Replay:
    """A loader of exactly the batches that the teacher labelled.

    Each pass gives the next of its `epochs`, unless you choose them with `set_epoch`.

    Each batch has `images` (mixed and normalised), `logits`, `targets` and `indices`, on `device`. `worker_fn(fetch,
    key)` runs in the worker for each batch. `fetch(key)` gives a dict, and any key that you add to it becomes an
    attribute of the batch. With a `loader_class` or `collate_fn`, the collate gets a list of finished rows on the CPU,
    and the loader yields what it returns. Other keywords go to the loader.
    """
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
        raise RedistillError("with a loader_class or collate_fn, batches are finished on the CPU. Leave out device=.")
    dataset = StoredBatches(labels, Path(images).expanduser(), cache_mb, device)
    return Replay(dataset, worker_fn, loader_class, options)
