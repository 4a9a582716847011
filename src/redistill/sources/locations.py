"""What form `data.train` or `data.val` has, and which of its splits is used for what."""

import fnmatch
import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from redistill.errors import RedistillError, listed, require_extra
from redistill.recipe.schema import Data
from redistill.recipe.types import location_text
from redistill.runtime.console import first_time, say
from redistill.sources import cards, hub, layout, shards
from redistill.sources.archives import is_archive, unpacked
from redistill.sources.arrays import npz_parts
from redistill.sources.arrow import embeds_images, read_tables, saved_parts
from redistill.sources.folder import FolderSource
from redistill.sources.labels import Unlabelled, is_usual
from redistill.sources.listing import (
    LAYOUT,
    TRAIN_NAMES,
    VAL_NAMES,
    entries,
    has_images,
    is_image,
    is_named_for_images,
    ranked,
    split_in,
)
from redistill.sources.packed import PackedSource
from redistill.sources.source import Parts, Source
from redistill.sources.table_sources import table_beside, table_parts, with_groups
from redistill.sources.webdataset import is_webdataset, read_webdataset

Fetch = Callable[[Sequence[str]], list[Path]]
"""Gives files of a folder or a repository, on disk."""

_FORMS = (
    "It may be a folder of class folders, a zip or tar of one, WebDataset shards, Parquet files, a CSV, an .npz, "
    "or hf://datasets/OWNER/NAME."
)


def open_location(location: Path, data: Data, split: str) -> Source:
    """The labelled images at `location` or, if it holds splits, those of `split`, which is `train` or `val`."""
    if not _is_there(location):
        raise RedistillError(f"data.{split}: {location} is not a folder or a file: nothing is there. {_FORMS}")
    return _require_split(_parts(location, data), location_text(location), split)


def open_own_val(location: Path, data: Data) -> Source | None:
    """The validation split that `location` holds beside its training split, if any."""
    parts = _parts(location, data) if _is_there(location) else {}
    return _choose_split(parts, location_text(location), "val") if len(parts) > 1 else None


def _is_there(location: Path) -> bool:
    return hub.is_hub(location) or location.exists() or shards.is_pattern(location)


def _require_split(parts: Parts, where: str, split: str) -> Source:
    """Opens the only part, or the one that serves as `split`: any name of a training or validation split."""
    if len(parts) == 1:
        return next(iter(parts.values()))().labelled()
    key = "train" if split_in(split) in TRAIN_NAMES else "val"
    if (source := _choose_split(parts, where, key)) is None:
        wanted = "training" if key == "train" else "labelled validation"
        raise RedistillError(
            f"{where} holds splits ({listed(list(parts))}), but no {wanted} split. Set data.{key} to one itself."
        )
    return source


def _choose_split(parts: Parts, where: str, split: str) -> Source | None:
    names = ranked(parts, TRAIN_NAMES if split == "train" else VAL_NAMES)
    if split == "train" and not all(names[0].lower() in name.lower() for name in names):
        raise RedistillError(f"{where} has several training splits: {listed(names)}. Name one, or match all with `*`.")
    for name in names:
        try:
            source = parts[name]().labelled()
        except Unlabelled:
            if split == "train":
                raise
            say_once(f"{where}: its split {name} has no labels, and is not used")
        else:
            use = "training" if split == "train" else "validating"
            say_once(f"{where} holds the splits {listed(list(parts))}: {use} on {name}")
            return source
    return None


def say_once(line: str) -> None:
    if first_time(line):
        say(line)


def _parts(location: Path, data: Data) -> Parts:
    if hub.is_hub(location):
        return _hub_parts(location_text(location), data)
    if location.is_dir():
        return _folder_parts(location, data)
    if location.exists():
        return _file_parts([location], str(location), data)
    base = next(parent for parent in location.parents if parent.is_dir())
    pattern = location.relative_to(base).as_posix()
    names = shards.matching(pattern, partial(shards.files_matching, base), str(location))
    return _shard_parts(names, pattern, partial(_below, base), str(location), data)


def _below(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names]


