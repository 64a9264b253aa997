"""The HTML report: one page that makes no request. Jinja escapes every text, and the script sets only text."""

import base64
import hashlib
import html
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from numdiff import __version__
from numdiff.diagnosis.groups import THOROUGH, Diagnosis, diagnose
from numdiff.diagnosis.patterns import Inspection
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.verdicts import VERDICTS
from numdiff.report import checklist, overview
from numdiff.report.cards import card_groups
from numdiff.report.details import context_of, dtypes_text, multiple_text, summary
from numdiff.report.failures import rank
from numdiff.report.layer_plot import layer_plot
from numdiff.report.terminal import remarks
from numdiff.snapshot.tensors import shape_text
from numdiff.text import printable, shell_line, times, truncate

_TEMPLATES = Path(__file__).parent / "templates"
_GRID_CASES = 400  # The worst come first. The table holds every tensor.
_GRID_BACKENDS = 24
_KERNELS = 400
_REMARKS = 50
_WIDTH = 400  # Of a line of a short card.
_LINES = 200  # Of any list in gate.html.
_SIGNED_LINES = 10  # Of a list above the sign-off. The appendix has the whole list.
_RESULTS = ("pass", "fail", "open")  # By exit status.
_STATES = ("fail", "open", "waived", "pass")  # From the worst to the best.


def render(comparison: Comparison) -> str:
    """Return the page."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(anchor=_anchor, encoded=_encoded)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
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


def _encoded(text: str) -> str:
    """Return text as a value in the page's address. ``encoded`` in page.js does the same."""
    return quote(printable(text), safe="/=,")


def _anchor(id: str) -> str:
    """Return the fragment that opens a finding. It depends on nothing but the id, so it fits any report."""
    return f"id={_encoded(id)}"


def _content(comparison: Comparison) -> dict[str, Any]:
    found = diagnose(comparison, THOROUGH)
    groups = card_groups(comparison, found)
    carded = {card.id for group in groups for card in group.cards}
    ordered = _worst_first(comparison)
    word, lines = checklist.heading(comparison)
    return {
        "version": __version__,
        "comparison": comparison,
        "word": word,
        "summary": lines,
        "result": "waived"
        if comparison.passed and "waived" in comparison.counts
        else _RESULTS[comparison.status],
        "sides": overview.side_rows(comparison),
        "common": overview.in_common(comparison),
        "differences": [
            (each.path, overview.setting_text(each.old), overview.setting_text(each.new))
            for each in overview.other_differences(comparison)
        ],
        "notes": list(overview.general_notes(comparison)),
        "remarks": list(remarks(comparison, limit=_REMARKS, gate=False)),
        "gate": _gate(comparison),
        "layers": layer_plot(comparison),
        "groups": groups,
        "left_out": sum(each.id not in carded for each in comparison.failures),
        "next": [] if comparison.checklist else list(_next(comparison)),
        "kernels": overview.kernel_table(comparison),
        "most_kernels": _KERNELS,
        "grid": _grid(comparison, ordered),
        "table": _table(comparison, ordered, found, carded),
    }


