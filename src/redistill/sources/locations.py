"""What form `data.train` or `data.val` has, and which of its splits is used for what."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from redistill.errors import RedistillError, listed
from redistill.recipe.schema import Data
from redistill.recipe.types import location_text
from redistill.runtime.console import first_time, say
from redistill.sources import hub, shards
from redistill.sources.archives import archive_parts
from redistill.sources.arrays import npz_parts
from redistill.sources.columns import Unlabelled
from redistill.sources.folder import FolderSource
from redistill.sources.listing import TRAIN_NAMES, VAL_NAMES, require_labels, split_folders
from redistill.sources.members import is_archive
from redistill.sources.parquet import parquet_parts
from redistill.sources.source import Parts, Source
from redistill.sources.spreadsheet import csv_parts
from redistill.sources.tree import DISK, is_image

_FORMS = (
    "It may be a folder of class folders, a zip or tar of one, WebDataset shards, Parquet files, a CSV, an .npz, "
    "or hf://datasets/OWNER/NAME."
)


def open_location(location: Path, data: Data, split: str) -> Source:
    """All its images or, if it holds splits, those for `split`."""
    return _required(_parts(location, data), location_text(location), split)


def open_own_val(location: Path, data: Data) -> Source | None:
    """The validation split that `location` holds beside its training split, if any."""
    if not (hub.is_hub(location) or location.exists() or shards.is_pattern(location)):
        return None
    parts = _parts(location, data)
    return _val(parts, location_text(location)) if len(parts) > 1 else None


def _required(parts: Parts, where: str, split: str) -> Source:
    if len(parts) == 1:
        (only,) = parts.values()
        return only()
    source = _train(parts, where) if split == "train" else _val(parts, where)
    if source is None:
        wanted = "training" if split == "train" else "labelled validation"
        raise RedistillError(
            f"{where} holds splits ({listed(list(parts))}), but no {wanted} split. Set data.{split} to one itself."
        )
    return source


def _say_once(line: str) -> None:
    if first_time(line):
        say(line)


def _called(parts: Parts, usual: Sequence[str]) -> list[str]:
    return [name for wanted in usual for name in parts if name.lower() == wanted]


def _train(parts: Parts, where: str) -> Source | None:
    for name in _called(parts, TRAIN_NAMES):
        _say_once(f"{where} holds the splits {listed(list(parts))}: training on {name}")
        return parts[name]()
    return None


def _val(parts: Parts, where: str) -> Source | None:
    for name in _called(parts, VAL_NAMES):
        try:
            source = parts[name]()
        except Unlabelled:
            _say_once(f"{where}: its split {name} has no labels, and is not used")
            continue
        _say_once(f"{where} holds the splits {listed(list(parts))}: validating on {name}")
        return source
    return None


def _parts(location: Path, data: Data) -> Parts:
    if hub.is_hub(location):
        return _hub_parts(location, data)
    if location.is_dir():
        return _folder_parts(location, data)
    if location.exists():
        return _file_parts([location], str(location), data)
    if shards.is_pattern(location):
        base, names, pattern = shards.matching(location)
        return _shard_parts(names, pattern, partial(_below, base), str(location), data)
    raise RedistillError(f"{location} is not a folder or a file: nothing is there. {_FORMS}")


def _below(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names]


def _folder_parts(folder: Path, data: Data) -> Parts:
    root = str(folder)
    if splits := split_folders(DISK, root):
        return {name: partial(_split_folder, folder, name) for name in splits}
    # With no classes, it may hold shards. A copy of a Hub repository may have a picture or two beside its tables.
    if len(list(islice(DISK.image_folders(root), 2))) < 2:
        names = shards.data_files(shards.files_below(folder))
        if names and (names[0].lower().endswith(".parquet") or not DISK.has_images(root)):
            return _shard_parts(names, None, partial(_below, folder), root, data)
    return {"": partial(FolderSource, folder)}


def _split_folder(folder: Path, split: str) -> Source:
    require_labels(DISK, str(folder), split)
    return FolderSource(folder / split)


def _hub_parts(location: Path, data: Data) -> Parts:
    where = location_text(location)
    repository, below = hub.find_dataset(where)
    if below in repository.files:
        return _file_parts(repository.fetch([below]), where, data)
    if shards.is_pattern(Path(below)):
        return _shard_parts(shards.matching_names(repository.files, below, where), below, repository.fetch, where, data)
    inside = [name for name in repository.files if not below or name.startswith(f"{below}/")]
    if names := shards.data_files(inside):
        return _shard_parts(names, None, repository.fetch, where, data)
    if images := list(filter(is_image, inside)):
        first, *_ = repository.fetch(images)
        return _folder_parts(first.parents[images[0].count("/")] / below, data)
    raise RedistillError(
        f"{where} has no Parquet files, archives or images. If a script builds this data set, "
        f"the Hub may have converted it: try hf://datasets/{repository.name}@refs/convert/parquet."
    )


def _shard_parts(
    names: list[str], pattern: str | None, fetch: Callable[[Sequence[str]], list[Path]], where: str, data: Data
) -> Parts:
    """Files whose names say which split they belong to. Only those of a split that is opened are fetched."""
    groups = shards.by_split(names, pattern, where)
    if len(groups) == 1:
        shards.require_all(names, pattern, where)
        return _file_parts(fetch(names), where, data)

    def open_group(split: str) -> Source:
        shards.require_all(groups[split], pattern, where)
        inner = f"{where} ({split})"
        parts = _file_parts(fetch(groups[split]), inner, data)
        return _required(parts, inner, "train" if split in TRAIN_NAMES else "val")

    return {split: partial(open_group, split) for split in groups}


def _file_parts(files: list[Path], where: str, data: Data) -> Parts:
    if missing := [str(file) for file in files if not os.path.isfile(file)]:
        raise RedistillError(f"{where} lacks the shard {listed(missing)}. Copy or download it again.")
    suffixes = {file.suffix.lower() for file in files}
    if all(map(is_archive, files)):
        return archive_parts(files, where, data)
    if suffixes == {".parquet"}:
        return parquet_parts(files, where, data)
    if len(files) > 1:
        raise RedistillError(
            f"{where} matches {listed([file.name for file in files])}. "
            "Several files are read together only if all are archives, or all are Parquet files."
        )
    if suffixes == {".npz"}:
        return npz_parts(files[0], where, data)
    if suffixes <= {".csv", ".tsv", ".txt"}:
        return csv_parts(files[0], data)
    raise RedistillError(f"{where} is a kind of file that is not read. {_FORMS}")
