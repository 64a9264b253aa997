"""A comparison as a whole in words: its two sides, its remarks, its kernels and its verdict."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from numdiff.diagnosis.kernel_diff import changed_runs
from numdiff.judge.results import Comparison, Finding, severity
from numdiff.judge.verdicts import FAILING, VERDICTS
from numdiff.rule import stated
from numdiff.snapshot.manifest import CONTROL, RECORDING
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import Difference, flatten_settings, value_text
from numdiff.text import counted, figure, first_of, listed, times, truncate

# The settings that head a report, and the word before each one's value.
_HEADLINE = {
    "torch.version": "torch ",
    "triton.version": "triton ",
    "cuda.version": "CUDA ",
    "device.name": "",
}
_INTERPRETED = "Triton kernels ran in the interpreter{}, which says nothing of code compiled for a GPU"
_SETTLE_A_GAP = "remove the cause, or give it a rule with ignore if it does not matter"

_RARE = ("calls", "waived", "added")  # The table of kernels has these columns only where they hold something.


def headline(snapshot: Snapshot) -> dict[str, str]:
    return _main_settings(snapshot.manifest.environment)


def settings_line(environment: dict[str, Any]) -> str:
    return ", ".join(_main_settings(environment).values())


def _main_settings(environment: dict[str, Any]) -> dict[str, str]:
    settings = flatten_settings(environment)
    return {
        path: truncate(f"{word}{settings[path]}", 60) for path, word in _HEADLINE.items() if path in settings
    }


def side_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """For each side its name, its location, and the main settings that are its own."""
    if comparison.old is None:
        return [("verify", comparison.new.location, ", ".join(headline(comparison.new).values()))]
    shared = _shared(comparison)
    return [
        (name, side.location, ", ".join(text for path, text in headline(side).items() if path not in shared))
        for name, side in comparison.sides.items()
    ]


def _shared(comparison: Comparison) -> dict[str, str]:
    new = headline(comparison.new)
    old = headline(comparison.old) if comparison.old else {}
    if any(each.path.startswith("triton.distribution") for each in comparison.environment):
        old.pop("triton.version", None)  # Two builds can share that number.
    return {path: text for path, text in old.items() if new.get(path) == text}


def in_common(comparison: Comparison) -> str:
    said = list(_shared(comparison).values())
    same, total = comparison.same_inputs, len({finding.case for finding in comparison.findings})
    if same:
        share = "the one case" if total == 1 else f"all {total:,} cases"
        said.append(f"the inputs of {share if same >= total else f'{same:,} of {total:,} cases'}")
    return ", ".join(said)


def other_differences(comparison: Comparison) -> list[Difference]:
    """Those that the headline does not show, the likeliest causes first."""
    others = [each for each in comparison.environment if each.path not in _HEADLINE]
    return sorted(others, key=lambda each: not each.path.startswith(("flags.", "variables.")))


def setting_text(value: Any) -> str:
    return truncate(value_text(value), 60)


def general_notes(comparison: Comparison, *, narrowing: bool = True) -> Iterator[str]:
    if comparison.interpreted:
        yield _INTERPRETED.format(f" in {' and '.join(comparison.interpreted)}" if comparison.old else "")
    if comparison.only and narrowing:
        yield f"narrowed to ids that match {' or '.join(map(repr, comparison.only))}"
    yield from comparison.notes
    if comparison.strictness == "strict":
        yield "strict: nothing may go unjudged, unless a rule ignores it"
    if accepted := comparison.accepted_gaps:
        yield f"--allow-inconclusive accepted {counted(len(accepted), 'finding')} that could not be judged"


@dataclass(frozen=True)
class RemarkGroup:
    """Findings of which the same is said, figures apart."""

    text: str  # The first one's.
    findings: list[Finding]

    def __str__(self) -> str:
        return first_of([each.id for each in self.findings]) + (f": {self.text}" if self.text else "")


def grouped(findings: Iterable[Finding], said: Callable[[Finding], Iterable[str]]) -> list[RemarkGroup]:
    groups: dict[str, RemarkGroup] = {}
    for finding in findings:
        for text in said(finding):
            groups.setdefault(re.sub(r"\d[\d.,e+-]*", "", text), RemarkGroup(text, [])).findings.append(
                finding
            )
    return list(groups.values())


def unsettled_groups(comparison: Comparison) -> list[tuple[RemarkGroup, str]]:
    """Return the uncovered findings that keep a comparison from passing, each group with what would settle it."""
    groups = grouped(comparison.unsettled, lambda each: [each.reason or ""])
    return [(group, group.findings[0].advice or _SETTLE_A_GAP) for group in groups]


def accepted_gap_texts(comparison: Comparison) -> list[str]:
    """Return a sentence for each group of inconclusive findings that the user accepted."""
    groups = grouped(comparison.accepted_gaps, lambda each: [each.reason or ""])
    return [f"inconclusive, and accepted: {group}" for group in groups]


def kernel_table(comparison: Comparison) -> list[tuple[str, ...]]:
    """Return a row of titles, and a row for each kernel. A column that is empty throughout is left out.

    Kernels that fail come first, and then those that changed. Among them, a model's first divergence or a program's
    most frequent calls lead, and otherwise the worst.
    """
    kernels = defaultdict(list)
    for finding in comparison.findings:
        kernels[finding.kernel].append(finding)
    calls = {
        name: info.calls or 0 for name, info in (comparison.old or comparison.new).manifest.kernels.items()
    }
    blocked = {each.kernel for each in comparison.unsettled}
    recompiled = {run.kernel for run in changed_runs(comparison)}

    def rank(kernel: str) -> tuple[object, ...]:
        findings = kernels[kernel]
        fails, changed = any(each.passed is False for each in findings), any(map(_has_changed, findings))
        reasons = [fails, kernel in blocked, changed, kernel in recompiled, True]
        later = all(each.id != comparison.first_divergence for each in findings)
        return reasons.index(True), later, -calls.get(kernel, 0), min(map(severity, findings))

    what = "module" if comparison.new.manifest.kind == RECORDING else "kernel"
    rows = [
        {what: name or "(file)", "calls": calls.get(name, 0), **_kernel_figures(kernels[name])}
        for name in sorted(kernels, key=rank)
    ]
    titles = [title for row in rows[:1] for title in row if title not in _RARE or any(r[title] for r in rows)]
    cells = ([row[title] for title in titles] for row in rows)
    return [
        tuple(titles),
        *(tuple(each if isinstance(each, str) else f"{each:,}" for each in row) for row in cells),
    ]


def _has_changed(finding: Finding) -> bool:
    return finding.verdict not in ("identical", "uncovered")


def _kernel_figures(findings: list[Finding]) -> dict[str, int | str]:
    counts = Counter(finding.verdict for finding in findings)
    measured = [each.assessment for each in findings if each.assessment and each.passed is not None]
    largest = max((each.max_abs_error for each in measured if each.max_abs_error is not None), default=None)
    used = max((each.limit_used or 0 for each in measured), default=0)
    nonfinite = any(each.nonfinite for each in measured)
    return {
        "tensors": len(findings),
        "identical": counts["identical"],
        "close": counts["close"] + counts["improved"],
        "failed": sum(counts[each] for each in FAILING),
        "waived": counts["waived"],
        "added": counts["added"],
        "not judged": counts["uncovered"],
        "max abs error": "NaN or inf" if nonfinite else figure(largest),
        "times limit": times(used) if 0 < used < math.inf and not nonfinite else "-",
    }


def verdict(comparison: Comparison) -> tuple[str, str]:
    """The word for the result, and the counts behind it."""
    word, counts = of_findings(comparison)
    if comparison.checklist is None:
        return word, counts
    required = [item for item in comparison.checklist.items if item.state != "not required"]
    still_open = [item.title for item in comparison.checklist.open_items]
    said = f"{len(required) - len(still_open)} of {len(required)} items ticked"
    said += f" (open: {', '.join(still_open)})" * bool(still_open)
    if waivers := sum(bool(use.waived) for use in comparison.waivers):
        said = f"{said}, with {counted(waivers, 'waiver')}"
    said += ", narrowed by --only" * bool(comparison.only)
    findings = f"{'failing: ' * bool(comparison.failures)}{counts}"
    lacking = "INCONCLUSIVE" if comparison.unsettled else "UNPROVEN"
    return ("PASSED", "FAILED", lacking)[comparison.status], f"{said}; {findings}"


def of_findings(comparison: Comparison) -> tuple[str, str]:
    """Return the verdict and the counts of the findings alone, whatever a checklist says."""
    counts, findings = comparison.counts, comparison.findings
    total = counted(len(findings), "tensor" if all(each.name is not None for each in findings) else "finding")
    rest, gaps = ", ".join(_tally(comparison)), _gaps_text(comparison) * ("uncovered" in counts)
    incomplete = "a snapshot is incomplete" * bool(comparison.incomplete)
    if comparison.failures:
        kinds = ", ".join(
            f"{counts[each]:,} {VERDICTS[each].phrase or each}" for each in FAILING if each in counts
        )
        said = f"{len(comparison.failures):,} of {total} ({kinds})"
        return "FAILED", _clauses(said, rest, gaps, incomplete)
    proven = any(finding.is_evidence for finding in findings)
    if any(proven or each.gap == "inconclusive" for each in comparison.unsettled):
        said = f"{len(comparison.unsettled):,} of {total} could not be judged"
        others = counts["uncovered"] > len(comparison.unsettled)
        return "INCONCLUSIVE", _clauses(said, rest, f"in all {gaps}" * others, incomplete)
    if comparison.incomplete:
        return "INCOMPLETE", _clauses("part of a capture cannot pass", rest, gaps)
    if not proven:
        word = "NOTHING COMPARED" if comparison.old else "CANNOT VERIFY"
        return word, _clauses("no numbers were judged", rest, gaps)
    warned = f"see {counted(len(comparison.warnings), 'warning')}" * bool(comparison.warnings)
    return "PASSED", _clauses(f"{total}: {rest}", _changed_text(comparison), _gaps_text(comparison), warned)


def _clauses(*texts: str) -> str:
    return "; ".join(filter(None, texts))


def _changed_text(comparison: Comparison) -> str:
    """Return which kernels' results changed. ``verify`` has no earlier results, and a plain file no kernels."""
    changed = list(dict.fromkeys(each.kernel for each in comparison.findings if _has_changed(each)))
    if comparison.old is None or not any(changed):
        return ""
    return f"changed: {listed([truncate(kernel, 60) for kernel in changed], 3)}"


