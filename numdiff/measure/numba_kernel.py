# mypy: ignore-errors
"""The CPU kernel: one window, tile by tile, into one record. A tile's buffers stay in the cache."""

import math

from numba import types

from numdiff.measure.numba_scalars import after, bits, from_bits, is_wide, kernel, like, plus
from numdiff.measure.numba_sums import (
    add_base,
    add_gap,
    add_side,
    allowed_by,
    hold_to_explicit,
    hold_to_local,
)
from numdiff.measure.numba_tiles import decode, fill_scales, mark_unequal, side_of, zero_nonfinite
from numdiff.measure.records import FIELD, ROW_AXES, ROW_LENGTHS, ROW_STOPS, SETTING
from numdiff.measure.windows import BUFFER, COLUMNS, HEIGHT, LEFT, ROWS, SIDES, STRIDE, TOP, WIDTH

_F, _S = FIELD, SETTING


@kernel
def _clear(values, start, stop):
    for i in range(start, stop):
        values[i] = 0


@kernel
def _place(window, tile, i):
    """The index in the tensor of element ``i`` of a tile."""
    top, left, _, _ = tile
    return (window[TOP] + top + i // window[WIDTH]) * window[STRIDE] + window[LEFT] + left + i % window[WIDTH]


@kernel
def _shared(window, tile, row):
    """The end of those elements of a row that the tiles before this one have measured."""
    _, _, above, before = tile
    return row * window[WIDTH] + (window[WIDTH] if row < above else before)


@kernel
def _may_lead(value, place, record, field, place_field):
    return value > record[field] or (value == record[field] and place < record[place_field])


@kernel
def _find_largest(window, tile, old, new, record):
    """The exact largest error, and its first place."""
    count, top = window[HEIGHT] * window[WIDTH], 0
    for i in range(count):
        top = max(top, bits(abs(like(0.0, new[i]) - like(0.0, old[i]))))
    error = from_bits(top)
    for i in range(
        count if _may_lead(error, _place(window, tile, 0), record, _F.max_abs, _F.max_abs_at) else 0
    ):
        if abs(like(0.0, new[i]) - like(0.0, old[i])) == error:
            if _may_lead(error, _place(window, tile, i), record, _F.max_abs, _F.max_abs_at):
                record[_F.max_abs], record[_F.max_abs_at] = error, _place(window, tile, i)
            return


@kernel
def _find_worst(window, tile, old, scales, used, settings, record):
    count, top = window[HEIGHT] * window[WIDTH], bits(like(used[0], 0))
    for i in range(count):
        top = max(top, bits(used[i]))
    worst = from_bits(top)
    for i in range(count if _may_lead(worst, _place(window, tile, 0), record, _F.worst, _F.worst_at) else 0):
        if used[i] == worst:
            if _may_lead(worst, _place(window, tile, i), record, _F.worst, _F.worst_at):
                record[_F.worst], record[_F.worst_at] = worst, _place(window, tile, i)
                given = allowed_by(settings[_S.rtol], settings[_S.atol], old[i])
                local = scales[i] * (settings[_S.local] * settings[_S.step])
                record[_F.worst_allowed] = given if settings[_S.atol] < math.inf else local
            return


@kernel
def _grow(record, start_field, stop_field, index):
    record[start_field], record[stop_field] = (
        max(record[start_field], -index),
        max(record[stop_field], index + 1),
    )


@kernel
def _add_beyond(window, tile, beyond, settings, record):
    """Count the elements beyond, and grow the box around them."""
    top, left, width, inner = (
        window[TOP] + tile[0],
        window[LEFT] + tile[1],
        window[WIDTH],
        int(settings[_S.inner]),
    )
    for row in range(window[HEIGHT]):
        marks, count = after(beyond, row * width), like(beyond[0], 0)
        for i in range(width):
            count = plus(count, marks[i])
        if not count:
            continue
        record[_F.beyond] += count
        for axis in range(int(settings[_S.axes])):
            index = (top + row) // int(settings[_S.row_strides + axis]) % int(settings[ROW_LENGTHS + axis])
            _grow(record, _F.row_starts + axis, ROW_STOPS + axis, index)
        known = int(record[_F.inner_columns])
        if (
            -record[_F.column_start] > left
            or record[_F.column_stop] < left + width
            or known != (1 << inner) - 1
        ):
            first, last, phase = width, 0, left % inner
            for i in range(width):
                if marks[i]:
                    first, last, known = min(first, i), i, known | 1 << phase
                phase = phase + 1 if phase + 1 < inner else 0
            _grow(record, _F.column_start, _F.column_stop, left + first)
            _grow(record, _F.column_start, _F.column_stop, left + last)
            record[_F.inner_columns] = known


@kernel
def _buffers(window, scratch):
    """Old, new, the base, its rests, scales, weights, marks, shares used, and who is beyond."""
    base = after(scratch, 2 * BUFFER if window[SIDES] == 3 else 0)
    return (
        scratch, after(scratch, BUFFER), base, after(scratch, 3 * BUFFER), after(scratch, 4 * BUFFER),
        after(scratch, 5 * BUFFER), after(scratch, 6 * BUFFER), after(scratch, 7 * BUFFER), after(scratch, 8 * BUFFER),
    )  # fmt: skip


@kernel
def _stage(window, tile, settings, record, scratch):
    """Decode a tile and take its scales. What is not to be measured is then 0, which adds to no total."""
    old, new, base, rests, scales, spare, marks, _, _ = _buffers(window, scratch)
    width = window[WIDTH]
    for number in range(window[SIDES]):
        decode(window, side_of(window, number), tile[0], tile[1], after(scratch, number * BUFFER), rests)
    if settings[_S.bitwise]:
        mark_unequal(window, tile[0], tile[1], marks)
    elif is_wide(old[0]):
        _clear(marks, like(width, 0), window[HEIGHT] * width)
    for row in range(window[HEIGHT] if is_wide(old[0]) else 0):
        fresh = _shared(window, tile, row)
        zero_nonfinite(old, new, base, marks, row * width, fresh, record, like(True, False))
        zero_nonfinite(old, new, base, marks, fresh, (row + 1) * width, record, like(True, True))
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
    _find_worst(window, tile, old, scales, used, settings, record)
    _add_beyond(window, tile, beyond, settings, record)


@kernel
def _measure_tile(window, tile, settings, record, scratch):
    old, new, base, rests, scales, weights, _, _, beyond = _buffers(window, scratch)
    count, zero = window[HEIGHT] * window[WIDTH], like(old[0], 0)
    _stage(window, tile, settings, record, scratch)
    if add_gap(old, new, count, settings, record) >= like(zero, record[_F.max_abs]):
        _find_largest(window, tile, old, new, record)
    add_base(old, new, base, scales, weights, count, settings, record)
    if window[SIDES] == 3:
        sums, maxima = after(record, _F.old_side_squares), after(record, _F.old_side_max_abs)
        add_side(old, base, rests, scales, weights, count, settings, sums, maxima)
    held = is_wide(zero) or settings[_S.explicit] != 0
    if held:
        _hold(window, tile, settings, record, scratch)
    for i in range(count if settings[_S.forgive] else 0):
        new[i] = base[i] if beyond[i] else new[i]
    sums, maxima = after(record, _F.new_side_squares), after(record, _F.new_side_max_abs)
    max_z = add_side(new, base, rests, scales, weights, count, settings, sums, maxima)
    if not held and max_z >= min(1.0, record[_F.worst] * (1 - 2.0**-20)) * settings[_S.local]:
        _hold(window, tile, settings, record, scratch)


@kernel
def _measure_window(window, settings, record, scratch):
    """``record`` starts as zeros."""
    rows, columns, height, width = window[ROWS], window[COLUMNS], window[HEIGHT], window[WIDTH]
    record[_F.max_abs] = record[_F.worst] = -1
    record[_F.column_start] = -math.inf
    for axis in range(ROW_AXES):
        record[_F.row_starts + axis] = -math.inf
    _clear(after(scratch, 3 * BUFFER), like(width, 0), height * width)
    for band in range((rows + height - 1) // height):
        above = max((band + 1) * height - rows, 0)
        for across in range((columns + width - 1) // width):
            before = max((across + 1) * width - columns, 0)
            tile = band * height - above, across * width - before, above, before
            _measure_tile(window, tile, settings, record, scratch)


def compile_kernel(*, careful):
    """The name of ``_measure_window`` in one precision, and the optimised LLVM module that defines it."""
    pointed = types.int64, types.float64, types.float64, types.float64 if careful else types.float32
    signature = tuple(map(types.CPointer, pointed))
    _measure_window.compile(signature)
    return _measure_window.overloads[signature].fndesc.mangled_name, _measure_window.inspect_llvm(signature)
