"""Parquet files as Hugging Face writes them: a column of encoded images, and one of labels."""

import json
import mmap
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from redistill.errors import RedistillError, require_extra
from redistill.recipe.schema import Data
from redistill.sources.columns import Label, Unlabelled, choose_column, classes_of, is_usual, one_label, refuse_ids
from redistill.sources.index import Builder, indexed, parts_of
from redistill.sources.listing import Listing
from redistill.sources.members import Span
from redistill.sources.source import Parts
from redistill.store.files import digest
from redistill.store.names import Names

_PAGE_HEADER_BYTES = 1 << 16  # More than ever lies between two values of an uncompressed column.


class _Columns(NamedTuple):
    image: str
    label: str
    class_names: list[str]


class _Row(NamedTuple):
    image: Any
    label: Any
    offset: int | None
    """Where the image's bytes lie in the file, if they lie there uncompressed."""


def parquet_parts(files: Sequence[Path], where: str, data: Data) -> Parts:
    return parts_of(indexed(files, where, data, partial(_build, files, where, data)), where)


def _build(files: Sequence[Path], where: str, data: Data, builder: Builder) -> None:
    require_extra("pyarrow", "parquet", f"reading {where}")
    import pyarrow
    import pyarrow.parquet

    names = []
    places = []
    labels: list[Label | None] = []
    first = None
    for number, path in enumerate(files):
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
                columns = _columns(table.schema_arrow, str(path), data)
                first = first or columns
                if columns != first:
                    raise RedistillError(f"{path} has other columns or classes than {files[0]}. Read them apart.")
                for index, row in enumerate(_rows(table, path, columns)):
                    encoded, name = _image(row.image, f"{path}, row {index}")
                    names.append(f"row {index}/{name}")
                    labels.append(_label(row.label, columns, f"{path}, row {index}"))
                    if row.offset is None:
                        places.append(builder.copied(number, [encoded]))
                    else:
                        places.append(builder.in_place(number, Span(row.offset, len(encoded)), len(encoded)))
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise RedistillError(
                f"{path} is cut short, damaged, or not Parquet: {str(error).splitlines()[0].rstrip('.'):.120}. "
                "Copy or download it again."
            ) from None
    if first is None or not labels:
        raise RedistillError(f"{where} has no rows. Check the path.")
    known = [label for label in labels if label is not None]
    if not known:
        builder.add_problem("", Unlabelled(f"{where} has no labels. Use a split that has them."))
    elif len(known) < len(labels):
        missing = labels.index(None)
        row_name = names[missing].partition("/")[0]
        raise RedistillError(f"{builder.file_of(places[missing])}, {row_name} has no label. Label it, or leave it out.")
    else:
        classes, targets = classes_of(known, where, first.class_names)
        if not first.class_names:
            refuse_ids(first.label, data.label_column, len(classes), len(known), where)
        builder.add_part("", Listing(classes, Names.of(names), targets), places)


def _columns(schema: Any, where: str, data: Data) -> _Columns:
    from pyarrow import types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    class_names = _class_names(schema)
    images = [field.name for field in schema if holds_images(field.type)]
    image = choose_column("image", data.image_column, schema.names, images, where)
    if image not in images:
        raise RedistillError(f"{where}: its column {image!r} holds no image files. Set data.image_column to another.")
    others = [name for name in schema.names if name not in images]
    fitting = list(class_names)
    if not any(is_usual("label", name) for name in fitting):
        fitting += [name for name in others if is_usual("label", name)]
    label = choose_column("label", data.label_column, schema.names, fitting or others, where)
    return _Columns(image, label, class_names.get(label, []))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each `ClassLabel` column, from the notes that Hugging Face's `datasets` leaves."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _rows(table: Any, path: Path, columns: _Columns) -> Iterator[_Row]:
    """Parquet has no way to read one row alone. But an uncompressed image lies whole in the file, so we find it."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        for group in range(table.num_row_groups):
            cursor = _uncompressed_start(table.metadata.row_group(group), columns.image)
            for batch in table.iter_batches(256, [group], [columns.image, columns.label], use_threads=False):
                for image, label in zip(
                    batch[columns.image].to_pylist(), batch[columns.label].to_pylist(), strict=True
                ):
                    encoded = image["bytes"] if isinstance(image, dict) else image
                    offset = None
                    if cursor is not None and encoded:
                        found = contents.find(encoded, cursor, cursor + len(encoded) + _PAGE_HEADER_BYTES)
                        if found >= 0:
                            offset = found
                            cursor = found + len(encoded)
                    yield _Row(image, label, offset)


def _uncompressed_start(group: Any, column: str) -> int | None:
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema in (column, f"{column}.bytes") and chunk.compression == "UNCOMPRESSED":
            return chunk.dictionary_page_offset or chunk.data_page_offset
    return None


def _image(value: Any, where: str) -> tuple[bytes, str]:
    """Its bytes, and a file name: its own, or else one that only its copies share."""
    fields = value if isinstance(value, dict) else {"bytes": value}
    path = fields.get("path") or ""
    if fields["bytes"] is None:
        named = f", only the path {path}" if path else ""
        raise RedistillError(f"{where} has no image file{named}. Write the table again with its images embedded.")
    return fields["bytes"], posixpath.basename(path).replace("\0", "") or digest(fields["bytes"])


def _label(value: Any, columns: _Columns, where: str) -> Label | None:
    """None for a row without one, which a `ClassLabel` column marks with -1."""
    if value is None or (value == -1 and columns.class_names):
        return None
    return one_label(value, where)