def _gaps_text(comparison: Comparison) -> str:
    """Return how much was not judged, and why."""
    gaps = Counter(each.gap for each in comparison.findings if each.gap)
    accepted = " and accepted by --allow-inconclusive" * bool(comparison.accepted_gaps)
    words = {
        "failed": "failed on both sides" if comparison.old else "failed",
        "unread": "unreadable but unchanged",
        "inconclusive": f"inconclusive{accepted}",
    }
    why = ", ".join(f"{count:,} {words.get(gap, gap)}" for gap, count in gaps.items())
    return f"{gaps.total():,} not judged" + f" ({why})" * bool(why)


def _tally(comparison: Comparison) -> Iterator[str]:
    counts = comparison.counts
    for name, info in VERDICTS.items():
        if info.passed and name in counts:
            yield f"{counts[name]:,} {info.phrase or name}"
    warned = sum(bool(finding.warnings) for finding in comparison.findings)
    if warned:
        yield f"{warned:,} with a warning"


def passing_code_changes(comparison: Comparison) -> list[str]:
    """Return what changed in the code of the runs that have no failure, with like changes folded together.

    The kernels with no failure come first, since no other line tells of them.
    """
    failed = {each.origin.leaf(None) for each in comparison.failures}
    kernels = {each.kernel for each in comparison.failures}
    runs = defaultdict(list)
    for run, change in sorted(changed_runs(comparison).items(), key=lambda item: item[0].kernel in kernels):
        if run not in failed and run._replace(backend=None) not in failed:
            runs[change.sentence].append(str(run))
    return [f"{first_of(ids)}: passes, with changed {sentence}" for sentence, ids in runs.items()]


