"""Viewing two snapshots in different dtypes at the coarser one, for ``--allow-dtype-change``."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace

import numpy as np

from numdiff.arrays import Array
from numdiff.dtypes import DTYPES, DType
from numdiff.errors import DamagedError
from numdiff.judge.results import Finding, with_warnings
from numdiff.judge.views.derived import DerivedStore, Values, can_encode, computed, widened
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.manifest import RECORDING, Case, Deviation, Entry, ModelNoise, Run
from numdiff.snapshot.reader import Snapshot, paired_cases
from numdiff.snapshot.summary import summarise

_INPUTS = "inputs"
_VANISHED = "it underflows: every value is too small for the coarser dtype, and was judged as zero"
_UNROUNDED = "unrounded"  # The part of a rounded entry that is the stored one.
# Noise is measured more generously in float32 than in half precision: a rounding counts 16 times, and the terms of a
# sum 8 times more. So the margin is about 16 for elementwise code, and about 64 for a model of matrix products.
_WIDE_MARGIN = 32
# It is half of float16's epsilon: TF32 rounds the operands, and float16 the result too.
_TF32_ROUNDING = 2.0**-11
# From this share of its dtype's largest value, a number is a mask. One that went through bfloat16 has lost 2**-8 of it.
_MASK = 1 - 2.0**-7


@dataclass(eq=False)
class Rounder:
    """Rounds the finer side of each pair of floats to the other's dtype, and remembers the stored dtypes."""

    old: Snapshot
    new: Snapshot
    stored: dict[TensorId, tuple[str, str]] = field(default_factory=dict)  # Of the pairs that were rounded.
    vanished: set[TensorId] = field(default_factory=set)  # Those in which all of one side became zero.

    def views(self) -> tuple[Snapshot, Snapshot]:
        """Return both snapshots, in which the floats of a pair have one dtype."""
        sides = self.old, self.new
        stores = [DerivedStore(side.store) for side in sides]
        pairs = [(was, now) for was, now in paired_cases(*sides) if was and now]
        growth = _noise_growth(self.old, [each[1:] for pair in pairs for each in _entry_pairs(*pair)])
        changed: list[dict[TensorId, Entry]] = [{}, {}]
        for was, now in pairs:
            for id, old, new, dtype in self._targets(was, now):
                if (both := _rounded_pair((old, new), dtype, stores)) is None:
                    continue
                if {old.dtype, new.dtype} != {dtype.name}:
                    self.stored[id] = old.dtype, new.dtype
                if _vanishes(old, dtype, stores[0]) or _vanishes(new, dtype, stores[1]):
                    self.vanished.add(id)
                changed[0][id] = replace(both[0], model_noise=_scaled(old.model_noise, growth))
                changed[1][id._replace(key=now.key)] = both[1]
        if not self.stored:
            return sides
        return _with_entries(self.old, changed[0], stores[0]), _with_entries(self.new, changed[1], stores[1])

    def _targets(self, old: Case, new: Case) -> Iterator[tuple[TensorId, Entry, Entry, DType]]:
        """Yield each pair of floats, with the dtype to judge it in. A kernel's results are no finer than its inputs."""
        pairs = [
            (id, was, now, dtype) for id, was, now in _entry_pairs(old, new) if (dtype := _coarser(was, now))
        ]
        inputs = [dtype for id, was, now, dtype in pairs if id.backend == _INPUTS and was.dtype != now.dtype]
        for id, was, now, dtype in pairs:
            if id.backend != _INPUTS and self.old.manifest.kind != RECORDING:
                dtype = min((dtype, *(each for each in inputs if each.kind == dtype.kind)), key=_precision)
            yield id, was, now, dtype

    def as_stored(self, finding: Finding) -> Finding:
        """Return the finding with the dtypes that are stored. What is equal only after rounding is ``close``."""
        dtypes = self.stored.get(finding.origin)
        if dtypes is None or finding.old is None or finding.new is None:
            return finding
        return replace(
            with_warnings(finding, [_VANISHED] * (finding.origin in self.vanished)),
            verdict="close" if finding.verdict == "identical" else finding.verdict,
            old=replace(finding.old, dtype=dtypes[0]),
            new=replace(finding.new, dtype=dtypes[1]),
        )


def is_rounded(entry: Entry) -> bool:
    """Return whether an entry stands for a stored one of a finer dtype."""
    return _UNROUNDED in entry.parts


def _entry_pairs(old: Case, new: Case) -> Iterator[tuple[TensorId, Entry, Entry]]:
    for label in (_INPUTS, *old.backends):
        was, now = old.run(label), new.run(label)
        if was and now:
            names = (name for name in was.tensors if name in now.tensors)
            yield from (
                (old.run_id(label).leaf(name), was.tensors[name], now.tensors[name]) for name in names
            )


def _dtype(entry: Entry) -> DType | None:
    return DTYPES.get(entry.dtype)


def _precision(dtype: DType) -> tuple[int, float]:
    return dtype.mantissa, dtype.max


def _coarser(old: Entry, new: Entry) -> DType | None:
    """Return the coarser dtype of two real or two complex floats, or None for any other pair."""
    was, now = _dtype(old), _dtype(new)
    if was is None or now is None or was.kind != now.kind or not was.inexact:
        return None
    return min(was, now, key=_precision) if can_encode(was) and can_encode(now) else None


