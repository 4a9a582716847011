"""One batch, in two halves: a worker fetches it, and the main process finishes it on the device.

| the images are | the worker | the device |
|---|---|---|
| on the GPU, of any sizes | | the kernel does everything |
| on the GPU, of one size, with no kernel | | crops by matrix products, mixes and normalises |
| in host memory or on disk | crops | mixes and normalises |
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from redistill.batches.cache import ImageCache, Packed, suits_a_lazy_cache
from redistill.batches.fused import render_fused, uses_kernel
from redistill.batches.planner import Planner, share_of
from redistill.batches.render import crop, crop_batch, mix_and_normalise
from redistill.fetcher import BatchKey
from redistill.labels.plan import Plan
from redistill.labels.store import LabelStore
from redistill.models.info import Preprocessing
from redistill.runtime.context import to_device
from redistill.runtime.hardware import room_for_images
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source

Parcel = dict[str, Any]
PARCEL_FIELDS = {"key", "plan", "rows", "total_rows", "indices", "targets", "logits", "pixels"}
_PER_VIEW = ("images", "logits", "targets", "indices", "partner_targets")


@dataclass
class Batch:
    images: torch.Tensor
    """float32 [batch_size, channels, image_size, image_size]: mixed and normalised."""
    logits: torch.Tensor
    """float32 [batch_size, classes], or [batch_size, 0] if the views have no stored labels."""
    targets: torch.Tensor
    """int64 [batch_size]: each view's own class."""
    indices: torch.Tensor
    """int64 [batch_size]: each view's own image."""
    partner_targets: torch.Tensor
    own_share: float
    """How much of each view is its own image rather than its partner's."""
    key: BatchKey
    plan: Plan
    total_views: int
    """The views in the whole batch, over all ranks."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What a `worker_fn` added. These are attributes too."""

    def __len__(self) -> int:
        return len(self.images)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["extras"][name]
        except KeyError:
            raise AttributeError(f"a Batch has no {name!r}") from None

    def sliced(self, views: range) -> "Batch":
        return replace(self, **{name: getattr(self, name)[views.start : views.stop] for name in _PER_VIEW})

    def to(self, *where: Any, **options: Any) -> "Batch":
        """A copy with its tensors on another device. Lightning moves a batch by calling this."""
        extras = {
            name: value.to(*where, **options) if torch.is_tensor(value) else value
            for name, value in self.extras.items()
        }
        return replace(self, extras=extras, **{name: getattr(self, name).to(*where, **options) for name in _PER_VIEW})


@dataclass
class Fetch:
    """The part of making a batch that runs in a loader's worker. Its result holds:

    - `key`, and the `plan` of this rank's views and then their partners
    - `rows` and `total_rows`: the number of views on this rank, and on all
    - `indices` and `targets` of the plan's views, and `logits`
    - `pixels`: the uint8 crops, not yet mixed, or None if the device holds the images
    """

    cache: ImageCache
    plans: Planner | LabelStore
    image_size: int
    part: tuple[int, int] = (0, 1)
    crops: bool = True

    def __call__(self, key: BatchKey) -> Parcel:
        if isinstance(self.plans, LabelStore):
            plan, logits = self.plans.read(key.epoch, key.batch)
        else:
            plan = self.plans.plan(key.epoch, key.batch, self.cache.shapes, self.part)
            logits = np.zeros((len(plan), 0), np.float32)
        total = len(plan)
        mine = share_of(total, self.part) or range(1)  # A rank with no views joins the step with one of no weight.
        plan = plan.for_rows(mine)
        return {
            "key": key,
            "plan": plan,
            "rows": len(mine),
            "total_rows": total,
            "indices": plan.indices,
            "targets": self.cache.source.targets.numpy()[plan.indices],
            "logits": torch.from_numpy(logits[mine.start : mine.stop]),
            "pixels": crop(self.cache, plan, self.image_size) if self.crops else None,
        }


