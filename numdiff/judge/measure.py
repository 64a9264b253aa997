"""The measure step: opening both sides of each tensor pair, and making the first pass over their values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from numdiff.arrays import Array
from numdiff.errors import DamagedError
from numdiff.judge.pairs import TensorPair, runs_behind
from numdiff.judge.policy.rules import Tolerance
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.dtype_limit import DtypeLimit, dtype_limit
from numdiff.judge.tolerance.values import Measurement, Progress, measure_arrays
from numdiff.judge.tolerance.zero_gradient import floor_peak, scale_floor
from numdiff.rule import Rule
from numdiff.snapshot.integrity import are_trusted_equal, is_edited
from numdiff.snapshot.manifest import float_of
from numdiff.snapshot.reader import RunRef
from numdiff.snapshot.storage.safetensors_io import preload
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import (
    LoadedTensor,
    MeasuredNoise,
    align_tensors,
    numbers_as_tensors,
    shape_mismatch,
)

_SMALL_BYTES, _PRELOADED_BYTES = 64 << 10, 32 << 20


@dataclass(slots=True)
class MeasuredPair:
    """A pair whose sides both hold numbers, with its tensors open."""

    old: LoadedTensor
    new: LoadedTensor
    positions: LoadedTensor  # Turns positions in the arrays into those of a sparse or jagged tensor.
    # There is an array pair for each of new's stored runs, and none if the shapes differ or have no elements.
    arrays: list[ArrayPair] = field(default_factory=list)
    mismatch: str | None = None  # How the shapes differ.
    limit: DtypeLimit | None = None
    old_edited: bool = False  # This is known only where old holds the true values.
    measurements: Sequence[Measurement] = ()  # There is one for each of ``arrays``.


# None means that there was nothing to measure: the pair is ignored, or a side holds no numbers.
Measured = MeasuredPair | DamagedError | None


def measure_pairs(pairs: Sequence[TensorPair], progress: Progress | None = None) -> list[Measured]:
    """Open each pair's tensors, and measure them all in one call."""
    opened = list(map(_open_or_damage, pairs))
    measurable = [each for each in opened if isinstance(each, MeasuredPair)]
    arrays = _preload_small([pair for each in measurable for pair in each.arrays])
    measurements = iter(measure_arrays(arrays, progress=progress))
    for each in measurable:
        each.measurements = list(islice(measurements, len(each.arrays)))
    return opened


def arrays_behind(comparison: Comparison, finding: Finding) -> ArrayPair | None:
    """Open the arrays that a finding's figures came from. Return None if it has none, or they are unreadable now."""
    operands = finding.operands
    if operands is None or finding.verdict == "corrupt":
        return None
    runs = runs_behind(comparison, finding)
    tolerance = Tolerance(rule=Rule(unordered=True) if operands.unordered else None)
    reference = runs.reference if operands.referenced else None
    try:
        opened = _open(
            TensorPair(
                finding.origin, runs.old, runs.new, reference, tolerance, old_is_exact=operands.old_is_exact
            )
        )
    except DamagedError:
        return None
    return opened.arrays[operands.repeat] if opened and operands.repeat < len(opened.arrays) else None


def is_measurable(true: RunRef, own: RunRef, name: str) -> bool:
    """Return whether a result and its true value both hold numbers. A Python float can be the truth for a scalar."""
    if name in own.run.tensors:
        return name in true.run.tensors or (true.number(name) is not None and not own.run.tensors[name].shape)
    return true.number(name) is not None and own.number(name) is not None


def _preload_small(pairs: Sequence[ArrayPair]) -> list[ArrayPair]:
    """Read small tensors into memory. Each is read several times, and opening its file costs more than measuring."""
    small: list[Array] = []
    room = _PRELOADED_BYTES
    for pair in pairs:
        nbytes = pair.old.nbytes + pair.new.nbytes
        if nbytes <= _SMALL_BYTES and nbytes <= room and not are_trusted_equal(pair.old, pair.new):
            room -= nbytes
            small += pair.old, pair.new
    held = preload(small)
    return [pair.with_arrays(held.get(pair.old, pair.old), held.get(pair.new, pair.new)) for pair in pairs]


def _open_or_damage(pair: TensorPair) -> Measured:
    try:
        opened = None if pair.tolerance.ignores else _open(pair)
        if opened and opened.arrays and pair.old_is_exact:
            _set_dtype_limit(pair, opened)
        return opened
    except DamagedError as error:
        return error


def _open(pair: TensorPair) -> MeasuredPair | None:
    old, new, name = pair.old, pair.new, pair.name
    if pair.old_is_exact:
        return _open_against_truth(pair)
    if name in old.run.tensors and name in new.run.tensors:
        return _open_tensors(pair)
    was, now = old.number(name), new.number(name)
    if was is not None and now is not None and type(was) is type(now):
        return _open_numbers(pair, was, now)
    for side in (old, new):
        if name in side.run.tensors:
            side.tensor(name)  # Damage takes precedence over any other verdict.
    return None


