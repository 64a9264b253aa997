"""What an engine is asked and what it answers.

An engine is a function from a ``StatsRequest`` to its ``ErrorStats``. It makes one pass, tile by tile (see ``tiles``),
and may cut the work anywhere between tiles and join the parts with ``merge_stats``. The NumPy engine is the
definition. Another must give the same ``max_abs``, its index (the first on a tie) and ``max_ulp``, the same
counts and box but for elements within float32's precision of a multiple of their scale, and everything else to
about that precision.

An element is *measured* if it is finite in old and in new; any other counts as 0 in every tensor. The *base*
is the reference if the job has one, and else old. For a measured element whose base is ``x``:

    own    = max(|x|, the tile's scale there)
    scale  = max(own, job.floor, job.smallest)
    weight = x / own                                 (0 where own is 0)
    z      = (side - x) / (scale * job.step)         (clipped to +-Z_CAP)
    change = (side - x) / x                          (for *visible* elements)

``x`` is *normal* if ``|x| >= request.smallest``, and *visible* if also ``|x| >= VISIBLE * scale``.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numdiff.arrays import Array
from numdiff.dtypes import DType

# Far beyond any limit, and small enough for sums in float32.
Z_CAP = 2.0**60
# Below this share of its scale a value may be only what a cancellation in float32 left (128 of its steps).
VISIBLE = 2.0**-16
# A change of more than this share of the value is *rough*: no rounding of 16 bits or more explains it.
ROUGH = 2.0**-3


@dataclass(frozen=True, slots=True)
class StatsRequest:
    """Tensors of one shape with at least one element, and the limits that each element is held to."""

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
    forgive: bool = False  # Elements beyond ``local`` count as equal to the base in new's ``SideStats``.
    places_only: bool = (
        False  # Only the totals in ``LOCATION_FIELDS`` are wanted, and the others may be anything.
    )


class SideStats(NamedTuple):
    """One side against the base."""

    max_abs: float  # Of side - x.
    max_z: float
    rms: float  # Of side - x, as ``ErrorStats.rms_error`` is.
    abs_z: float  # Sum of |z|.
    abs_weighted: float  # Sum of |z * weight|.
    weighted: float  # Sum of z * weight (for complex values, the real part with weight conjugated).
    drift: float  # Sum of change clipped to +-ROUGH (for complex values, of its real part).
    drift_squared: float  # Sum of the squares of the same.
    rough: int  # Visible elements with |change| > ROUGH that are not 0 in this side.
    zeroed: int  # Normal elements that are 0 in this side.
    zeroed_visible: int  # Those of them that are visible.


class ErrorStats(NamedTuple):
    """Indices are flat. An RMS divides by the whole tensor's size, so that parts join by ``hypot``."""

    measured: int
    nonfinite: int  # A NaN or infinity on one side that the other side does not have.
    both_nan: int
    bad_reference: int  # Measured elements whose reference is not finite; it counts as 0.
    nonzero: int  # Measured elements where old is not 0.
    from_zero: int  # Those where old is 0 and new is not.
    normal: int
    negative: int  # Those whose base is below 0, or complex.
    beyond: int
    sum_rel: float  # Of |new - old| / |old| over the nonzero elements.
    sum_ulps: float  # Of the signed distance in ULPs, positive where new is further from 0 on old's side.
    sum_exponents: int  # Of floor(log2(scale)) over the normal elements.
    weight: float  # Sum of |weight|^2: about the number of elements that carry the tensor.
    changed: float  # The same, over the elements where new is not old.
    max_rel: float
    max_base: float  # The largest |x|.
    max_ulp: int
    max_abs: int | float  # Of new - old; an exact int between integers.
    max_abs_at: int
    worst: float  # The largest share of its limit that an element uses; inf for a mismatched NaN.
    worst_at: int
    worst_allowed: float  # The absolute error allowed there by ``local`` or ``tolerance``, else inf.
    rms_error: float
    rms_old: float
    rms_new: float
    rms_base: float
    cosine: float  # Of old and new; 0 if either is all 0.
    box: tuple[tuple[int, int], ...] | None  # Half-open, on each axis, around the elements beyond.
    new: SideStats
    old: SideStats | None  # Only with a reference.


LOCATION_FIELDS = (
    "beyond",
    "box",
    "worst",
    "worst_at",
    "worst_allowed",
)  # All that ``StatsRequest.local`` changes.
_SUMS = ErrorStats._fields[: ErrorStats._fields.index("max_rel")]
_NORMS = ("rms_error", "rms_old", "rms_new", "rms_base")


def merge_stats(a: ErrorStats, b: ErrorStats) -> ErrorStats:
    """The totals of two disjoint parts of one job."""
    norms = {name: math.hypot(getattr(a, name), getattr(b, name)) for name in _NORMS}
    largest = max(a, b, key=lambda part: (part.max_abs, -part.max_abs_at))
    worst = max(a, b, key=lambda part: (part.worst, -part.worst_at))
    old, new = norms["rms_old"] or 1, norms["rms_new"] or 1
    return ErrorStats(
        **{name: getattr(a, name) + getattr(b, name) for name in _SUMS},
        **norms,  # type: ignore[arg-type]
        max_rel=max(a.max_rel, b.max_rel),
        max_base=max(a.max_base, b.max_base),
        max_ulp=max(a.max_ulp, b.max_ulp),
        max_abs=largest.max_abs,
        max_abs_at=largest.max_abs_at,
        worst=worst.worst,
        worst_at=worst.worst_at,
        worst_allowed=worst.worst_allowed,
        cosine=sum(part.cosine * (part.rms_old / old) * (part.rms_new / new) for part in (a, b)),
        box=tuple((min(p[0], q[0]), max(p[1], q[1])) for p, q in zip(a.box, b.box, strict=True))
        if a.box and b.box
        else a.box or b.box,
        new=_merge_deviations(a.new, b.new),
        old=a.old and b.old and _merge_deviations(a.old, b.old),
    )


def _merge_deviations(a: SideStats, b: SideStats) -> SideStats:
    sums = (p + q for p, q in zip(a[3:], b[3:], strict=True))
    return SideStats._make(
        (max(a.max_abs, b.max_abs), max(a.max_z, b.max_z), math.hypot(a.rms, b.rms), *sums)
    )


# For each job's tensors and scales, each window's largest |z|; infinite where a NaN is mismatched.
Peaks = dict[Hashable, Sequence[float]]
