"""Fill preallocated tensors from a stream of rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from redistill.errors import RedistillError

# torch can hold these, but has few operations for them.
_PROMOTIONS = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def load_rows(
    reader: Iterable[Any], capacity: int, transform: Callable[[Any], Any] | None = None, *, batched: bool | None = None
) -> dict[str, torch.Tensor]:
    """Read up to `capacity` rows into one tensor a field, of shape [rows, ...].

    `reader` yields dicts or named tuples: single rows, or batches of rows if `batched` (by default, the reader's own
    `batched_output` attribute). `transform` maps each to another. Nothing is read past the capacity, and the reader is
    stopped (`stop` and `join`, or `close`) however this ends, so an endless reader is safe.
    """
    try:
        if isinstance(capacity, bool) or not isinstance(capacity, int | np.integer) or capacity < 1:
            raise RedistillError(f"load_rows needs a capacity of at least 1 row, but got {capacity!r}")
        if batched is None:
            batched = bool(getattr(reader, "batched_output", False))
        buffers: dict[str, torch.Tensor] = {}
        filled = 0
        for item in reader:
            fields = _fields(item if transform is None else transform(item), batched, filled)
            rows = len(next(iter(fields.values())))
            if count := min(rows, capacity - filled):
                _store(buffers, {name: values[:count] for name, values in fields.items()}, filled, capacity)
                filled += count
            if filled == capacity:
                return buffers
        if not filled:
            raise RedistillError("load_rows: the reader is empty: it gave no rows")
        return {name: buffer[:filled].clone() for name, buffer in buffers.items()}  # The copy frees the unused rest.
    finally:
        _stop(reader)


def _fields(item: Any, batched: bool, row: int) -> dict[str, torch.Tensor]:
    item = item._asdict() if hasattr(item, "_asdict") else item
    if not isinstance(item, Mapping) or not item:
        raise RedistillError(f"load_rows: row {row} is {item!r:.60}, where a dict or named tuple of fields is needed")
    fields = {name: _tensor(name, value, row) for name, value in item.items()}
    if not batched:
        return {name: values[None] for name, values in fields.items()}
    lengths = {name: len(values) if values.ndim else None for name, values in fields.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise RedistillError(f"load_rows: the fields of the batch at row {row} differ in length: {lengths}")
    return fields


def _tensor(name: str, value: Any, row: int) -> torch.Tensor:
    try:
        if not torch.is_tensor(value):
            array = np.asarray(value)
            # torch takes only writable arrays, in this machine's byte order and with no negative strides.
            usable = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
            value = torch.from_numpy(usable.reshape(array.shape))
    except (TypeError, ValueError) as error:
        raise RedistillError(
            f"load_rows: field {name!r} of row {row} is not numbers of one shape: {error!s:.80}"
        ) from None
    promoted: torch.Tensor = value.detach().to(_PROMOTIONS.get(value.dtype, value.dtype))
    if value.dtype == torch.uint64 and (promoted < 0).any():
        raise RedistillError(f"load_rows: field {name!r} of row {row} has a value too large for int64")
    return promoted


def _store(buffers: dict[str, torch.Tensor], fields: dict[str, torch.Tensor], row: int, capacity: int) -> None:
    if not buffers:
        buffers.update({name: values.new_empty(capacity, *values.shape[1:]) for name, values in fields.items()})
    if fields.keys() != buffers.keys():
        raise RedistillError(
            f"load_rows: row {row} has the fields {list(fields)}, but earlier rows had {list(buffers)}"
        )
    for name, values in fields.items():
        if values.shape[1:] != buffers[name].shape[1:]:
            raise RedistillError(
                f"load_rows: field {name!r} changes shape at row {row}, "
                f"from {tuple(buffers[name].shape[1:])} to {tuple(values.shape[1:])}"
            )
        if values.dtype != buffers[name].dtype:  # 1, then 1.5: widen rather than truncate.
            buffers[name] = buffers[name].to(torch.promote_types(values.dtype, buffers[name].dtype))
        buffers[name][row : row + len(values)] = values


def _stop(reader: Any) -> None:
    if hasattr(reader, "stop"):
        reader.stop()
        if hasattr(reader, "join"):
            reader.join()
    elif hasattr(reader, "close"):
        reader.close()
