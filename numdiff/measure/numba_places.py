# mypy: ignore-errors
"""Where things are in a decoded tile: the largest error, the worst element, and those beyond their limits.

``tile`` is its first row and column in the window, and how many of each it shares with earlier tiles.
"""

import math

from numdiff.measure.numba_scalars import after, bits, from_bits, is_wide, kernel, like, plus, unsigned
from numdiff.measure.numba_terms import steps, ulp_distance
from numdiff.measure.records import FIELD, ROW_LENGTHS, ROW_STOPS, SETTING
from numdiff.measure.windows import HEIGHT, LEFT, STRIDE, TOP, WIDTH

_F, _S = FIELD, SETTING


@kernel
def _place(window, tile, i):
    """The index in the tensor of element ``i`` of a tile."""
    return (
        (window[TOP] + tile[0] + i // window[WIDTH]) * window[STRIDE]
        + window[LEFT]
        + tile[1]
        + i % window[WIDTH]
    )


@kernel
def _leads(value, place, most, most_at):
    return value > most or (value == most and place < most_at)


@kernel
def _allowed(rtol, atol, old):
    return atol + abs(rtol * old)  # Through abs, the product is rounded before the sum, as NumPy's is.


@kernel
def find_largest(window, tile, old, new, record):
    """The exact largest error, and its first place."""
    count, top = window[HEIGHT] * window[WIDTH], 0
    for i in range(count):
        top = max(top, bits(abs(like(0.0, new[i]) - like(0.0, old[i]))))
    error, most, most_at = from_bits(top), record[_F.max_abs], record[_F.max_abs_at]
    for i in range(count if _leads(error, _place(window, tile, 0), most, most_at) else 0):
        if abs(like(0.0, new[i]) - like(0.0, old[i])) == error:
            if _leads(error, _place(window, tile, i), most, most_at):
                record[_F.max_abs], record[_F.max_abs_at] = error, _place(window, tile, i)
            return


@kernel
def find_worst(window, tile, old, scales, used, settings, record):
    count, top = window[HEIGHT] * window[WIDTH], bits(like(used[0], 0))
    for i in range(count):
        top = max(top, bits(used[i]))
    worst, most, most_at = like(0.0, from_bits(top)), record[_F.worst], record[_F.worst_at]
    for i in range(count if _leads(worst, _place(window, tile, 0), most, most_at) else 0):
        if used[i] == worst:
            if _leads(worst, _place(window, tile, i), most, most_at):
                record[_F.worst], record[_F.worst_at] = worst, _place(window, tile, i)
                given = _allowed(settings[_S.rtol], settings[_S.atol], old[i])
                local = scales[i] * (settings[_S.local] * settings[_S.step])
                record[_F.worst_allowed] = given if settings[_S.atol] < math.inf else local
            return


@kernel
def share_of_local(z, settings):
    return z * (like(z, 1) / like(z, settings[_S.local]))


@kernel
def may_be_worst(window, tile, z, settings, record):
    share = like(0.0, share_of_local(z, settings))
    return _leads(share, _place(window, tile, 0), record[_F.worst], record[_F.worst_at])


@kernel
def hold_to_local(new, base, rests, scales, count, settings, used, beyond):
    """Fills ``used`` with each element's share of the limit, and ``beyond`` with 1 or 0."""
    zero, one = like(new[0], 0), like(new[0], 1)
    local, inverse_step, each = (
        like(zero, settings[_S.local]),
        like(zero, 1 / settings[_S.step]),
        share_of_local(one, settings),
    )
    for i in range(count):
        z = abs(steps(new[i] - base[i] - rests[i], scales[i], inverse_step))
        used[i], beyond[i] = z * each, one if z > local else zero


@kernel
def hold_to_explicit(old, new, count, settings, used, beyond):
    """Adds a user's limits, which are decided exactly as the definition decides them."""
    zero, one = like(old[0], 0), like(old[0], 1)
    aligner, shift = like(zero, settings[_S.aligner]), int(settings[_S.shift])
    rtol, atol, most = settings[_S.rtol], settings[_S.atol], settings[_S.ulps]
    for i in range(count if atol < math.inf else 0):
        error, allowed = abs(like(atol, new[i]) - like(atol, old[i])), _allowed(rtol, atol, old[i])
        used[i] = max(used[i], like(zero, error / allowed) if error > 0 else zero)
        beyond[i] = one if error > allowed else beyond[i]
    whole = like(unsigned(shift), min(most, 2.0**64 - 2048))
    for i in range(count if most < math.inf else 0):
        ulps = like(whole, ulp_distance(old[i], new[i], aligner, shift)) >> like(
            whole, 0 if is_wide(zero) else shift
        )
        used[i] = max(used[i], like(zero, ulps / most) if ulps else zero)
        beyond[i] = one if ulps > whole else beyond[i]


@kernel
def _index(row, axis, settings):
    return row // int(settings[_S.row_strides + axis]) % int(settings[ROW_LENGTHS + axis])


@kernel
def _grow(record, start_field, stop_field, index):
    record[start_field], record[stop_field] = (
        max(record[start_field], -index),
        max(record[stop_field], index + 1),
    )


@kernel
def _has_columns(left, width, settings, record):
    every = record[_F.inner_columns] == (1 << int(settings[_S.inner])) - 1
    return every and -record[_F.column_start] <= left and left + width <= record[_F.column_stop]


@kernel
def is_in_box(window, tile, settings, record):
    for axis in range(int(settings[_S.axes])):
        for row in range(window[HEIGHT]):
            index = _index(window[TOP] + tile[0] + row, axis, settings)
            if not -record[_F.row_starts + axis] <= index < record[ROW_STOPS + axis]:
                return False
    return _has_columns(window[LEFT] + tile[1], window[WIDTH], settings, record)


@kernel
def _grow_columns(marks, left, width, settings, record):
    first, last, inner = width, 0, int(settings[_S.inner])
    for i in range(width):
        first, last = min(first, i if marks[i] else width), max(last, i if marks[i] else 0)
    _grow(record, _F.column_start, _F.column_stop, left + first)
    _grow(record, _F.column_start, _F.column_stop, left + last)
    while first <= last and record[_F.inner_columns] != (1 << inner) - 1:
        record[_F.inner_columns] = int(record[_F.inner_columns]) | int(marks[first]) << (left + first) % inner
        first += 1


@kernel
def add_beyond(window, tile, beyond, settings, record):
    """Count the elements beyond, and grow the box around them."""
    top, left, width = window[TOP] + tile[0], window[LEFT] + tile[1], window[WIDTH]
    for row in range(window[HEIGHT]):
        marks, count = after(beyond, row * width), like(beyond[0], 0)
        for i in range(width):
            count = plus(count, marks[i])
        record[_F.beyond] += count
        for axis in range(int(settings[_S.axes]) if count else 0):
            _grow(record, _F.row_starts + axis, ROW_STOPS + axis, _index(top + row, axis, settings))
        if count and not _has_columns(left, width, settings, record):
            _grow_columns(marks, left, width, settings, record)
