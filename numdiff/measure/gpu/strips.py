# mypy: ignore-errors
# Triton compiles what follows a return unless that is in an else.
# ruff: noqa: RET505
"""Loading a tile on a GPU, and working out its scale.

A tile is a block of ``[16 segments, K.width positions]``, padded with zeros. It is read a *strip* of ``K.strip``
positions at a time. A *vector* is ``K.vector`` neighbouring positions of one segment, which one thread loads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from numdiff.measure import tiles
from numdiff.measure.gpu.arithmetic import INF, one_if, real, reciprocal

SEGMENTS = tl.constexpr(tiles.SEGMENTS)


class Float8(NamedTuple):
    """The constants that decode an 8-bit type, since no GPU converts all of those."""

    shift: object  # It puts a code's fraction where float32's begins.
    factor: object  # It corrects the exponent's bias.
    largest: object
    infinity: object  # The code of +inf, or -1.
    nan: object  # The code of a NaN that is not above ``largest``, or -1.


class Tensors(NamedTuple):
    """The pointers to a request's data, of which the last two may be None, and each side's ``Float8`` or None."""

    old: object
    new: object
    reference: object
    noise: object
    old_float8: object
    new_float8: object
    reference_float8: object


class Grid(NamedTuple):
    """A ``Tiling``. Lengths along a row are in vectors, which proves to the compiler that loads are aligned."""

    rows: object
    columns: object
    height: object
    segment: object
    across: object  # The segments in each row of a tile.
    per_band: object  # The tiles side by side.


class Segments(NamedTuple):
    """Where the segments of a tile are."""

    start: object  # The flat index of each one's first element.
    length: object  # In vectors.


class Strip(NamedTuple):
    """The elements of a strip. Those that are not measured are 0."""

    old: object
    new: object
    base: object  # It is float64 if it was stored so, since the errors are taken from it.
    skipped: object
    both_nan: object
    mismatched: object
    bad_reference: object


@triton.jit
def by_vector(block, K):
    """Give each vector of a strip a last axis of its own."""
    return tl.reshape(block, (SEGMENTS, K.strip // K.vector, K.vector))


@triton.jit
def zero_by_vector(K):
    """Return a zero for each vector of a strip."""
    return real(tl.zeros((SEGMENTS, K.strip // K.vector), tl.float32), K)


@triton.jit
def find_segments(grid, tile, K):
    """Return a tile's first flat index, the segments that it measures, and the same moved back for its scale."""
    place, width = tl.arange(0, SEGMENTS), grid.across * grid.segment
    down, along = place // grid.across, place % grid.across * grid.segment
    top, left = tile // grid.per_band * grid.height, (tile % grid.per_band).to(tl.int64) * width
    corner = top * grid.columns + left
    start, whole = corner + (down * grid.columns + along), tl.where(down < grid.height, grid.segment, 0)
    room, inside = tl.minimum(grid.columns - left, width).to(tl.int32) - along, down < grid.rows - top
    back = tl.where(room > 0, tl.maximum(grid.segment - room, 0), width)
    moved = start - back - tl.where(inside, 0, grid.height * grid.columns)
    own = Segments(start * K.vector, tl.where(inside, tl.minimum(room, whole), 0))
    return corner * K.vector, own, Segments(moved * K.vector, whole)


@triton.jit
def load_stored(data, segments, first, other, K):
    """Load the strip from position ``first`` on, in the type that it is stored in, and pad it with ``other``."""
    position = (first + tl.arange(0, K.strip))[None, :]
    inside = position // K.vector < segments.length[:, None]
    return tl.load(data + segments.start[:, None] + position, inside, other)


@triton.jit
def prefetch(data, segments, K):
    """Start to bring a tile into the cache. On an H200 that saves up to a tenth of the time."""
    if K.ptx:
        line: tl.constexpr = 1024 // data.dtype.element_ty.primitive_bitwidth
        position = (tl.arange(0, (K.width + line - 1) // line) * line)[None, :]
        inside = position // K.vector < segments.length[:, None]
        pointers = data + tl.where(inside, segments.start[:, None] + position, 0)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def _decode(stored, float8, K):
    """Return stored values in the kernel's precision, or in float64 if they were stored so."""
    if stored.dtype == tl.uint8:
        codes = stored.to(tl.int32)
        magnitude = ((codes & 127) << float8.shift).to(tl.float32, bitcast=True) * float8.factor
        is_nan = (magnitude > float8.largest) | (codes == float8.nan)
        word = tl.where(is_nan, 0x7FC00000, magnitude.to(tl.int32, bitcast=True))
        word = tl.where(codes & 127 == float8.infinity, 0x7F800000, word)
        return real((word | codes >> 7 << 31).to(tl.float32, bitcast=True), K)
    elif stored.dtype == tl.int16:  # It is bfloat16, which Triton would compare in more instructions.
        return real((stored.to(tl.int32) << 16).to(tl.float32, bitcast=True), K)
    else:
        return stored if stored.dtype == tl.float64 else real(stored, K)


@triton.jit
def load_noise(tensors, segments, first, K):
    """Load a strip of the measured noise, padded with infinity."""
    return _decode(load_stored(tensors.noise, segments, first, 0x7F80, K), None, K)


@triton.jit
def load_strip(tensors, segments, first, K):
    """Load a strip of old, new and the base. The quick kernel takes every value to be finite."""
    old = _decode(load_stored(tensors.old, segments, first, 0, K), tensors.old_float8, K)
    new = _decode(load_stored(tensors.new, segments, first, 0, K), tensors.new_float8, K)
    base = old
    if K.reference:
        base = _decode(load_stored(tensors.reference, segments, first, 0, K), tensors.reference_float8, K)
    if K.careful:
        skipped = ~((tl.abs(old) < INF) & (tl.abs(new) < INF))
        both_nan, unusable = (old != old) & (new != new), skipped | ~(tl.abs(base) < INF)
        marks = skipped, both_nan, skipped & ~both_nan & (old != new), unusable & ~skipped
        old, new = tl.where(skipped, 0.0, old), tl.where(skipped, 0.0, new)
        return Strip(old, new, tl.where(unusable, 0.0, base), *marks)
    else:
        none = tl.zeros(old.shape, tl.int1)
        return Strip(old, new, base, none, none, none, none)


@triton.jit
def tile_scale(tensors, segments, K):
    """Return each segment's scale, as ``tiles.scales`` defines it, and the vectors in which it underflowed."""
    squares, filled_vectors = zero_by_vector(K), zero_by_vector(K)
    for first in tl.range(0, K.width, K.strip, loop_unroll_factor=K.scale_unroll):
        base = by_vector(load_strip(tensors, segments, first, K).base, K)
        squares += tl.sum(real(base, K) * real(base, K), 2)
        filled_vectors += one_if(tl.sum(tl.abs(base), 2) > 0, K)
    own = tl.sum(squares, 1) * reciprocal(real(tl.maximum(segments.length, 1) * K.vector, K), K)
    filled = tl.sum((own > 0).to(tl.int32))
    greater = tl.sum((own[None, :] > own[:, None]).to(tl.int32), 1)
    median = tl.min(tl.where(greater <= filled // 2, own, INF))
    typical = tl.minimum(tl.sum(own) * reciprocal(real(tl.maximum(filled, 1), K), K), 4 * median)
    return tl.sqrt(tl.maximum(own, typical)), tl.where(own[:, None] < K.least * K.least, filled_vectors, 0.0)
