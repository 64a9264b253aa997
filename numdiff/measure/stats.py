"""The statistics that an engine computes, each declared once, and the request that asks for them.

An engine is a function from a ``StatsRequest`` to its ``ErrorStats``. It makes one pass, tile by tile (see ``tiles``),
and may cut the work anywhere between tiles and join the parts with ``merge_stats``. The NumPy engine is the
definition. Another must give the same ``max_abs``, its index (the first on a tie) and ``max_ulp``, the same
counts and box but for elements within float32's precision of a multiple of their scale, and everything else to
about that precision.

An element is *measured* if it is finite in old and in new; any other counts as 0 in every tensor. The *base*
is the reference if the request has one, and else old. For a measured element whose base is ``x``:

    scale  = max(|x|, the tile's scale there, request.floor, request.smallest)
    weight = x / scale
    z      = (side - x) / (scale * request.step)         (clipped to +-Z_CAP)
    change = (side - x) / x                              (for *visible* elements)

``x`` is *visible* if ``|x| >= request.smallest`` and ``|x| >= VISIBLE * scale``.

A request with measured ``noise`` has no tile scales:

    scale  = noise                                       (z is 0 where that is infinite)
    weight = x / |x|                                     (0 where x is 0)

The rules for measured and for assumed noise each have some statistics of their own. Those of the other rule are 0.
"""

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple

from numdiff.arrays import Array
from numdiff.dtypes import DType

# Far beyond any limit, and small enough for sums in float32.
Z_CAP = 2.0**60
# Below this share of its scale a value may be only what a cancellation in float32 left (128 of its steps).
VISIBLE = 2.0**-16
# No rounding of 16 bits or more changes a value by more than this share of it.
ROUGH = 2.0**-3
# The mean of a segment with fewer elements says little more than its largest element does.
SHORTEST_TILE = 8


# Each statistic is declared with the function that joins its values for two parts of a tensor.
Count = Annotated[int, operator.add]
Sum = Annotated[float, operator.add]
Max = Annotated[float, max]
# An RMS divides by the whole tensor's size, also when it covers only a part.
Rms = Annotated[float, math.hypot]

Box = tuple[tuple[int, int], ...]  # A half-open range on each axis.


@dataclass(frozen=True, slots=True)
class StatsRequest:
    """Arrays of one shape with at least one element, and the limits that each element is held to."""

    old: Array
    new: Array
    reference: Array | None
    dtype: DType  # ULPs are counted in this type: the coarser side's, or its parts' if that is complex.
    step: float  # The relative error that counts as 1.
    smallest: float  # The smallest normal value.
    floor: float = 0.0
    # An element is *beyond* if it breaks any limit that is given, or is a mismatched NaN or infinity.
    local: float | None = None  # On new's |z|.
    tolerance: tuple[float, float] | None = None  # (rtol, atol) on |new - old|.
    ulps: float | None = None
    bitwise: bool = False
    places_only: bool = (
        False  # Only the totals in ``LOCATION_FIELDS`` are wanted, and the others may be anything.
    )
    # In bfloat16, and only beside a reference: the error that rounding explains at each element, in units of
    # ``step``. Each value is normal and positive, or infinite.
    noise: Array | None = None
    cap: float = Z_CAP  # In the sums of ``SideStats``, a z of a larger magnitude counts as one of this.

    @property
    def arrays(self) -> list[Array]:
        """Old and new, and then the reference and the noise if it has them."""
        return [array for array in (self.old, self.new, self.reference, self.noise) if array is not None]


class SideStats(NamedTuple):
    """The statistics of one side against the base."""

    max_abs: Max  # Of side - x.
    max_z: Max
    rms: Rms  # Of side - x, as ``ErrorStats.rms_error`` is.
    abs_z: Sum  # Sum of |z|. Here and in the next two, z is capped.
    abs_weighted: Sum  # Sum of |z * weight|.
    weighted: Sum  # Sum of z * weight (for complex values, the real part with weight conjugated).
    drift: Sum  # Sum of change clipped to +-ROUGH (for complex values, of its real part).
    # Elements with x >= smallest that are 0 or less in this side. Where ``negative`` is not 0, it may be anything.
    zeroed: Count
    capped: Count  # Elements with |z| > cap.
    max_capped: Max  # The largest |side - x| among those.
    max_tile: Max  # Of the mean capped |z| in a segment (see ``tiles.segment_means``).