def _folder_parts(folder: Path, data: Data, unwrap: bool = False) -> Parts:
    if data.listing > 1 and (folder / cards.CARD).is_file():
        configs = cards.read_configs(folder / cards.CARD, str(folder))
        names = list(shards.files_below(folder)) if configs else []
        if configs and (parts := _card_parts(configs, None, names, partial(_below, folder), str(folder), data)):
            return parts
    levels = layout.wrappers(folder)
    inner = next((level for level in reversed(levels) if entries(level).folders), folder)
    root = inner if unwrap else folder
    if not layout.has_class_folders(root):
        wraps = inner != root and layout.has_class_folders(inner)
        advice = RedistillError(f"{folder} only wraps a data set. Name the folder {inner} in its place.")
        if wraps and layout.split_folders(inner):
            raise advice
        try:
            if parts := _parts_without_class_folders(folder, root, levels, data):
                return parts
        except RedistillError as error:
            if not wraps:
                raise
            raise RedistillError(f"{advice} Its own files give no labels: {error}") from None
        if wraps and is_named_for_images(inner.name):
            raise advice
    splits = layout.split_folders(root)
    return {name: partial(_split_folder, root, name, data) for name in splits} or _class_folders(root, data)


def _parts_without_class_folders(folder: Path, root: Path, levels: list[Path], data: Data) -> Parts:
    """Reads a saved data set, shards or tables. `levels` are `folder` and its wrapping folders, with `root`."""
    if parts := saved_parts(root, data):
        return parts
    # A copy of a Hub repository may have a picture or two beside its Parquet files.
    names = shards.data_files(shards.files_below(folder))
    if names and (names[0].lower().endswith(".parquet") or not has_images(folder)):
        return _shard_parts(names, None, partial(_below, folder), str(folder), data)
    tables = next(filter(None, map(layout.label_tables, levels)), None)
    return table_parts(tables, data) if tables else {}


def _split_folder(root: Path, split: str, data: Data) -> Source:
    folder = root / split
    if not layout.has_class_folders(folder) and (tables := layout.label_tables(folder)):
        parts = table_parts(tables, data)
    elif layout.is_labelled(root, split):
        parts = _class_folders(folder, data)
    elif data.listing == 1 or not (parts := table_beside(root, split, data)):
        raise Unlabelled(f"{folder} has no class folders with images in them. {LAYOUT.format(folder)}")
    return _require_split(parts, str(folder), split)


def _class_folders(folder: Path, data: Data) -> Parts:
    """The subfolders give the classes, unless a Hugging Face table has several labels within one subfolder."""
    if data.listing > 1 and (pair := layout.masks_in(folder)):
        raise RedistillError(
            f"{folder} has images in {pair[0]}, and masks or other pictures of them in {pair[1]}: these are not "
            "classes. Name a table of the images' paths and labels, or a folder of class folders."
        )
    if path := layout.metadata_table(folder):
        from redistill.sources.tables import Table

        with suppress(RedistillError):
            table = Table(path, data)
            if (data.label_column or is_usual("label", table.labels[0])) and table.cuts_across_folders():
                return table_parts({"": path}, data)
    return {"": lambda: with_groups(FolderSource(folder, data), data)}


def _hub_parts(where: str, data: Data) -> Parts:
    repository, below = hub.find_dataset(where)

    def inside(folder: str) -> list[str]:
        return [name for name in repository.files if not folder or name.startswith(f"{folder}/")]

    if below in repository.files:
        images = filter(is_image, inside(posixpath.dirname(below))) if layout.is_table(below) else []
        return _file_parts(repository.fetch([below, *images])[:1], where, data)
    if shards.is_pattern(Path(below)):
        names = shards.matching(below, partial(fnmatch.filter, repository.files), where)
        return _shard_parts(names, below, repository.fetch, where, data)
    if data.listing > 1 and cards.CARD in repository.files:
        configs = cards.read_configs(repository.fetch([cards.CARD])[0], where)
        is_stated = below in configs if below else bool(configs)
        if is_stated and (parts := _card_parts(configs, below, repository.files, repository.fetch, where, data)):
            return parts
    if names := shards.data_files(inside(below)):
        return _shard_parts(names, None, repository.fetch, where, data)
    is_saved = any(name.endswith(".arrow") for name in inside(below))
    if not is_saved and not any(map(is_image, inside(below))):
        raise RedistillError(
            f"{where} has no Parquet files, archives or images. If a script builds this data set, "
            f"the Hub may have converted it: try hf://datasets/{repository.name}@refs/convert/parquet."
        )
    names = [name for name in inside(below) if is_saved or is_image(name) or layout.is_table(name)]
    return _folder_parts(_fetched_folder(repository.fetch, names, below), data)