def _open_tensors(pair: TensorPair) -> MeasuredPair:
    name = pair.name
    old, new = pair.old.tensor(name), pair.new.tensor(name)
    if (mismatch := shape_mismatch(old, new)) or old.is_empty:
        return MeasuredPair(old, new, old, mismatch=mismatch)
    references = _open_reference(pair, old)
    olds, news = _fitting(old, pair.old.repeats(name)), _fitting(old, pair.new.repeats(name))
    tensors = align_tensors([old, new, *references, *olds, *news])
    first, second, *others = [tensor.array for tensor in tensors]
    arrays = ArrayPair(
        first,
        second,
        others.pop(0) if references else None,
        pair.tolerance.rule,
        tuple(others[: len(olds)]),
        scale_floor(pair.old, pair.reference, name),
        pair.always_measure,
        pair.old.label,
        noise=_open_noise(pair, pair.reference, [first, second]) if references else None,
    )
    return MeasuredPair(
        old, new, tensors[0], [arrays, *(arrays.with_arrays(first, run) for run in others[len(olds) :])]
    )


def _open_noise(pair: TensorPair, reference: RunRef | None, results: list[Array]) -> MeasuredNoise | None:
    """Return the reference's noise if it is that of these results, and the default rule applies to them.

    Damaged noise gets a finding of its own.
    """
    rule = pair.tolerance.rule
    if pair.max_rel_error is not None or pair.tolerance.has_limits or (rule and rule.unordered):
        return None
    if reference is None or pair.assume_noise:
        return None
    try:
        noise = reference.noise(pair.name)
    except DamagedError:
        return None
    fits = noise and all(
        each.dtype.name == noise.figures.dtype and each.shape == noise.spread.shape for each in results
    )
    return noise if fits else None


def _fitting(model: LoadedTensor, tensors: list[LoadedTensor]) -> list[LoadedTensor]:
    return [each for each in tensors if not shape_mismatch(model, each)]


def _open_reference(pair: TensorPair, old: LoadedTensor) -> list[LoadedTensor]:
    """Return the reference in a list, if there is one that fits. A damaged one gets a finding of its own."""
    if pair.reference is None:
        return []
    if pair.name not in pair.reference.run.tensors:
        true = pair.reference.number(pair.name)
        return [] if true is None or old.shape else numbers_as_tensors(true)
    try:
        return _fitting(old, [pair.reference.tensor(pair.name)])
    except DamagedError:
        return []


def _open_numbers(pair: TensorPair, was: float | complex, now: float | complex) -> MeasuredPair:
    """Turn Python floats, such as a loss after ``item()``, into tensors."""
    true = None if pair.reference is None else pair.reference.number(pair.name)
    olds, news = _other_number(pair.old, pair.name), _other_number(pair.new, pair.name)
    old, new, *rest = numbers_as_tensors(was, now, *olds, *news, single=_is_single(was, true))
    reference = None if true is None else numbers_as_tensors(true)[0].array
    others = [each.array for each in rest]
    arrays = ArrayPair(
        old.array,
        new.array,
        reference,
        pair.tolerance.rule,
        tuple(others[: len(olds)]),
        old_label=pair.old.label,
    )
    return MeasuredPair(
        old, new, old, [arrays, *(arrays.with_arrays(old.array, run) for run in others[len(olds) :])]
    )


def _other_number(side: RunRef, name: str) -> list[float | complex]:
    """Return the furthest later value of a Python float in a list, if it varied from run to run."""
    other = float_of(side.run.repeats.get(name))
    return [] if other is None else [other]


def _is_single(number: float | complex, true: float | complex | None) -> bool:
    """Return whether a number is further from its reference than thousands of float64 roundings explain."""
    return true is not None and abs(number - true) > 1e-12 * abs(true)


def _open_against_truth(pair: TensorPair) -> MeasuredPair:
    name = pair.name
    exact, number = pair.old.number(name), pair.new.number(name)
    true = pair.old.tensor(name) if exact is None else numbers_as_tensors(exact)[0]
    if exact is not None and number is not None:
        own, *repeats = numbers_as_tensors(
            number, *_other_number(pair.new, name), single=_is_single(number, exact)
        )
    else:
        own, repeats = pair.new.tensor(name), pair.new.repeats(name)
    if (mismatch := shape_mismatch(true, own)) or true.is_empty:
        return MeasuredPair(true, own, true, mismatch=mismatch)
    base, *runs = align_tensors([true, own, *_fitting(true, repeats)])
    floor = scale_floor(pair.new, pair.old, name) if name in pair.new.run.tensors else 0.0
    peak = floor_peak(pair.new, name, floor)
    noise = _open_noise(pair, pair.old, [each.array for each in runs])
    arrays = [
        ArrayPair(
            base.array,
            each.array,
            rule=pair.tolerance.rule,
            floor=floor,
            floor_peak=peak,
            noise=noise,
            old_label=pair.old.label,
        )
        for each in runs
    ]
    return MeasuredPair(true, own, base, arrays)


def _set_dtype_limit(pair: TensorPair, opened: MeasuredPair) -> None:
    """Hold floats to the limit for their dtype, unless their noise was measured or the user's rule has limits."""
    opened.old_edited = is_edited(pair.old, pair.name)
    first = opened.arrays[0]
    by_default = not (pair.tolerance.has_limits or first.noise)
    if first.new.dtype.inexact and (pair.max_rel_error is not None or by_default):
        stored = opened.old.entry.summary if first.old is opened.old.array and not opened.old_edited else None
        opened.limit = dtype_limit(
            first.new.dtype, stored or summarise(first.old), first.floor, pair.max_rel_error, first.floor_peak
        )
        rule = opened.limit.element_rule(pair.tolerance.rule or Rule())
        opened.arrays = [replace(each, rule=rule) for each in opened.arrays]
