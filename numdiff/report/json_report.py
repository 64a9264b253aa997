"""The JSON report: strict JSON, with every finding. docs/reports.md describes its fields."""

import json
import math
from dataclasses import asdict
from typing import Any

from numdiff.diagnosis.groups import THOROUGH, Diagnosis, diagnose
from numdiff.diagnosis.kernel_diff import CodeChange, changed_runs, code_change
from numdiff.diagnosis.patterns import Inspection, known_region
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.tolerance.assessment import Accuracy, Assessment, Element
from numdiff.report.checklist import json_fields
from numdiff.report.details import call_text, notes_of
from numdiff.rule import stated
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import Difference
from numdiff.snapshot.tensors import TensorSpec
from numdiff.text import shell_line

FORMAT = 1

_FIGURES = (
    *("max_abs_error", "max_rel_error", "max_ulp_error", "rms_error", "sqnr_db", "cosine_similarity"),
    *("mean_rel_error", "bias_ulps", "limit_used", "rtol_to_pass", "atol_to_pass"),
)
_UNMEASURED = dict.fromkeys(
    (
        *_FIGURES,
        "max_abs_index",
        "exceeding",
        "nonfinite",
        "worst",
        "region",
        "reference_error",
        "reference_used",
    )
)


def render(comparison: Comparison) -> str:
    """A line for each finding, so that the file can be searched and diffed."""
    encode = json.JSONEncoder(allow_nan=False).encode
    found = diagnose(comparison, THOROUGH)
    overview = _overview(comparison) | _explanations(comparison, found) | json_fields(comparison)
    fields = "".join(f" {encode(key)}: {encode(value)},\n" for key, value in overview.items())
    records = (
        finding_record(each) | _explained(comparison, each, found.looks.get(each.id))
        for each in comparison.findings
    )
    findings = ",".join(f"\n  {encode(record)}" for record in records)
    return f'{{\n{fields} "findings": [{findings}\n ]\n}}\n'


def render_error(command: str, message: str) -> str:
    """Return the report of a command that could not do its job. It has every field, so that scripts can read it."""
    lists = (
        "environment",
        "only",
        "notes",
        "groups",
        "code_changes",
        "waivers",
        "accepts",
        "drift",
        "findings",
    )
    fields = {
        "format": FORMAT,
        "command": command,
        "passed": False,
        "status": 2,
        "error": message,
        "counts": {},
    }
    empty = dict.fromkeys(("old", "new", "first_divergence", "checklist")) | dict.fromkeys(lists, ())
    switches = {"strict": False, "allow_inconclusive": False}
    return json.dumps(fields | {"warnings": [message]} | switches | empty, indent=1) + "\n"


def _overview(comparison: Comparison) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "command": comparison.command,
        "passed": comparison.passed,
        "status": comparison.status,
        "error": None,
        "counts": comparison.counts,
        "old": comparison.old and _snapshot(comparison.old, "old" in comparison.interpreted),
        "new": _snapshot(comparison.new, "new" in comparison.interpreted),
        "environment": list(map(_difference, comparison.environment)),
        "only": comparison.only,
        "strict": comparison.strictness == "strict",
        "allow_inconclusive": comparison.strictness == "lenient",
        "warnings": [*comparison.incomplete, *comparison.warnings],
        "notes": comparison.notes,
    }


def _difference(difference: Difference) -> dict[str, Any]:
    return {"path": difference.path, "old": _strict(difference.old), "new": _strict(difference.new)}


def _explanations(comparison: Comparison, found: Diagnosis) -> dict[str, Any]:
    return {
        "first_divergence": comparison.first_divergence,
        "groups": [
            {"pattern": group.pattern, "traits": group.traits, "ids": [each.id for each in group.findings]}
            for group in found.groups
        ],
        "code_changes": [
            {"id": str(run), **_code(change)} for run, change in changed_runs(comparison).items()
        ],
    }


def _code(change: CodeChange) -> dict[str, Any]:
    return {
        "changed": change.kinds,
        "sentence": change.sentence,
        "launch": list(map(_difference, change.launch)),
    }


