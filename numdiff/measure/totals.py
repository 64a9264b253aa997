"""The totals that a compiled engine hands back, and how they become ``ErrorStats``.

There is one total for each statistic that ``stats`` declares, under the same name. Those of ``SideStats`` have
``new_`` or ``old_`` in front. A kernel only adds and takes maxima, so two kinds hold less than their name says:
an ``Rms`` holds the sum of squares, and ``cosine`` holds the sum of ``old * new``.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any

from numdiff.measure.stats import (
    ONLY_WITH_NOISE,
    ONLY_WITHOUT_NOISE,
    Box,
    ErrorStats,
    Rms,
    SideStats,
    StatsRequest,
)

Totals = Mapping[str, Any]

_OWN = {name: kind for name, kind in ErrorStats.__annotations__.items() if name not in ("box", "new", "old")}
_SIDES = {
    side: {f"{side}_{name}": kind for name, kind in SideStats.__annotations__.items()}
    for side in ("new", "old")
}
# The declared type of each total. Those that are neither sums nor maxima are the places of two maxima.
KINDS = _OWN | _SIDES["new"] | _SIDES["old"]
_JOINS = {name: getattr(kind, "__metadata__", [None])[0] for name, kind in KINDS.items()}
SUMS = (*(name for name, join in _JOINS.items() if join in (operator.add, math.hypot)), "cosine")
MAXIMA = (*(name for name, join in _JOINS.items() if join is max), "max_abs", "worst")
INTEGERS = frozenset(name for name, kind in KINDS.items() if getattr(kind, "__origin__", kind) is int)
_SQUARES = tuple(name for name, kind in KINDS.items() if kind is Rms)
_ZEROS = dict.fromkeys(KINDS, 0.0)
# Without noise and with it, the totals that are 0 whatever a kernel wrote.
_UNUSED = [
    {prefix + name: 0.0 for name in names for prefix in ("", "new_", "old_") if prefix + name in KINDS}
    for names in (ONLY_WITH_NOISE, ONLY_WITHOUT_NOISE)
]


def to_stats(request: StatsRequest, totals: Totals, box: Box | None) -> ErrorStats:
    """Return the statistics that some totals stand for. A total that is left out is 0.

    Without a reference old is the base, so ``rms_base``, ``new_rms`` and ``new_max_abs`` are not read.
    """
    found = {**_ZEROS, **totals, **_UNUSED[request.noise is not None]}
    if request.reference is None:
        found["rms_base"] = found["rms_old"]
        found["new_rms"], found["new_max_abs"] = found["rms_error"], found["max_abs"]
    found["cosine"] = _cosine(found["rms_old"], found["rms_new"], found["rms_error"], found["cosine"])
    for name in _SQUARES:
        found[name] = math.sqrt(found[name] / request.old.size)
    for name in INTEGERS:
        found[name] = int(found[name])
    new, old = (SideStats._make(map(found.__getitem__, names)) for names in _SIDES.values())
    found |= {"box": box, "new": new, "old": old if request.reference else None}
    return ErrorStats._make(map(found.__getitem__, ErrorStats._fields))


def _cosine(old: float, new: float, error: float, product: float) -> float:
    if not old or not new:
        return 0.0
    # Near 1 the law of cosines is far more precise: the rounding of the two large sums cancels.
    return ((old + new - error) / 2 if error < min(old, new) else product) / math.sqrt(old) / math.sqrt(new)
