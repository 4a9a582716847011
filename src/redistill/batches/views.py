"""One batch, in two halves: a worker fetches it, and the main process finishes it on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from redistill.batches.cache import ImageCache
from redistill.batches.planner import Planner, rows_of
from redistill.batches.render import crop, crop_batch, mix_and_normalise
from redistill.fetcher import BatchKey
from redistill.labels.plan import Plan
from redistill.labels.store import LabelStore
from redistill.models.card import Preprocessing
from redistill.runtime.context import to_device

Parcel = dict[str, Any]
_PARCEL_FIELDS = {"key", "plan", "rows", "total_rows", "indices", "targets", "logits", "pixels"}


@dataclass
class Batch:
    images: torch.Tensor
    """float32 [rows, channels, side, side]: mixed and normalised."""
    logits: torch.Tensor
    """float32 [rows, columns]. It has no columns where there are no stored labels."""
    targets: torch.Tensor
    """int64 [rows]: the column of each row's own class."""
    indices: torch.Tensor
    """int64 [rows]: each row's own image."""
    partner_targets: torch.Tensor
    own_share: float
    """How much of each view is its own image rather than its partner's."""
    key: BatchKey
    plan: Plan
    total_rows: int
    """Over all ranks."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What a `worker_fn` added. These are attributes too."""

    def __len__(self) -> int:
        return len(self.images)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["extras"][name]
        except KeyError:
            raise AttributeError(f"a Batch has no {name!r}") from None

    def rows(self, rows: range) -> "Batch":
        per_row = ("images", "logits", "targets", "indices", "partner_targets")
        return replace(self, **{name: getattr(self, name)[rows.start : rows.stop] for name in per_row})


@dataclass
class Fetch:
    """The half that is sent to workers. Its result holds:

    - `key`, and the `plan` of this rank's `rows` and their partners, out of `total_rows`
    - `indices` and `targets` of the plan's rows, and `logits`
    - `pixels`: the uint8 crops, not yet mixed, or None if the device holds the images
    """

    cache: ImageCache
    targets: torch.Tensor
    plans: Planner | LabelStore
    side: int
    part: tuple[int, int] = (0, 1)
    crops: bool = True

    def __call__(self, key: BatchKey) -> Parcel:
        if isinstance(self.plans, LabelStore):
            plan, logits = self.plans.read(key.epoch, key.batch)
        else:
            plan = self.plans.plan(key.epoch, key.batch, self.cache.shapes, self.part)
            logits = np.zeros((len(plan), 0), np.float32)
        total, rows = len(plan), rows_of(len(plan), self.part)
        rows = rows or range(1)  # A rank with no rows still takes part in the step, with a row of no weight.
        plan = plan.for_rows(rows)
        return {
            "key": key,
            "plan": plan,
            "rows": len(rows),
            "total_rows": total,
            "indices": plan.indices,
            "targets": self.targets.numpy()[plan.indices],
            "logits": torch.from_numpy(logits[rows.start : rows.stop]),
            "pixels": crop(self.cache, plan, self.side) if self.crops else None,
        }


class Views:
    def __init__(
        self,
        cache: ImageCache,
        targets: torch.Tensor,
        plans: Planner | LabelStore,
        preprocessing: Preprocessing,
        device: torch.device,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        """`targets`: the column of each image's class. `part`: this rank, and how many share each batch."""
        self.device, self.preprocessing = device, preprocessing
        self._mean, self._std = preprocessing.tensors(device)
        self._resident = _resident(cache, device)
        self.fetch = Fetch(cache, targets, plans, preprocessing.image_size, part, crops=self._resident is None)

    def finish(self, parcel: Parcel) -> Batch:
        plan, rows, side = parcel["plan"], parcel["rows"], self.preprocessing.image_size
        if parcel["pixels"] is None:
            assert self._resident is not None
            pixels = crop_batch(self._resident, plan, side)
        else:
            pixels = to_device(parcel["pixels"], self.device)
        targets = parcel["targets"]
        partner_targets = targets if plan.partners is None else targets[plan.partners]
        numbers = to_device(np.stack([targets, partner_targets, parcel["indices"]])[:, :rows], self.device)
        return Batch(
            images=mix_and_normalise(pixels, plan, rows, self._mean, self._std),
            logits=to_device(parcel["logits"], self.device),
            targets=numbers[0],
            partner_targets=numbers[1],
            indices=numbers[2],
            own_share=plan.own_share(side),
            key=parcel["key"],
            plan=plan,
            total_rows=parcel["total_rows"],
            extras={name: value for name, value in parcel.items() if name not in _PARCEL_FIELDS},
        )

    def __getitem__(self, key: BatchKey) -> Batch:
        return self.finish(self.fetch(key))


def map_parcels(item: Any, convert: Callable[[Parcel], Any]) -> Any:
    """Convert what `fetch` returned, wherever a `worker_fn` put it."""
    if isinstance(item, dict) and item.keys() >= _PARCEL_FIELDS:
        return convert(item)
    if type(item) is dict:
        return {name: map_parcels(value, convert) for name, value in item.items()}
    return type(item)(map_parcels(value, convert) for value in item) if type(item) in (list, tuple) else item


def _resident(cache: ImageCache, device: torch.device) -> torch.Tensor | None:
    """The images on the device, if they are of one size and leave most of its memory to the network."""
    pixels = cache.as_one_tensor()
    if pixels is None or device.type == "cpu":
        return None
    fits = device.type != "cuda" or pixels.numel() < torch.cuda.mem_get_info(device)[0] // 4
    return pixels.to(device) if fits else None
