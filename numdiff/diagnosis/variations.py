"""Sorting the failures in the variations of ``--thorough`` by their cause.

Where a case fails itself, its variations inherit that fault, and join its group. The other failures of one kernel
have one cause for each kind of variation, whatever their verdicts and patterns are: a kernel that ignores a stride
gives wrong values in one layout and NaN in another. Those that new was captured without have one cause too.
"""

from collections import defaultdict
from itertools import chain, zip_longest

from numdiff.judge.results import Comparison, Finding, severity
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, role
from numdiff.snapshot.manifest import Case, Variation
from numdiff.snapshot.variations import base_identity


class VariedFailures:
    """The failures of a comparison that are in variations, each with the failure that it inherits or in a group."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        cases = (case for side in comparison.sides.values() for case in side.manifest.cases)
        self._cases = {case.id: case for case in cases if case.inputs.variation}
        self._heirs: dict[str, list[Finding]] = defaultdict(list)
        failures = sorted(comparison.failures, key=severity) if self._cases else []
        own = {self._result(each): each for each in reversed(failures) if not self.variation_of(each)}
        alike: dict[tuple[str, str], list[Finding]] = defaultdict(list)
        for finding in failures:
            if (variation := self.variation_of(finding)) is None:
                continue
            if self.is_absent(finding):
                alike[finding.kernel, "absent"].append(finding)
            elif origin := own.get(self._result(finding)):
                self._heirs[origin.id].append(finding)
            else:
                alike[finding.kernel, variation.kind].append(finding)
        self.groups = list(alike.values())

    def variation_of(self, finding: Finding) -> Variation | None:
        case = self._cases.get(finding.case)
        return case.inputs.variation if case else None

    def is_absent(self, finding: Finding) -> bool:
        """Return whether new has no such case as the one that a finding is in."""
        return self._comparison.new.case(finding.origin) is None

    def inherited_from(self, findings: list[Finding]) -> list[Finding]:
        """Return the failures in variations that have the fault of one of these."""
        return [heir for each in findings for heir in self._heirs.get(each.id, ())]

    def in_turn(self) -> list[Finding]:
        """Return all the failures in variations: the first of each group, then the second, and the inherited last."""
        return [*filter(None, chain(*zip_longest(*self.groups))), *chain(*self._heirs.values())]

    def passing_like(self, group: list[Finding]) -> list[Finding]:
        """Return the passing findings of a group's kernel in the variations that the group has."""
        names = {variation.name for variation in map(self.variation_of, group) if variation}
        own = (each for each in self._comparison.findings if each.kernel == group[0].kernel)
        return [
            each
            for each in own
            if each.is_evidence and (variation := self.variation_of(each)) and variation.name in names
        ]

    def base_axes(self, finding: Finding) -> tuple[tuple[str, str], ...]:
        """Return the parameters of the case that a finding's variation was made from."""
        case = self._cases[finding.case]
        assert case.inputs.variation is not None
        return tuple(each for each in case.params.items() if each[0] != case.inputs.variation.axis)

    def _result(self, finding: Finding) -> tuple[str, str | None, str]:
        """Return what a finding shares with those in the other variations of its case that have the same fault."""
        cases = (side.case(finding.origin) for side in self._comparison.sides.values())
        case = next(filter(None, cases), Case(finding.kernel, finding.key))
        kind = role(finding.name or "")
        return base_identity(case), finding.backend, GRAD if kind == GRAD_BROADCAST else kind
