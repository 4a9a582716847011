"""Images embedded in Arrow tables: Parquet files, or a folder from Hugging Face's `save_to_disk`."""

import json
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError, require_extra
from redistill.recipe.schema import Data
from redistill.sources.labels import choose_column, classes_in_column, is_usual
from redistill.sources.listing import Listing
from redistill.sources.packed import Copy, PackedSource, Place
from redistill.store.catalog import Names
from redistill.store.files import digest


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