def explain_command(comparison: Comparison, finding: Finding) -> tuple[str, ...]:
    words = [*(side.location for side in comparison.sides.values()), finding.id]
    guard = ["--"] if any(word.startswith("-") for word in words) else []
    files = {
        "policy": comparison.policy_file,
        "reference": comparison.reference and comparison.reference.location,
    }
    flags = [f"--{name}={location}" for name, location in files.items() if location]
    return ("numdiff", "explain", *flags, *comparison.pairing_flags, *_limit_flags(finding), *guard, *words)


def _limit_flags(finding: Finding) -> Iterator[str]:
    """Those that it was judged with, so that the command gives the same verdict."""
    tolerance, limits = finding.tolerance, finding.assessment.limits if finding.assessment else {}
    if finding.against not in (None, "reference", "eager", f"{finding.backend}/{CONTROL}"):
        yield f"--against={finding.against}"
    if tolerance is None or tolerance.source != "flags":
        return
    if tolerance.rule is None and "rel_rms_error" in limits:
        yield f"--max-rel-error={limits['rel_rms_error']!r}"
    for name, value in stated(tolerance.rule).items() if tolerance.rule else ():
        if name in ("rtol", "atol", "exact"):
            yield f"--{name}" if value is True else f"--{name}={value!r}"


def next_command(comparison: Comparison) -> tuple[str, ...]:
    """The command that says more of the first divergence, or else of the first failure in values or crash.

    Where nothing fails, it is about the first inconclusive difference.
    """
    useful = [
        each
        for each in comparison.failures or comparison.unsettled
        if each.assessment or each.verdict == "error"
    ]
    if not useful:
        return ()
    first = comparison.first_divergence
    return explain_command(
        comparison, min(useful, key=lambda each: (each.id != first, not each.values_fail, severity(each)))
    )
