"""One finding in words: labelled lines that any report can lay out."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from numdiff.diagnosis.groups import FailureGroup
from numdiff.diagnosis.kernel_diff import code_change
from numdiff.diagnosis.patterns import Inspection
from numdiff.judge.results import Comparison, Finding, notes_of_kind
from numdiff.judge.tolerance.assessment import Assessment, Element
from numdiff.rule import limits_text
from numdiff.snapshot.calls import describe_call
from numdiff.snapshot.ids import GRAD_BROADCAST, MUTATED, role
from numdiff.snapshot.tensors import TensorSpec
from numdiff.snapshot.variations import describe_variation
from numdiff.text import counted, distinct_figures, figure, index_text, shell_line, shorten, times

Line = tuple[str, str]  # A label and a text.
COMMAND_LABEL = "to fix"  # The line with this label is a command, so a report must never cut it short.

_LISTED = 3
_MEANINGS = {  # For the names that a newcomer cannot guess.
    GRAD_BROADCAST: "the gradient of {} from output.sum(), whose upstream gradient is all ones with a stride of 0",
    MUTATED: "{} as the call left it, after writing to it in place",
}
_LEAST_SQNR = 20  # In dB. With more error than a tenth of the values, no looser tolerance is worth naming.


def summary(finding: Finding, look: Inspection | None = None, context: Iterable[Line] = ()) -> Iterator[Line]:
    """Yield the few lines that a failure needs: what is wrong, where, and what changed with it.

    ``context`` is what the rest of the comparison says of it.
    """
    if finding.reason and finding.tolerance and _exceeds(finding) and _is_default(finding):
        finding = replace(
            finding,
            reason=f"{finding.reason} ({dtypes_text(finding)}; limit from {finding.tolerance.noise} noise)",
        )
    return _lines(finding, look, context, _in_brief)


def details(finding: Finding, look: Inspection | None = None, context: Iterable[Line] = ()) -> Iterator[Line]:
    """Yield all that ``summary`` does, with the full figures."""
    return _lines(finding, look, context, _in_full)


def _lines(
    finding: Finding,
    look: Inspection | None,
    context: Iterable[Line],
    figures: Callable[[Finding, Assessment], Iterator[Line]],
) -> Iterator[Line]:
    assessment = finding.assessment
    if finding.reason:
        yield "why", finding.reason
    if finding.gap:
        yield "gap", finding.gap
    if finding.advice:
        yield "settle", finding.advice
    if assessment is not None and assessment.verdict != "identical" and assessment.gap != "failed":
        yield from figures(finding, assessment)
    for pattern in look.patterns if look else ():
        yield "pattern", pattern.observation
        if pattern.cause:
            yield "likely", pattern.cause
    if look and look.hint:
        yield "hint", look.hint
    yield from context
    yield from (("warning", warning) for warning in finding.warnings)
    yield from (("note", note) for note in notes_of(finding))
    if finding.command:
        yield COMMAND_LABEL, shell_line(finding.command)


def headline(finding: Finding, look: Inspection | None = None) -> str:
    """Return one sentence that says why a finding fails, with a likely cause if there is one."""
    patterns = look.patterns if look else ()
    if not patterns:
        return finding.reason or finding.verdict
    causes = [f"likely {each.cause}" for each in patterns if each.cause]
    return "; ".join([patterns[0].observation, *causes[:1]])


def multiple_text(finding: Finding) -> str:
    """Return how many times its limit a finding's error is, or "" if that says nothing of why it fails."""
    return f"{times(used)} times the limit" if (used := _excess(finding)) else ""


def _excess(finding: Finding) -> float | None:
    measured = finding.assessment
    used = measured.limit_used if measured and not measured.nonfinite else None
    return used if used and 1 < used < math.inf else None


def notes_of(finding: Finding) -> tuple[str, ...]:
    """That a tensor is all zero weakens a pass. Of a failure, the pattern says it."""
    if finding.passed is not False:
        return finding.notes
    return tuple(note for note in finding.notes if note not in notes_of_kind(finding, "all_zero"))


