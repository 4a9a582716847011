"""Upstream's data set class, served from a label store."""

from pathlib import Path
from typing import Any

import torch

from redistill.batches.replay import PathLike, StoredBatches
from redistill.errors import RedistillError
from redistill.upstream.importing import import_labels
from redistill.upstream.label_folders import DEFAULT_IMAGE_SIZE, DEFAULT_SEED, is_upstream_folder


class ImageFolder_FKD_MIX(StoredBatches):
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
        fkd_seed: int = DEFAULT_SEED,
        image_size: int | None = None,
        cache_mb: float | str = "auto",
        device: torch.device | str = "cpu",
    ) -> None:
        if mode != "fkd_load":
            raise RedistillError(
                f"mode is {mode!r}, but this class only replays ('fkd_load'). `redistill relabel` makes labels."
            )
        labels = Path(fkd_path).expanduser()
        images = Path(root).expanduser()
        if is_upstream_folder(labels):
            converted = Path(f"{labels.absolute()}-redistill")
            import_labels(labels, images, converted, image_size or _crop_size(transform), fkd_seed)
            labels = converted
        super().__init__(labels, images, cache_mb, device)
        layout = self.store.layout
        if args_bs is not None and min(args_bs, layout.views) != min(layout.batch_size, layout.views):
            raise RedistillError(f"args_bs is {args_bs}, but {labels} has batches of {layout.batch_size}")
        if args_epoch is not None and args_epoch > layout.epochs:
            raise RedistillError(f"args_epoch is {args_epoch}, but {labels} has {layout.epochs} epochs")
        self.epochs = args_epoch or layout.epochs


def _crop_size(transform: Any) -> int:
    sizes = [part.size for part in getattr(transform, "transforms", [transform]) if hasattr(part, "size")]
    return int(torch.tensor(sizes[-1]).max()) if sizes else DEFAULT_IMAGE_SIZE
