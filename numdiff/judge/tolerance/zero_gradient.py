"""Finding a scale for a gradient whose true value is zero, so that all that was computed is rounding noise.

A softmax's gradient from an upstream gradient of ones is the commonest. Judged at its own scale, such noise
would fail on every harmless change; it is judged at the scale of the terms that cancelled.
"""

from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.judge.tolerance.fills import ZERO_IN_FLOAT64, summary_without_fills
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, role
from numdiff.snapshot.manifest import Summary
from numdiff.snapshot.reader import RunRef

_CANCELLED = 1 / 8  # Noise in bfloat16 and float8 reaches a few hundredths of the terms' size.
_BELOW_ANY_NOISE = 1e-20  # A ten-thousandth of a float64 step: only a real value is this small.
_AGREEMENT = 0.1  # Noise is unrelated to the reference; a real value has its size.
_WIDEST_STEP = step(DTYPES["float32"])
_STEPS_OF_A_REAL_VALUE = 16  # Keeps a real value far beyond every limit, were it to become zero.


def scale_floor(old: RunRef, reference: RunRef | None, name: str) -> float:
    """Return a lower bound on the scale at which the tensor ``name`` is judged. It is 0 for nearly every tensor."""
    if role(name) not in (GRAD, GRAD_BROADCAST) or old.snapshot.manifest.kind != "capture":
        return 0.0
    own, dtype = _rms(old, name), DTYPES.get(old.run.tensors[name].dtype)
    if own is None or dtype is None:
        return 0.0
    true = None if reference is None else _rms(reference, name)
    scale = max(_twin_scale(old, name, own), _sibling_scale(reference, true))
    # In float64 the reference is the same computation, so their agreement says nothing.
    if true and dtype.mantissa < 52 and abs(own - true) <= _AGREEMENT * true:
        return min(scale, own / (_STEPS_OF_A_REAL_VALUE * max(dtype.eps, _WIDEST_STEP)))
    return 0.0 if 0 < own < _BELOW_ANY_NOISE * scale else scale


def floor_peak(run: RunRef, name: str, floor: float) -> float:
    """Return the largest of the terms that cancelled in a gradient with this floor, or 0 if that is not known.

    An element's noise follows its own terms, and those of a peaked softmax are many times their RMS.
    """
    twin = _unfilled(run, _twin(name)) if floor and role(name) == GRAD_BROADCAST else None
    return twin.max_abs * min(floor / twin.rms, 1.0) if twin and twin.rms else 0.0


def _twin(name: str) -> str:
    return GRAD + name.removeprefix(GRAD_BROADCAST)


def _rms(run: RunRef, name: str) -> float | None:
    summary = run.summary(name)
    return None if summary is None else summary.rms


def _unfilled_rms(run: RunRef, name: str) -> float:
    summary = _unfilled(run, name)
    return 0.0 if summary is None else summary.rms


def _unfilled(run: RunRef, name: str) -> Summary | None:
    """Return a gradient's summary without its fills, which are no terms that could have cancelled."""
    summary = run.summary(name)
    if summary is None:
        return None
    try:
        return summary_without_fills(run.tensor(name).array, summary.max_abs) or summary
    except DamagedError:  # That gradient gets a finding of its own.
        return None


def _twin_scale(old: RunRef, name: str, own: float) -> float:
    """Return the RMS of the same gradient from the random upstream gradient, if this one is far smaller."""
    if role(name) != GRAD_BROADCAST:
        return 0.0
    twin = _twin(name)
    if own >= _CANCELLED * (
        _rms(old, twin) or 0.0
    ):  # The summary settles this for most, and nothing is read.
        return 0.0
    scale = _unfilled_rms(old, twin)
    return scale if own < _CANCELLED * scale else 0.0


def _sibling_scale(reference: RunRef | None, true: float | None) -> float:
    """Return the RMS of the run's largest gradient, if the reference says that this one is zero."""
    if reference is None or true is None or true > ZERO_IN_FLOAT64 * reference.largest_gradient:
        return 0.0
    gradients = (name for name in reference.run.tensors if role(name) == GRAD)
    largest = max((_unfilled_rms(reference, name) for name in gradients), default=0.0)
    return largest if true <= ZERO_IN_FLOAT64 * largest else 0.0
