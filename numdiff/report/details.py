"""One finding in words: labelled lines that any report can lay out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from numdiff.diagnosis.groups import FailureGroup
from numdiff.diagnosis.kernel_diff import code_change
from numdiff.diagnosis.patterns import Inspection
from numdiff.judge.results import Comparison, Finding, notes_of_kind
from numdiff.judge.tolerance.assessment import Assessment, Element
from numdiff.rule import limits_text
from numdiff.snapshot.tensors import TensorSpec
from numdiff.text import counted, distinct_figures, figure, index_text, shell_line, shorten

Line = tuple[str, str]  # A label and a text.
COMMAND_LABEL = "to mend"  # The line with this label is a command, so a report must never cut it short.

_LISTED = 3


def details(finding: Finding, look: Inspection | None = None, context: Iterable[Line] = ()) -> Iterator[Line]:
    """``context`` is what the rest of the comparison says of it."""
    assessment = finding.assessment
    if finding.reason:
        yield "why", finding.reason
    if finding.gap:
        yield "gap", finding.gap
    if finding.advice:
        yield "settle", finding.advice
    for pattern in look.patterns if look else ():
        yield "pattern", f"{pattern.observation}; likely {pattern.cause}"
    if look and look.hint:
        yield "hint", look.hint
    yield from context
    if assessment is not None and assessment.verdict != "identical" and assessment.gap != "failed":
        yield from _measured(finding, assessment)
    yield from (("warning", warning) for warning in finding.warnings)
    yield from (("note", note) for note in notes_of(finding))
    if finding.command:
        yield COMMAND_LABEL, shell_line(finding.command)


def notes_of(finding: Finding) -> tuple[str, ...]:
    """That a tensor is all zero weakens a pass. Of a failure, the pattern says it."""
    if finding.passed is not False:
        return finding.notes
    return tuple(note for note in finding.notes if note not in notes_of_kind(finding, "all_zero"))


def context_of(comparison: Comparison, finding: Finding, group: FailureGroup | None = None) -> Iterator[Line]:
    """Its place in the order of execution, the failures like it, and the code that changed."""
    if finding.id == comparison.first_divergence:
        yield "first", "the first divergence in execution order"
    if finding.follows:
        yield "follows", finding.follows
    if group and len(group.findings) > 1:
        yield "also", _alike(finding, group)
    if group and group.traits:
        yield "fails", "; ".join(group.traits)
    if change := code_change(comparison, finding):
        yield "code", "changed " * bool(change.kinds) + change.sentence


def _alike(finding: Finding, group: FailureGroup) -> str:
    others = [each for each in group.findings if each is not finding]
    prefix = f"{finding.kernel}/" * all(each.kernel == finding.kernel for each in others)
    listed = "  ".join(
        shorten(
            [each.id.removeprefix(prefix) for each in others[:_LISTED]], _LISTED, "...", total=len(others)
        )
    )
    like = "with this pattern" if group.pattern else "like it"
    return f"{len(others):,} more {like}: {listed}"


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


def _measured(finding: Finding, assessment: Assessment) -> Iterator[Line]:
    if assessment.exceeding:
        yield "where", _where(assessment, finding.new)
    largest, worst = assessment.max_abs, assessment.worst
    if largest is not None and assessment.max_abs_error:
        yield "max error", f"{figure(assessment.max_abs_error)} at {_element(finding, largest)}"
    if worst is not None and (
        largest is None or worst.index != largest.index or not assessment.max_abs_error
    ):
        yield "worst", f"at {_element(finding, worst)}"
    if assessment.max_abs_error:
        yield "figures", ", ".join(_figures(assessment))
    if assessment.old_accuracy and assessment.new_accuracy:
        sides = zip((assessment.old_accuracy, assessment.new_accuracy), labels(finding), strict=True)
        errors = ", ".join(f"{figure(accuracy.rel_rms_error)} in {label}" for accuracy, label in sides)
        yield (
            "reference",
            f"relative RMS error {errors}" + ("" if assessment.reference_used else " (not used)"),
        )
    noise = f", by {finding.tolerance.noise} noise" if finding.tolerance and finding.tolerance.noise else ""
    yield "tolerance", f"{tolerance_text(finding)} for {dtypes_text(finding)}{noise}{_use(assessment)}"


def _where(assessment: Assessment, side: TensorSpec | None) -> str:
    shape = side.shape if side and side.shape else ()
    total = "" if -1 in shape else f" of {math.prod(shape):,}"
    said = f"{assessment.exceeding:,}{total} element{'' if total == ' of 1' else 's'}"
    if assessment.nonfinite:
        said += f" ({assessment.nonfinite:,} with a NaN or infinity unmatched)"
    if not assessment.region or len(assessment.region) != len(shape):
        return said
    axes = [
        ":" if (start, stop) == (0, size) else str(start) if stop == start + 1 else f"{start}:{stop}"
        for (start, stop), size in zip(assessment.region, shape, strict=True)
    ]
    return said if set(axes) == {":"} else f"{said}, all in [{', '.join(axes)}]"


def _element(finding: Finding, element: Element) -> str:
    values = [element.old, element.new, *([] if element.reference is None else [element.reference])]
    named = zip((*labels(finding), "reference"), distinct_figures(*values), strict=False)
    said = f"{position_text(element.index, finding.new)} ({', '.join(f'{a} {b}' for a, b in named)})"
    return said if element.allowed is None else f"{said}, allowed there {figure(element.allowed)}"


def _figures(assessment: Assessment) -> Iterator[str]:
    templates = (
        ("max rel {:.2e}", assessment.max_rel_error),
        ("max ULP {:,}", assessment.max_ulp_error),
        ("RMS {:.2e}", assessment.rms_error),
        ("SQNR {:.1f} dB", assessment.sqnr_db),
        ("cosine {:.6f}", assessment.cosine_similarity),
        ("mean rel {:.2e}", assessment.mean_rel_error),
        ("bias {:+.3g} ULP", assessment.bias_ulps),
    )
    return (template.format(value) for template, value in templates if value is not None)


def _use(assessment: Assessment) -> str:
    used = assessment.limit_used
    said = f"; {used:.3g} times the limit" if used and math.isfinite(used) else ""
    if assessment.nonfinite:
        said = "; no limit allows a NaN or infinity that the other side lacks"
    flags = [
        f"--{name} {_rounded_up(value)}"
        for name, value in (("rtol", assessment.rtol_to_pass), ("atol", assessment.atol_to_pass))
        if value and math.isfinite(value)
    ]
    return said + (f"; {' or '.join(flags)} would pass" if flags and assessment.verdict == "values" else "")


def _rounded_up(value: float) -> str:
    """To three digits, so that the figure shown does pass."""
    from decimal import ROUND_CEILING, Context

    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(float(value)))):.3g}"
