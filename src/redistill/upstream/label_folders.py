"""Reading the label folders that upstream's relabel script writes, without executing their pickles."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler

from redistill.errors import RedistillError
from redistill.labels.plan import Plan
from redistill.models.weights import load_plain
from redistill.store.files import digest_of_file, digest_of_json


def is_upstream_folder(folder: Path) -> bool:
    return any(folder.glob("epoch_*/batch_*.tar"))


def _count(folder: Path, pattern: str) -> int:
    numbers = [int(match[1]) for path in folder.iterdir() if (match := re.fullmatch(pattern, path.name))]
    return max(numbers, default=-1) + 1


class UpstreamLabels:
    def __init__(self, folder: Path) -> None:
        if not is_upstream_folder(folder):
            raise RedistillError(f"{folder} is not an upstream label folder: it has no epoch_E/batch_B.tar")
        self.folder = folder
        self.epochs = _count(folder, r"epoch_(\d+)")
        self.batches = max(_count(epoch, r"batch_(\d+)\.tar") for epoch in folder.glob("epoch_*/"))
        paths = [self.path(epoch, batch) for epoch in range(self.epochs) for batch in range(self.batches)]
        if missing := next((path for path in paths if not path.is_file()), None):
            raise RedistillError(
                f"{missing} is missing. Copy it again, or move the epochs from its own on out of the folder."
            )
        self.bytes = sum(path.stat().st_size for path in paths)
        ends = [digest_of_file(path) for path in paths[:: max(1, len(paths) // 64)]]
        self.fingerprint = digest_of_json([self.epochs, self.batches, self.bytes, ends])
        _, _, partners, _, box, logits = self._load(0, 0)
        self.batch_size, self.columns = logits.shape
        self.codec = "fp16" if logits.dtype == torch.float16 else "fp32"
        self.mix: Any = "none" if partners is None else "mixup" if box is None else "cutmix"
        self.images = (self.batches - 1) * self.batch_size + len(self._load(0, self.batches - 1)[5])

    def path(self, epoch: int, batch: int) -> Path:
        return self.folder / f"epoch_{epoch}" / f"batch_{batch}.tar"

    def orders(self, seed: int) -> Iterator[np.ndarray]:
        """Upstream stores no indices. They come from one sampler, whose generator runs on through the epochs."""
        sampler = RandomSampler(range(self.images), generator=torch.Generator().manual_seed(seed))
        return (np.array(list(sampler), np.int64) for _ in range(self.epochs))

    def read(self, epoch: int, batch: int, order: np.ndarray, shapes: np.ndarray) -> tuple[Plan, np.ndarray]:
        """`order`: that epoch's. `shapes`: the height and width of every image."""
        crops, flips, partners, lam, box, logits = self._load(epoch, batch)
        indices = order[batch * self.batch_size : (batch + 1) * self.batch_size]
        mix = "none" if partners is None else "mixup" if box is None else "cutmix"
        if logits.shape != (len(indices), self.columns) or mix != self.mix:
            raise RedistillError(
                f"{self.path(epoch, batch)} has {list(logits.shape)} logits and mix {mix}, but the first file implies "
                f"{[len(indices), self.columns]} and {self.mix}. It may be left from another run."
            )
        boxes = (crops.double().numpy() * shapes[indices][:, [0, 1, 0, 1]]).round().astype(np.int64)
        boxes[:, 2:] = boxes[:, 2:].clip(1, shapes[indices])
        plan = Plan(
            indices,
            boxes,
            flips.bool().numpy(),
            None if partners is None else partners.long().numpy(),
            1.0 if partners is None else float(np.float32(lam)),
            None if box is None else (int(box[0]), int(box[1]), int(box[2]), int(box[3])),
        )
        return plan, logits.detach().float().numpy()

    def _load(self, epoch: int, batch: int) -> list[Any]:
        record = load_plain(self.path(epoch, batch))
        try:
            crops, flips, partners, lam, box, logits = record
            rows, _ = logits.shape
            sound = crops.shape == (rows, 4) and flips.shape == (rows,) and bool(((crops >= 0) & (crops <= 1)).all())
            if partners is not None:
                sound &= sorted(partners.tolist()) == list(range(rows)) and 0 <= float(lam) <= 1
                sound &= box is None or (len(box) == 4 and all(0 <= int(edge) < 2**16 for edge in box))
        except (AttributeError, TypeError, ValueError):
            sound = False
        if not sound:
            raise RedistillError(
                f"{self.path(epoch, batch)} is not upstream's list of crops, flips, partners, λ, box and logits"
            )
        return list(record)
