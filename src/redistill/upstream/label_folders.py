"""Finding and reading the label folders that upstream's relabel script writes, without executing their pickles."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from redistill.errors import RedistillError, listed
from redistill.labels.plan import Plan
from redistill.models.files import load_plain
from redistill.recipe.types import Mix
from redistill.sources.archives import is_archive, unpacked
from redistill.sources.folder import FolderSource
from redistill.sources.listing import entries, image_folders, is_junk
from redistill.store.files import digest_of_file, digest_of_json

# A label folder records neither of these.
DEFAULT_IMAGE_SIZE = 224
DEFAULT_SEED = 42


def is_upstream_folder(folder: Path) -> bool:
    return any(folder.glob("epoch_*/batch_*.tar"))


class _BatchFile(NamedTuple):
    """The list in an `epoch_E/batch_B.tar`."""

    crops: torch.Tensor
    """float32 [batch_size, 4]: top, left, height and width, as shares of the image's height and width."""
    flips: torch.Tensor
    partners: torch.Tensor | None
    lam: Any
    box: Any
    """CutMix's top, left, bottom and right, as NumPy integers, or None."""
    logits: torch.Tensor

    @property
    def mix(self) -> Mix:
        if self.partners is None:
            return "none"
        return "mixup" if self.box is None else "cutmix"

    def is_sound(self) -> bool:
        batch_size, _ = self.logits.shape
        if self.crops.shape != (batch_size, 4) or self.flips.shape != (batch_size,):
            return False
        if not ((self.crops >= 0) & (self.crops <= 1)).all():
            return False
        if self.partners is None:
            return True
        if sorted(self.partners.tolist()) != list(range(batch_size)) or not 0 <= float(self.lam) <= 1:
            return False
        return self.box is None or (len(self.box) == 4 and all(0 <= int(edge) < 2**16 for edge in self.box))


def _count(folder: Path, pattern: str) -> int:
    """One more than the highest number among the names that match."""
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
        total_bytes = sum(path.stat().st_size for path in paths)
        sampled_digests = [digest_of_file(path) for path in paths[:: max(1, len(paths) // 64)]]
        self.fingerprint = digest_of_json([self.epochs, self.batches, total_bytes, sampled_digests])
        first = self.load(0, 0)
        last = self.load(0, self.batches - 1)
        self.batch_size, self.classes = first.logits.shape
        self.codec = "fp16" if first.logits.dtype == torch.float16 else "fp32"
        self.mix = first.mix
        self.images = (self.batches - 1) * self.batch_size + len(last.logits)

    def path(self, epoch: int, batch: int) -> Path:
        return self.folder / f"epoch_{epoch}" / f"batch_{batch}.tar"

    def load(self, epoch: int, batch: int) -> _BatchFile:
        path = self.path(epoch, batch)
        contents = load_plain(path)
        try:
            file = _BatchFile(*contents)
            if file.is_sound():
                return file
        except (AttributeError, TypeError, ValueError):
            pass
        raise RedistillError(f"{path} is not upstream's list of crops, flips, partners, λ, box and logits")


class UpstreamViews:
    """Upstream's labels, with the images, seed and crop size that they were made with and do not record."""

    def __init__(self, labels: UpstreamLabels, images: FolderSource, seed: int, image_size: int) -> None:
        if labels.images != len(images):
            raise RedistillError(
                f"{labels.folder} labels {labels.images} images, but {images.where} has {len(images)}. "
                "Name the folder that was relabelled."
            )
        self.labels, self.images, self.seed, self.image_size = labels, images, seed, image_size
        self._shapes = images.shapes(np.arange(len(images)))

    def read(self, only: Container[int] | None = None) -> Iterator[tuple[Plan, np.ndarray]]:
        """Each batch's plan and logits. `only` chooses batches, which are numbered straight through the epochs."""
        # Upstream stores no indices. They come from one sampler, whose generator runs on through the epochs.
        sampler = RandomSampler(range(len(self.images)), generator=torch.Generator().manual_seed(self.seed))
        for epoch in range(self.labels.epochs):
            for batch, indices in enumerate(BatchSampler(sampler, self.labels.batch_size, drop_last=False)):
                if only is None or epoch * self.labels.batches + batch in only:
                    yield self._batch(epoch, batch, np.array(indices, np.int64))

    def _batch(self, epoch: int, batch: int, indices: np.ndarray) -> tuple[Plan, np.ndarray]:
        labels, shapes = self.labels, self._shapes[indices]
        file, path = labels.load(epoch, batch), labels.path(epoch, batch)
        if file.logits.shape != (len(indices), labels.classes) or file.mix != labels.mix:
            raise RedistillError(
                f"{path} has {list(file.logits.shape)} logits and mix {file.mix}, but the first file implies "
                f"{[len(indices), labels.classes]} and {labels.mix}. It may be left from another run."
            )
        boxes = (file.crops.double().numpy() * shapes[:, [0, 1, 0, 1]]).round().astype(np.int64)
        boxes[:, 2:] = boxes[:, 2:].clip(1, shapes)
        mix: dict[str, Any] = {}
        if file.partners is not None:
            mix = {"partners": file.partners.long().numpy(), "lam": float(np.float32(file.lam))}
        if file.box is not None:
            mix["mix_box"] = tuple(int(edge) for edge in file.box)
            if max(file.box) > self.image_size:
                raise RedistillError(
                    f"{path} has a CutMix box that reaches {max(file.box)} px, so the crops were not "
                    f"{self.image_size} px. Set --image-size."
                )
        return Plan(indices, boxes, file.flips.bool().numpy(), **mix), file.logits.detach().float().numpy()


def opened(source: Path, max_gb: float) -> Path:
    """A folder as it is, or the contents of an archive."""
    if source.is_dir():
        return source
    if not is_archive(source):
        raise RedistillError(f"{source} is neither a folder nor a zip or tar archive. Name one of those.")
    return unpacked(source, max_gb)


def label_folder(folder: Path, source: Path) -> Path | None:
    """The one folder of upstream's labels, at any depth in `folder`, which holds the contents of `source`."""
    if is_upstream_folder(folder):
        return folder
    parents = {epoch.parent for epoch in folder.rglob("epoch_*/")}
    inner = [parent.relative_to(folder) for parent in sorted(parents) if is_upstream_folder(parent)]
    found = [path for path in inner if not any(map(is_junk, path.parts))]
    if len(found) > 1:
        raise RedistillError(
            f"{source} holds several label folders: {listed([str(path) for path in found])}. "
            f"Name one, such as {folder / found[0]}."
        )
    return folder / found[0] if found else None


def image_folder(folder: Path) -> Path:
    """The folder of class folders, below any that only wrap it."""
    while len(inner := list(image_folders(folder))) == 1:
        if entries(folder / inner[0]).images:  # A set of one class.
            break
        folder = folder / inner[0]
    return folder
