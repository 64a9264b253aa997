"""What a pass over a large job learns of each window, so that a later pass for places can leave most of them out."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress

from numdiff.measure.pieces import Piece
from numdiff.measure.totals import Job

# For each job's tensors and scales, each window's largest |z|; infinite where a NaN is mismatched.
Peaks = dict[Hashable, Sequence[float]]

_SURELY_BELOW = 1 - 1e-4  # Far more than the engines differ by.


def remember(peaks: Peaks, job: Job, found: Sequence[float]) -> None:
    if not job.places_only and not job.forgive:
        peaks[_key(job)] = found


def needed(peaks: Peaks, job: Job, windows: Iterable[Piece]) -> Iterable[Piece]:
    """Where only places are wanted, the windows that may hold the worst element or one beyond the limit."""
    only_local = job.tolerance is None and job.ulps is None and not job.bitwise
    if not (job.places_only and only_local and job.local and (known := peaks.get(_key(job)))):
        return windows
    least = min(job.local, max(known)) * _SURELY_BELOW
    return compress(windows, [peak >= least for peak in known])


def _key(job: Job) -> Hashable:
    return job.old, job.new, job.reference, job.dtype, job.step, job.smallest, job.floor
