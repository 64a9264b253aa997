"""Whether a reference computes what old computes. One that does not would excuse any error in new."""

from numdiff.judge.default_rule import CHANCE, GROSS, OVERALL, WIDE_LOCAL, WORSE, Errors, Setting, may_cancel
from numdiff.measure.stats import ErrorStats

# Ill-conditioned bfloat16 gradients are 6 steps from float64; rounding explains no more than this many.
_MOST_STEPS = 16
# In a wide type it may explain more: a few times TF32's error.
_LEAST_RELATIVE = 2.0**-8
# The worst element may be this many times further off, up to half its size.
_LOCAL_FACTOR, _MOST_LOCAL = 8, 0.5


def doubt(old: Errors, totals: ErrorStats, setting: Setting) -> str | None:
    """Why old's distance from the reference is not rounding, or None if it may be."""
    if totals.bad_reference:
        return "it is not finite where old and new are"
    unit = setting.job.step
    if may_cancel(old, setting):
        old = Errors(weighted=old.rms, rms=old.rms, local=old.peak)
    most = min(max(_MOST_STEPS * unit, _LEAST_RELATIVE), GROSS)
    if max(old.weighted, old.mean) > max(most / unit, OVERALL * setting.few):
        return "old is further from it than rounding explains"
    if old.local > max(min(_LOCAL_FACTOR * most, _MOST_LOCAL) / unit, WIDE_LOCAL):
        return "some of old's elements are further from it than rounding explains"
    if not is_inaccurate(old, setting):
        return None
    if abs(old.bias) > old.weighted * max(0.75, CHANCE / setting.root):
        return "old differs from it by a steady factor"
    return "new has all of old's distance from it, and more" if _only_adds(totals, setting) else None


def is_inaccurate(old: Errors, setting: Setting) -> bool:
    """Whether old is so far from the reference that it loosens the limits severalfold."""
    return old.overall > WORSE * OVERALL * setting.few


def _only_adds(totals: ErrorStats, setting: Setting) -> bool:
    """Whether new's error is old's plus something. Rounding errors would each have a part of their own."""
    assert totals.old is not None
    if not totals.rms_error:
        return False
    old, new = totals.old.rms / totals.rms_error, totals.new.rms / totals.rms_error
    own = (1 + (old - new) * (old + new)) / 2  # Old's share of the squared difference; new has the rest.
    return own + 2 * old / setting.root < 1 / (1 + WORSE**2)
