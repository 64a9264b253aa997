# mypy: ignore-errors
"""Loading a tile on a GPU, and its scales. A tile is ``[16 segments, K.width positions]``, padded with 0.

It is read twice, the second time from the cache: along its segments for their sizes, and then in *strips*, in
which each thread has one *word* of each segment, so that work down a column stays in its registers. A word is
``K.parts`` neighbouring values. ``grid`` is the matrix's rows and columns, a tile's height and a segment's length.
Each of ``sides`` is the data, and the table that decodes an 8-bit type. ``K`` is the ``Variant`` being compiled.
"""

import triton
import triton.language as tl

from numdiff.measure.gpu import ptx

INF = tl.constexpr(float("inf"))


@triton.jit
def bits(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def real(x, K: tl.constexpr):
    return x.to(tl.float64 if K.careful else tl.float32)


@triton.jit
def matrix(rows, columns, height, segment, K: tl.constexpr):
    """The ``grid``, with as much of it constant as can be."""
    return (
        rows,
        tl.cast(columns, tl.int64 if K.long else tl.int32),
        tl.cast(height if K.padded else 16 // K.across, tl.int32),
        tl.cast(segment if K.padded else K.width, tl.int32),
    )


@triton.jit
def locate(number, grid, K: tl.constexpr):
    """A tile's first element, row and column, and how many rows and columns it shares with earlier tiles."""
    rows, columns, height, segment = grid
    width = segment * K.across
    per_band = ((columns + width - 1) // width).to(tl.int32)
    top, left = number // per_band * height, (number % per_band).to(columns.dtype) * width
    above, before = tl.maximum(top + height - rows, 0), tl.maximum(left + width - columns, 0)
    if K.overlaps:
        top, left = top - above, left - before
    return top * columns + left, top, left, above, before


@triton.jit
def offset(place, grid, K: tl.constexpr):
    """Of the segment at ``place``, from its tile's first element."""
    return place // K.across * grid[1] + place % K.across * grid[3]


@triton.jit
def position(words, part, K: tl.constexpr):
    return words * K.parts + part


@triton.jit
def _pointers(side, corner, place, words, grid, K: tl.constexpr):
    first = side[0] + (corner >> K.parts - 1) + words + place % K.across * (grid[3] >> K.parts - 1)
    return first + (grid[1] >> K.parts - 1).to(tl.int64) * (place // K.across)


@triton.jit
def _inside(place, words, grid, K: tl.constexpr):
    inside = (position(words, 0, K) < grid[3]) & (place < grid[2] * K.across)
    return inside if K.padded else tl.full(words.shape, 1, tl.int1)


@triton.jit
def prefetch(side, corner, first, WORDS: tl.constexpr, grid, K: tl.constexpr):
    """Start to bring some words of each segment of the tile at ``corner`` into the cache."""
    line: tl.constexpr = 1024 // side[0].dtype.element_ty.primitive_bitwidth
    if line <= WORDS:
        lines = tl.arange(0, 16 * WORDS // line) * line
        place, words = lines // WORDS, first + lines % WORDS
        inside = _inside(place, words, grid, K)
        ptx.prefetch(
            _pointers(side, corner, tl.where(inside, place, 0), tl.where(inside, words, 0), grid, K), K
        )


@triton.jit
def fetch(sides, tile, place, words, grid, LAST: tl.constexpr, K: tl.constexpr):
    """The words of old, new and any reference. In two dimensions, Triton chooses how wide a load is."""
    inside, found = _inside(place, words, grid, K), ()
    for side in tl.static_range(3 if K.reference else 2):
        pointers = _pointers(sides[side], tile[0], place, words, grid, K)
        found += (
            ptx.load(pointers, inside, LAST, K) if len(words.shape) == 1 else tl.load(pointers, inside, 0),
        )
    return found


@triton.jit
def decoded(word, table, part, K: tl.constexpr):
    """bfloat16 is stored as int16, since Triton's interpreter converts its subnormal values wrongly."""
    if K.halves and K.narrow:
        value = (word >> 16 * part).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif K.halves:
        value = ptx.raised_half(word, part, K).to(tl.float32, bitcast=True)
    elif K.parts == 2:
        value = (word >> 32 * part).to(tl.int32).to(tl.float32, bitcast=True)
    elif word.dtype == tl.uint8:
        value = ptx.load(table + word.to(tl.int32), tl.full(word.shape, 1, tl.int1), False, K)
    elif word.dtype == tl.int16:
        value = (word.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = word.to(tl.float32) if word.dtype == tl.float16 else word
    return value


@triton.jit
def _pattern(word):
    if word.dtype == tl.float16:
        pattern = word.to(tl.int16, bitcast=True)
    else:
        pattern = bits(word) if word.dtype.is_floating() else word
    return pattern


@triton.jit
def values(words, sides, part, K: tl.constexpr):
    """An *element*: old, new, the base, and bits that mark it as mismatched, then ``skipped`` to ``bad_reference``."""
    old = real(decoded(words[0], sides[0][1], part, K), K)
    new = real(decoded(words[1], sides[1][1], part, K), K)
    base, marks = (
        decoded(words[2], sides[2][1], part, K) if K.reference else old,
        tl.zeros(old.shape, tl.int32),
    )
    if K.bitwise:
        marks = (_pattern(words[0]) != _pattern(words[1])).to(tl.int32)
    if K.careful:
        skipped, both_nan = ~((tl.abs(old) < INF) & (tl.abs(new) < INF)), (old != old) & (new != new)
        unusable, why = skipped | ~(tl.abs(base) < INF), tl.where(both_nan, 8, tl.where(old != new, 1 + 4, 0))
        marks |= tl.where(skipped, 2 + why, tl.where(unusable, 16, 0))
        old, new, base = (
            tl.where(skipped, 0.0, old),
            tl.where(skipped, 0.0, new),
            tl.where(unusable, 0.0, base),
        )
    return old, new, base, marks


@triton.jit
def fresh(element, place, at, tile, grid, K: tl.constexpr):
    """What an earlier tile has measured becomes 0, which adds to no total."""
    old, new, base, marks = element
    if K.overlaps:
        own = (place // K.across >= tile[3]) & (place % K.across * grid[3] + at >= tile[4])
        old, new, base = tl.where(own, old, 0.0), tl.where(own, new, 0.0), tl.where(own, base, 0.0)
        marks = tl.where(own, marks, 0)
    return old, new, base, marks


@triton.jit
def unmasked(base, mask, K: tl.constexpr):
    x = real(base, K)
    return tl.where(tl.abs(x) < mask, x, 0.0) if K.careful else x


@triton.jit
def segment_scales(sides, tile, grid, mask, floor, K: tl.constexpr):
    """Each segment's factor of the scale (see ``tiles``), ``floor`` if all is 0; and its sum of squares."""
    pieces = tl.arange(0, 16 * K.words // K.chunk)[:, None]
    words = fetch(
        sides, tile, pieces % 16, pieces // 16 * K.chunk + tl.arange(0, K.chunk)[None, :], grid, False, K
    )
    for part in tl.static_range(K.parts):
        x = unmasked(values(words, sides, part, K)[2], mask, K)
        some = tl.sum(tl.reshape(x * x, (K.words // K.chunk, 16, K.chunk)), 0)
        squares = squares + some if part else some  # noqa: F821
    own = tl.sum(squares, 1)
    typical = tl.sum(own) / 16
    if 4 * tl.min(own) < typical:  # Else no segment is empty, and the median cannot matter.
        filled = tl.sum((own > 0).to(tl.int32))
        at_most = tl.sum((own[None, :] <= own[:, None]).to(tl.int32), 1)
        median = tl.min(tl.where(at_most > 15 - filled // 2, own, INF))
        typical = tl.minimum(typical * 16 / filled, 4 * median)
    total, length = tl.maximum(own, typical), real(grid[3], K)
    # Rounded exactly, so that the scale of a constant power of 2 has its exponent.
    size = tl.sqrt(total / length) if K.careful else tl.sqrt_rn(tl.div_rn(total, length))
    return tl.where(typical > 0, size, floor), own


@triton.jit
def column_scale(squares, grid, K: tl.constexpr):
    """The other factor, from a column's sum of squares of each value over its segment's factor."""
    return tl.sqrt(tl.maximum(squares / real(grid[2] * K.across, K), 1.0))


@triton.jit
def spread(sizes, spare, K: tl.constexpr):
    """The 16 ``sizes`` and then their reciprocals, for every thread: in ``spare`` memory, or loaded from it."""
    spare, found = spare.to(tl.pointer_type(sizes.dtype)), ()
    tl.debug_barrier()
    tl.store(spare + tl.arange(0, 16)[:, None] + 16 * tl.arange(0, 2)[None, :], tl.join(sizes, 1 / sizes))
    tl.debug_barrier()
    for pair in tl.static_range(0 if K.careful else 16):
        both = tl.load(spare.to(tl.pointer_type(tl.int64)) + pair)
        found += (
            both.to(tl.int32).to(tl.float32, bitcast=True),
            (both >> 32).to(tl.int32).to(tl.float32, bitcast=True),
        )
    return spare if K.careful else found