def _noise_growth(old: Snapshot, pairs: Sequence[tuple[Entry, Entry]]) -> float | None:
    """Return how many times old's measured noise new's dtypes explain, or None if new is nowhere coarser.

    The coarsest dtype of each side counts for its whole model, since the float32 results of a bfloat16 model are as
    noisy as the rest. New's own noise is not used, as unstable code would widen its own limit.
    """
    coarser = [dtype for was, now in pairs if (dtype := _coarser(was, now)) and dtype.name != was.dtype]
    noisy = [dtype for was, _ in pairs if was.model_noise and (dtype := _dtype(was))]
    if not coarser or not noisy:
        return None
    measured = max(*map(_rounding, noisy), _TF32_ROUNDING * _may_use_tf32(old))
    return max(max(map(_rounding, coarser)) / measured, 1.0)


def _rounding(dtype: DType) -> float:
    """Return what the noise that is measured in a dtype is proportional to."""
    return dtype.eps * (_WIDE_MARGIN if dtype.part.bits >= 32 else 1)


def _may_use_tf32(recording: Snapshot) -> bool:
    """Return whether a recording's noise has that of TF32 in it. By default, only convolutions on a GPU use that."""
    inputs, settings = [case.inputs for case in recording.manifest.cases], recording.settings
    on_gpu = any((each.device or "").startswith("cuda") for run in inputs for each in run.tensors.values())
    convolves = any(name.endswith(".kernel_size") for run in inputs for name in run.values)
    return on_gpu and any(
        settings.get(f"flags.{newer}.fp32_precision") == "tf32" or settings.get(f"flags.{older}.allow_tf32")
        for newer, older in [("cuda.matmul", "cuda.matmul"), *[("cudnn.conv", "cudnn")] * convolves]
    )


def _scaled(noise: ModelNoise | None, growth: float | None) -> ModelNoise | None:
    """Return the noise at the coarser dtype. Every module's inputs and weights were rounded, so none has less."""
    if noise is None or growth is None:
        return noise
    total = Deviation(*(growth * figure for figure in astuple(noise.total)))
    return ModelNoise(noise.typical, total, total, scaled=True)


def _vanishes(entry: Entry, dtype: DType, store: DerivedStore) -> bool:
    """Return whether a tensor that is not zero rounds to zero throughout, as a float16 gradient may without scaling."""
    least = 2.0**dtype.min_exponent * dtype.eps / 2
    return entry.dtype != dtype.name and 0 < _largest(entry, store) <= least


def _rounded_pair(
    entries: Sequence[Entry], dtype: DType, stores: Sequence[DerivedStore]
) -> list[Entry] | None:
    """Return both entries in a dtype, or None if that cannot hold their values. Judging reports any damage."""
    sides = list(zip(entries, stores, strict=True))
    if all(entry.dtype == dtype.name for entry in entries):
        return list(entries)
    try:
        # A narrow dtype's largest value is an ordinary number, unless it stands against a wider dtype's mask.
        masked = any(_has_mask(*side) for side in sides if DTYPES[side[0].dtype].max >= dtype.max)
        if any(_overflows(entry, dtype, store) for entry, store in sides):
            return None
        return [_rounded(entry, dtype, store, masked=masked) for entry, store in sides]
    except DamagedError:
        return None


def _largest(entry: Entry, store: DerivedStore) -> float:
    return (entry.summary or summarise(store.array(entry))).max_abs


def _has_mask(entry: Entry, store: DerivedStore) -> bool:
    dtype = DTYPES[entry.dtype]
    return dtype.kind == "float" and _largest(entry, store) >= _MASK * dtype.max


def _overflows(entry: Entry, dtype: DType, store: DerivedStore) -> bool:
    """Return whether any value is too large for a dtype, apart from a mask."""
    if _has_mask(entry, store):
        array = store.array(entry)
        return summarise(_in_dtype(array, array.dtype, mask=0.0)).max_abs > dtype.max
    return _largest(entry, store) > dtype.max


def _rounded(entry: Entry, dtype: DType, store: DerivedStore, *, masked: bool) -> Entry:
    """Return the entry in a dtype. If the pair is ``masked``, its ``finfo.min`` becomes that dtype's own."""
    if entry.dtype == dtype.name or (array := store.array(entry)).dtype.kind != dtype.kind:
        return entry
    repeats = [_rounded(each, dtype, store, masked=masked) for each in entry.repeats]
    rounded = _in_dtype(array, dtype, mask=dtype.max if masked else None)
    return replace(store.add(rounded, {_UNROUNDED: entry}, (dtype.name, masked)), repeats=repeats)


def _in_dtype(array: Array, dtype: DType, *, mask: float | None) -> Array:
    """Return the array in a dtype. If ``mask`` is given, it takes the place of ``finfo.max``, with either sign."""

    def compute(start: int, stop: int) -> Values:
        values = array.values(start, stop)
        if mask is None:
            return values
        is_mask = np.isfinite(values) & (abs(values) >= _MASK * array.dtype.max)
        return np.where(is_mask, np.sign(widened(values)) * mask, values)

    return computed(dtype, array.shape, compute)


def _with_entries(snapshot: Snapshot, entries: dict[TensorId, Entry], store: DerivedStore) -> Snapshot:
    def changed(case: Case, label: str, run: Run) -> Run:
        id = case.run_id(label)
        return replace(
            run, tensors={name: entries.get(id.leaf(name), each) for name, each in run.tensors.items()}
        )

    cases = [
        replace(
            case,
            inputs=changed(case, _INPUTS, case.inputs),
            backends={label: changed(case, label, run) for label, run in case.backends.items()},
        )
        for case in snapshot.manifest.cases
    ]
    return replace(snapshot, manifest=replace(snapshot.manifest, cases=cases), store=store)
