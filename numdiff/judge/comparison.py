"""All the findings of one command, and the exit status that follows from them."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from numdiff.judge.finding import VERDICTS, Finding
from numdiff.judge.ratchet import Drift, drifts
from numdiff.judge.signoff import Checklist
from numdiff.judge.waivers import WaiverUse
from numdiff.snapshot.reader import Snapshot


@dataclass(frozen=True, slots=True)
class Difference:
    """A setting that differs between the two environments. None stands for one that is absent."""

    path: str  # "triton.version"
    old: Any
    new: Any


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of ``compare``, ``verify`` or ``release``. It is true only when it passed.

    Public: ``passed``, ``status``, ``counts``, ``findings``, ``failures``, ``command``, ``environment``, ``only``,
    ``notes``, ``warnings``, ``first_divergence`` and ``checklist``. The constructor and every other attribute are
    private, and may change in any release.

    >>> result = numdiff.compare("snapshots/old", "snapshots/new")
    >>> result.passed, result.counts
    (False, {'identical': 331, 'close': 67, 'dtype': 1, 'values': 1})
    """

    command: Literal["compare", "verify", "check", "release"]
    old: Snapshot | None  # ``verify`` has one snapshot, which is ``new``.
    new: Snapshot
    findings: list[Finding]
    environment: list[Difference] = field(default_factory=list)
    same_inputs: int = 0  # The cases whose stored inputs were found equal.
    only: tuple[str, ...] = ()  # The globs that narrowed it.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    first_divergence: str | None = None  # Of results in execution order: the id of the first that fails.
    waivers: tuple[WaiverUse, ...] = ()
    checklist: Checklist | None = None  # Only a release has one.
    policy_file: str | None = None  # The one that the user named.
    reference: str | None = None  # The location of true values that were given apart.

    @cached_property
    def drifts(self) -> list[Drift]:
        """Of the judged tensors that were accepted into old."""
        accepts = self.old.manifest.accepts if self.old else []
        return drifts(accepts, (finding.id for finding in self.findings)) if accepts else []

    @cached_property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.passed is False]

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of findings with each verdict that occurs."""
        counts = Counter(finding.verdict for finding in self.findings)
        return {verdict: counts[verdict] for verdict in VERDICTS if verdict in counts}

    @property
    def sides(self) -> dict[str, Snapshot]:
        return {"new": self.new} if self.old is None else {"old": self.old, "new": self.new}

    @property
    def incomplete(self) -> list[str]:
        """Why a snapshot is not whole, for each that is not."""
        return list(dict.fromkeys(filter(None, (side.incomplete for side in self.sides.values()))))

    @cached_property
    def interpreted(self) -> list[str]:
        """The sides on which a Triton kernel ran in the interpreter."""
        return [
            name
            for name, side in self.sides.items()
            if any(run.interpreted for case in side.manifest.cases for run in case.backends.values())
        ]

    @cached_property
    def status(self) -> int:
        """0 for a pass; 1 when a finding or a checklist's item fails; 2 when evidence is lacking."""
        if self.failures:
            return 1
        if self.checklist is not None and self.checklist.status:
            return self.checklist.status
        return 2 if self.incomplete or not any(finding.is_evidence for finding in self.findings) else 0

    @property
    def passed(self) -> bool:
        return self.status == 0

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"Comparison(passed={self.passed}, counts={self.counts})"
