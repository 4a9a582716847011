"""Which columns name each image's patient, video or other group."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.sources.labels import chosen_group_column, is_blank, plain_name

GROUP_WORDS = (
    *("patient", "participant", "subject", "person", "individual", "donor", "animal", "user", "signer", "writer"),
    *("case", "study", "lesion", "specimen", "slide", "exam", "series", "scan", "session", "observation", "encounter"),
    *("video", "vid", "clip", "recording", "sequence", "seq", "track", "burst", "scene", "group"),
)
"""The usual names of group columns, with wider groups first."""
_ALWAYS_GROUPS = {"patient", "participant", "video"}
_NAME = re.compile(
    rf"(?:original|source|anon)?({'|'.join(GROUP_WORDS)})s?((?:instance)?u{{0,2}}id|no|nr|num|number|name|code|key|index)?s?"
)
_FEWEST_IDS = 10  # A bare `group` or `scene` with fewer values holds a kind, such as `control` or `indoor`.

GroupColumns = dict[str, torch.Tensor]
"""By column, int64 [images]: a number for each group, or -1 where the cell is blank."""


def is_candidate(column: str, data: Data) -> bool:
    if chosen := chosen_group_column(data):
        return plain_name(column) == plain_name(chosen)
    return _NAME.fullmatch(plain_name(column)) is not None


def candidates(columns: Sequence[str], data: Data, where: object) -> list[str]:
    """The column that the recipe chose, or those with a usual name."""
    found = [column for column in columns if is_candidate(column, data)]
    if (chosen := chosen_group_column(data)) and not found:
        raise RedistillError(
            f"{where} has no column {chosen!r}. Its columns are {listed(list(columns), 30)}. Set data.group_column."
        )
    return found


def rank(column: str) -> int:
    match = _NAME.fullmatch(plain_name(column))
    return GROUP_WORDS.index(match[1]) if match else 0


def numbered(columns: Iterable[tuple[str, Iterable[Any]]], data: Data) -> GroupColumns:
    """Numbers the groups in each candidate column, given as its name and its cells."""
    found = {}
    for column, cells in columns:
        texts = ["" if cell is None else str(cell).strip() for cell in cells]
        ids = {text: text.casefold().removesuffix(".0") for text in dict.fromkeys(texts) if not is_blank(text)}
        numbers = {name: number for number, name in enumerate(dict.fromkeys(ids.values())) if name != "unknown"}
        match = _NAME.fullmatch(plain_name(column))
        may_be_a_kind = match and not match[2] and match[1] not in _ALWAYS_GROUPS and len(numbers) < _FEWEST_IDS
        if chosen_group_column(data) or not may_be_a_kind:
            found[column] = torch.tensor([numbers.get(ids.get(text, ""), -1) for text in texts], dtype=torch.int64)
    return found
