"""Stored batches for the user's own training loop."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from redistill.batches.cache import capacity_bytes
from redistill.batches.stored import labelled_images, stored_views
from redistill.batches.stream import finished, keyed_loader
from redistill.batches.views import Parcel, Views, map_parcels
from redistill.errors import RedistillError
from redistill.fetcher import BatchKey, KeyedBatches, WorkerFn
from redistill.labels.store import LabelStore
from redistill.upstream.importing import import_labels, is_upstream_folder

PathLike = str | os.PathLike[str]


class ImageFolder_FKD_MIX(Dataset[Any]):
    """An image folder with its stored batches. It takes upstream's arguments.

    Under `FKDDataLoader` it gives upstream's `((images, targets, flips, crops), mix_index, mix_lam, mix_bbox, logits)`,
    with the images not yet mixed. The store sets the order, crops and normalisation, so neither the loader's sampler
    nor `transform` is used. An upstream label folder is first converted into `FKD_PATH-redistill`, with `fkd_seed` and
    `image_size` (by default, the size of `transform`'s crop, or 224).
    """

    def __init__(
        self,
        fkd_path: PathLike,
        mode: str = "fkd_load",
        args_epoch: int | None = None,
        args_bs: int | None = None,
        *,
        root: PathLike,
        transform: Any = None,
        fkd_seed: int = 42,
        image_size: int | None = None,
        cache_mb: float | str = "auto",
        device: torch.device | str = "cpu",
    ) -> None:
        if mode != "fkd_load":
            raise RedistillError(
                f"mode is {mode!r}, but this class only replays ('fkd_load'). `redistill relabel` makes labels."
            )
        labels, self.root = Path(fkd_path).expanduser(), Path(root).expanduser()
        if is_upstream_folder(labels):
            upstream, labels = labels, labels.absolute().with_name(f"{labels.absolute().name}-redistill")
            import_labels(upstream, self.root, labels, image_size or _crop_size(transform), fkd_seed)
        self.store = LabelStore(labels)
        layout = self.store.layout
        if args_bs is not None and min(args_bs, layout.views) != min(layout.batch_size, layout.views):
            raise RedistillError(f"args_bs is {args_bs}, but {labels} has batches of {layout.batch_size}")
        if args_epoch is not None and args_epoch > layout.epochs:
            raise RedistillError(f"args_epoch is {args_epoch}, but {labels} has {layout.epochs} epochs")
        images = labelled_images(self.store, self.root)
        self.views = stored_views(self.store, images, capacity_bytes(cache_mb), torch.device(device))
        self.mode, self.epoch, self.epochs = mode, 0, args_epoch or layout.epochs
        self.classes, self.targets, self.stored_batches = images.classes, images.targets, layout.batches

    def set_epoch(self, epoch: int) -> None:
        if not 0 <= epoch < self.store.layout.epochs:
            raise RedistillError(
                f"{self.store.folder} has epochs 0 to {self.store.layout.epochs - 1}, so no epoch {epoch}"
            )
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Any:
        raise RedistillError(
            "ImageFolder_FKD_MIX serves whole stored batches, which a plain DataLoader cannot ask for. "
            "Use redistill.fetcher.FKDDataLoader, with the same arguments, or redistill.replay."
        )

    def fetch_stored(self, key: BatchKey) -> tuple[list[Any], tuple[Any, ...]]:
        """For `FKDDataLoader`: a batch's samples, and its mix and logits."""
        parcel = self.views.fetch(key)
        plan = parcel["plan"]
        batch = self.views.finish({**parcel, "plan": replace(plan, partners=None)})
        shapes = self.views.fetch.cache.shapes(plan.indices)
        crops = torch.from_numpy(plan.boxes / shapes[:, [0, 1, 0, 1]]).float()
        samples = list(zip(batch.images, batch.targets.tolist(), plan.flips.tolist(), crops, strict=True))
        if plan.partners is None:
            return samples, (None, None, None, batch.logits)
        return samples, (torch.from_numpy(plan.partners), plan.lam, plan.mix_box and list(plan.mix_box), batch.logits)


def _crop_size(transform: Any) -> int:
    sizes = [part.size for part in getattr(transform, "transforms", [transform]) if hasattr(part, "size")]
    return int(torch.tensor(sizes[-1]).max()) if sizes else 224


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
    def __init__(self, dataset: ImageFolder_FKD_MIX, in_lists: bool) -> None:
        self._dataset, self._in_lists = dataset, in_lists

    def __len__(self) -> int:
        return self._dataset.stored_batches

    def __iter__(self) -> Iterator[Any]:
        keys = [BatchKey(self._dataset.epoch, batch) for batch in range(len(self))]
        return iter([[key] for key in keys] if self._in_lists else keys)


class Replay:
    """What `replay` returns."""

    def __init__(
        self,
        dataset: ImageFolder_FKD_MIX,
        worker_fn: WorkerFn | None,
        loader_class: Callable[..., Any] | None,
        options: dict[str, Any],
    ) -> None:
        self.dataset, self.epochs, self.classes = dataset, dataset.epochs, dataset.classes
        self.preprocessing = dataset.views.preprocessing
        self._by_rows = loader_class is not None
        if loader_class is None:
            self.loader = keyed_loader(dataset.views, _EpochKeys(dataset, False), worker_fn, **options)
        else:
            rows, keys = _RowsOfBatches(dataset.views, worker_fn), _EpochKeys(dataset, True)
            self.loader = loader_class(rows, batch_sampler=keys, **{"generator": torch.Generator(), **options})

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return self.dataset.stored_batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader) if self._by_rows else finished(self.dataset.views, self.loader)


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
    """A loader of exactly the batches that the teacher labelled. Call `set_epoch` before each of its `epochs`.

    Each batch has `images` (mixed and normalised), `logits`, `targets` and `indices`, on `device`. `worker_fn(fetch,
    key)` runs in the worker for each batch. `fetch(key)` gives a dict, and any key that you add to it becomes an
    attribute of the batch. With a `loader_class` or `collate_fn`, the collate gets a list of finished rows on the CPU,
    and the loader yields what it returns. Other keywords go to the loader.
    """
    if fixed := sorted(options.keys() & {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}):
        raise RedistillError(
            f"replay takes no {fixed[0]}: the labels belong to the stored batches, in their stored order"
        )
    if is_upstream_folder(Path(labels).expanduser()):
        raise RedistillError(f"{labels} holds upstream's labels. Convert them first, with `redistill import`.")
    if collate_fn is not None:
        loader_class, options = loader_class or torch.utils.data.DataLoader, {**options, "collate_fn": collate_fn}
    if loader_class is not None and torch.device(device).type != "cpu":
        raise RedistillError("with a loader_class or collate_fn, batches are finished on the CPU. Leave out device=.")
    dataset = ImageFolder_FKD_MIX(labels, root=images, cache_mb=cache_mb, device=device)
    return Replay(dataset, worker_fn, loader_class, {**({"num_workers": workers} if workers else {}), **options})
