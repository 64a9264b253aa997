# mypy: ignore-errors
# ruff: noqa: RUF005
"""One strip of a tile on a GPU. The quick kernel unrolls its 16 segments, and holds all its words in registers.

Its hot code must stay under about 2,000 instructions, which is what a processor's cache holds.
"""

import triton
import triton.language as tl

from numdiff.measure.gpu import ptx
from numdiff.measure.gpu.reductions import add_element, added, no_sums, nothing, one_if, tiny, with_tiny
from numdiff.measure.gpu.tile_scales import (
    INF,
    bits,
    column_scale,
    decoded,
    fetch,
    fresh,
    position,
    real,
    unmasked,
    values,
)


@triton.jit
def _has_small(strip, sides, tile, smallest, K: tl.constexpr):
    """Whether old or new has a zero or a subnormal value, or what an earlier tile has measured."""
    if K.halves:
        both = strip[0][0]
        for index in tl.static_range(1, 32):
            both = ptx.least_halves(both, strip[index // 2][index % 2], K)
        least = bits(tl.minimum(decoded(both, None, 0, K), decoded(both, None, 1, K)))
    else:
        each = ()
        for index in tl.static_range(16 * K.parts):
            old, new, _base, _marks = values(strip[index % 16], sides, index // 16, K)
            each += (bits(tl.minimum(tl.abs(old), tl.abs(new))),)
        least = ptx.least(each, K)
    small = tl.min(least) < bits(tl.maximum(smallest, tiny(K)))
    return small | (tile[3] > 0) | (tile[4] > 0) if K.overlaps else small


@triton.jit
def _apart(strip, K: tl.constexpr):
    """The same words. Otherwise what the two forms of a strip share is done before they part, and spills."""
    found = ()
    for place in tl.static_range(16):
        found += ((ptx.opaque(strip[place][0], K), ptx.opaque(strip[place][1], K)),)
    return found


@triton.jit
def _hit(beyond, place, K: tl.constexpr):
    """A sum of these has a bit for each segment, and their number from bit 16 up."""
    return one_if(beyond, K) * ((1 << 16) + (1 << place))


@triton.jit
def _key(uses, unsigned, K: tl.constexpr):
    """Made from an ``unsigned`` number, the mask stays in a register, and each stamp is one instruction."""
    kept, keys = (2**31 - 16) | (unsigned >> 31), ()
    for place in tl.static_range(16):
        keys += (ptx.stamped(bits(uses[place]), kept, 15 - place, K),)
    return ptx.largest(keys, K)


@triton.jit
def _add_column(found, strip, part, words, sizes, walk, SMALL: tl.constexpr, K: tl.constexpr):
    sums, counts, extremes, hits, keys, error = found
    sides, tile, grid, rules = walk
    squares, hit, least, steps, uses = nothing(K), nothing(K), nothing(K) + INF, (), ()
    for place in tl.static_range(16):
        share = real(values(strip[place], sides, part, K)[2], K) * sizes[16 + place]
        squares += share * share
    column = column_scale(squares, grid, K)
    for place in tl.static_range(16):
        element = values(strip[place], sides, part, K)
        if SMALL:
            element = fresh(element, place, position(words, part, K), tile, grid, K)
            least = tl.where(element[2] != 0, tl.minimum(least, tl.abs(real(element[2], K))), least)
        sums, counts, step, beyond, used = add_element(
            sums, counts, element, sizes[place] * column, rules, SMALL, K
        )
        hit += _hit(beyond, place, K)
        error, steps, uses = (
            ptx.error_bound(error, element[0], element[1], K),
            steps + (step,),
            uses + (used,),
        )
    extremes = ptx.largest(steps + extremes[:1], K), ptx.least(steps + extremes[1:], K)
    hits, keys = (hits[1], hit.to(tl.int32)), (keys[1], _key(uses, words + tile[1], K))
    return sums, with_tiny(counts, least < tiny(K), K) if SMALL else counts, extremes, hits, keys, error


@triton.jit
def _add(state, strip, words, sizes, walk, SMALL: tl.constexpr, K: tl.constexpr):
    none = tl.zeros(words.shape, tl.int32)
    found = (
        no_sums(K),
        state[1],
        state[2],
        (none, none),
        (none, none),
        none.to(tl.float32 if K.ptx else tl.float64),
    )
    if K.halves:  # Unrolled, these are too much code.
        for part in range(2):
            found = _add_column(found, strip, part, words, sizes, walk, SMALL, K)
    else:
        for part in tl.static_range(K.parts):
            found = _add_column(found, strip, part, words, sizes, walk, SMALL, K)
    sums = ()
    for group in tl.static_range(4):
        sums += (added(state[0][group], found[0][group]),)
    return (sums, found[1], found[2]), found[3][2 - K.parts :], found[4][2 - K.parts :], found[5]


@triton.jit
def add_quickly(state, words, sizes, walk, K: tl.constexpr):
    """The ``state``, which is the sums, the counts and the extreme steps in ULPs, with one more strip.

    Then the hits and the key of each of a thread's columns (see ``locate``), and a bound on its errors.
    """
    sides, tile, grid, rules = walk
    strip = ()
    for place in tl.static_range(16):
        strip += (fetch(sides, tile, place, words, grid, K.parts == 2, K),)
    if K.reference or K.explicit or K.padded:  # A second form would not repay its compilation.
        found = _add(state, strip, words, sizes, walk, True, K)
    elif _has_small(strip, sides, tile, rules[0][0], K):
        found = _add(state, _apart(strip, K), words, sizes, walk, True, K)
    else:
        found = _add(state, strip, words, sizes, walk, False, K)
    return found


@triton.jit
def add_carefully(state, words, sizes, walk, K: tl.constexpr):
    """The same in float64, for which the registers hold only an element at a time."""
    sums, counts, extremes = state
    sides, tile, grid, rules = walk
    squares, hit, error, key = nothing(K), nothing(K), tl.abs(nothing(K)), tl.zeros(words.shape, tl.int64)
    for place in tl.range(16, loop_unroll_factor=4):
        base = values(fetch(sides, tile, place, words, grid, False, K), sides, 0, K)[2]
        share = unmasked(base, rules[2], K) * tl.load(sizes + 16 + place)
        squares += share * share
    column = column_scale(squares, grid, K)
    for place in range(16):
        element = values(fetch(sides, tile, place, words, grid, False, K), sides, 0, K)
        element, around = fresh(element, place, words, tile, grid, K), tl.load(sizes + place) * column
        sums, counts, steps, beyond, used = add_element(sums, counts, element, around, rules, True, K)
        counts = with_tiny(counts, (element[2] != 0) & (tl.abs(real(element[2], K)) < tiny(K)), K)
        hit += _hit(beyond, place, K)
        key = tl.maximum(key, bits(used) & (2**63 - 16) | (15 - place))
        extremes, error = (
            (tl.maximum(extremes[0], steps), extremes[1]),
            tl.maximum(error, tl.abs(element[1] - element[0])),
        )
    return (sums, counts, extremes), (hit.to(tl.int32),), (key,), error
