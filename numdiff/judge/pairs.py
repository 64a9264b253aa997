"""What is judged against what: a case on both sides, a run on both sides, and a tensor on both sides.

These types come from the manifests alone. They hold no arrays, and making them reads no file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from numdiff.judge.policy.rules import Policy, Rulebook, Tolerance, rulebook_for
from numdiff.judge.results import Comparison, Finding, make_finding
from numdiff.judge.verdicts import Gap, Verdict
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.manifest import NO_RUN, RECORDING, Case, leaf_names
from numdiff.snapshot.reader import RunRef, Snapshot, paired_cases

# A snapshot of true values that the user gave, with its case that matches the one being judged.
GivenReference = tuple[Snapshot, Case | None]


@dataclass(frozen=True, slots=True, eq=False)
class TensorPair:
    """One named result on both sides. Either side may hold a tensor, a plain value or nothing under that name."""

    id: TensorId
    old: RunRef
    new: RunRef
    reference: RunRef | None
    tolerance: Tolerance
    always_measure: bool = False  # Measure against the reference even where old and new are equal.
    old_is_exact: bool = False  # Old holds the true values, so new is held to the limit for its dtype.
    max_rel_error: float | None = None  # The user's limit in place of that one.
    assume_noise: bool = False  # Leave the reference's measured noise aside.

    @property
    def name(self) -> str:
        return self.id.name or ""

    def finding(self, verdict: Verdict, reason: str | None = None, **fields: Any) -> Finding:
        """Return a finding about this pair that does not rest on measured values."""
        specs: dict[str, Any] = {"old": self.old.spec(self.name), "new": self.new.spec(self.name)}
        return make_finding(self.id, verdict, reason, **(specs | fields))

    def uncovered(self, gap: Gap, reason: str, advice: str | None = None, **fields: Any) -> Finding:
        """Return a finding that says why this pair was not judged."""
        return self.finding("uncovered", reason, gap=gap, advice=advice, **fields)


@dataclass(frozen=True, slots=True)
class RunPair:
    """One backend's run on both sides. A side that lacks it holds an empty run."""

    id: TensorId
    old: RunRef
    new: RunRef
    reference: RunRef | None = None
    rules: Rulebook = Rulebook()  # noqa: RUF009 (frozen)
    always_measure: bool = False

    def names(self, only: Sequence[str] = ()) -> list[str]:
        """Return the names of the results on either side, narrowed by the globs in ``only``."""
        names = leaf_names(self.old.run, self.new.run)
        return [name for name in names if self.id.is_selected(only, [name])] if only else names

    def tolerance(self, name: str) -> Tolerance:
        entry = self.old.run.tensors.get(name) or self.new.run.tensors.get(name)
        return self.rules.tolerance(self.id.leaf(name), entry.dtype if entry else None)

    def pair(self, name: str) -> TensorPair:
        tolerance = self.tolerance(name)
        return TensorPair(
            self.id.leaf(name), self.old, self.new, self.reference, tolerance, self.always_measure
        )


@dataclass(frozen=True, slots=True)
class CasePair:
    """One case in both snapshots. It may be absent from either."""

    old: Case | None
    new: Case | None
    snapshots: tuple[Snapshot, Snapshot]
    rules: Rulebook = Rulebook()  # noqa: RUF009 (frozen)
    only: Sequence[str] = ()
    given: GivenReference | None = None

    @property
    def case(self) -> Case:
        """Old's case, or else new's. Findings take their ids from it."""
        case = self.old or self.new
        assert case is not None
        return case

    @property
    def sides(self) -> list[tuple[Snapshot, Case | None]]:
        return [(self.snapshots[0], self.old), (self.snapshots[1], self.new)]

    def runs(self) -> list[RunPair]:
        """Return the runs of each backend that either side has."""
        return [
            self.run(backend)
            for backend in {name: None for _, case in self.sides if case for name in case.backends}
        ]

    def run(self, label: str) -> RunPair:
        """Return the runs of one backend, or the "inputs" or the "reference" of both sides."""
        old, new = ((case and case.run(label)) or NO_RUN for case in (self.old, self.new))
        sides = RunRef(self.snapshots[0], old, "old"), RunRef(self.snapshots[1], new, "new")
        return RunPair(self.case.run_id(label), *sides, self._reference(label), self.rules)

    def _reference(self, backend: str) -> RunRef | None:
        """Return the true values: those that the user gave, or else old's. A replay of a model has its own."""
        recorded = self.snapshots[0].manifest.kind == RECORDING
        snapshot, case = self.given or self.sides[0]
        found = reference_of(snapshot, case)
        if found is None and self.given and case and (run := case.backends.get("" if recorded else backend)):
            found = RunRef(snapshot, run, "the reference")
        return found or (reference_of(*self.sides[1]) if recorded else None)


def reference_of(snapshot: Snapshot, case: Case | None) -> RunRef | None:
    """Return the case's own float64 reference, if it has one."""
    return RunRef(snapshot, case.reference, "the reference") if case and case.reference else None


def case_pairs(
    old: Snapshot, new: Snapshot, policy: Policy, reference: Snapshot | None = None
) -> list[CasePair]:
    """Return old's cases in their order, and then those that only new has. Old's rules apply to all of them."""
    rules = cache(partial(rulebook_for, policy, old, command="compare"))
    return [
        CasePair(
            was,
            now,
            (old, new),
            rules(case.kernel),
            policy.only,
            (reference, reference.case(case)) if reference else None,
        )
        for was, now in paired_cases(old, new)
        if (case := was or now) and not all(each.inputs.inapplicable for each in (was, now) if each)
    ]


def runs_behind(comparison: Comparison, finding: Finding) -> RunPair:
    """Return the runs that a finding came from. In ``verify``, old is the reference or another backend."""
    origin, new, given = finding.origin, comparison.new, comparison.reference
    if comparison.old is None:
        against = finding.against or "reference"
        old = new.run(origin._replace(backend=against), against)
        reference = None if against == "reference" else reference_of(new, new.case(origin))
        return RunPair(origin.leaf(None), old, new.run(origin, "new"), reference)
    sides = comparison.old.case(origin), new.case(origin), (comparison.old, new)
    return CasePair(*sides, given=(given, given.case(origin)) if given else None).run(origin.backend or "")
