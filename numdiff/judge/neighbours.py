"""Whether the worst element lies among errors like its own. If it does not, noise is no excuse for it."""

import numpy as np

from numdiff.judge import excerpts
from numdiff.judge.default_rule import LOCAL, NARROW_LOCAL, PEAK, WORSE, Errors, Setting
from numdiff.measure.tiles import Floats

# One rounding is at most half a step, and float32's own error adds little to that.
_ROUNDED_ONCE = 0.55
# Another order of float32 sums changes fewer of the 16-bit values than this.
_REORDERED = 0.02
# So many values of full size show a second rounding, if there was one, and so many a row's factor.
_ENOUGH, _ENOUGH_IN_A_ROW = 64, 8
# A log-sum-exp kept in 16 bits scales its row by up to so many steps.
_ROW_FACTOR = 4.0
# A row's factor stands out if it is so many times the rest of its error, and the error of any row near it.
_STANDS_OUT = 4


def limit(side: Errors, peer: Errors, setting: Setting) -> float | None:
    """The limit on one element if the worst stands alone: its tile has no noise, or its row is off by a factor."""
    job, totals = setting.job, setting.totals
    # Without a reference, noise that both sides share is unseen.
    plain = LOCAL if job.reference is None else NARROW_LOCAL
    if job.dtype.bits != 16 or side.local <= plain or totals.nonfinite or not excerpts.can_read(job):
        return None
    (old, new, base, scale), own = excerpts.around(job, totals.worst_at)
    weights, others = base / scale, np.arange(len(base)) != own
    of_old, of_new = np.abs(old - base) / scale / job.step, (new - base) / scale / job.step
    near, worst = weights[others] ** 2, np.abs(of_new[own]).argmax()
    if near.sum() < _ENOUGH or np.unique(base[others]).size <= len(base):
        return None  # A value that is broadcast along its row counts once.
    if of_old[own, worst] > max(side.local / WORSE, of_old[others].max()):
        return None  # Old stands out there too, so the terms cancelled beyond what float32 holds.
    if job.reference is None:
        quiet = near[(new != old)[others]].sum() < _REORDERED * near.sum()
    else:
        quiet = np.abs(of_new[others]).max() <= _ROUNDED_ONCE
    if quiet:
        # A scatter rounds often only where many terms meet. Old shows whether the kernel has such places.
        in_places = of_old[others].max() <= _ROUNDED_ONCE < peer.local
        in_row = of_old[own].max() > max(side.local / WORSE, 2 * of_old[others].max())
        if in_places or in_row:
            return None
        return LOCAL if _is_rerounded(np.abs(of_new[own])) else plain
    # Among noise, cancellation can scale a whole row, though only within the rounding of the largest values.
    return _ROW_FACTOR if side.peak > PEAK and _is_scaled(of_new, weights, own) else None


def _is_rerounded(errors: Floats) -> bool:
    """Whether a row's worst error is the tail of a few more roundings: not alone, and not the row's usual one."""
    return bool(np.count_nonzero(errors > _ROUNDED_ONCE) > 1 and errors.mean() < errors.max() / _STANDS_OUT)


def _is_scaled(errors: Floats, weights: Floats, own: int) -> bool:
    """A row near it that has the same factor has the same fault, and is no sign of noise."""
    size = weights[own] @ weights[own]
    if size < _ENOUGH_IN_A_ROW or abs(factor := errors[own] @ weights[own] / size) <= _ROW_FACTOR:
        return False
    whole, rest = np.linalg.norm([errors, errors - factor * weights], axis=2)
    return bool(whole[own] > _STANDS_OUT * np.minimum(whole, rest).max())
