"""The CPU kernel's last step: holding each element of a run to the limits, and noting where they are broken."""

import math
from typing import Any

import numpy as np

from numdiff.measure.cpu.scalars import bits, count, from_bits, jitable, ulp_distance
from numdiff.measure.stats import Z_CAP

_ABOVE_ONE = 1 + 2.0**-52


@jitable
def mark_beyond(old: Any, new: Any, errors: Any, mismatched: Any, shares: Any, job: Any) -> tuple[float, Any]:
    """Return the largest share of a limit that an element uses, and its place. Replace each error by 1 if its element
    is beyond, and else by 0.
    """
    local, most, rtol, atol, limit = job.local * job.step, Z_CAP * job.step, job.rtol, job.atol, job.ulps
    for i in range(old.size):
        shares[i] = math.inf if mismatched[i] else min(np.float64(errors[i]), most) / local
        mismatched[i] = 0
    if atol < math.inf:
        for i in range(old.size):
            error, allowed = (
                abs(np.float64(new[i]) - np.float64(old[i])),
                atol + rtol * abs(np.float64(old[i])),
            )
            shares[i] = _raised(shares[i], error / allowed, error > allowed)
    if limit < math.inf:
        mantissa, min_exponent = job.mantissa, job.min_exponent
        whole = np.uint64(min(limit, 2.0**64 - 2048))
        for i in range(old.size):
            ulps, _ = ulp_distance(old[i], new[i], mantissa, min_exponent)
            shares[i] = _raised(shares[i], np.float64(ulps) / limit, ulps > whole)
    if job.bitwise:
        for i in range(old.size):
            shares[i] = shares[i] if bits(old[i]) == bits(new[i]) else math.inf
    largest = at = np.int64(0)
    for i in range(old.size):
        errors[i], largest = shares[i] > 1, max(largest, bits(shares[i]))
    while at < old.size - 1 and bits(shares[at]) < largest:
        at += 1
    return from_bits(largest), at


@jitable
def _raised(share: Any, other: Any, beyond: Any) -> Any:
    """Return the larger share. Whether the other is beyond was decided before a division rounded it, or made it NaN."""
    other = _ABOVE_ONE if beyond & (other <= 1) else other
    return other if other > share else share


@jitable
def first_at_least(values: Any, least: Any) -> int:
    at = 0
    while at < values.size - 1 and values[at] < least:
        at += 1
    return at


@jitable
def add_beyond(values: Any, limit: Any, start: Any, shape: Any, box: Any, totals: Any) -> None:
    """Count a run's values above the limit, of which there is one at least, and widen the box around them."""
    beyond = np.int32(0)
    for i in range(values.size):
        beyond = count(beyond, values[i] > limit)
    totals.beyond += beyond
    first, last = 0, values.size - 1
    while first < last and values[first] <= limit:
        first += 1
    while last > first and values[last] <= limit:
        last -= 1
    _widen(box, shape, start + first)
    _widen(box, shape, start + last)
    if _holds_all_between(box, shape, start + first, start + last):
        return
    while first < last:
        # The rest of the box's width on the last axis can add nothing.
        first += _widen(box, shape, start + first) if values[first] > limit else 1


@jitable
def _widen(box: Any, shape: Any, flat: Any) -> int:
    """Make the box hold an element, and return the distance from it to the box's end on the last axis."""
    ahead = 1
    for axis in range(shape.size - 1, -1, -1):
        flat, place = divmod(flat, shape[axis])
        box[axis, 0], box[axis, 1] = min(box[axis, 0], place), max(box[axis, 1], place + 1)
        ahead = box[axis, 1] - place if axis == shape.size - 1 else ahead
    return ahead


@jitable
def _holds_all_between(box: Any, shape: Any, first: Any, last: Any) -> bool:
    """Return whether a box that holds two elements spans each axis that starts anew between them."""
    for axis in range(shape.size - 1, -1, -1):
        first, last = first // shape[axis], last // shape[axis]
        if first != last and box[axis, 1] - box[axis, 0] < shape[axis]:
            return False
    return True
