"""Image files that lie inside a few large files: WebDataset shards, Parquet, or a folder from `save_to_disk`.

Each is indexed once. A plain tar is then read where it lies, and the rest from a copy in the cache.
"""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from redistill.errors import RedistillError, require_extra
from redistill.recipe.schema import Data
from redistill.runtime.console import say
from redistill.sources.archives import Member, check_unpacked_size, members
from redistill.sources.cache import made_once, state_of
from redistill.sources.labels import choose_column, classes_in_column, is_usual
from redistill.sources.listing import Listing, is_image, is_junk
from redistill.sources.source import EncodedSource
from redistill.store.catalog import Names
from redistill.store.files import digest, load_checked, pack_checked

_TOP_MEMBERS = 200  # Enough to tell shards from class folders.

Place = tuple[int, int, int, bool]
"""An image's shard, offset and size, and whether that offset is in the copy."""
Copy = Callable[[int, Iterable[bytes]], Place]
"""Appends an image of a shard to the copy."""
Reader = Callable[[Sequence[Path], str, Data, Copy], tuple[Listing, list[Place]]]
"""Lists the images of some files, and says where each lies."""


class PackedSource(EncodedSource):
    def __init__(self, files: Sequence[Path], where: str, data: Data, read: Reader) -> None:
        """`read` is called only if the cache has no index of `files` as they are now."""

        def make(folder: Path) -> None:
            say(f"indexing {where}, once, into {folder}")
            with open(folder / "images.bin", "wb") as copied:

                def copy(shard: int, chunks: Iterable[bytes]) -> Place:
                    offset = copied.tell()
                    for chunk in chunks:
                        check_unpacked_size(where, copied.tell() + len(chunk), data.max_unpack_gb)
                        copied.write(chunk)
                    return shard, offset, copied.tell() - offset, True

                listing, places = read(files, where, data, copy)
            index = {"names": listing.names.text, "targets": listing.targets, "places": torch.tensor(places)}
            (folder / "index.safetensors").write_bytes(pack_checked(index, {"classes": listing.classes}))

        self._folder = made_once("indexes", files, [data.image_column, data.label_column], make)
        loaded = load_checked((self._folder / "index.safetensors").read_bytes())
        if loaded is None:
            raise RedistillError(f"the cache's index of {where} is damaged. Delete {self._folder}.")
        index, notes = loaded
        super().__init__(where, Listing(notes["classes"], Names.from_text(index["names"]), index["targets"]))
        self._files = list(files)
        self._places = index["places"]

    def path(self, position: int) -> str:
        return f"{self._files[self._places.numpy()[position, 0]]}/{self.names[position]}"

    def _size(self, position: int) -> int:
        return int(self._places[position, 2])

    @cached_property
    def sizes(self) -> torch.Tensor:
        return self._places[:, 2].contiguous()

    def _state(self) -> tuple[Path, str]:
        return self._folder, state_of(self._files)

    def _bytes(self, position: int) -> bytes:
        """No file stays open, so a source can be forked or pickled, and many shards need no more handles than one."""
        shard, offset, size, is_copied = self._places.numpy()[position].tolist()
        with open(self._folder / "images.bin" if is_copied else self._files[shard], "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)


def _samples(found: Iterable[Member], place: Callable[[Member], Any]) -> dict[str, dict[str, Any]]:
    """By key and then by extension, which is all after the first dot: each image's `place`, and each label's bytes."""
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    contents: dict[str, Any] = {}
    for member in found:
        name = member.name
        if (is_image(name) or name.lower().endswith((".cls", ".json"))) and not any(map(is_junk, name.split("/"))):
            if member.link is None:
                contents[name] = place(member) if is_image(name) else next(member.chunks(), b"")
            if (source := member.link or name) in contents:
                extension = posixpath.basename(name).partition(".")[2]
                samples[name.removesuffix(f".{extension}")][extension] = contents[source]
    return samples


def _images_of(sample: dict[str, Any]) -> list[str]:
    return [extension for extension in sample if is_image(f".{extension}")]


def is_webdataset(archive: Path, data: Data) -> bool:
    """Class folders may have a `.json` beside each image too, such as its boxes, but then it holds no label."""
    top = _samples(islice(members(archive), _TOP_MEMBERS), lambda member: None)
    if any("cls" in sample for sample in top.values()):
        return True
    samples = {key: sample for key, sample in top.items() if _images_of(sample)}
    key = next((key for key, sample in samples.items() if "json" in sample), None)
    if key is None:
        return False
    fields = _json(samples[key]["json"], f"{archive}/{key}.json")
    if data.label_column or not isinstance(fields, dict) or any(is_usual("label", field) for field in fields):
        return True
    folders = (posixpath.dirname(member.name) for member in members(archive) if is_image(member.name))
    return all(folder == posixpath.dirname(key) for folder in folders)


def read_webdataset(files: Sequence[Path], where: str, data: Data, copy: Copy) -> tuple[Listing, list[Place]]:
    """The members `KEY.jpg` and `KEY.cls`, or `KEY.json`, are one sample."""

    def place(shard: int, member: Member) -> Place:
        return copy(shard, member.chunks()) if member.offset is None else (shard, member.offset, member.size, False)

    names: list[str] = []
    places, labels = [], []
    field = "cls"
    for shard, archive in enumerate(files):
        for key, sample in _samples(members(archive), partial(place, shard)).items():
            shown = f"{archive}/{key}"
            if not (images := _images_of(sample)):
                if "cls" in sample or (names and any(map(str.isdecimal, posixpath.basename(key)))):
                    raise RedistillError(f"{shown} has a label but no image. Write that shard again.")
                continue  # Notes on the whole shard, such as `info.json`.
            extension = choose_column("image", data.image_column, list(sample), images, shown)
            if "cls" in sample and (data.label_column in (None, "cls") or "json" not in sample):
                label = sample["cls"].decode(errors="replace").strip()
                label = int(label) if label.removeprefix("-").isdecimal() else label
            elif "json" not in sample:
                raise RedistillError(f"{shown} has an image but no .cls or .json with its label. Write it again.")
            elif isinstance(label := _json(sample["json"], f"{shown}.json"), dict):
                field = choose_column("label", data.label_column, list(label), list(label), f"{shown}.json")
                label = label[field]
            names.append(f"{key}.{extension}")
            places.append(sample[extension])
            labels.append(label)
    if not names:
        raise RedistillError(f"{where} has labels but no images. Write its shards again.")
    classes, targets = classes_in_column(field, labels, where, data)
    return Listing(classes, Names.of(names), targets), places


def _json(text: bytes, shown: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RedistillError(f"{shown} is not JSON: {error}. Write that shard again.") from None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def open_arrow(paths: Sequence[Path], where: str, data: Data) -> PackedSource:
    """Parquet files, or one folder from `save_to_disk`."""
    require_extra(*(("datasets", "datasets") if paths[0].is_dir() else ("pyarrow", "parquet")), f"reading {where}")
    files = sorted(paths[0].glob("*.*")) if paths[0].is_dir() else paths
    return PackedSource(files, where, data, lambda _, *rest: _read_tables(paths, *rest))


def _record_batches(path: Path) -> tuple[Any, Iterable[Any]]:
    """The Arrow schema and record batches of a Parquet file, or of a folder from `save_to_disk`."""
    if path.is_dir():
        from datasets import Dataset

        dataset = Dataset.load_from_disk(str(path))
        return dataset.features.arrow_schema, dataset.with_format("arrow").iter(256)
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    return table.schema_arrow, table.iter_batches(256, use_threads=False)


def _read_tables(paths: Sequence[Path], where: str, data: Data, copy: Copy) -> tuple[Listing, list[Place]]:
    import pyarrow

    names, places, labels = [], [], []
    first = None
    for shard, path in enumerate(paths):
        try:
            schema, batches = _record_batches(path)
            image, label, class_names = columns = _columns(schema, str(path), data)
            if columns != (first := first or columns):
                raise RedistillError(f"{path} has other columns or classes than {paths[0]}. Read them apart.")
            rows = (row for batch in batches for row in batch.select([image, label]).to_pylist())
            for index, row in enumerate(rows):
                file = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
                if file["bytes"] is None:
                    raise RedistillError(f"{path}, row {index} has no image file. Save it with its images embedded.")
                # With no name of its own, it gets one that only its copies share.
                name = posixpath.basename(file.get("path") or "").replace("\0", "") or digest(file["bytes"])
                names.append(f"row {index}/{name}")
                places.append(copy(shard, [file["bytes"]]))
                labels.append(row[label])
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise RedistillError(
                f"{path} is cut short or damaged: {str(error).splitlines()[0].rstrip('.'):.120}. Copy it again."
            ) from None
    if not labels:
        raise RedistillError(f"{where} has no rows. Check the path.")
    classes, targets = classes_in_column(label, labels, where, data, class_names)
    return Listing(classes, Names.of(names), targets), places


def _columns(schema: Any, where: str, data: Data) -> tuple[str, str, list[str]]:
    """The column of images, that of labels, and the labels' names if it is a `ClassLabel`."""
    from pyarrow import types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    named: dict[str, list[str]] = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                named[column] = [str(name) for name in feature["names"]]
    images = [field.name for field in schema if holds_images(field.type)]
    image = choose_column("image", data.image_column, schema.names, images, where)
    if image not in images:
        raise RedistillError(f"{where}: its column {image!r} holds no image files. Set data.image_column to another.")
    others = [name for name in schema.names if name not in images]
    fitting = list(named)
    if not any(is_usual("label", name) for name in fitting):
        fitting += [name for name in others if is_usual("label", name)]
    label = choose_column("label", data.label_column, schema.names, fitting or others, where)
    return image, label, named.get(label, [])
