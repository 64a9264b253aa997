"""Collecting how far each recorded tensor moves in runs under random rounding, without keeping those runs."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, field

import numpy as np
import torch
from torch import Tensor

from numdiff.capture.tensors import on_host, to_array
from numdiff.dtypes import DTYPES
from numdiff.judge.tolerance.model_noise import Values, blocks, score, typical_of
from numdiff.snapshot.manifest import Deviation, Entry, Run
from numdiff.snapshot.tensors import Store

_SAMPLE = 256  # So many errors of each run are kept, to tell how much of them the runs share.
# Independent errors are further from each other than from zero. If they are this much nearer in most values, the
# runs did not repeat what was recorded, as where a cache has moved on since.
_NOT_REPEATED = 1 / 16
_ENOUGH = 16  # With fewer errors than this in the sample, the runs may share them by chance.


@dataclass
class _Runs:
    deviations: list[Deviation] = field(default_factory=list)
    samples: list[Values] = field(default_factory=list)


class NoiseTally:
    """The figures of several runs, for each recorded tensor that they made."""

    def __init__(self, store: Store, typical: dict[str | None, float]) -> None:
        self._store, self._typical = store, typical  # The latter is by digest, and is filled in here.
        self._runs: dict[tuple[int, str], _Runs] = {}

    def add(self, run: Run, name: str, tensor: Tensor) -> bool:
        """Score one run's value of a recorded tensor, and return whether it was scored and has moved."""
        entry = run.tensors.get(name)
        if entry is None or not _fits(entry, tensor):
            return False
        old, new = self._store.array(entry), on_host(to_array(tensor, copy=True))
        if entry.digest not in self._typical:
            self._typical[entry.digest] = typical_of(old)
        typical, stride, sample = self._typical[entry.digest], old.size // _SAMPLE | 1, []

        def sampled() -> Iterator[tuple[Values, ...]]:
            for was, now in blocks(old, new):
                sample.append((now[::stride] - was[::stride]) / np.maximum(np.abs(was[::stride]), typical))
                yield was, now

        with np.errstate(all="ignore"):
            deviation = score(sampled(), typical).deviation
        runs = self._runs.setdefault((id(run), name), _Runs())
        runs.deviations.append(deviation)
        runs.samples.append(np.nan_to_num(np.concatenate(sample), posinf=0, neginf=0))
        return deviation.local > 0

    def noise(self, run: Run, name: str) -> Deviation | None:
        """Return the most that a tensor moved, or None if that is not known. What all runs share is no noise."""
        runs = self._runs.get((id(run), name))
        if runs is None or len(runs.samples) < 2:
            return None
        errors = np.stack(runs.samples).astype(np.complex128)
        apart, away = np.abs(errors[:, None] - errors).mean(-1).max(), np.abs(errors).mean(-1).max()
        means = [each.mean for each in runs.deviations]  # These show a difference that the sample missed.
        is_shared = apart < _NOT_REPEATED * away and np.ptp(means) < _NOT_REPEATED * max(means)
        moved = errors.any(0)
        if is_shared and moved.mean() > 1 / 2:
            return None
        share = min(1.0, 2 * apart / away) if is_shared or moved.sum() >= _ENOUGH else 1.0
        most = np.nan_to_num(np.max([astuple(each) for each in runs.deviations], axis=0), posinf=0)
        return Deviation(*(float(f"{share * each:.3g}") for each in most))


def _fits(entry: Entry, tensor: Tensor) -> bool:
    if entry.layout != "strided" or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    inexact = entry.dtype in DTYPES and DTYPES[entry.dtype].inexact
    return inexact and list(tensor.shape) == entry.shape and tensor.numel() > 0
