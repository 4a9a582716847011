"""WebDataset shards: the members `KEY.jpg` and `KEY.cls`, or `KEY.json`, are one sample."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources.columns import Label, Unlabelled, choose_column, classes_of, is_usual, one_label, refuse_ids
from redistill.sources.index import Builder
from redistill.sources.listing import Listing
from redistill.sources.tree import is_image
from redistill.store.names import Names

Archives = dict[Path, dict[str, int]]
"""For each archive, the place of each member."""
Sample = dict[str, int]
"""The place of each member by its extension, which is all that follows the first dot of its file name."""


def _samples(places: dict[str, int]) -> dict[str, Sample]:
    samples: dict[str, Sample] = defaultdict(dict)
    for name, place in places.items():
        extension = posixpath.basename(name).partition(".")[2]
        samples[name.removesuffix(f".{extension}")][extension] = place
    return samples


def _images_of(sample: Sample) -> list[str]:
    return [extension for extension in sample if is_image(f".{extension}")]


def is_webdataset(builder: Builder, archives: Archives, data: Data) -> bool:
    """Class folders may have a `.json` beside each image too, such as its boxes, but then it holds no label."""
    archive, places = next(iter(archives.items()))
    samples = {key: sample for key, sample in _samples(places).items() if _images_of(sample)}
    if any("cls" in sample for sample in samples.values()):
        return True
    key = next((key for key, sample in samples.items() if "json" in sample), None)
    if key is None:
        return False
    if data.label_column is not None or len(set(map(posixpath.dirname, samples))) == 1:
        return True
    fields = _json(builder, samples[key]["json"], f"{archive}/{key}.json")
    return not isinstance(fields, dict) or any(is_usual("label", field) for field in fields)


def add_samples(builder: Builder, archives: Archives, where: str, data: Data) -> None:
    names: list[str] = []
    image_places = []
    labels = []
    chosen_fields: dict[tuple[str, ...], str] = {}

    def label_field(fields: tuple[str, ...]) -> str:
        if fields not in chosen_fields:
            chosen_fields[fields] = choose_column("label", data.label_column, fields, fields, f"the .json of {where}")
        return chosen_fields[fields]

    for archive, places in archives.items():
        for key, sample in _samples(places).items():
            images = _images_of(sample)
            if not images and "cls" not in sample and not _looks_like_a_sample(key, names):
                continue
            shown = f"{archive}/{key}"
            if not images:
                raise RedistillError(f"{shown} has a label but no image. Write that shard again.")
            extension = images[0]
            if len(images) > 1 or data.image_column is not None:
                extension = choose_column("image", data.image_column, list(sample), images, shown)
            names.append(f"{key}.{extension}")
            image_places.append(sample[extension])
            labels.append(_label(builder, sample, shown, data, label_field))
    try:
        classes, targets = classes_of(labels, where)
    except Unlabelled as error:
        builder.add_problem("", error)
    else:
        for field in chosen_fields.values():
            refuse_ids(field, data.label_column, len(classes), len(labels), f"the .json of {where}")
        builder.add_part("", Listing(classes, Names.of(names), targets), image_places)


def _looks_like_a_sample(key: str, names: list[str]) -> bool:
    """A lone `.json` may be notes on the whole shard, such as `info.json`. A sample's key has a number in it."""
    return bool(names) and any(map(str.isdecimal, posixpath.basename(key)))


def _label(
    builder: Builder, sample: Sample, shown: str, data: Data, label_field: Callable[[tuple[str, ...]], str]
) -> Label:
    if "cls" in sample and (data.label_column in (None, "cls") or "json" not in sample):
        text = builder.read(sample["cls"], f"{shown}.cls").decode(errors="replace").strip()
        return one_label(int(text) if text.removeprefix("-").isdecimal() else text, f"{shown}.cls")
    if "json" not in sample:
        raise RedistillError(f"{shown} has an image but no .cls or .json with its label. Write that shard again.")
    value = _json(builder, sample["json"], f"{shown}.json")
    if isinstance(value, dict):
        value = value[label_field(tuple(value))]
    return one_label(value, f"{shown}.json")


def _json(builder: Builder, place: int, shown: str) -> Any:
    try:
        return json.loads(builder.read(place, shown))
    except (ValueError, RecursionError) as error:
        raise RedistillError(f"{shown} is not JSON: {error}. Write that shard again.") from None
