"""What judging produces: a ``Finding`` for each tensor, and the ``Comparison`` that holds them all."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from numdiff.judge.policy.rules import Tolerance
from numdiff.judge.policy.waiver import WaiverUse
from numdiff.judge.tolerance.assessment import Assessment
from numdiff.judge.verdicts import BLOCKING_GAPS, FAILING, VERDICTS, Gap, Strictness, Verdict
from numdiff.snapshot.baseline_drift import BaselineDrift, baseline_drifts
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import Difference
from numdiff.snapshot.tensors import TensorSpec

T = TypeVar("T")

Outcome = Literal["pass", "fail", "baseline nondeterministic", "cannot verify"]
# The reasons that later steps act on. ``Finding.reason`` says the same in words, for people only.
Cause = Literal[
    "aliasing",
    "zero_sign",
    "finite_differences",
    "unwritten_memory",
    "accumulated_rounding",
    "narrow_sum",
    "cancellation",
    "not_replayed",
]
NoteKind = Literal["all_zero", "varies"]


class Note(NamedTuple):
    """A note that code acts on. It decides by the kind, and only people read the text."""

    kind: NoteKind
    text: str


class Operands(NamedTuple):
    """Says which stored values a finding's figures came from, so that a report can read them again."""

    shape: tuple[int, ...]  # For a sparse or jagged tensor, this is the shape of the stored values.
    repeat: int = 0  # Which of new's stored runs was used. 0 is the first.
    referenced: bool = False  # The pair had a reference run.
    old_is_exact: bool = False  # As in ``TensorPair``.
    unordered: bool = False  # The last axis was sorted first.


@dataclass(frozen=True, slots=True)
class Finding:
    """The verdict on one tensor. A finding about a whole run or case carries the id of that run or case.

    Public: ``id``, ``kernel``, ``case``, ``backend``, ``name``, ``verdict``, ``passed``, ``problems``, ``reason``,
    ``gap``, ``advice``, ``old``, ``new``, ``notes``, ``warnings``, ``outcome``, ``against``, ``follows``, and the
    figures in ``assessment`` that the JSON report has under the same names. The constructor and every other attribute
    are private, and may change in any release.

    >>> for finding in numdiff.compare("old", "new").failures:
    ...     print(finding.id, finding.verdict, finding.reason)
    """

    id: str
    verdict: Verdict
    kernel: str
    key: str  # The case's parameters.
    case: str  # The id of the case.
    backend: str | None
    name: str | None  # The tensor's own name, such as "grad.x".
    problems: tuple[Verdict, ...] = ()  # Every failing verdict that applies.
    reason: str | None = None  # Why it fails, or is uncovered.
    gap: Gap | None = None  # Every uncovered finding has one, and no other.
    advice: str | None = None  # For an inconclusive finding: what would settle it.
    old: TensorSpec | None = None
    new: TensorSpec | None = None
    tolerance: Tolerance | None = None
    assessment: Assessment | None = None  # The figures, where values were measured.
    operands: Operands | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Notes that a reader must not miss.
    typed_notes: tuple[Note, ...] = ()  # Those of ``notes`` that code acts on.
    cause: Cause | None = None
    command: tuple[str, ...] = ()  # A command line that would fix it.
    outcome: Outcome | None = None  # Only ``verify`` gives one.
    against: str | None = None  # In ``verify``, what stands in old's place: a backend, or "reference".
    follows: str | None = None  # It differs only downstream of the finding with this id.
    in_shards: bool = False  # It was joined from ranks, and is wrong in only some of their shards.

    @property
    def origin(self) -> TensorId:
        """The address of the tensor, run or case that this is about."""
        return TensorId(self.kernel, self.key, self.backend, self.name)

    @property
    def passed(self) -> bool | None:
        """Whether it passes, or None if it is ``uncovered``."""
        return VERDICTS[self.verdict].passed

    @property
    def is_evidence(self) -> bool:
        """Whether it passes on numbers that were measured. None, text and empty tensors prove nothing."""
        return self.passed is True and self.assessment is not None and not self.assessment.proves_nothing

    @property
    def values_fail(self) -> bool:
        """Whether the measured values are past their limit, whatever else is right or wrong."""
        return self.assessment is not None and bool(self.assessment.problems)