def _next(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Return the commands that the terminal's report ends with, each after what it is for."""
    target = "first divergence" if comparison.first_divergence else "worst result"
    commands = {
        f"Next, look at the {target} in depth:": overview.next_command(comparison),
        "If the change is right, accept it into the baseline:": checklist.accept_command(comparison),
    }
    return ((purpose, shell_line(words)) for purpose, words in commands.items() if words)


def _gate(comparison: Comparison) -> dict[str, Any]:
    """Return what gate.html shows: a release's checklist, or only the waivers and gaps of any other comparison."""
    filled, lists = comparison.checklist, checklist.remark_lists(comparison)
    if filled is None:
        # The section of remarks has the other lists.
        lists = {
            "Not judged": checklist.unsettled_facts(comparison),
            "Waivers": [checklist.Fact(checklist.waiver_text(use)) for use in comparison.waivers],
            **{title: said for title, said in lists.items() if title not in ("Not covered", "Warnings")},
        }
        return {"lists": lists, "first_lines": _LINES, "lines": _LINES}
    return {
        "lists": lists,
        "first_lines": _SIGNED_LINES,
        "lines": _LINES,
        "words": {item.key: checklist.state_word(comparison, item) for item in filled.items},
        "opened": checklist.open_items(comparison, filled),
        "without_a_fix": checklist.ways_without_a_fix(comparison),
        "closed": [(item, checklist.facts(item, _SIGNED_LINES)) for item in checklist.closed_items(filled)],
        "sign_off": checklist.sign_off(comparison, filled),
        "worst": [
            (each, checklist.worst_text(each), checklist.command_for(comparison, each))
            for each in checklist.worst(comparison)
        ],
    }


def _state(finding: Finding) -> str:
    if finding.verdict == "waived":
        return "waived"
    return {True: "pass", False: "fail", None: "open"}[finding.passed]


def _worst_first(comparison: Comparison) -> list[Finding]:
    """Return the failures, then what was not judged, what was waived, what changed and what is identical."""

    def key(finding: Finding) -> tuple[object, ...]:
        state = _STATES.index(_state(finding))
        return state, finding.verdict == "identical", *rank(comparison, finding)

    return sorted(comparison.findings, key=key)


def _grid(comparison: Comparison, ordered: list[Finding]) -> dict[str, Any]:
    """Return the cases by backend. A finding about a whole case has a column without a name."""
    cases: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    states: dict[str, str] = {}
    for finding in ordered:
        cases[finding.case][finding.backend or ""].append(finding)
        states.setdefault(finding.case, _state(finding))
    shown = list(cases)[:_GRID_CASES]
    named = list(dict.fromkeys(backend for case in shown for backend in cases[case]))
    kept = set(named[:_GRID_BACKENDS])
    backends = [
        backend
        for backend in dict.fromkeys(each.backend or "" for each in comparison.findings)
        if backend in kept
    ]
    return {
        "backends": backends,
        "rows": [
            (case, states[case], [(backend, _cell(cases[case].get(backend))) for backend in backends])
            for case in shown
        ],
        "cases": len(cases),
        "hidden_backends": len(named) - len(backends),
    }


def _cell(findings: list[Finding] | None) -> dict[str, str] | None:
    """Return the worst state among a run's findings, which come worst first, and the count of each verdict in it."""
    if not findings:
        return None
    state = _state(findings[0])
    counts = Counter(each.verdict for each in findings if _state(each) == state)
    if len(counts) > 1:
        del counts["identical"]
    said = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    return {"state": state, "counts": said, "total": f"{len(findings):,}"}


def _table(
    comparison: Comparison, ordered: list[Finding], found: Diagnosis, carded: set[str]
) -> dict[str, Any]:
    """Return the data that page.js reads. It names a row's fields, in this order."""
    runs = {run: number for number, run in enumerate(dict.fromkeys(map(_run_of, ordered)))}
    rows = []
    for finding in ordered:
        side, look = finding.new or finding.old, found.looks.get(finding.id)
        patterns = ", ".join(each.kind.replace("_", " ") for each in look.patterns) if look else ""
        row = [
            finding.verdict,
            printable(finding.id),
            printable(dtypes_text(finding)),
            shape_text(side.shape) if side and side.shape is not None else "-",
            *_figures(finding),
            "downstream" if finding.follows else patterns,
            _state(finding),
            runs[_run_of(finding)],
        ]
        if (
            finding.reason and finding.id not in carded
        ):  # A link to it opens a short card that is made of these.
            row += [
                _short_lines(comparison, finding, look),
                shell_line(overview.explain_command(comparison, finding)),
            ]
        rows.append(row)
    return {"rows": rows, "runs": [list(map(printable, run)) for run in runs], "verdicts": list(VERDICTS)}


def _short_lines(comparison: Comparison, finding: Finding, look: Inspection | None) -> list[tuple[str, str]]:
    lines = [("error", multiple_text(finding)), *summary(finding, look, context_of(comparison, finding))]
    return [(label, printable(truncate(text, _WIDTH))) for label, text in lines if text]


def _run_of(finding: Finding) -> tuple[str, str]:
    return finding.case, finding.backend or ""


def _figures(finding: Finding) -> Iterator[Any]:
    """Yield the three errors and the multiple of the limit. An unmatched NaN is worse than any figure."""
    measured = finding.assessment
    if measured is None or measured.nonfinite:
        yield from [measured and "NaN/inf"] * 4
        return
    for error in (measured.max_abs_error, measured.max_rel_error, measured.max_ulp_error):
        yield "inf" if error is not None and not math.isfinite(error) else error
    yield None if measured.limit_used is None else times(measured.limit_used)
