"""All of a comparison's failures in groups, with the worst first, for the reports that must leave none out."""

from collections import defaultdict

from numdiff.diagnosis.groups import Diagnosis, FailureGroup
from numdiff.judge.results import Comparison, Finding, severity


def rank(comparison: Comparison, finding: Finding) -> tuple[object, ...]:
    """Return a key that sorts failures: the first divergence, which explains the others, and then the worst."""
    return finding.id != comparison.first_divergence, *severity(finding)


def failure_groups(comparison: Comparison, found: Diagnosis) -> list[FailureGroup]:
    """Return the diagnosis's groups, and groups of the failures that it left out.

    Those are grouped by the failure that they are downstream of, or else by their kernel.
    """
    rest: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in sorted((*found.followers, *found.unexamined), key=severity):
        rest[finding.follows or finding.kernel, finding.verdict].append(finding)
    groups = [*found.groups, *(FailureGroup(members, None, ()) for members in rest.values())]
    return sorted(groups, key=lambda group: rank(comparison, group.findings[0]))