def severity(finding: Finding) -> tuple[bool, bool, bool, float]:
    """Return a key that sorts failures with the worst first: crashes, NaN, wrong values by their size, the rest."""
    verdict, used = VERDICTS[finding.verdict], finding.assessment and finding.assessment.limit_used
    return not verdict.broken, "nonfinite" not in finding.problems, not verdict.numeric, -(used or 0)


def make_finding(
    origin: TensorId,
    verdict: Verdict,
    reason: str | None = None,
    *,
    problems: tuple[Verdict, ...] = (),
    **fields: Any,
) -> Finding:
    """Return a finding about ``origin``. Unless ``problems`` are given, a failing verdict is its only problem."""
    problems = problems or ((verdict,) if verdict in FAILING else ())
    assert (verdict == "uncovered") == (fields.get("gap") is not None), "use make_uncovered"
    kernel, key, backend, name = origin
    return Finding(str(origin), verdict, kernel, key, origin.case, backend, name, problems, reason, **fields)


def make_uncovered(
    origin: TensorId, gap: Gap, reason: str | None, advice: str | None = None, **fields: Any
) -> Finding:
    """Return a finding that neither passes nor fails. If it is inconclusive, ``advice`` says what would settle it."""
    return make_finding(origin, "uncovered", reason, gap=gap, advice=advice, **fields)


def as_unverified(finding: Finding, reason: str, advice: str) -> Finding:
    """Return the finding as inconclusive, with the reason as a warning too."""
    return with_warnings(as_uncovered(finding, "inconclusive", reason, advice=advice), [reason])


def with_problem(finding: Finding, problem: Verdict, reason: str) -> Finding:
    """Return the finding, failing for one more reason."""
    problems = tuple(sorted({*finding.problems, problem}, key=FAILING.index))
    earlier = [finding.reason] if finding.problems and finding.reason else []
    reasons = [reason, *earlier] if problems[0] == problem else [*earlier, reason]
    return replace(
        finding, verdict=problems[0], problems=problems, reason="; ".join(reasons), gap=None, advice=None
    )


def as_uncovered(
    finding: Finding, gap: Gap, reason: str, cause: Cause | None = None, advice: str | None = None
) -> Finding:
    """Return the finding as one that neither passes nor fails. It keeps its figures."""
    return replace(
        finding, verdict="uncovered", problems=(), reason=reason, gap=gap, cause=cause, advice=advice
    )


def with_notes(finding: Finding, texts: Iterable[str], kind: NoteKind | None = None) -> Finding:
    """Return the finding with more notes, none of them twice. Give a ``kind`` if code will look for them."""
    if not (notes := tuple(texts)):
        return finding
    typed = finding.typed_notes + tuple(Note(kind, text) for text in notes) if kind else finding.typed_notes
    return replace(finding, notes=tuple(dict.fromkeys(finding.notes + notes)), typed_notes=typed)


def with_warnings(finding: Finding, texts: Iterable[str]) -> Finding:
    """Return the finding with more warnings, none of them twice."""
    warnings = tuple(texts)
    return (
        replace(finding, warnings=tuple(dict.fromkeys(finding.warnings + warnings))) if warnings else finding
    )


def notes_of_kind(finding: Finding, kind: NoteKind) -> list[str]:
    """Return the texts of the finding's notes of one kind."""
    return [note.text for note in finding.typed_notes if note.kind == kind]


ItemState = Literal["ticked", "failed", "unproven", "not required"]


