"""The questions that need no measuring, each answered at the first block that settles it."""

from collections.abc import Callable

import numpy as np

from numdiff.arrays import BLOCK_BYTES, Array, Bytes

# Tensors that differ mostly do so at once, so blocks start small and grow.
_FIRST_BLOCK = 1 << 16


def same_bytes(old: Array, new: Array, *, advance: Callable[[int], None] | None = None) -> bool:
    """Whether two arrays of one shape have one dtype and equal bits. ``advance`` hears of equal elements."""
    if old.dtype is not new.dtype:
        return False
    start, block, nbytes = 0, _FIRST_BLOCK, old.nbytes
    while start < nbytes:
        stop = min(start + block, nbytes)
        if not _equal(old.source.read(start, stop), new.source.read(start, stop)):
            return False
        if advance:
            advance((stop - start) * 8 // old.dtype.bits)
        start, block = stop, min(4 * block, BLOCK_BYTES)
    return True


def _equal(a: Bytes, b: Bytes) -> bool:
    if a.size <= _FIRST_BLOCK or a.size % 8:
        return a.tobytes() == b.tobytes()
    return bool((a.view(np.uint64) == b.view(np.uint64)).all())


def all_nan(array: Array) -> bool:
    """Whether there are elements, and each is NaN."""
    size = array.size
    if not array.dtype.inexact or size == 0:
        return False
    first = array.values(0, 1)[0]
    if first == first:
        return False
    return all(
        np.isnan(array.values(start, start + _FIRST_BLOCK)).all() for start in range(0, size, _FIRST_BLOCK)
    )
