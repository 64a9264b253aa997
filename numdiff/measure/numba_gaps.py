# mypy: ignore-errors
"""The first loop over a tile: the totals of new against old that need no scale.

It decodes the usual types as it goes, which hides the wait for their bytes, and fetches old's next tile.
"""

import math

import numpy as np

from numdiff.measure import tiles
from numdiff.measure.compiled import converts_float16
from numdiff.measure.numba_build import in_registers, kernel
from numdiff.measure.numba_lanes import highest, larger, lowest, paired, total
from numdiff.measure.numba_memory import decoded, lane_count, lanes, prefetch, put, stored, viewed
from numdiff.measure.numba_scalars import bits, from_bits, is_wide, like, unsigned
from numdiff.measure.numba_terms import record_base, with_errors, with_patterns, with_short_patterns
from numdiff.measure.numba_tiles import NEW, OF_SEGMENT, OLD, side_of
from numdiff.measure.records import FIELD, SETTING
from numdiff.measure.windows import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    ITEM,
    PITCH,
    RUN,
    SEGMENTS,
    SIDES,
    STORAGE,
    WIDTH,
)

_F, _S = FIELD, SETTING
DECODED = -1  # In place of a storage: the tile is already in the buffers.
_NO_LEAST = 0x7FFF
_CONVERTS_FLOAT16 = converts_float16()


@in_registers
def _add_all(window, here, ahead, storage, places_only, settings, record, scratch):
    """Callers give ``storage`` and ``places_only`` as constants, so each gets a loop with only its own work."""
    zero, count, run = like(lanes(scratch, 0), 0), lane_count(scratch), window[RUN]
    none, short, nothing = bits(zero), like(lanes(viewed(np.int16, scratch), 0), 0), like(run, 0)
    size, is_short = side_of(window, nothing)[ITEM], storage != DECODED and storage != FLOAT32
    errors, old_squares = (zero, zero, zero, none), 0.0
    patterns = zero, unsigned(none), bits(zero + math.inf), none, nothing, nothing
    shorts = paired(short, short), unsigned(short), short + _NO_LEAST, short, nothing, nothing
    aligner, shift = 1.0 if storage == FLOAT32 else settings[_S.aligner], int(settings[_S.shift])
    for segment in range(window[SEGMENTS]):
        old, new, squares = here[segment], here[tiles.SEGMENTS + segment], zero
        next_old, start = ahead[segment], segment * run
        for first in range(0, run, count << is_short):
            prefetch(next_old + first * size)
            if is_short:
                shorts = with_short_patterns(shorts, stored(old + 2 * first), stored(new + 2 * first))
            for half in range(1 + is_short):
                column = first + half * count
                if storage == DECODED:
                    a, b = lanes(scratch, OLD + start + column), lanes(scratch, NEW + start + column)
                else:
                    a, b = _read(zero, storage, old, column), _read(zero, storage, new, column)
                    put(scratch, OLD + start + column, a)
                    put(scratch, NEW + start + column, b)
                errors, patterns = with_errors(errors, a, b), with_patterns(patterns, a, b, aligner, shift)
                squares += a * a
        old_squares += total(squares)
        if storage != DECODED:
            scratch[OF_SEGMENT + segment] = total(squares)
    record[_F.old_squares] += old_squares
    record[_F.new_squares] += total(errors[0])
    if places_only:  # The squares are for ``unsound``.
        return like(scratch[0], -1), like(scratch[0], math.inf)
    record[_F.error_squares] += total(errors[1])
    record[_F.product] += total(errors[2])
    found = _of_shorts(shorts, settings, scratch[0]) if is_short else _of_patterns(patterns, shift)
    sum_ulps, max_ulp, least, max_old, nonzero, negative = found
    record[_F.sum_ulps] += sum_ulps
    record[_F.max_ulp] = from_bits(larger(unsigned(bits(record[_F.max_ulp])), max_ulp))
    record[_F.nonzero] += nonzero
    if window[SIDES] == 2:
        record_base(record, max_old, nonzero, negative)
    return from_bits(highest(errors[3])), least


@in_registers
def _of_patterns(totals, shift):
    """The totals of ``with_patterns`` over all lanes."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    shift = 0 if is_wide(least) else shift
    ulps = total(sum_ulps) / (1 << shift), np.uint64(highest(max_ulp)) >> np.uint64(shift)
    return ulps[0], ulps[1], from_bits(lowest(least)), from_bits(highest(max_old)), nonzero, negative


@in_registers
def _of_shorts(totals, settings, model):
    """The same from ``with_short_patterns``. Shifted and aligned, a pattern is a float32's."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    shift, aligner = int(settings[_S.shift]), settings[_S.aligner]
    low = math.inf if lowest(least) == _NO_LEAST else from_bits(np.int32(lowest(least) << shift)) / aligner
    high = from_bits(np.int32(highest(max_old) << shift)) / aligner
    ulps = like(0.0, total(sum_ulps)), np.uint64(highest(max_ulp))
    return ulps[0], ulps[1], like(model, low), like(model, high), nonzero, negative


@in_registers
def _read(model, storage, address, index):
    if storage == FLOAT32:
        return decoded(model, "float32", address + 4 * index)
    if storage == FLOAT16:
        return decoded(model, "float16", address + 2 * index)
    return decoded(model, "bfloat16", address + 2 * index)


@in_registers
def _add_from(window, here, ahead, storage, places_only, settings, record, scratch):
    if storage == DECODED or is_wide(scratch[0]):
        return _add_all(window, here, ahead, like(storage, DECODED), places_only, settings, record, scratch)
    if storage == FLOAT32:
        return _add_all(window, here, ahead, like(storage, FLOAT32), places_only, settings, record, scratch)
    if storage == FLOAT16:
        return _add_all(window, here, ahead, like(storage, FLOAT16), places_only, settings, record, scratch)
    return _add_all(window, here, ahead, like(storage, BFLOAT16), places_only, settings, record, scratch)


@kernel
def add_gap(window, here, ahead, storage, places_only, settings, record, scratch):
    """Returns the largest error, rounded to the buffers' precision, and the least of ``with_least``."""
    if places_only and not is_wide(scratch[0]):
        return _add_from(window, here, ahead, storage, like(places_only, True), settings, record, scratch)
    return _add_from(window, here, ahead, storage, like(places_only, False), settings, record, scratch)


@kernel
def direct_storage(window, tile, scratch):
    """The storage from which ``add_gap`` can decode the tile itself, or else ``DECODED``."""
    storage, registers = side_of(window, like(tile[0], 0))[STORAGE], lane_count(scratch)
    if is_wide(scratch[0]) or tile[2] or tile[3] or window[WIDTH] != window[PITCH]:
        return DECODED
    short = storage == BFLOAT16 or (storage == FLOAT16 and _CONVERTS_FLOAT16)
    return storage if storage == FLOAT32 or (short and window[WIDTH] % (2 * registers) == 0) else DECODED
