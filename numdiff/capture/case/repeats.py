"""Repeating a call, to find what changes from run to run and what was never written."""

import cmath
from dataclasses import dataclass, replace

from numdiff.arrays import Array
from numdiff.capture.case.forward_backward import BackendCall, PassResult, run_forward_backward
from numdiff.capture.poison import count_unwritten, may_be_poison, zero_byte
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.measure.bitwise import same_bytes
from numdiff.snapshot.ids import MUTATED, role
from numdiff.snapshot.manifest import Entry, Run, float_of


@dataclass(frozen=True)
class _Repeat:
    """A later run's tensor that differs from the first, with its distance from the first by two measures."""

    number: int
    array: Array
    by_limit: tuple[float, float]
    by_size: float


def run_repeatedly(call: BackendCall, first: PassResult, count: int) -> None:
    """Fill ``first`` with the cold run, and attach to its entries what the later ones show."""
    run_forward_backward(call, first)
    furthest: dict[str, list[_Repeat]] = {}
    for number in range(2, count + 1):
        later = _run_again(call, first)
        for name in _varying(first, later):
            if name not in first.run.varying:
                first.run.varying.append(name)
            _keep_furthest_number(first.run, later.run, name)
        for name, entry in first.run.tensors.items():
            if name not in first.run.varying and not same_bytes(
                first.store.array(entry), _array(later, name)
            ):
                other = _measure_repeat(number, first.store.array(entry), _array(later, name))
                furthest[name] = _furthest([*furthest.get(name, []), other])
        del later  # Before the next run needs the memory.
    for name, others in furthest.items():
        _attach(first, name, others)
    if call.fill is not None:
        _find_unwritten(call, first)


def _run_again(call: BackendCall, first: PassResult) -> PassResult:
    later = PassResult()
    try:
        run_forward_backward(call, later)
    finally:
        first.stage = later.stage
    return later


def _keep_furthest_number(first: Run, later: Run, name: str) -> None:
    start, value = float_of(first.values.get(name)), float_of(later.values.get(name))
    if start is None or value is None:
        return
    kept = float_of(first.repeats.get(name))
    if kept is None or (cmath.isfinite(kept) and not abs(value - start) <= abs(kept - start)):
        first.repeats[name] = later.values[name]


def _array(result: PassResult, name: str) -> Array:
    return result.store.array(result.run.tensors[name])


def _varying(first: PassResult, later: PassResult) -> list[str]:
    """Return the results whose type, shape or plain value changed, and which so cannot be compared by element."""
    one, other = first.run, later.run
    names = dict.fromkeys([*one.tensors, *other.tensors, *one.values, *other.values])
    return [
        name
        for name in names
        if one.values.get(name, ...) != other.values.get(name, ...) or not _same_form(first, later, name)
    ]


def _same_form(first: PassResult, later: PassResult, name: str) -> bool:
    one, other = first.run.tensors.get(name), later.run.tensors.get(name)
    if one is None or other is None:
        return one is other
    if (one.dtype, one.shape, one.parts.keys()) != (other.dtype, other.shape, other.parts.keys()):
        return False
    return all(
        same_bytes(first.store.array(one.parts[key]), later.store.array(other.parts[key]))
        for key in one.parts
    )


def _measure_repeat(number: int, first: Array, other: Array) -> _Repeat:
    (found,) = assess([ArrayPair(first, other)])
    return _Repeat(number, other, (found.nonfinite, found.limit_used or 0.0), found.max_abs_error or 0.0)


def _furthest(others: list[_Repeat]) -> list[_Repeat]:
    """Return the worst run by the default rule, and the worst by absolute error. Often they are the same."""
    worst, largest = max(others, key=lambda each: each.by_limit), max(others, key=lambda each: each.by_size)
    return [worst] if largest.by_size <= worst.by_size else [worst, largest]


def _attach(first: PassResult, name: str, others: list[_Repeat]) -> None:
    entry = first.run.tensors[name]
    for other in others:
        key = f"{name}@{other.number}"
        first.store.add(entry.file, {key: other.array})
        entry.repeats.append(Entry(entry.file, key, entry.dtype, entry.shape))


def _find_unwritten(call: BackendCall, first: PassResult) -> None:
    """Count the unwritten elements. NaN and -1 may be real results, so one more run with zeroed memory decides."""
    doubtful = [name for name, entry in first.run.tensors.items() if _may_hold_poison(first, name, entry)]
    if not doubtful:
        return
    zeroed = _run_again(replace(call, fill=zero_byte), first)
    for name in doubtful:
        if _same_form(first, zeroed, name):
            entry = first.run.tensors[name]
            poisoned = [first.store.array(each) for each in (entry, *entry.repeats)]
            first.run.tensors[name] = replace(
                entry, unwritten=count_unwritten(poisoned, _array(zeroed, name))
            )


def _may_hold_poison(result: PassResult, name: str, entry: Entry) -> bool:
    array = result.store.array(entry)
    if role(name) == MUTATED or not array.size:
        return False
    if (
        entry.repeats and not array.dtype.inexact
    ):  # Integers that vary anyway would hit the pattern by chance.
        return False
    return bool(may_be_poison(array).any())
