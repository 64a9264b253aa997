# mypy: ignore-errors
"""Finding places on a GPU: the largest error, the worst element, and the box around the elements beyond a limit."""

from typing import NamedTuple

import triton
import triton.language as tl

from numdiff.measure.gpu.arithmetic import bits, one_if, real
from numdiff.measure.gpu.records import thread_max
from numdiff.measure.gpu.strips import by_vector


class Leader(NamedTuple):
    """The largest value that a program has met, the first flat index that has it, and the error allowed there."""

    size: object
    at: object
    allowed: object


@triton.jit
def may_lead(leader, tops, shared, corner):
    """Return in which threads a tile may hold the first of the largest values, given their largest in it.

    ``shared`` has the bits of the largest value that any program has told of. Only speed depends on when it did.
    """
    tops = tops.to(tl.float64)
    is_ahead = (tops > leader.size) | (tl.where(corner < leader.at, tops, -1.0) == leader.size)
    return is_ahead & (bits(tops) >= shared)


@triton.jit
def lead(leader, sizes, allowed, start, shared, K):
    """Return the leader after a strip of magnitudes, whose segments begin at ``start``."""
    top, position = tl.max(thread_max(sizes, K)), tl.arange(0, K.strip)[None, :]
    if top >= leader.size:
        first = tl.min(tl.where(sizes == top, position, K.strip), 1)
        at = tl.min(tl.where(first < K.strip, start + first, 1 << 62))
        if (top > leader.size) | (at < leader.at):
            there = leader.allowed
            if allowed is not None:
                here = position == tl.where(start + first == at, first, -1)[:, None]
                there = tl.max(tl.where(here, allowed, 0.0)).to(tl.float64)
            leader = Leader(top.to(tl.float64), at, there)
            tl.atomic_max(shared, bits(leader.size), sem="relaxed")
    return leader


@triton.jit
def widen_reaches(reaches, beyond, first, K):
    """Widen how far the elements beyond reach in each vector of a strip, from its segment's start and from its end."""
    position, hit = real(first + tl.arange(0, K.strip), K)[None, :], one_if(beyond, K)
    from_start = tl.max(by_vector(hit * (position + 1), K), 2)
    from_end = tl.max(by_vector(hit * (K.width - position), K), 2)
    return tl.maximum(reaches[0], from_start), tl.maximum(reaches[1], from_end)


@triton.jit
def widen_box(box, reaches, start, lengths, K):
    """Widen a record's box to hold the first and the last element beyond in each segment of a tile."""
    from_start, from_end = tl.max(reaches[0], 1).to(tl.int32), tl.max(reaches[1], 1).to(tl.int32)
    first, last = start + K.width - from_end, start + from_start - 1
    axis, length = 0, tl.load(lengths).to(tl.int64)
    while length > 1:
        _widen(box + 2 * axis, from_start > 0, first % length, last % length, length)
        first, last, axis = first // length, last // length, axis + 1
        length = tl.load(lengths + axis).to(tl.int64)


@triton.jit
def _widen(bounds, marked, low, high, length):
    tl.atomic_max(bounds, tl.max(tl.where(marked, high + 1, 0)), sem="relaxed")
    tl.atomic_max(bounds + 1, tl.max(tl.where(marked, length - low, 0)), sem="relaxed")


@triton.jit
def widen_inner_axes(box, beyond, start, K):
    """Widen the box, element by element, on the axes that repeat within a segment, whose ends do not bound them."""
    for axis in tl.static_range(K.inner_count):
        stride, length = K.inner_axes[axis][0], K.inner_axes[axis][1]
        phase = (start % (stride * length)).to(tl.int32)[:, None]
        index = (phase + tl.arange(0, K.strip)[None, :]) // stride % length
        _widen(box + 2 * axis, beyond, index, index, length)
