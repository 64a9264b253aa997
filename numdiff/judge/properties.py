"""Checks of a result that go beyond its distance from another: what ``capture --thorough`` stored for them."""

from dataclasses import replace

import numpy as np

from numdiff.arrays import Array
from numdiff.errors import DamagedError
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Finding, with_notes, with_problem, with_warnings
from numdiff.measure.bitwise import flipped_zeros
from numdiff.snapshot.manifest import Slope, Variation
from numdiff.snapshot.reader import RunRef
from numdiff.snapshot.variations import is_torch_code
from numdiff.text import counted


def check_aliasing(pair: TensorPair, finding: Finding) -> Finding:
    """Fail an output that shares memory which old's does not. A handwritten kernel may copy where old has a view."""
    old, new, name = pair.old, pair.new, pair.name
    if old.run.aliases is None or new.run.aliases is None or name not in old or name not in new:
        return finding
    was, now = old.run.aliases.get(name), new.run.aliases.get(name)
    if was == now:
        return finding
    sharer, other = (new, old) if now else (old, new)
    said = f"in {sharer.label} it shares its memory with {now or was}, and in {other.label} it does not"
    if not now and not is_torch_code(pair.id.backend or "", new.run):
        return with_warnings(finding, [said])
    return replace(with_problem(finding, "mutation", said), cause="aliasing")


def check_zero_signs(pair: TensorPair, finding: Finding, old: Array, new: Array) -> Finding:
    """Fail zeros of the other sign, where a variation says that it counts. In a handwritten kernel, only warn."""
    variation = variation_of(pair)
    if variation is None or pair.name not in variation.signed or finding.passed is False:
        return finding
    if pair.tolerance.has_limits or pair.max_rel_error is not None or not (count := flipped_zeros(old, new)):
        return finding
    said = f"{counted(count, 'zero')} in {pair.new.label} and in {pair.old.label} have opposite signs"
    if not is_torch_code(pair.id.backend or "", pair.new.run):
        return with_warnings(finding, [said])
    return replace(with_problem(finding, "values", said), cause="zero_sign")


def accept_planted_nan(pair: TensorPair, finding: Finding) -> Finding:
    """Pass a result that is all NaN on both sides, where a variation put NaN into the inputs to see it come out."""
    if finding.gap != "failed" or (variation := variation_of(pair)) is None or variation.name != "nans":
        return finding
    return with_notes(pair.finding("identical"), ["proves little: it is all NaN, as its inputs make it"])


def variation_of(pair: TensorPair) -> Variation | None:
    """Return the variation of the case that a pair is in, if it has one."""
    case = pair.new.snapshot.case(pair.id)
    return case.inputs.variation if case else None


def element_at(run: RunRef, name: str, slope: Slope) -> float | None:
    """Return the element of a gradient that a slope is about, or None if the run has no such element."""
    entry = run.run.tensors.get(name)
    if entry is None or entry.layout != "strided":
        return None
    try:
        array = run.tensor(name).array
        place = (
            int(np.ravel_multi_index(tuple(slope.index[: len(array.shape)]), array.shape))
            if array.shape
            else 0
        )
    except (DamagedError, ValueError):
        return None
    value = complex(array.values(place, place + 1)[0])
    return value.imag if slope.index[len(array.shape) :] == [1] else value.real
