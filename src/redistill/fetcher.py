"""Whole-batch fetching on stock PyTorch. This file needs only torch, so it also works copied beside a notebook.

SRe2L and FKD ask you to edit `_MapDatasetFetcher` inside torch, and fail with `ValueError: config is not loaded` if you
have not. Change one line instead:

    from fetcher import FKDDataLoader as DataLoader

Nothing here patches torch. A batch's key goes to the worker as an ordinary sample index, so it works under every start
method and with persistent workers.

Importing this file adds NumPy's plain numbers to what `torch.load(weights_only=True)` accepts, since CutMix labels hold
them. Import it before you build the data set, whose constructor reads a label file.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

__all__ = ["BatchKey", "FKDDataLoader", "KeyedBatches", "as_is"]


def _allow_numpy_numbers() -> None:
    numpy = sys.modules.get("numpy")  # torch has imported it, if it is installed.
    if numpy is None:
        return
    numpy_scalar = numpy.int64(0).__reduce__()[0]

    def scalar(*arguments: Any) -> Any:
        return numpy_scalar(*arguments)

    # A `safe_globals` block removes its entries when it ends, whoever else added them. Ours are spelt unlike any
    # other's, with a function of our own and each type beside its name, so that they stay.
    types = [numpy.dtype, *(type(numpy.dtype(code)) for code in "bBhHiIlLqQefd")]
    allowed: list[Any] = [(kind, f"{kind.__module__}.{kind.__qualname__}") for kind in types]
    allowed += [(scalar, "numpy.core.multiarray.scalar"), (scalar, "numpy._core.multiarray.scalar")]  # NumPy 1 and 2
    torch.serialization.add_safe_globals(allowed)


_allow_numpy_numbers()


class BatchKey(NamedTuple):
    epoch: int
    batch: int
    indices: tuple[Any, ...] | None = None
    """The samples, when a sampler chooses them rather than a stored plan."""


Fetch = Callable[[BatchKey], Any]
WorkerFn = Callable[[Fetch, BatchKey], Any]


def as_is(batch: Any) -> Any:
    """The `collate_fn` for what is already a batch."""
    return batch


class KeyedBatches:
    """A data set whose index is a `BatchKey`, and whose item is a whole batch."""

    _fetch: Fetch
    _worker_fn: WorkerFn | None

    def __init__(self, fetch: Fetch, worker_fn: WorkerFn | None = None) -> None:
        vars(self).update(_fetch=fetch, _worker_fn=worker_fn)  # `_UserBatches` passes plain assignments on.

    def __getitem__(self, key: BatchKey) -> Any:
        try:
            return self._fetch(key) if self._worker_fn is None else self._worker_fn(self._fetch, key)
        except StopIteration as error:  # The loader would take it for the end of the epoch.
            raise RuntimeError(f"StopIteration {_while_fetching(key)}") from error
        except Exception as error:
            _add_key(error, key)
            raise

    def __getitems__(self, keys: list[BatchKey]) -> Any:
        (key,) = keys
        return self[key]


def _while_fetching(key: BatchKey) -> str:
    return f"(while fetching BatchKey(epoch={key.epoch}, batch={key.batch}))"


def _add_key(error: Exception, key: BatchKey) -> None:
    """Put the key in the error's message, or in a note if its arguments are more than a message."""
    only_a_message = error.errno is None if isinstance(error, OSError) else len(error.args) <= 1
    if only_a_message:
        message = error.args[0] if error.args else ""
        error.args = (f"{message} {_while_fetching(key)}".lstrip(),)
    else:
        error.add_note(_while_fetching(key))


