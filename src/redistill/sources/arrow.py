"""Images embedded in Arrow tables: Parquet files, or a folder from Hugging Face's `save_to_disk`."""

import io
import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError, listed, require_extra
from redistill.recipe.schema import Data
from redistill.sources.decode import Unreadable, read_shape
from redistill.sources.group_columns import candidates, numbered
from redistill.sources.labels import choose_column, classes_in_column, is_usual, plain_name
from redistill.sources.listing import Listing
from redistill.sources.packed import Copy, PackedSource, Place
from redistill.sources.source import Parts
from redistill.store.catalog import Names
from redistill.store.files import digest

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def saved_parts(folder: Path, data: Data) -> Parts:
    """The splits of a folder from `save_to_disk`. Empty for any other folder."""
    if (folder / _SPLITS).is_file():
        splits = _from_json(folder / _SPLITS, lambda notes: list(map(str, notes["splits"])))
        return {split: partial(_open_saved, folder / split, data) for split in splits}
    is_saved = any(folder.glob("data*.arrow")) or ((folder / _STATE).is_file() and (folder / _INFO).is_file())
    return {"": partial(_open_saved, folder, data)} if is_saved else {}


def _open_saved(folder: Path, data: Data) -> PackedSource:
    require_extra("pyarrow", "datasets", f"reading {folder}")
    files = _from_json(folder / _STATE, lambda state: [folder / file["filename"] for file in state["_data_files"]])
    class_names = _from_json(folder / _INFO, _class_names)
    if missing := [file.name for file in files if not file.is_file()]:
        raise RedistillError(f"{folder} lacks the shard {listed(missing)}. Copy or download it again.")
    read = partial(read_tables, class_names=class_names)
    return PackedSource([*files, folder / _STATE, folder / _INFO], str(folder), data, read)


def _from_json(path: Path, take: Callable[[Any], Any]) -> Any:
    try:
        return take(json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        problem = "is damaged" if path.exists() else "is missing"
        raise RedistillError(f"{path} {problem}. Copy it again, or save the data set again.") from None


def _class_names(info: Any) -> dict[str, list[str]]:
    """The class names of each `ClassLabel` column, from the metadata that `datasets` writes."""
    features = {column: feature for column, feature in info["features"].items() if isinstance(feature, dict)}
    return {column: list(map(str, f["names"])) for column, f in features.items() if f.get("_type") == "ClassLabel"}


def embeds_images(file: Path, data: Data) -> bool:
    """False for a Parquet table of paths, whose binary columns may hold hashes or feature vectors."""
    from pyarrow.parquet import ParquetFile

    with _refusing_damage(file), ParquetFile(file) as table:
        binary = _binary_columns(table.schema_arrow)
        if data.image_column:
            return plain_name(data.image_column) in map(plain_name, binary)
        if not binary or any(is_usual("image", name) for name in binary):
            return bool(binary)
        rows = [row for batch in islice(table.iter_batches(1, columns=binary), 1) for row in batch.to_pylist()]
    for cell in (cell for row in rows for cell in row.values()):
        with suppress(Unreadable):
            return isinstance(cell, dict) or bool(read_shape(io.BytesIO(cell or b""), file.name))
    return False


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise RedistillError(
            f"{path} is cut short or damaged: {str(error).splitlines()[0].rstrip('.'):.120}. Copy it again."
        ) from None


def _record_batches(path: Path) -> tuple[Any, Iterable[Any]]:
    """The file's schema, and its rows in batches."""
    from pyarrow import ipc, memory_map, parquet

    if path.suffix == ".arrow":
        stream = ipc.open_stream(memory_map(str(path)))
        return stream.schema, stream
    table = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    return table.schema_arrow, table.iter_batches(256, use_threads=False)


def read_tables(
    paths: Sequence[Path], where: str, data: Data, copy: Copy, class_names: dict[str, list[str]] | None = None
) -> tuple[Listing, list[Place]]:
    """Without `class_names`, each file's metadata gives them. A JSON file in `paths` only keeps the cache fresh."""
    names, places = [], []
    cells: dict[str, list[Any]] = defaultdict(list)
    first = None
    for shard, path in enumerate(path for path in paths if path.suffix != ".json"):
        with _refusing_damage(path):
            schema, batches = _record_batches(path)
            image, label, label_names, groups = columns = _columns(schema, class_names, str(path), data)
            if columns != (first := first or columns):
                raise RedistillError(f"{path} has other columns or classes than {paths[0]}. Read them apart.")
            kept = list({label, *groups})
            for index, row in enumerate(row for batch in batches for row in batch.select([image, *kept]).to_pylist()):
                file = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
                if file["bytes"] is None:
                    raise RedistillError(f"{path}, row {index} has no image file. Save it with its images embedded.")
                # With no name of its own, it gets one that only its copies share.
                name = posixpath.basename(file.get("path") or "").replace("\0", "") or digest(file["bytes"])
                names.append(f"row {index}/{name}")
                places.append(copy(shard, [file["bytes"]]))
                for column in kept:
                    cells[column].append(row[column])
    if not names:
        raise RedistillError(f"{where} has no rows. Check the path.")
    classes, targets = classes_in_column(label, cells[label], where, data, label_names)
    return Listing(classes, Names.of(names), targets, numbered(((name, cells[name]) for name in groups), data)), places


def _binary_columns(schema: Any) -> list[str]:
    from pyarrow import types

    def is_binary(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind)

    return [field.name for field in schema if is_binary(field.type)]


def _columns(
    schema: Any, named: dict[str, list[str]] | None, where: str, data: Data
) -> tuple[str, str, list[str], list[str]]:
    """The column of images, that of labels, the labels' names if it is a `ClassLabel`, and the columns of groups."""
    if named is None:
        named = {}
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            named = _class_names(json.loads(schema.metadata[b"huggingface"])["info"])
    images = _binary_columns(schema)
    image = choose_column("image", data.image_column, schema.names, images, where)
    if image not in images:
        raise RedistillError(f"{where}: its column {image!r} holds no image files. Set data.image_column to another.")
    others = [name for name in schema.names if name not in images and not name.startswith("__index_level_")]
    fitting = [name for name in named if name in others]
    if not any(is_usual("label", name) for name in fitting):
        fitting += [name for name in others if is_usual("label", name)]
    label = choose_column("label", data.label_column, schema.names, fitting or others, where)
    return image, label, named.get(label, []), [name for name in candidates(others, data, where) if name != label]
