"""Checking what the statistics do not show: equal bytes, arrays with no finite value, and the signs of zeros."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from numdiff.arrays import BLOCK_BYTES, Array, device_bytes
from numdiff.measure.threads import in_parallel

# Tensors that differ mostly do so at once, so the first block is small.
_FIRST_BLOCK = 1 << 16
_DEVICE_BLOCK = 256 << 20
_ZEROS_BLOCK = 1 << 20


def same_bytes(old: Array, new: Array, *, advance: Callable[[int], None] | None = None) -> bool:
    """Return whether two arrays of one shape have one dtype and equal bits. ``advance`` is told equal elements."""
    if old.dtype is not new.dtype:
        return False
    a, b, nbytes = device_bytes(old), device_bytes(new), old.nbytes
    if nbytes <= _FIRST_BLOCK and a is None:  # The usual case, among thousands.
        equal = _equal(old, new, (0, nbytes))
        if equal and advance:
            advance(old.size)
        return equal
    on_device = a is not None and b is not None and a.device == b.device
    compare = partial(_equal_on_device, a, b) if on_device else partial(_equal, old, new)
    block = _DEVICE_BLOCK if on_device else BLOCK_BYTES
    starts = [0, *range(_FIRST_BLOCK, nbytes, block)]
    spans = list(zip(starts, [*starts[1:], nbytes], strict=True))
    rest = map(compare, spans[1:]) if on_device else in_parallel(compare, spans[1:])
    for (start, stop), equal in zip(spans, chain([compare(spans[0])], rest), strict=True):
        if not equal:
            return False
        if advance:
            advance((stop - start) * 8 // old.dtype.bits)
    return True


def _equal(old: Array, new: Array, span: tuple[int, int]) -> bool:
    a, b = old.source.read(*span), new.source.read(*span)
    if a.size <= _FIRST_BLOCK:
        return a.tobytes() == b.tobytes()
    words = a.size // 8 * 8
    tails = a[words:].tobytes() == b[words:].tobytes()
    return tails and bool((a[:words].view(np.uint64) == b[:words].view(np.uint64)).all())


def _equal_on_device(old: Any, new: Any, span: tuple[int, int]) -> bool:
    """Compare a range on the device, in the widest words that the offsets allow, since torch makes a flag for each."""
    import torch

    a, b = old[span[0] : span[1]], new[span[0] : span[1]]
    if span[1] <= _FIRST_BLOCK:  # For so few bytes, making the views would take longer than they save.
        return torch.equal(a, b)
    size = math.gcd(8, a.storage_offset(), b.storage_offset(), len(a))
    a, b = (side.view(getattr(torch, f"int{8 * size}")) for side in (a, b))
    step = _DEVICE_BLOCK // 8
    return all(torch.equal(a[at : at + step], b[at : at + step]) for at in range(0, len(a), step))


def all_nan(array: Array) -> bool:
    """Return whether the array has elements, and each is NaN."""
    return _holds_throughout(array, np.isnan)


def none_finite(array: Array) -> bool:
    """Return whether the array has elements, and each is NaN or infinite."""
    return _holds_throughout(array, lambda values: ~np.isfinite(values))


def _holds_throughout(array: Array, test: Callable[[Any], Any]) -> bool:
    """Test the first value, which settles it for nearly every array, and then each block until one fails."""
    if not array.dtype.inexact or array.size == 0 or not test(array.values(0, 1)[0]):
        return False
    starts = range(0, array.size, _FIRST_BLOCK)
    return all(test(array.values(start, start + _FIRST_BLOCK)).all() for start in starts)


def flipped_zeros(old: Array, new: Array) -> int:
    """Count the places where two arrays of one shape have zeros of opposite signs."""
    if old.dtype.kind != new.dtype.kind or not old.dtype.inexact:
        return 0

    def count(start: int) -> int:
        a, b = (side.values(start, start + _ZEROS_BLOCK) for side in (old, new))
        a, b = a.view(a.real.dtype), b.view(b.real.dtype)
        return int(np.count_nonzero((a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))))

    return sum(in_parallel(count, range(0, old.size, _ZEROS_BLOCK)))
