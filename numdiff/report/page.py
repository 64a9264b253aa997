"""The HTML report: one page that makes no request. Jinja escapes every text, and the script sets only text."""

import base64
import hashlib
import html
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numdiff import __version__
from numdiff.diagnosis.groups import THOROUGH, Diagnosis, diagnose
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.verdicts import FAILING, VERDICTS
from numdiff.report import overview
from numdiff.report.cards import cards
from numdiff.report.checklist import page_content
from numdiff.report.details import dtypes_text, followers_text
from numdiff.report.layer_plot import layer_plot
from numdiff.report.terminal import remarks
from numdiff.snapshot.tensors import shape_text
from numdiff.text import printable

_TEMPLATES = Path(__file__).parent / "templates"
_GRID_CASES = 400  # Those with failures come first. The table holds every tensor.
_GRID_BACKENDS = 24
_REMARKS = 50


def render(comparison: Comparison) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'"
    return environment.get_template("page.html").render(
        style=style, script=script, policy=policy, **_content(comparison)
    )


def render_error(command: str, message: str) -> str:
    """Return the page of a command that could not do its job."""
    text = html.escape("\n".join(map(printable, message.splitlines())))
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n<title>ERROR: numdiff {command}</title>\n'
        f"<h1>ERROR</h1>\n<p>numdiff {command} could not do its job, and nothing was judged.</p>\n<pre>{text}</pre>\n"
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _content(comparison: Comparison) -> dict[str, Any]:
    found = diagnose(comparison, THOROUGH)
    groups = cards(comparison, found)
    anchors = {card.id: card.anchor for group in groups for card in group}
    word, summary = overview.verdict(comparison)
    return {
        "version": __version__,
        "comparison": comparison,
        "word": word,
        "summary": summary,
        "sides": overview.side_rows(comparison),
        "common": overview.in_common(comparison),
        "differences": [
            (each.path, overview.setting_text(each.old), overview.setting_text(each.new))
            for each in overview.other_differences(comparison)
        ],
        "notes": list(overview.general_notes(comparison)),
        "remarks": list(remarks(comparison, limit=_REMARKS, gate=False)),
        "gate": page_content(comparison),
        "layers": layer_plot(comparison),
        "groups": groups,
        "followers": list(followers_text(found.followers)),
        "left_out": len(comparison.failures) - len(anchors) - len(found.followers),
        "grid": _grid(comparison),
        "rows": list(_rows(comparison, found, anchors)),
    }


def state(finding: Finding) -> str:
    return {True: "pass", False: "fail", None: "open"}[finding.passed]


def _grid(comparison: Comparison) -> dict[str, Any]:
    """Cases by backend. A finding about a whole case has a column without a name."""
    cases: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in comparison.findings:
        cases[finding.case][finding.backend or ""].append(finding)
    failed = {each.case for each in comparison.failures}
    shown = sorted(cases, key=lambda case: case not in failed)[:_GRID_CASES]
    named = dict.fromkeys([*(backend for case in shown for backend in cases[case])])
    failing = {each.backend or "" for each in comparison.failures}
    kept = set(sorted(named, key=lambda backend: backend not in failing)[:_GRID_BACKENDS])
    backends = [backend for backend in named if backend in kept]
    return {
        "backends": backends,
        "rows": [(case, [_cell(cases[case].get(backend)) for backend in backends]) for case in shown],
        "cases": len(cases),
        "hidden_backends": len(named) - len(backends),
    }


def _cell(findings: list[Finding] | None) -> dict[str, str] | None:
    if not findings:
        return None
    failures = [each for each in findings if each.passed is False]
    if failures:
        worst = min(failures, key=lambda each: FAILING.index(each.verdict))
    else:
        worst = max(findings, key=lambda each: list(VERDICTS).index(each.verdict))
    count = len(failures) or sum(each.verdict == worst.verdict for each in findings)
    return {
        "state": state(worst),
        "verdict": worst.verdict,
        "count": f"{count:,}/{len(findings):,}",
        "filter": "".join(f"{part}/" for part in (worst.case, worst.backend) if part)[
            : -1 if worst.name is None else None
        ],
    }


def _rows(comparison: Comparison, found: Diagnosis, anchors: dict[str, str]) -> Iterator[list[Any]]:
    """In the order of the table's columns, then the state and the card's anchor. Failures come first."""
    first = comparison.first_divergence
    for finding in sorted(comparison.findings, key=lambda each: (each.id != first, each.passed is not False)):
        measured, side, look = finding.assessment, finding.new or finding.old, found.looks.get(finding.id)
        figures = [
            getattr(measured, name, None)
            for name in ("max_abs_error", "max_rel_error", "max_ulp_error", "limit_used")
        ]
        patterns = ", ".join(each.kind.replace("_", " ") for each in look.patterns) if look else ""
        yield [
            finding.verdict,
            printable(finding.id),
            printable(dtypes_text(finding)),
            shape_text(side.shape) if side and side.shape is not None else "-",
            *(str(each) if isinstance(each, float) and not math.isfinite(each) else each for each in figures),
            "downstream" if finding.follows else patterns,
            state(finding),
            anchors.get(finding.id),
        ]
