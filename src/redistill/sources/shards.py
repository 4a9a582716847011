"""A data set in several files: which files are meant, which split each belongs to, and whether one is missing."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from redistill.errors import RedistillError, listed
from redistill.sources.archives import SUFFIXES
from redistill.sources.layout import is_table
from redistill.sources.listing import TRAIN_NAMES, VAL_NAMES, is_junk, ranked, split_in

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")  # WebDataset's shard-{000..099}.tar
# shard-0001.tar.gz, or train-00001-of-00004.parquet
_NUMBERED = re.compile(r"(.*?)(\d+)(-of-(\d{1,6})\D.*|\.(?:[a-z]+\.)?[a-z]+2?)")


def is_pattern(location: Path) -> bool:
    return re.search(r"[*?[]", str(location)) is not None or _RANGE.search(str(location)) is not None


def files_matching(folder: Path, pattern: str) -> Iterator[str]:
    """The files below `folder` that match. Its own name is plain text, even with `[` or `*` in it."""
    return (name for name in glob.glob(pattern, root_dir=folder, recursive=True) if not (folder / name).is_dir())


def matching(pattern: str, find: Callable[[str], Iterable[str]], where: str) -> list[str]:
    """The files that `pattern` names. `find` gives those of a glob, which has no range."""
    found = {name for expanded in _expanded(pattern) for name in find(expanded)}
    if not found:
        raise RedistillError(f"{where} matches no file. Check the path.")
    _refuse_missing([name for name in _expanded(pattern) if not is_pattern(Path(name)) and name not in found], where)
    return sorted(found)


def _expanded(pattern: str) -> Iterator[str]:
    match = _RANGE.search(pattern)
    if match is None:
        yield pattern
        return
    first, last = match.groups()
    if int(last) - int(first) > 1_000_000:
        raise RedistillError(f"{pattern} names over a million shards. Check its range.")
    for number in range(int(first), int(last) + 1):
        yield from _expanded(f"{pattern[: match.start()]}{number:0{len(first)}d}{pattern[match.end() :]}")


def files_below(folder: Path) -> Iterator[str]:
    for place, _, files in os.walk(folder):
        below = Path(place).relative_to(folder).as_posix()
        yield from (name if below == "." else f"{below}/{name}" for name in files)


def data_files(names: Iterable[str]) -> list[str]:
    """Of a folder's or repository's files, those that hold its data set."""
    shards = [name for name in names if name.lower().endswith((".parquet", ".npz", *SUFFIXES)) and not is_table(name)]
    shards = [name for name in shards if not any(map(is_junk, name.split("/")))]
    kinds = (sorted(name for name in shards if name.lower().endswith(kind)) for kind in (".parquet", SUFFIXES, ".npz"))
    return next(filter(None, kinds), [])


def _split_of(name: str) -> str:
    """`data/train_extra-00001-of-00004.parquet` and `train_extra/1.tar` are both of `train_extra`."""
    stem = re.sub(r"(\d+-of-\d+[^/]*|\d*(\.tar)?\.\w+)$", "", name)
    parts = [re.sub(r"(?<=part)\d+$", "", part) for part in stem.split("/") if split_in(part)]
    tokens = [token for token in re.split(r"[-_. ]", "_".join(parts)) if not re.fullmatch(r"\d*|[0-9a-f]{8,}", token)]
    return "_".join(reversed(dict.fromkeys(reversed(tokens)))) or "other"


def by_split(names: list[str], pattern: str | None, where: str) -> dict[str, list[str]]:
    """`pattern` is what the user wrote to match `names`, or None for all of a folder or repository."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[_split_of(name)].append(name)
    if pattern is not None:
        is_one_split = not ranked(groups, VAL_NAMES) and len(ranked(groups, TRAIN_NAMES)) < 2
        return {"": names} if is_one_split or split_in(pattern.rpartition("/")[2]) else groups
    variants = {_variant(name) for name in list(filter(split_in, names)) or names}
    if len(variants) > 1:
        raise RedistillError(
            f"{where} holds several data sets: {listed(sorted(name or '.' for name in variants), 10)}. "
            "Add one's folder to the path, or match its files with `*`."
        )
    return groups


def _variant(name: str) -> str:
    """A file's folder, without the parts that are splits or numbers. The Hub calls it a configuration."""
    return "/".join(part for part in name.split("/")[:-1] if not split_in(part) and not part.isdecimal())


def require_all(names: list[str], pattern: str | None, where: str) -> None:
    """Refuse if the numbers in `names` show that a shard is missing, other than one that `pattern` leaves out."""
    if (cut := re.search(r"(?:^|/)(partial[-/]\w+)", names[0])) and cut[1] not in where:
        raise RedistillError(
            f"{where} has only the start of a split, in {cut[1]}: the Hub cuts its Parquet export of a large one. "
            "Use the data set's own files, or add that folder to the path to use this part."
        )
    if pattern is not None and _RANGE.search(pattern):
        return  # A range has named every shard.
    missing = [name for name in _gaps(names) if pattern is None or fnmatchcase(name, pattern)]
    _refuse_missing(missing, where)


def _gaps(names: list[str]) -> Iterator[str]:
    series: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1], match[4] or match[3]].append(match)
    for matches in series.values():
        prefix, digits, suffix, total = min(matches, key=lambda match: len(match[2])).groups()
        numbers = {int(match[2]) for match in matches}
        if total:
            expected = range(1, int(total) + 1) if int(total) in numbers else range(int(total))
        else:  # Numbers that lie far apart are years or ids, not a count.
            expected = range(min(numbers), max(numbers)) if max(numbers) < 10 * len(numbers) else range(0)
        yield from (f"{prefix}{number:0{len(digits)}d}{suffix}" for number in expected if number not in numbers)


def _refuse_missing(missing: list[str], where: str) -> None:
    if missing:
        raise RedistillError(
            f"{where} lacks the shard {listed(missing)}. Copy or download it again, "
            "or name only the shards that you want, as in shard-00[0-2].tar."
        )
