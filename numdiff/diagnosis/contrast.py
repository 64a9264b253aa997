"""Whether the errors in one place differ in kind from those elsewhere.

A limit picks elements by the size of their error, which can give any shape. So a place is named only if its
errors stand out, both absolutely and relatively, and a gap parts them from the others.
"""

import numpy as np

from numdiff.diagnosis.sample import Floats, Mask, Sample, coarser, quantile

FEWEST = 8  # Elements, on either side of a boundary.
LONE_CONTRAST = 50  # For one value: the largest of heavy-tailed noise is often 8 times the next.
_CONTRAST = 8
_ROUNDING = 2  # Epsilons.
_ODDS = 100_000  # Against a gap that chance left.


def stands_out(sample: Sample, place: Mask, *, fewest: int = FEWEST) -> bool:
    """Zeros that stayed zero say nothing either way."""
    live = (sample.size > 0) | (sample.error > 0)
    inside, outside = live & place, live & ~place
    count = np.count_nonzero(inside)
    if count < fewest or np.count_nonzero(outside) < FEWEST // 2:
        return False
    contrast = _CONTRAST if count >= FEWEST else LONE_CONTRAST
    scaled = sample.error / sample.scale
    if quantile(scaled[inside], 0.5) <= contrast / 2 * quantile(scaled[outside], 0.99):
        return False
    dtype = coarser(sample.pair)
    # Rounding spares whatever happens to be exact: the first of a running sum, a row of one term.
    if dtype.inexact and quantile(scaled[inside], 0.5) <= _ROUNDING * dtype.eps:
        return False
    if not _has_an_edge(sample, inside, outside):
        return False
    # Larger values elsewhere may have the same error, and have lost it in their rounding.
    hidden = quantile(sample.size[outside], 0.5) * dtype.eps / 2 if dtype.inexact else 0
    return quantile(sample.error[inside], 0.5) > hidden and all(
        quantile(each[inside], 0.5) > contrast * quantile(each[outside], 0.5)
        for each in (sample.error, np.nan_to_num(sample.error / sample.size, posinf=np.inf))
    )


def _has_an_edge(sample: Sample, inside: Mask, outside: Mask) -> bool:
    """A row or column can share one error, as in a broadcast gradient. So each counts as one witness."""
    moved = np.where(sample.changed, sample.error / sample.scale, 0)
    for axis in (0, 1):
        within, without = inside.sum(axis=axis), outside.sum(axis=axis)
        wrong = np.where(inside, moved, 0).sum(axis=axis) / np.maximum(within, 1)
        right = np.where(outside, moved, 0).sum(axis=axis) / np.maximum(without, 1)
        if not _has_a_gap(wrong[(within > 0) & (without == 0)], right[(without > 0) & (within == 0)]):
            return False
    return True


def _has_a_gap(wrong: Floats, right: Floats) -> bool:
    """Of errors spread evenly down to 0, the n smallest lie c times below the next with chance c^-n."""
    if not wrong.size or not right.size:
        return True
    if wrong.size >= 2 * FEWEST and wrong.min() > quantile(wrong, 0.5) / 2:
        return True  # They do not reach down.
    gap = max(2.0, _ODDS ** (1 / right.size))
    return bool(np.count_nonzero(wrong < gap * quantile(right, 0.99)) <= right.size // 8)