class Renderer:
    """Makes a batch's pixels on the device, and keeps the images there if they fit."""

    def __init__(self, cache: ImageCache, preprocessing: Preprocessing, device: torch.device) -> None:
        self._device = device
        self._image_size = preprocessing.image_size
        self._mean, self._std = preprocessing.tensors(device)
        self._fused = uses_kernel(device, cache.channels)
        self.resident: Packed | torch.Tensor | None = None
        if cache.bytes < room_for_images(device):
            if self._fused and (packed := cache.as_packed()) is not None:
                self.resident = replace(packed, pixels=packed.pixels.to(device))  # `to_device` would pin it all.
            elif device.type != "cpu" and (stack := cache.as_one_tensor()) is not None:
                self.resident = stack.to(device)

    def __call__(self, plan: Plan, count: int, crops: torch.Tensor | None) -> torch.Tensor:
        """The plan's first `count` views. `crops` is what `crop` gave, unless the images are resident."""
        size, mean, std = self._image_size, self._mean, self._std
        if isinstance(self.resident, Packed):
            return render_fused(self.resident, plan, count, size, mean, std)
        if self.resident is not None:
            return mix_and_normalise(crop_batch(self.resident, plan, size), plan, count, mean, std)
        assert crops is not None
        crops = to_device(crops, self._device)
        if not self._fused:
            return mix_and_normalise(crops, plan, count, mean, std)
        whole = np.tile([0, 0, size, size], (len(plan), 1))
        only_mix = replace(plan, indices=np.arange(len(plan)), boxes=whole, flips=np.zeros(len(plan), bool), tiles=None)
        return render_fused(Packed.of_stack(crops), only_mix, count, size, mean, std)


class Views:
    """The batches of a label store or a planner, by their keys."""

    def __init__(
        self,
        images: Source,
        plans: Planner | LabelStore,
        preprocessing: Preprocessing,
        device: torch.device,
        cache_bytes: int = 0,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        """`part`: this rank, and how many ranks share each batch."""
        # A replay on a CPU starts at once. A GPU waits for all the images, and then holds them itself.
        lazy = isinstance(plans, LabelStore) and device.type == "cpu" and suits_a_lazy_cache(images)
        cache = ImageCache(images, preprocessing.channels, cache_bytes, lazy)
        self.device = device
        self.preprocessing = preprocessing
        self.mixes = True
        """If false, a batch holds the unmixed views of its whole plan, and the caller mixes them."""
        self._render = Renderer(cache, preprocessing, device)
        self.fetch = Fetch(cache, plans, preprocessing.image_size, part, crops=self._render.resident is None)

    def finish(self, parcel: Parcel) -> Batch:
        plan = parcel["plan"]
        count = parcel["rows"]
        pixels = parcel["pixels"]
        targets = parcel["targets"]
        partner_targets = targets if plan.partners is None else targets[plan.partners]
        numbers = to_device(np.stack([targets, partner_targets, parcel["indices"]])[:, :count], self.device)
        # A tensor from a worker holds a file handle for as long as it lives, and a stage may keep its batches.
        logits = parcel["logits"].clone() if parcel["logits"].is_shared() else parcel["logits"]
        return Batch(
            images=self._render(plan, count, pixels) if self.mixes else self._render(plan.unmixed(), len(plan), pixels),
            logits=to_device(logits, self.device),
            targets=numbers[0],
            partner_targets=numbers[1],
            indices=numbers[2],
            own_share=plan.own_share(self.preprocessing.image_size),
            key=parcel["key"],
            plan=plan,
            total_views=parcel["total_rows"],
            extras={name: value for name, value in parcel.items() if name not in PARCEL_FIELDS},
        )

    def __getitem__(self, key: BatchKey) -> Batch:
        return self.finish(self.fetch(key))


def labelled_images(store: LabelStore, folder: Path) -> FolderSource:
    """The images that the store was made for, with the store's classes as their targets. Any others are refused."""
    catalog = store.catalog()
    source = FolderSource(folder).as_labelled(catalog, store.layout.skipped, store.folder)
    source.classes, source.targets = store.layout.class_names, catalog.targets
    return source.decoded_as(store.preprocessing.decoding)