class _UserBatches(KeyedBatches):
    """Passes attributes on to the user's data set, which a `worker_init_fn` expects to find in `get_worker_info()`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_fetch" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["_fetch"].dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["_fetch"].dataset, name, value)


class _UserFetch:
    """What the hand-patched torch does for one batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], batched: bool) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.batched = batched

    def __call__(self, key: BatchKey) -> Any:
        dataset = self.dataset
        if key.indices is None:
            samples, config = dataset.fetch_stored(key)
            return self.collate_fn(samples), *config
        replaying = getattr(dataset, "mode", None) == "fkd_load"
        if _is_fkd(dataset) and hasattr(dataset, "set_epoch") and _epoch_of(dataset) != key.epoch:
            dataset.set_epoch(key.epoch)  # A persistent worker's copy has not seen the caller's set_epoch.
        config = dataset.load_batch_config(key.indices[0]) if replaying else ()
        if not self.batched:
            samples = dataset[key.indices[0]]
        elif not replaying and getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(list(key.indices))
        else:
            samples = [dataset[index] for index in key.indices]
        return (self.collate_fn(samples), *config) if replaying else self.collate_fn(samples)


def _is_fkd(dataset: Any) -> bool:
    return getattr(dataset, "mode", None) in ("fkd_load", "fkd_save")


def _epoch_of(dataset: Any) -> int:
    return getattr(dataset, "epoch", None) or 0


class _Keys:
    """The keys of the data set's current epoch."""

    def __init__(self, dataset: Any, batches: Iterable[Any], batched: bool) -> None:
        self.dataset = dataset
        self.batches = batches
        self.batched = batched

    def __iter__(self) -> Iterator[BatchKey]:
        epoch = _epoch_of(self.dataset)
        if hasattr(self.dataset, "fetch_stored"):
            yield from (BatchKey(epoch, batch) for batch in range(self.dataset.stored_batches))
        else:
            for batch, chosen in enumerate(self.batches):
                yield BatchKey(epoch, batch, tuple(chosen) if self.batched else (chosen,))


class FKDDataLoader(DataLoader[Any]):
    """A `DataLoader` that serves an upstream-style FKD data set as the hand-patched torch does.

    For a data set whose `mode` is `"fkd_load"`, each batch is `(samples, mix_index, mix_lam, mix_bbox, soft_label)`.
    Any other data set loads as usual.

    `worker_fn(fetch, key)` runs in the worker for each batch, and may wrap or replace the default `fetch(key)`.
    """

    def __init__(self, dataset: Any, *args: Any, worker_fn: WorkerFn | None = None, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        if worker_fn is not None and isinstance(dataset, IterableDataset):
            raise ValueError("worker_fn needs a map-style data set: an IterableDataset's batches have no keys")
        self.worker_fn = worker_fn
        self._keyed: DataLoader[Any] | None = None
        self._last_epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self._last_epoch = None
        for part in (self.dataset, self.sampler, self.batch_sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)  # type: ignore[union-attr]

    def __len__(self) -> int:
        return getattr(self.dataset, "stored_batches", None) or super().__len__()

    def __iter__(self) -> Any:
        if self.worker_fn is None and not _is_fkd(self.dataset):
            return super().__iter__()
        if getattr(self.dataset, "mode", None) == "fkd_load":
            self._warn_if_repeating()
        if self._keyed is None or not self.persistent_workers:
            batched = self.batch_sampler is not None
            batches: Iterable[Any] = self.sampler if self.batch_sampler is None else self.batch_sampler
            self._keyed = DataLoader(
                _UserBatches(_UserFetch(self.dataset, self.collate_fn, batched), self.worker_fn),  # type: ignore[arg-type]
                sampler=_Keys(self.dataset, batches, batched),
                batch_size=None,
                collate_fn=as_is,
                **{name: getattr(self, name) for name in _PASSED_ON if hasattr(self, name)},
            )
        return iter(self._keyed)

    def _warn_if_repeating(self) -> None:
        epoch = getattr(self.dataset, "epoch", None)
        if epoch is not None and epoch == self._last_epoch:
            warnings.warn(f"epoch {epoch} is replayed again. Call set_epoch before each epoch.", stacklevel=3)
        self._last_epoch = epoch


_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)
