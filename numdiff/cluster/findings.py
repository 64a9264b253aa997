"""Findings as they travel from a node: without the values that failed, which the driver reads if it needs them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.judge.assessment import Pair
from numdiff.judge.cases import CaseResult

_Outline = tuple[str, tuple[int, ...]]  # An array's dtype and shape.


def _mapped(result: CaseResult, change: Callable[[int, Callable[[Pair], Any], Any], Any]) -> CaseResult:
    """With each array of each finding's pair changed. ``change`` is told the finding's place, and how to find
    the array in a pair."""

    def mapped(number: int, pair: Pair) -> Pair:
        return replace(
            pair,
            old=change(number, lambda each: each.old, pair.old),
            new=change(number, lambda each: each.new, pair.new),
            reference=pair.reference and change(number, lambda each: each.reference, pair.reference),
            noise=tuple(
                change(number, lambda each, run=run: each.noise[run], array)  # type: ignore[misc]
                for run, array in enumerate(pair.noise)
            ),
        )

    findings = [
        replace(each, pair=mapped(number, each.pair)) if each.pair else each
        for number, each in enumerate(result.findings)
    ]
    return replace(result, findings=findings)


def renamed(result: CaseResult, roots: dict[str, str]) -> CaseResult:
    """With damaged files named as the driver would name them. ``roots`` has its name for each of the node's."""
    pattern = re.compile("|".join(map(re.escape, sorted(roots, key=len, reverse=True))))
    findings = [
        replace(each, reason=pattern.sub(lambda found: roots[found[0]], each.reason))
        if each.reason and "corrupt" in each.problems
        else each
        for each in result.findings
    ]
    return replace(result, findings=findings)


def without_values(result: CaseResult) -> CaseResult:
    return _mapped(result, lambda _, __, array: (array.dtype.name, array.shape))


def with_values(result: CaseResult, place: int, again: Callable[[int], CaseResult]) -> CaseResult:
    """A report that draws a failing tensor reads it on this machine, and only then."""

    def revived(number: int, pick: Callable[[Pair], Array], outline: _Outline) -> Array:
        def find() -> Array:
            findings = again(place).findings
            if number >= len(findings) or (pair := findings[number].pair) is None:
                raise DamagedError(f"{result.findings[number].id} has changed since it was compared")
            return pick(pair)

        return Array(DTYPES[outline[0]], outline[1], _Deferred(find))

    return _mapped(result, revived)


@dataclass(frozen=True)
class _Deferred:
    find: Callable[[], Array]

    def read(self, start: int, stop: int) -> Bytes:
        return self.find().source.read(start, stop)
