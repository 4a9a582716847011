"""Which real images a teacher or an image set was made from, and which validation images are among them.

A manifest names the split: the whole set's fingerprint, the share held out, the seed, and any groups. The run folder
also keeps a number for each training image in `splits/`, which still serves when those images have changed or gone.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.sources.groups import find_groups
from redistill.sources.memory import SPLITS
from redistill.sources.source import Source
from redistill.sources.split import Split, held_out_mask, members_by_class
from redistill.store.files import digest_of_json, load_checked, pack_checked, write_whole
from redistill.store.manifest import MANIFEST, REAL_IMAGES, Spec, read_manifest

_IDENTITY = re.compile(r"(\S+)(?: less (\S+))?(?: with seed (\d+))?( grouped by \S+ as \S+)?")


class Origin(NamedTuple):
    fingerprint: str
    holdout: float
    """0 if the whole set was used."""
    seed: int
    folder: Path
    """The folder of the teacher or image set that was made from these real images."""
    grouping: str = ""
    """`Groups.identity`: empty if each image was held out by itself."""

    @property
    def group_column(self) -> str | None:
        return unquote(self.grouping.split()[2]) if self.grouping else None

    def record_in(self, run_dir: Path) -> Path:
        name = digest_of_json([self.fingerprint + self.grouping, self.holdout, self.seed if self.holdout else None])
        return run_dir / "splits" / f"{name}.safetensors"


def origins_of(spec: Spec, folder: Path) -> list[Origin]:
    """Empty for a stage that used no real images."""
    if (match := _IDENTITY.fullmatch(spec.inputs.get(REAL_IMAGES, ""))) is None:
        return []
    seed = int(match[3] or spec.settings.get("seed", 0))
    return [Origin(match[1], float(match[2] or 0), seed, folder, match[4] or "")]


def origin_of_weights(weights: str | None) -> list[Origin]:
    """For a file that squeeze wrote, and that still lies beside its manifest."""
    if weights is None or not os.path.isfile(path := os.path.expanduser(weights)):
        return []
    file = Path(path).resolve()
    with suppress(RedistillError):
        manifest = read_manifest(file.parent / MANIFEST)
        if manifest and file.name in manifest.files and not manifest.files[file.name].problem(file, deep=True):
            return origins_of(manifest.spec, file.parent)
    return []


def record(origin: Origin, split: Split, run_dir: Path) -> None:
    """`origin` must be that of `split`'s training images."""
    path = origin.record_in(run_dir)
    if not path.exists():
        deep = split.train.is_small
        notes = {"fingerprint": origin.fingerprint, "holdout": origin.holdout, "seed": origin.seed, "deep": deep}
        write_whole(path, pack_checked({"contents": torch.from_numpy(split.train.contents(deep))}, notes))


def overlap(
    val: Source, origins: Iterable[Origin], others: Sequence[Source], split: Split, run_dir: Path
) -> np.ndarray:
    """bool [images]: the validation images that are, or are copies of, those of `origins` or `others`."""
    seen = [(source.contents(source.is_small), source.is_small) for source in others]
    seen += [found for origin in set(origins) if (found := _contents(origin, split, run_dir))]
    if split.memory:
        seen.append((split.memory.images.contents(True), True))
        seen += [found for path in (split.memory.folder / SPLITS).glob("*") if (found := _recorded(path))]
    overlaps = np.zeros(len(val), bool)
    for contents, deep in seen:
        overlaps |= np.isin(val.contents(deep), contents)
    return overlaps


def _recorded(path: Path) -> tuple[np.ndarray, bool] | None:
    found = load_checked(path.read_bytes()) if path.is_file() else None
    return (found[0]["contents"].numpy(), found[1]["deep"]) if found else None


def _contents(origin: Origin, split: Split, run_dir: Path) -> tuple[np.ndarray, bool] | None:
    """A digest of each of the origin's images: from `splits/`, or else from the data set that holds the images."""
    for path in (origin.record_in(run_dir), origin.record_in(origin.folder.resolve().parent)):
        if found := _recorded(path):
            return found
    for name in ("listed_train", "listed_val"):
        with suppress(RedistillError):  # The images need not be on this machine.
            listed = getattr(split, name)
            if listed is not None and listed.fingerprint() == origin.fingerprint:
                whole = listed.readable(True) if split.settings.skip_unreadable else listed
                groups = find_groups(listed, members_by_class(listed), origin.group_column).numbers
                used = whole.subset(np.flatnonzero(~held_out_mask(whole, origin.holdout, origin.seed, groups)))
                return used.contents(used.is_small), used.is_small
    return None
