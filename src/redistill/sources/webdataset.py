"""WebDataset shards: tars in which the members `KEY.jpg` and `KEY.cls`, or `KEY.json`, are one sample."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources.archives import Member, members
from redistill.sources.group_columns import is_candidate, numbered
from redistill.sources.labels import choose_column, classes_in_column, is_usual
from redistill.sources.listing import Listing, is_image, is_junk
from redistill.sources.packed import Copy, Place
from redistill.store.catalog import Names

_TOP_MEMBERS = 200  # Enough to tell shards from class folders.


def _samples(archive: Path, found: Iterable[Member], place: Callable[[Member], Any]) -> dict[str, dict[str, Any]]:
    """By key and then by extension, which is all after the first dot: each image's `place`, and each label's bytes."""
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    contents: dict[str, Any] = {}
    for member in found:
        name = member.name
        if (is_image(name) or name.lower().endswith((".cls", ".json"))) and not any(map(is_junk, name.split("/"))):
            if name in contents:
                raise RedistillError(f"{archive} holds {name} twice. Give each sample a key of its own.")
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
    top = _samples(archive, islice(members(archive), _TOP_MEMBERS), lambda member: None)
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
    def place(shard: int, member: Member) -> Place:
        return copy(shard, member.chunks()) if member.offset is None else (shard, member.offset, member.size, False)

    names: list[str] = []
    places, labels = [], []
    field = "cls"
    groups: dict[str, dict[int, Any]] = defaultdict(dict)
    is_group = cache(partial(is_candidate, data=data))
    for shard, archive in enumerate(files):
        for key, sample in _samples(archive, members(archive), partial(place, shard)).items():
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
            with suppress(ValueError, RecursionError, AttributeError):  # Beside a `.cls`, a `.json` may hold anything.
                for name, value in json.loads(sample.get("json", "{}")).items():
                    if is_group(name):
                        groups[name][len(names)] = value
            names.append(f"{key}.{extension}")
            places.append(sample[extension])
            labels.append(label)
    if not names:
        raise RedistillError(f"{where} has labels but no images. Write its shards again.")
    classes, targets = classes_in_column(field, labels, where, data)
    columns = ((name, map(cells.get, range(len(names)))) for name, cells in groups.items())
    return Listing(classes, Names.of(names), targets, numbered(columns, data)), places


def _json(text: bytes, shown: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RedistillError(f"{shown} is not JSON: {error}. Write that shard again.") from None
