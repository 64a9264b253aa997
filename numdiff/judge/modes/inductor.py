"""Finding the first kernel whose results differ, in two of Inductor's dumps."""

from dataclasses import replace

from numdiff.judge.results import Comparison, Finding, as_uncovered, with_notes

_BEFORE = "before_launch"
_RESULT_NOT_DUMPED = ("extern_kernels.", "torch.ops.")


def mark_first_kernel(comparison: Comparison) -> Comparison:
    """Mark the first failure as the divergence. The findings are in the order of the data flow, as the cases are."""
    failures = comparison.failures
    if not failures:
        if any(each.is_evidence and not _is_before(each) for each in comparison.findings):
            return comparison
        reason = "no kernel's result was dumped beside it"
        inputs = [
            as_uncovered(each, "skipped", reason) if each.is_evidence else each
            for each in comparison.findings
        ]
        return replace(comparison, findings=inputs)
    same_case = [each for each in failures if each.case == failures[0].case]
    first = next((each for each in same_case if _is_before(each)), failures[0])
    kernel = first.kernel.rpartition("/")[2]
    if first.verdict in ("missing", "corrupt"):
        said = f"{kernel} is the first kernel that cannot be compared"
    elif _is_before(first) or kernel.startswith(_RESULT_NOT_DUMPED):
        said = f"an input of {kernel} differs: the cause lies before that kernel"
    else:
        said = f"{kernel} is the first kernel whose results differ"
    findings = [with_notes(each, [said]) if each is first else each for each in comparison.findings]
    return replace(comparison, findings=findings, first_divergence=first.id)


def _is_before(finding: Finding) -> bool:
    return (finding.name or "").startswith(_BEFORE)
