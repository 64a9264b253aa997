# mypy: ignore-errors
"""The CPU kernel: one window, tile by tile, into one record. A tile's buffers stay in the cache."""

import math

from numba import types

from numdiff.measure.numba_lanes import lane_count
from numdiff.measure.numba_places import (
    add_beyond,
    find_largest,
    find_worst,
    hold_to_explicit,
    hold_to_local,
    is_in_box,
    may_be_worst,
)
from numdiff.measure.numba_scalars import after, as_addresses, inlined, is_wide, kernel, like
from numdiff.measure.numba_sums import (
    add_against_old,
    add_base,
    add_gap,
    add_places,
    add_side,
    add_small,
    add_zeroed,
)
from numdiff.measure.numba_terms import tiny
from numdiff.measure.numba_tiles import (
    decode,
    fill_scales,
    list_lines,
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
    count = window[HEIGHT] * width
    for i in range(count, count + -count % lane_count(old)):
        old[i] = new[i] = base[i] = rests[i] = 0
        scales[i] = 1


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


@kernel
def _part(lines, listed, part, parts, count, scratch):
    """One of the equal parts of a list of cache lines, paced for a loop over ``count`` elements."""
    padded = count + -count % lane_count(scratch)
    return after(lines, part * listed // parts), (listed << 16) // (parts * padded), lane_count(scratch) // 3


@kernel
def _add_rare(window, tile, largest, least, settings, record, scratch):
    """What few tiles need, going by their largest error and least value. Returns whether any value is small."""
    old, new, base, _, scales, _, _, _, _ = _buffers(window, scratch)
    if largest >= like(largest, record[_F.max_abs]):
        find_largest(window, tile, old, new, record)
    small = least < max(settings[_S.smallest], tiny(least))
    if small:
        add_small(old, new, base, scales, window[HEIGHT] * window[WIDTH], settings, record)
    return small


@inlined
def _add_in_one_loop(window, tile, ahead, settings, record, scratch):
    """Returns new's largest ``|z|``, and how many exceed the local limit."""
    old, new, _, _, scales, _, _, _, _ = _buffers(window, scratch)
    count = window[HEIGHT] * window[WIDTH]
    (largest, least), found = add_against_old(old, new, scales, count, ahead, settings, record)
    if _add_rare(window, tile, largest, least, settings, record, scratch):
        add_zeroed(new, old, scales, count, settings, after(record, _F.new_side_squares))
    return found


@inlined
def _add_in_turn(window, tile, lines, listed, settings, record, scratch):
    """The same for any job."""
    old, new, base, rests, scales, weights, _, _, beyond = _buffers(window, scratch)
    count, parts = window[HEIGHT] * window[WIDTH], window[SIDES] + 1
    ahead = _part(lines, listed, like(count, 0), parts, count, scratch)
    largest, least = add_gap(old, new, count, ahead, settings, record)
    ahead = _part(lines, listed, like(count, 1), parts, count, scratch)
    least = min(least, add_base(old, new, base, scales, weights, count, ahead, settings, record))
    small = _add_rare(window, tile, largest, least, settings, record, scratch)
    if is_wide(least):
        _hold(window, tile, settings, record, scratch)
        for i in range(count if settings[_S.forgive] else 0):
            new[i] = base[i] if beyond[i] else new[i]
    found = largest, count
    for is_new in range(3 - window[SIDES], 2):
        side, ahead = new if is_new else old, _part(lines, listed, parts - 2 + is_new, parts, count, scratch)
        sums = after(record, _F.new_side_squares if is_new else _F.old_side_squares)
        maxima = after(record, _F.new_side_max_abs if is_new else _F.old_side_max_abs)
        found = add_side(side, base, rests, scales, weights, count, ahead, settings, sums, maxima)
        if small:
            add_zeroed(side, base, scales, count, settings, sums)
    return found


@inlined
def _measure_tile(window, tile, following, settings, record, scratch):
    old, new, base, rests, scales, _, _, _, _ = _buffers(window, scratch)
    count, lines = window[HEIGHT] * window[WIDTH], as_addresses(after(scratch, 9 * BUFFER))
    listed = list_lines(window, following, lines)
    ahead = _part(lines, listed, like(count, 0), like(count, 1), count, scratch)
    if is_wide(old[0]) or (window[SIDES] == 3 and not settings[_S.places_only]):
        max_z, outside = _add_in_turn(window, tile, lines, listed, settings, record, scratch)
    elif settings[_S.places_only]:
        max_z, outside = add_places(old, new, base, rests, scales, count, ahead, settings, record)
    else:
        max_z, outside = _add_in_one_loop(window, tile, ahead, settings, record, scratch)
    if is_wide(old[0]):
        return
    if (
        settings[_S.explicit]
        or may_be_worst(window, tile, max_z, settings, record)
        or (outside and not is_in_box(window, tile, settings, record))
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
