"""The images that must stay on one side of a held-out split: those of one patient or video, and near copies."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import torch

from redistill.errors import RedistillError
from redistill.runtime.console import say
from redistill.sources.cache import Facts, remembered
from redistill.sources.group_columns import rank
from redistill.sources.near_copies import fills_a_class, joined, near_copies
from redistill.sources.source import EncodedSource, Source
from redistill.store.files import digest, digest_of_json

_WORDS_IN_NAMES = ("patient", "participant", "subject", "person", "case", "lesion", "video", "vid", "clip", "burst")
_NEARLY_ALL = 0.95


class Groups(NamedTuple):
    numbers: np.ndarray | None = None
    """int64, by position in the whole collection: equal for the images of one group. None if each image is alone."""
    identity: str = ""
    """What the groups add to the split's identity."""
    reason: str = "data.group_column is null, so each image is held out by itself"


def find_groups(source: Source, classes: list[np.ndarray], column: str | None) -> Groups:
    """`classes` holds the indices of each class's images, and `column` is `data.group_column`."""
    if column is None:
        return Groups()
    if column != "auto" and not source.group_columns:
        raise RedistillError(
            f"data.group_column is {column!r}, but {source.where} has no table with that column. "
            "Set data.train to the table, or leave the key out."
        )
    cells = {name: digest(ids.numpy().tobytes()) for name, ids in sorted(source.group_columns.items())}
    state = digest_of_json([source.fingerprint(), source.pixel_sample, cells])
    tensors, notes = remembered("groups", Path(source.where), column, state, lambda: _find(source, classes, column))
    reason = f"data.group_column is {column}: {notes['reason']}"
    if not notes["identity"]:
        return Groups(reason=reason)
    return Groups(tensors["numbers"].numpy(), f" grouped by {quote(column, safe='')} as {notes['identity']}", reason)


def _find(source: Source, classes: list[np.ndarray], column: str) -> Facts:
    alone = np.arange(len(source))
    groups, reasons = alone, []
    for cause, ids in _evidence(source, classes):
        _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
        own = np.where(ids >= 0, firsts[places], alone)
        merged = joined(groups, np.stack([alone, own]))
        if (merged == groups).all():
            continue
        if fills_a_class(merged, classes, _NEARLY_ALL).mean() <= 0.5:
            sizes = np.bincount(own)
            groups = merged
            reasons.append(f"{cause} keeps {sizes[sizes > 1].sum():,} images together in {(sizes > 1).sum():,} groups")
        elif column != "auto" and cause.startswith("the column"):
            raise RedistillError(
                f"{source.where}: under {cause}, most classes are one group each, so none can be held out. "
                "Set data.val to other images, or choose another data.group_column."
            )
        else:
            reasons.append(f"{cause} is not used, as it would make most classes one group each")
    reason = "; ".join(reasons) or "no images share a patient or a video, and none are near copies"
    numbers = np.zeros(int(source.positions.max()) + 1, np.int64)
    numbers[source.positions.numpy()] = groups
    notes = {"reason": reason, "identity": "" if groups is alone else digest(numbers.tobytes())}
    return {"numbers": torch.from_numpy(numbers)}, notes


def _evidence(source: Source, classes: list[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Each cause for which images belong together, with int64 [images]: their ids, or -1 for none."""
    positions = source.positions.numpy()
    for name in sorted(source.group_columns, key=lambda name: (rank(name), name)):
        yield f"the column {name}", source.group_columns[name].numpy()[positions]
    orders = [np.arange(len(source))]
    if isinstance(source, EncodedSource):
        names = np.array([name.lower() for name in source.names], object)[positions].tolist()
        text = "\n".join(names)
        for word in (word for word in _WORDS_IN_NAMES if word in text):
            matches = map(re.compile(rf"(?<![a-z]){word}[-_ ]?(?:id[-_ ]?)?(\d{{1,18}})").search, names)
            yield f"the number after `{word}` in the paths", np.array([int(m[1]) if m else -1 for m in matches])
        orders.append(_counting_order(names))
    if not source.is_small:
        say(f"reading {source.where}, once, to find near copies. data.val or data.group_column=null would skip this")
    yield "the search for near copies", near_copies(source.thumbnails()[positions], classes, orders)


def _counting_order(names: list[str]) -> np.ndarray:
    """Sorted by their last number, so that `frame9` comes just before `frame10`."""
    stems = (name.rpartition(".")[0] for name in names)
    keys = [(stem.rstrip("0123456789"), len(stem), stem) for stem in stems]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))
