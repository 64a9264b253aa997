# mypy: ignore-errors
"""Loading a tile on a GPU, and its scales. A tile is ``[16 segments, WIDTH positions]``, padded with 0.

Each thread holds whole columns, so work along axis 0 stays in its registers. ``grid`` is the matrix's rows and
columns, a tile's height and a segment's length. ``K`` is the ``Variant`` that is being compiled.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def bits(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def real(x, K: tl.constexpr):
    return x.to(tl.float64 if K.careful else tl.float32)


@triton.jit
def inverse_root(x):
    return 1.0 / tl.sqrt(x) if x.dtype == tl.float64 else tl.math.rsqrt(x)


@triton.jit
def locate(number, grid, K: tl.constexpr):
    """A tile's first element, row and column, and how many rows and columns it shares with earlier tiles."""
    rows, columns, height, segment = grid
    width = segment * K.across
    per_band = ((columns + width - 1) // width).to(tl.int32)
    top, left = number // per_band * height, (number % per_band).to(columns.dtype) * width
    above, before = tl.maximum(top + height - rows, 0), tl.maximum(left + width - columns, 0)
    if not K.even:
        top, left = top - above, left - before
    return top * columns + left, top, left, above, before


@triton.jit
def offset(place, grid, K: tl.constexpr):
    """Of the segment at ``place``, from its tile's first element."""
    return place // K.across * grid[1] + place % K.across * grid[3]


@triton.jit
def _load(side, tile, place, grid, K: tl.constexpr):
    """Values and bit patterns. ``side`` is the data, and the table that decodes an 8-bit type."""
    position = tl.max_contiguous(tl.arange(0, K.width), 2)[None, :]
    pointers = side[0] + tile[0] + offset(place, grid, K) + position
    inside = (place < grid[2] * K.across) & (position < grid[3])
    stored = tl.load(pointers) if K.even else tl.load(pointers, inside, 0)
    if stored.dtype == tl.uint8:
        values, pattern = tl.load(side[1] + stored.to(tl.int32)), stored
    elif stored.dtype == tl.int16:  # bfloat16, whose subnormal values Triton's interpreter converts wrongly.
        values, pattern = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True), stored
    elif stored.dtype == tl.float16:
        values, pattern = stored.to(tl.float32), stored.to(tl.int16, bitcast=True)
    else:
        values, pattern = stored, bits(stored)
    return values, pattern


@triton.jit
def load_whole(sides, tile, place, grid, K: tl.constexpr):
    """Old, new and the base in some segments; who mismatches; marks from ``skipped`` to ``bad_reference``."""
    old, old_bits = _load(sides[0], tile, place, grid, K)
    new, new_bits = _load(sides[1], tile, place, grid, K)
    old, new = real(old, K), real(new, K)
    base = _load(sides[2], tile, place, grid, K)[0] if K.reference else old
    skipped = ~((tl.abs(old) < INF) & (tl.abs(new) < INF))
    both_nan, unusable = (old != old) & (new != new), skipped | ~(tl.abs(base) < INF)
    marks = (skipped, skipped & ~both_nan & (old != new), both_nan, unusable & ~skipped)
    if K.careful:
        old, new, base = (
            tl.where(skipped, 0.0, old),
            tl.where(skipped, 0.0, new),
            tl.where(unusable, 0.0, base),
        )
    return old, new, base, old_bits != new_bits if K.bitwise else marks[1], marks


@triton.jit
def load_fresh(sides, tile, place, grid, K: tl.constexpr):
    """The same, but what an earlier tile has measured is 0, which adds to no total."""
    old, new, base, broken, marks = load_whole(sides, tile, place, grid, K)
    if not K.even:
        fresh = (place // K.across >= tile[3]) & (
            place % K.across * grid[3] + tl.arange(0, K.width) >= tile[4]
        )
        old, new, base = tl.where(fresh, old, 0.0), tl.where(fresh, new, 0.0), tl.where(fresh, base, 0.0)
        broken, marks = (
            broken & fresh,
            (marks[0] & fresh, marks[1] & fresh, marks[2] & fresh, marks[3] & fresh),
        )
    return old, new, base, broken, marks


@triton.jit
def some_segments(first, K: tl.constexpr):
    """So few at a time that their intermediates fit in the registers. The loads hit the cache."""
    return (first + tl.arange(0, K.together))[:, None]


@triton.jit
def inverse_scales(x, mask, grid, K: tl.constexpr):
    """1 over the scale (see ``tiles``) as a factor for each segment and each column: huge if all is 0."""
    if K.careful:
        x = tl.where(tl.abs(x) < mask, x, 0.0)
    squares = x * x
    own = tl.sum(squares, 1)
    typical = tl.sum(own) / 16
    if 4 * tl.min(own) < typical:  # Else no segment is empty, and the median cannot matter.
        filled, at_most = (
            tl.sum((own > 0).to(tl.int32)),
            tl.sum((own[None, :] <= own[:, None]).to(tl.int32), 1),
        )
        median = tl.min(tl.where(at_most > 15 - filled // 2, own, INF))
        typical = tl.minimum(typical * 16 / filled, 4 * median)
    segment = inverse_root(tl.maximum(own, tl.where(typical > 0, typical, 1.0)))
    column = tl.sum(squares * (segment * segment)[:, None], 0) / (grid[2] * K.across)
    column = inverse_root(tl.maximum(column, 1.0 / grid[3].to(x.dtype)))
    return segment, tl.where(typical > 0, column, tl.full((), 2.0**1023 if K.careful else 2.0**127, x.dtype))