def context_of(comparison: Comparison, finding: Finding, group: FailureGroup | None = None) -> Iterator[Line]:
    """Yield where the call and its inputs came from, the order of execution, the changed code, and like failures."""
    if call := call_text(comparison, finding):
        yield "called at", call
    case = comparison.new.case(finding.origin)
    if case and case.inputs.variation:
        yield "inputs", describe_variation(case.inputs.variation)
    if meaning := _MEANINGS.get(role(finding.name or "")):
        yield "tensor", meaning.format((finding.name or "").partition(".")[2])
    if finding.id == comparison.first_divergence:
        yield "first", "the first divergence in execution order"
    if finding.follows:
        yield "follows", finding.follows
    if (change := code_change(comparison, finding)) and change.recorded:
        yield "code", "changed " * bool(change.kinds) + change.sentence
    if group and len(group.findings) > 1:
        yield "also", _alike(finding, group)
    if group and group.traits:
        yield "fails", "; ".join(group.traits)


def call_text(comparison: Comparison, finding: Finding) -> str:
    """Return where a program made the finding's call, or "" unless ``numdiff run`` collected it."""
    case = comparison.new.case(finding.origin) or (comparison.old and comparison.old.case(finding.origin))
    return describe_call(case.call) if case and case.call else ""


def _alike(finding: Finding, group: FailureGroup) -> str:
    others = [each for each in group.findings if each is not finding]
    prefix = f"{finding.kernel}/" * all(each.kernel == finding.kernel for each in others)
    ids = shorten(
        [each.id.removeprefix(prefix) for each in others[:_LISTED]], _LISTED, "...", total=len(others)
    )
    return (
        ", ".join(filter(None, [f"{len(others):,} more like it", range_text(others)])) + f": {'  '.join(ids)}"
    )


def range_text(findings: Iterable[Finding]) -> str:
    """Return the least and the most of their limits that some failures use, or "" if none has such a figure."""
    used = list(filter(None, map(_excess, findings)))
    ends = dict.fromkeys(map(times, (min(used), max(used)) if used else ()))
    return f"{' to '.join(ends)} times the limit" if ends else ""


def followers_text(followers: list[Finding]) -> Iterator[str]:
    for leader, count in Counter(each.follows for each in followers).items():
        yield f"{counted(count, 'more failure')} downstream of {leader}"


def labels(finding: Finding) -> tuple[str, str]:
    """What the two sides are called."""
    return ("old", "new") if finding.against is None else (finding.against, finding.backend or "new")


def dtypes_text(finding: Finding) -> str:
    old, new = (side and side.dtype for side in (finding.old, finding.new))
    if finding.against == "reference":
        return new or "-"
    return f"{old} -> {new}" if old and new and old != new else old or new or "-"


def tolerance_text(finding: Finding) -> str:
    """The limits that the user set, if any, and where they came from."""
    tolerance = finding.tolerance
    if tolerance is None:
        return "-"
    if tolerance.rule is None:
        limit = finding.assessment and finding.assessment.limits.get("rel_rms_error")
        if tolerance.source == "default" or limit is None:
            return "default"
        return (
            f"relative RMS error {limit:.3g} ({'flags' if tolerance.source == 'flags' else 'stated limit'})"
        )
    origin = f"{tolerance.source}: {tolerance.name}" if tolerance.name else tolerance.source
    return f"{limits_text(tolerance.rule) or 'default limits'} ({origin})"


def position_text(index: tuple[int, ...], side: TensorSpec | None) -> str:
    if side and side.shape and -1 in side.shape:
        return f"{index_text(index)} (batch row {index[0]}, position {index[side.shape.index(-1)]})"
    return index_text(index)


def _in_brief(finding: Finding, assessment: Assessment) -> Iterator[Line]:
    places = [_where(assessment, finding.new)] * bool(assessment.exceeding)
    worst = assessment.worst or (assessment.max_abs if assessment.max_abs_error else None)
    if worst and not worst.index:
        yield "values", _values_text(finding, worst)
    elif worst:
        yield "where", "; ".join([*places, f"worst at {_element(finding, replace(worst, allowed=None))}"])
    elif places:
        yield "where", places[0]
    if _exceeds(finding) and not _is_default(finding):
        yield "limit", _limit_text(finding)


def _exceeds(finding: Finding) -> bool:
    """Return whether finite values are beyond a limit."""
    found = finding.assessment
    return found is not None and (found.verdict == "values" or found.exceeding > found.nonfinite)


def _is_default(finding: Finding) -> bool:
    """Return whether the limit is the rounding noise alone, with nothing that the user set."""
    return bool(finding.tolerance and finding.tolerance.noise and finding.tolerance.source == "default")


