"""Tables of whole numbers, packed with a given number of bits for each column.

The least significant bit comes first.
"""

from functools import lru_cache

import numpy as np


def packed_size(rows: int, widths: np.ndarray) -> int:
    return -(-rows * int(widths.sum()) // 8)


def pack_bits(table: np.ndarray, widths: np.ndarray) -> bytes:
    """`table`: [rows, columns], each value from 0 to below 2 ** its column's width."""
    column = np.repeat(np.arange(len(widths)), widths)
    bit = np.arange(len(column)) - (np.cumsum(widths) - widths)[column]
    return np.packbits(((table[:, column] >> bit) & 1).astype(np.uint8), bitorder="little").tobytes()


def unpack_bits(data: bytes, rows: int, widths: np.ndarray) -> np.ndarray:
    """int64 [rows, columns]. A width may be up to 56."""
    size, first_bytes, shifts, masks = _positions(rows, widths.astype(np.int64).tobytes())
    words = np.ndarray((size + 1,), "<i8", data[:size] + bytes(8), strides=(1,)).copy()  # One starts at every byte.
    table = words.take(first_bytes)
    table >>= shifts
    table &= masks
    return table


@lru_cache(maxsize=16)
def _positions(rows: int, int64_widths: bytes) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The table's size, each number's first byte and bit, and each column's mask. Most batches share them."""
    widths = np.frombuffer(int64_widths, np.int64)
    starts = np.arange(rows)[:, None] * widths.sum() + (np.cumsum(widths) - widths)
    return packed_size(rows, widths), starts >> 3, starts & 7, (1 << widths) - 1
