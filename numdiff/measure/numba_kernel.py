# mypy: ignore-errors
"""The CPU kernel: one window, tile by tile, into one record. A tile's buffers stay in the cache."""

import math

from numba import types

from numdiff.measure.numba_places import (
    add_beyond,
    find_largest,
    find_worst,
    hold_to_explicit,
    hold_to_local,
    is_in_box,
    may_be_worst,
)
from numdiff.measure.numba_scalars import after, inlined, is_wide, kernel, like
from numdiff.measure.numba_sums import add_base, add_gap, add_side, add_small, add_zeroed, tiny
from numdiff.measure.numba_tiles import (
    decode,
    fetch_ahead,
    fill_scales,
    mark_unequal,
    side_of,
    zero_nonfinite,
)
from numdiff.measure.records import FIELD, ROW_AXES, SETTING
from numdiff.measure.windows import BUFFER, COLUMNS, HEIGHT, ROWS, SIDES, WIDTH

_F, _S = FIELD, SETTING


@kernel
def _clear(values, start, stop):
    for i in range(start, stop):
        values[i] = 0


@kernel
def _tile(window, number):
    """Its first row and column, and how many of each it shares with earlier tiles."""
    height, width = window[HEIGHT], window[WIDTH]
    band, across = divmod(number, (window[COLUMNS] + width - 1) // width)
    above, before = max((band + 1) * height - window[ROWS], 0), max((across + 1) * width - window[COLUMNS], 0)
    return band * height - above, across * width - before, above, before


@kernel
def _shared(window, tile, row):
    """The end of those elements of a row that earlier tiles have measured."""
    return row * window[WIDTH] + (window[WIDTH] if row < tile[2] else tile[3])


@kernel
def _buffers(window, scratch):
    """Old, new, the base, its rests, scales, weights, marks, shares used, and who is beyond."""
    base = after(scratch, 2 * BUFFER if window[SIDES] == 3 else 0)
    return (
        scratch, after(scratch, BUFFER), base, after(scratch, 3 * BUFFER), after(scratch, 4 * BUFFER),
        after(scratch, 5 * BUFFER), after(scratch, 6 * BUFFER), after(scratch, 7 * BUFFER), after(scratch, 8 * BUFFER),
    )  # fmt: skip


@inlined
def _stage(window, tile, settings, record, scratch):
    """Decode a tile and take its scales. What is not to be measured is then 0, which adds to no total."""
    old, new, base, rests, scales, spare, marks, _, _ = _buffers(window, scratch)
    width, careful = window[WIDTH], is_wide(old[0])
    for number in range(window[SIDES]):
        decode(window, side_of(window, number), tile[0], tile[1], after(scratch, number * BUFFER), rests)
    if settings[_S.bitwise]:
        mark_unequal(window, tile[0], tile[1], marks)
    elif careful:
        _clear(marks, like(width, 0), window[HEIGHT] * width)
    for row in range(window[HEIGHT] if careful else 0):
        zero_nonfinite(
            old, new, base, marks, row * width, _shared(window, tile, row), (row + 1) * width, record
        )
    fill_scales(window, base, settings[_S.mask], scales, spare)
    for row in range(window[HEIGHT] if tile[2] or tile[3] else 0):
        for values in (old, new, base, rests, marks):
            _clear(values, row * width, _shared(window, tile, row))


@kernel
def _hold(window, tile, settings, record, scratch):
    """Hold each element to the limits."""
    old, new, base, rests, scales, _, marks, used, beyond = _buffers(window, scratch)
    count = window[HEIGHT] * window[WIDTH]
    hold_to_local(new, base, rests, scales, count, settings, used, beyond)
    hold_to_explicit(old, new, count, settings, used, beyond)
    for i in range(count if is_wide(old[0]) or settings[_S.bitwise] else 0):
        used[i], beyond[i] = (like(used[i], math.inf), marks[i]) if marks[i] else (used[i], beyond[i])
    find_worst(window, tile, old, scales, used, settings, record)
    add_beyond(window, tile, beyond, settings, record)


@inlined
def _measure_tile(window, tile, following, settings, record, scratch):
    old, new, base, rests, scales, weights, _, _, beyond = _buffers(window, scratch)
    count, zero = window[HEIGHT] * window[WIDTH], like(old[0], 0)
    fetch_ahead(window, following, like(count, 0))
    largest, least = add_gap(old, new, count, settings, record)
    fetch_ahead(window, following, like(count, 1))
    least = min(least, add_base(old, new, base, scales, weights, count, settings, record))
    fetch_ahead(window, following, like(count, 2))
    if largest >= like(zero, record[_F.max_abs]):
        find_largest(window, tile, old, new, record)
    small, held = least < max(settings[_S.smallest], tiny(zero)), is_wide(zero) or settings[_S.explicit] != 0
    if small:
        add_small(old, new, base, scales, count, settings, record)
    if held:
        _hold(window, tile, settings, record, scratch)
    for i in range(count if settings[_S.forgive] else 0):
        new[i] = base[i] if beyond[i] else new[i]
    max_z = outside = zero
    for is_new in range(3 - window[SIDES], 2):
        side, sums = (
            new if is_new else old,
            after(record, _F.new_side_squares if is_new else _F.old_side_squares),
        )
        maxima = after(record, _F.new_side_max_abs if is_new else _F.old_side_max_abs)
        max_z, outside = add_side(side, base, rests, scales, weights, count, settings, sums, maxima)
        if small:
            add_zeroed(side, base, scales, count, settings, sums)
    fetch_ahead(window, following, like(count, 3))
    if not held:
        if may_be_worst(window, tile, max_z, settings, record) or (
            outside and not is_in_box(window, tile, settings, record)
        ):
            _hold(window, tile, settings, record, scratch)
        else:
            record[_F.beyond] += outside


@kernel
def _measure_window(window, settings, record, scratch):
    """``record`` starts as zeros."""
    height, width = window[HEIGHT], window[WIDTH]
    count = (window[ROWS] + height - 1) // height * ((window[COLUMNS] + width - 1) // width)
    record[_F.max_abs] = record[_F.worst] = -1
    record[_F.column_start] = -math.inf
    for axis in range(ROW_AXES):
        record[_F.row_starts + axis] = -math.inf
    _clear(after(scratch, 3 * BUFFER), like(width, 0), height * width)
    for number in range(count):
        tile = _tile(window, number)
        _stage(window, tile, settings, record, scratch)
        _measure_tile(window, tile, _tile(window, min(number + 1, count - 1)), settings, record, scratch)


def compile_kernel(*, careful):
    """The name of ``_measure_window`` in one precision, and the optimised LLVM module that defines it."""
    pointed = types.int64, types.float64, types.float64, types.float64 if careful else types.float32
    signature = tuple(map(types.CPointer, pointed))
    _measure_window.compile(signature)
    return _measure_window.overloads[signature].fndesc.mangled_name, _measure_window.inspect_llvm(signature)
