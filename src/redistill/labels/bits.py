"""Tables of whole numbers, packed with a given number of bits for each column.

The least significant bit comes first.
"""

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
    size = packed_size(rows, widths)
    words = np.ndarray((size + 1,), "<i8", data[:size] + bytes(8), strides=(1,)).copy()  # One starts at every byte.
    starts = np.arange(rows)[:, None] * widths.sum() + (np.cumsum(widths) - widths)
    table = words.take(starts >> 3)
    table >>= starts & 7
    table &= (1 << widths) - 1
    return table
