"""The verdict on one tensor, one backend's run or one case."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from numdiff.judge.assessment import Assessment, Pair
from numdiff.rule import Rule

PASSING = ("identical", "close", "improved", "added", "waived")
# In order of precedence.
FAILING = (
    "corrupt",
    "error",
    "missing",
    "inputs",
    "shape",
    "dtype",
    "nonfinite",
    "mutation",
    "values",
    "nondeterministic",
)
UNCOVERED = "uncovered"
VERDICTS = (*PASSING, *FAILING, UNCOVERED)

Outcome = Literal["pass", "fail", "baseline nondeterministic", "cannot verify"]


@dataclass(frozen=True, slots=True)
class Side:
    """What one side holds: a tensor, or a plain ``value`` if there is no ``dtype``."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # -1 is a ragged axis.
    layout: str = "strided"
    value: Any = None


@dataclass(frozen=True, slots=True)
class Tolerance:
    """The rule that a tensor is held to, and where it came from."""

    source: Literal["default", "flags", "policy", "kernel", "verify"] = "default"
    name: str | None = None  # "numdiff.toml, rule 2"
    rule: Rule | None = None


@dataclass(frozen=True, slots=True)
class Finding:
    """The verdict on one tensor. A finding about a whole run or case carries that one's id.

    Public: ``id``, ``kernel``, ``case``, ``backend``, ``name``, ``verdict``, ``passed``, ``problems``, ``reason``,
    ``old``, ``new``, ``notes``, ``warnings``, ``outcome``, ``against``, ``follows``, and the figures in ``assessment``
    that the JSON report has under the same names. The constructor and every other attribute are private, and may
    change in any release.

    >>> for finding in numdiff.compare("old", "new").failures:
    ...     print(finding.id, finding.verdict, finding.reason)
    """

    id: str
    verdict: str
    kernel: str = ""
    case: str = ""  # The case's id.
    backend: str | None = None
    name: str | None = None  # The tensor's own: "grad.x".
    problems: tuple[str, ...] = ()  # Every failing verdict that applies.
    reason: str | None = None  # Why it fails, or is uncovered.
    old: Side | None = None
    new: Side | None = None
    tolerance: Tolerance | None = None
    assessment: Assessment | None = None  # The figures, where values were measured.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Notes that a reader must not miss.
    command: tuple[str, ...] = ()  # One that mends it.
    outcome: Outcome | None = None  # Only ``verify`` gives one.
    against: str | None = None  # In ``verify``, what stands in old's place: a backend, or "reference".
    follows: str | None = None  # It differs only downstream of the finding with this id.
    # The values that failed, for a second look.
    pair: Pair | None = field(default=None, repr=False, compare=False)

    @property
    def passed(self) -> bool | None:
        """None if it is ``uncovered``."""
        return None if self.verdict == UNCOVERED else self.verdict in PASSING

    @property
    def is_evidence(self) -> bool:
        """Whether it passes on numbers that were measured. None, text and empty tensors prove nothing."""
        return self.assessment is not None and self.verdict in PASSING


def ranked(problems: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(problems), key=FAILING.index))


def with_problem(finding: Finding, problem: str, reason: str) -> Finding:
    """The finding, failing for one more reason."""
    problems = ranked((*finding.problems, problem))
    earlier = [finding.reason] if finding.problems and finding.reason else []
    reasons = [reason, *earlier] if problems[0] == problem else [*earlier, reason]
    return replace(finding, verdict=problems[0], problems=problems, reason="; ".join(reasons))


def remarked(finding: Finding, *, notes: Iterable[str] = (), warnings: Iterable[str] = ()) -> Finding:
    notes, warnings = tuple(notes), tuple(warnings)
    if not notes and not warnings:
        return finding
    return replace(
        finding,
        notes=tuple(dict.fromkeys(finding.notes + notes)),
        warnings=tuple(dict.fromkeys(finding.warnings + warnings)),
    )
