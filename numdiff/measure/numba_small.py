# mypy: ignore-errors
"""The loops over a tile count as if no value were subnormal, or 0 on one side alone. This corrects them."""

from numdiff.measure.numba_build import in_registers, kernel
from numdiff.measure.numba_lanes import as_word, how_many, larger, smaller, total, where
from numdiff.measure.numba_memory import lane_count, lanes
from numdiff.measure.numba_scalars import is_wide, like
from numdiff.measure.numba_terms import exponent, is_visible
from numdiff.measure.numba_tiles import NEW, OF_SEGMENT, OLD, own_scale
from numdiff.measure.records import FIELD, SETTING, TINY_CAREFUL, TINY_QUICK
from numdiff.measure.windows import BASE, HEIGHT, PITCH, RUN, SIDES

_F, _S = FIELD, SETTING


@in_registers
def _add_zeroed(side, normal, visible, record, rough):
    """``rough`` is the first of the three fields."""
    lost = how_many((side == 0) & visible)
    record[rough] -= lost
    record[rough + 1] += how_many((side == 0) & normal)
    record[rough + 2] += lost


@kernel
def add_small(window, least, settings, record, scratch, kept):
    """Most tiles have nothing to correct, as their ``least`` magnitude shows."""
    tiny, smallest = TINY_CAREFUL if is_wide(least) else TINY_QUICK, settings[_S.smallest]
    small, run = larger(smallest, tiny), window[RUN]
    for i in range(0, window[HEIGHT] * window[PITCH] if least < small else 0, lane_count(scratch)):
        a, b, x = lanes(scratch, OLD + i), lanes(scratch, NEW + i), lanes(scratch, window[BASE] + i)
        sizes = abs(a), abs(b), abs(x)
        if not as_word(
            (smaller(smaller(sizes[0], sizes[1]), sizes[2]) < small) & (sizes[0] + sizes[1] + sizes[2] > 0)
        ):
            continue
        record[_F.tiny] += how_many((x != 0) & (abs(x) < tiny))
        if settings[_S.places_only] and not is_wide(least):
            continue
        scale = larger(own_scale(x, scratch[OF_SEGMENT + i // run], i % run, scratch), settings[_S.floor])
        subnormal, visible = (x != 0) & (abs(x) < smallest), is_visible(abs(x), scale, smallest)
        record[_F.from_zero] += how_many((a == 0) & (b != 0))
        record[_F.normal] -= how_many(subnormal)
        record[_F.sum_exponents] -= total(where(subnormal, exponent(scale) - exponent(like(x, 1)), 0))
        _add_zeroed(lanes(scratch, kept + i), abs(x) >= smallest, visible, record, like(i, _F.new_side_rough))
        if window[SIDES] == 3:
            _add_zeroed(a, abs(x) >= smallest, visible, record, like(i, _F.old_side_rough))
