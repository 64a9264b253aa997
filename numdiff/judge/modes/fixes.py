"""Telling an upstream fix from a regression, where old's result is of no use: it is lost, misshapen or crashed."""

from dataclasses import replace

from numdiff.judge.measure import is_measurable
from numdiff.judge.pairs import RunPair
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.results import Finding, make_finding, with_notes
from numdiff.snapshot.ids import EAGER
from numdiff.snapshot.manifest import leaf_names
from numdiff.snapshot.reader import RunRef


def recognise_fix(runs: RunPair, finding: Finding) -> Finding:
    """Return the finding as ``improved`` if new now does what the reference does. Otherwise return it as it is."""
    true, name = runs.reference, finding.name
    if true is None or true.run.stop_reason(""):
        return finding
    if name is None:
        if finding.gap != "inconclusive":
            return finding
        lost = [each for each in leaf_names(runs.new.run, true.run) if each not in runs.old]
        if not (lost and all(_matches(runs, true, each) for each in lost)):
            return finding
        fixed = make_finding(finding.origin, "improved")
    elif finding.cause == "aliasing":
        if finding.problems != ("mutation",) or not _aliases_as_eager(runs, name):
            return finding
        fixed = replace(finding, verdict="improved", problems=(), reason=None, cause=None)
    elif finding.problems in (("mutation",), ("shape",)) and (
        _matches(runs, true, name) or (finding.verdict == "mutation" and _stopped_mutating(runs, true, name))
    ):
        fixed = replace(finding, verdict="improved", problems=(), reason=None)
    else:
        return finding
    return with_notes(fixed, [f"new agrees with the reference, and old did not: {finding.reason}"])


def _matches(runs: RunPair, true: RunRef, name: str) -> bool:
    """Return whether new's result is within the limit for its dtype of the reference's."""
    if name not in true or name not in runs.new or runs.new.unwritten_text(name):
        return False
    exact = is_measurable(true, runs.new, name)
    finding = judge_pair(replace(runs.pair(name), old=true, reference=None, old_is_exact=exact))
    return finding.passed is True or finding.gap in ("ignored", "skipped")


def _aliases_as_eager(runs: RunPair, name: str) -> bool:
    """Return whether an output of another backend now shares the memory that eager's did in old."""
    eager = runs.old.snapshot.run(runs.id._replace(backend=EAGER)).run.aliases
    return eager is not None and eager.get(name) == (runs.new.run.aliases or {}).get(name)


def _stopped_mutating(runs: RunPair, true: RunRef, name: str) -> bool:
    """Return whether new leaves an input alone, as another backend does whose float64 run is the reference.

    A kernel's own ``reference=`` shows nothing here, since it may be a pure function for a kernel that works in place.
    """
    manifest = runs.old.snapshot.manifest
    info = manifest.kernels.get(runs.id.kernel)
    source = info.reference if info and true.snapshot is runs.old.snapshot else None
    if source is None or source in (
        "reference",
        manifest.declared_backend(runs.id.kernel, runs.id.backend or ""),
    ):
        return False
    plain = runs.old.snapshot.run(runs.id._replace(backend=source))
    return bool(plain.run.tensors) and not any(name in side for side in (runs.new, true, plain))