def _fetched_folder(fetch: Fetch, names: list[str], below: str) -> Path:
    return fetch(names)[0].parents[names[0].count("/")] / below


def _card_parts(
    configs: dict[str, cards.Config], name: str | None, names: list[str], fetch: Fetch, where: str, data: Data
) -> Parts:
    """The splits that a card gives for one configuration. Empty if it leaves them to the names of the folders."""
    splits = cards.files_by_split(configs[name] if name else cards.default_config(configs, where), names, where)

    def folder_of(files: list[str]) -> str:
        return posixpath.commonpath([posixpath.dirname(file) for file in files] or [""])

    def open_split(split: str) -> Source:
        shown, folder = f"{where} ({split})", folder_of(splits[split])
        beside = [file for file in names if file.startswith(posixpath.join(folder, ""))]
        if files := shards.data_files(splits[split]):
            shards.require_all([*files, *shards.data_files(beside)], None, where)
            return _require_split(_file_parts(fetch(files), shown, data), shown, split)
        if not (images := set(filter(is_image, splits[split]))) or images != set(filter(is_image, beside)):
            raise RedistillError(
                f"{shown}: the card's `data_files` match no shards, nor all the images of one folder. "
                f"Set data.train and data.val to the files or folders themselves."
            )
        beside = [file for file in beside if is_image(file) or layout.is_table(file)]
        return _require_split(_folder_parts(_fetched_folder(fetch, beside, folder), data), shown, split)

    is_one_folder = any(files and not folder_of(files) and not shards.data_files(files) for files in splits.values())
    return {} if is_one_folder else {split: partial(open_split, split) for split in splits}


def _shard_parts(names: list[str], pattern: str | None, fetch: Fetch, where: str, data: Data) -> Parts:
    """Files whose names say which split they belong to. Only those of a split that is opened are fetched."""
    groups = shards.by_split(names, pattern, where)

    def parts_of(group: list[str], shown: str) -> Parts:
        shards.require_all(group, pattern, where)
        return _file_parts(fetch(group), shown, data)

    def open_group(split: str) -> Source:
        return _require_split(parts_of(groups[split], f"{where} ({split})"), f"{where} ({split})", split)

    return parts_of(names, where) if len(groups) == 1 else {split: partial(open_group, split) for split in groups}


def _file_parts(files: list[Path], where: str, data: Data) -> Parts:
    if missing := [str(file) for file in files if not os.path.isfile(file)]:
        raise RedistillError(f"{where} lacks the shard {listed(missing)}. Copy or download it again.")
    if is_parquet := all(file.suffix.lower() == ".parquet" for file in files):
        require_extra("pyarrow", "parquet", f"reading {where}")
    if len(files) == 1 and (layout.is_table(files[0].name) or (is_parquet and not embeds_images(files[0], data))):
        return table_parts({"": files[0]}, data)
    if len(files) == 1 and files[0].suffix.lower() == ".npz":
        return npz_parts(files[0], where, data)
    if is_parquet:
        return {"": partial(PackedSource, files, where, data, read_tables)}
    if all(map(is_archive, files)):
        if is_webdataset(files[0], data):
            return {"": partial(PackedSource, files, where, data, read_webdataset)}
        return _folder_parts(unpacked(files, data.max_unpack_gb), data, unwrap=True)
    if len(files) == 1:
        raise RedistillError(f"{where} is a kind of file that is not read. {_FORMS}")
    raise RedistillError(
        f"{where} matches {listed([file.name for file in files])}. "
        "Several files are read together only if all are archives, or all are Parquet files."
    )