@dataclass(frozen=True)
class ChecklistItem:
    """One line of the release checklist, with the evidence for its state."""

    key: str  # Fixed, for scripts.
    title: str
    state: ItemState
    evidence: tuple[str, ...]  # What was seen, a fact each.
    why: str | None = None  # For an open item: one sentence that says why it is open.
    advice: str | None = None  # For an open item: what to do about it.


@dataclass(frozen=True)
class Checklist:
    """A release's checklist, once it is filled in."""

    items: tuple[ChecklistItem, ...]
    digests: dict[str, str]  # Of each side's manifest, which holds the digest of every tensor.
    policy: str | None = None  # The file that the demands came from.

    @property
    def open_items(self) -> list[ChecklistItem]:
        return [item for item in self.items if item.state in ("failed", "unproven")]

    @property
    def status(self) -> int:
        """The exit status: 1 if an item fails, 2 if one has no evidence, and otherwise 0."""
        states = {item.state for item in self.items}
        return 1 if "failed" in states else 2 if "unproven" in states else 0


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of ``compare``, ``verify`` or ``release``. It is true only when it passed.

    Public: ``passed``, ``status``, ``counts``, ``findings``, ``failures``, ``unsettled``, ``command``,
    ``environment``, ``only``, ``notes``, ``warnings``, ``first_divergence`` and ``checklist``. The constructor and
    every other attribute are private, and may change in any release.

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
    reference: Snapshot | None = None  # True values that the user gave in place of old's own reference.
    strictness: Strictness = "default"
    pairing_flags: tuple[str, ...] = ()  # ``--map`` and ``--allow-dtype-change``, as the user gave them.
    dtypes_differ: bool = False  # ``--allow-dtype-change`` found floats of two dtypes to pair.
    stored: dict[str, Snapshot] = field(default_factory=dict)  # The sides on disk, if views were judged.
    _derived: dict[object, Any] = field(default_factory=dict, init=False)

    def derived(self, build: Callable[["Comparison"], T]) -> T:
        """Return ``build(self)``, computed once, so that several reports share work such as a diagnosis."""
        if build not in self._derived:
            self._derived[build] = build(self)
        return self._derived[build]

    @cached_property
    def drifts(self) -> list[BaselineDrift]:
        """The history of each judged tensor that was accepted into old."""
        accepts = self.old.manifest.accepts if self.old else []
        return baseline_drifts(accepts, (finding.id for finding in self.findings)) if accepts else []

    @cached_property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.passed is False]

    @cached_property
    def unsettled(self) -> list[Finding]:
        """The uncovered findings that keep it from passing. By default, those are the inconclusive ones."""
        return [finding for finding in self.findings if finding.gap in BLOCKING_GAPS[self.strictness]]

    @cached_property
    def accepted_gaps(self) -> list[Finding]:
        """The inconclusive findings that ``--allow-inconclusive`` lets pass."""
        lenient = self.strictness == "lenient"
        return [finding for finding in self.findings if lenient and finding.gap == "inconclusive"]

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of findings with each verdict that occurs."""
        counts: Counter[str] = Counter(finding.verdict for finding in self.findings)
        return {verdict: counts[verdict] for verdict in VERDICTS if verdict in counts}

    @property
    def sides(self) -> dict[str, Snapshot]:
        return {"new": self.new} if self.old is None else {"old": self.old, "new": self.new}

    @property
    def incomplete(self) -> list[str]:
        """A sentence for each snapshot that is not whole, which says why."""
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
        """The exit status: 0 for a pass, 1 if a finding or a checklist item fails, and 2 if evidence is lacking."""
        if self.failures:
            return 1
        if self.checklist is not None and self.checklist.status:
            return self.checklist.status
        proven = any(finding.is_evidence for finding in self.findings)
        return 2 if self.incomplete or self.unsettled or not proven else 0

    @property
    def passed(self) -> bool:
        return self.status == 0

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"Comparison(passed={self.passed}, counts={self.counts})"
