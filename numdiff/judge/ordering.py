"""Sorting for ``Rule(unordered=True)``: tied top-k indices may come in any order."""

import numpy as np

from numdiff.arrays import Array, MemorySource
from numdiff.dtypes import decode


def sorted_rows(array: Array) -> Array:
    """A copy, in memory, with the last axis in ascending order and every bit pattern kept."""
    if not array.shape or array.size == 0:
        return array
    raw = array.raw(0, array.size)
    order = decode(raw, array.dtype).reshape(-1, array.shape[-1]).argsort(axis=1, kind="stable")
    packed = array.dtype.bits == 4
    items = np.stack([raw & 15, raw >> 4], axis=-1) if packed else raw.view(f"V{array.dtype.bits // 8}")
    data = np.take_along_axis(items.reshape(order.shape), order, axis=1).reshape(-1).view(np.uint8)
    data = (data[::2] | data[1::2] << 4).astype(np.uint8) if packed else data
    return Array(array.dtype, array.shape, MemorySource(data))