class ErrorStats(NamedTuple):
    """The statistics of new against old, from one pass. Indices are flat."""

    measured: Count
    nonfinite: Count  # A NaN or infinity on one side that the other side does not have.
    both_nan: Count
    bad_reference: Count  # Measured elements whose reference is not finite; it counts as 0.
    nonzero: Count  # Measured elements where old is not 0.
    from_zero: Count  # Those where old is 0 and new is not.
    negative: Count  # Those whose base is below 0, or complex. An engine may stop counting at the first.
    beyond: Count
    sum_rel: Sum  # Of |new - old| / |old| over the nonzero elements.
    sum_ulps: Sum  # Of the signed distance in ULPs, positive where new is further from 0 on old's side.
    old_exponents: Count  # Sum of floor(log2(max(|old|, smallest))) over the nonzero elements.
    weight: Sum  # Sum of |weight|^2: about the number of elements that carry the tensor.
    max_rel: Max
    max_base: Max  # The largest |x|.
    max_ulp: Annotated[int, max]
    max_abs: int | float  # Of new - old; an exact int between integers.
    max_abs_at: int
    worst: float  # The largest share of its limit that an element uses; inf for a mismatched NaN.
    worst_at: int
    worst_allowed: float  # The absolute error allowed there by ``local`` or ``tolerance``, else inf.
    rms_error: Rms
    rms_old: Rms
    rms_new: Rms
    rms_base: Rms
    cosine: float  # Of old and new; 0 if either is all 0.
    box: Box | None  # Around the elements beyond.
    new: SideStats
    old: SideStats | None  # Only with a reference.


ONLY_WITH_NOISE = ("capped", "max_capped")
ONLY_WITHOUT_NOISE = ("weight", "abs_weighted", "drift", "zeroed", "negative", "old_exponents")
# All that ``StatsRequest.local`` changes.
LOCATION_FIELDS = ("beyond", "box", "worst", "worst_at", "worst_allowed")


def merge_stats(a: ErrorStats, b: ErrorStats) -> ErrorStats:
    """Return the statistics of two disjoint parts of one tensor together."""
    joined = _join(a, b)
    largest = max(a, b, key=lambda part: (part.max_abs, -part.max_abs_at))
    worst = max(a, b, key=lambda part: (part.worst, -part.worst_at))
    old, new = joined["rms_old"] or 1, joined["rms_new"] or 1
    box = a.box or b.box
    if a.box and b.box:
        box = tuple((min(p[0], q[0]), max(p[1], q[1])) for p, q in zip(a.box, b.box, strict=True))
    return ErrorStats(
        **joined,
        max_abs=largest.max_abs,
        max_abs_at=largest.max_abs_at,
        worst=worst.worst,
        worst_at=worst.worst_at,
        worst_allowed=worst.worst_allowed,
        cosine=sum(part.cosine * (part.rms_old / old) * (part.rms_new / new) for part in (a, b)),
        box=box,
        new=SideStats(**_join(a.new, b.new)),
        old=a.old and b.old and SideStats(**_join(a.old, b.old)),
    )


def _join(a: NamedTuple, b: NamedTuple) -> dict[str, Any]:
    """Join the statistics that were declared with a function for it, by name."""
    return {name: join(a[place], b[place]) for place, name, join in _joins(type(a))}


@cache
def _joins(kind: type) -> list[tuple[int, str, Any]]:
    declared = enumerate(kind.__annotations__.items())
    return [
        (place, name, each.__metadata__[0])
        for place, (name, each) in declared
        if hasattr(each, "__metadata__")
    ]


# For each job's tensors and scales, each window's largest |z|; infinite where a NaN is mismatched.
Peaks = dict[Hashable, Sequence[float]]