def _in_full(finding: Finding, assessment: Assessment) -> Iterator[Line]:
    if assessment.exceeding:
        yield "where", _where(assessment, finding.new)
    largest, worst = assessment.max_abs if assessment.max_abs_error else None, assessment.worst
    if worst is not None and (largest is None or worst.index != largest.index):
        yield "worst", f"at {_element(finding, worst)}"
    if largest is not None:
        among = ", among the finite values," * bool(assessment.nonfinite)
        yield "max error", f"{figure(assessment.max_abs_error)}{among} at {_element(finding, largest)}"
        yield "figures", ", ".join(_figures(assessment))
    sides = zip((assessment.old_accuracy, assessment.new_accuracy), labels(finding), strict=True)
    errors = {label: accuracy.rel_rms_error for accuracy, label in sides if accuracy}
    if len(errors) == 2 and any(errors.values()) and all(map(math.isfinite, errors.values())):
        said = ", ".join(f"{figure(error)} in {label}" for label, error in errors.items())
        yield "reference", f"relative RMS error {said}" + ("" if assessment.reference_used else " (not used)")
    yield "limit", _limit_text(finding) + _use(assessment)


def _limit_text(finding: Finding) -> str:
    said, noise = tolerance_text(finding), finding.tolerance and finding.tolerance.noise
    if noise is None:
        return f"{said} for {dtypes_text(finding)}"
    own = f"; {said}" if finding.tolerance and finding.tolerance.source != "default" else ""
    return f"what rounding explains in {dtypes_text(finding)}, by {noise} noise{own}"


def _where(assessment: Assessment, side: TensorSpec | None) -> str:
    shape = side.shape if side and side.shape else ()
    total = "" if -1 in shape else f" of {math.prod(shape):,}"
    said = f"{assessment.exceeding:,}{total} element{'' if total == ' of 1' else 's'}"
    if 0 < assessment.nonfinite < assessment.exceeding:
        said += f" ({assessment.nonfinite:,} by a NaN or infinity, and the rest by finite errors)"
    if not assessment.region or len(assessment.region) != len(shape) or assessment.exceeding == 1:
        return said
    axes = [
        ":" if (start, stop) == (0, size) else str(start) if stop == start + 1 else f"{start}:{stop}"
        for (start, stop), size in zip(assessment.region, shape, strict=True)
    ]
    return said if set(axes) == {":"} else f"{said}, all in [{', '.join(axes)}]"


def _element(finding: Finding, element: Element) -> str:
    said = f"{position_text(element.index, finding.new)} ({_values_text(finding, element)})"
    return said if element.allowed is None else f"{said}, where the limit is {figure(element.allowed)}"


def _values_text(finding: Finding, element: Element) -> str:
    values = [element.old, element.new, *([] if element.reference is None else [element.reference])]
    named = zip((*labels(finding), "reference"), distinct_figures(*values), strict=False)
    return ", ".join(f"{label} {value}" for label, value in named)


def _figures(assessment: Assessment) -> Iterator[str]:
    templates = (
        ("max rel {:.2e}", assessment.max_rel_error or None),
        ("max ULP {:,}", assessment.max_ulp_error),
        ("RMS {:.2e}", assessment.rms_error),
        ("SQNR {:.1f} dB", assessment.sqnr_db),
        ("cosine {:.6f}", assessment.cosine_similarity),
        ("mean rel {:.2e}", assessment.mean_rel_error or None),
        ("bias {:+.3g} ULP", assessment.bias_ulps),
    )
    return (
        template.format(value) for template, value in templates if value is not None and math.isfinite(value)
    )


def _use(assessment: Assessment) -> str:
    used = assessment.limit_used
    if assessment.nonfinite:
        return "; no limit allows a change in NaN or infinity"
    said = f"; the error is {times(used)} times the limit" if used and math.isfinite(used) else ""
    if assessment.verdict != "values" or (assessment.sqnr_db or 0) < _LEAST_SQNR:
        return said
    passing = (("rtol", assessment.rtol_to_pass, 1), ("atol", assessment.atol_to_pass, math.inf))
    flags = [f"--{name} {_rounded_up(value)}" for name, value, most in passing if value and value < most]
    return said + f"; {' or '.join(flags)} would pass" * bool(flags)


def _rounded_up(value: float) -> str:
    """To three digits, so that the figure shown does pass."""
    from decimal import ROUND_CEILING, Context

    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(float(value)))):.3g}"