def _explained(comparison: Comparison, finding: Finding, look: Inspection | None) -> dict[str, Any]:
    if finding.passed is not False:
        return {"follows": finding.follows, "patterns": (), "hint": None, "code": None}
    change, call = code_change(comparison, finding), call_text(comparison, finding)
    return {
        **({"called_at": call} if call else {}),
        "region": look.region if look else known_region(finding),
        "follows": finding.follows,
        "patterns": list(map(asdict, look.patterns)) if look else None if finding.assessment else (),
        "hint": look.hint if look else None,
        "code": change and _code(change),
    }


def _snapshot(snapshot: Snapshot, interpreted: bool) -> dict[str, Any]:
    return {
        "location": snapshot.location,
        "kind": snapshot.manifest.kind,
        "id": snapshot.manifest.id,
        "complete": snapshot.incomplete is None,
        "interpreted": interpreted,
    }


def finding_record(finding: Finding) -> dict[str, Any]:
    measured = finding.assessment
    record = {
        "id": finding.id,
        "verdict": finding.verdict,
        "passed": finding.passed,
        "problems": finding.problems,
        "reason": finding.reason,
        "gap": finding.gap,
        "advice": finding.advice,
        "old": _side(finding.old),
        "new": _side(finding.new),
        "tolerance": _tolerance(finding),
        **(_UNMEASURED if measured is None else _measurements(measured)),
        "warnings": finding.warnings,
        "notes": notes_of(finding),
    }
    if finding.command:
        record["command"] = shell_line(finding.command)
    if finding.outcome:
        record |= {"outcome": finding.outcome, "against": finding.against}
    return record


def _side(side: TensorSpec | None) -> dict[str, Any] | None:
    if side is None:
        return None
    if side.dtype is None:
        return {"value": _strict(side.value)}
    record: dict[str, Any] = {"dtype": side.dtype, "shape": side.shape}
    if side.layout != "strided":
        record["layout"] = side.layout
    return record


def _accuracy(accuracy: Accuracy | None) -> dict[str, Any] | None:
    if accuracy is None:
        return None
    return {"rel_rms": _finite(accuracy.rel_rms_error), "max_abs": _finite(accuracy.max_abs_error)}


def _tolerance(finding: Finding) -> dict[str, Any] | None:
    tolerance = finding.tolerance
    if tolerance is None:
        return None
    record: dict[str, Any] = {"source": tolerance.source}
    if tolerance.name:
        record["rule"] = tolerance.name
    if tolerance.noise:
        record["noise"] = tolerance.noise
    if tolerance.rule:
        record |= stated(tolerance.rule)
    limits = finding.assessment.limits if finding.assessment else {}
    return record | {name: _finite(limit) for name, limit in limits.items()}


def _measurements(measured: Assessment) -> dict[str, Any]:
    return {
        **{name: _finite(getattr(measured, name)) for name in _FIGURES},
        "max_abs_index": measured.max_abs and measured.max_abs.index,
        "exceeding": measured.exceeding,
        "nonfinite": measured.nonfinite,
        "worst": measured.worst and _element(measured.worst),
        "region": measured.region,
        "reference_error": measured.new_accuracy
        and {"old": _accuracy(measured.old_accuracy), "new": _accuracy(measured.new_accuracy)},
        "reference_used": measured.reference_used,
    }


def _element(element: Element) -> dict[str, Any]:
    values = {name: _strict(getattr(element, name)) for name in ("old", "new", "reference")}
    return {"index": element.index, **values, "allowed": _finite(element.allowed)}


def _finite(figure: Any) -> Any:
    return None if isinstance(figure, float) and not math.isfinite(figure) else figure


def _strict(value: Any) -> Any:
    """A value that JSON cannot hold becomes text: "nan", "-inf", "(1+2j)"."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_strict(each) for each in value]
    return (
        str(value) if isinstance(value, complex) or (value is not None and _finite(value) is None) else value
    )
