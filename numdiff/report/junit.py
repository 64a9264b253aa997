"""The JUnit report: a suite for each kernel, and a test case for each finding.

It holds a failure or an error exactly when the exit status is not 0.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from numdiff.diagnosis.groups import diagnose
from numdiff.diagnosis.patterns import Inspection
from numdiff.judge.results import ChecklistItem, Comparison, Finding
from numdiff.judge.verdicts import BLOCKING_GAPS, VERDICTS
from numdiff.report import checklist, overview
from numdiff.report.details import context_of, details, multiple_text
from numdiff.text import printable, shell_line, truncate

_MESSAGE_WIDTH = 400
_MAX_TEXT = 100_000  # libxml2, which many readers use, refuses a text of 10 MB.
_ITEM_TAGS = {"failed": "failure", "unproven": "error", "not required": "skipped", "ticked": "system-out"}
# A CI server knows a test's history by its name, so these never change, whatever the items' titles become.
_ITEM_TESTS = {
    "complete": "Both snapshots are complete",
    "intact": "Both snapshots are intact",
    "separate": "They are two separate captures",
    "inputs": "The inputs are the same",
    "coverage": "The required kernels, backends, dtypes and passes are covered",
    "device": "New ran on the required device",
    "missing": "Nothing is missing",
    "types": "No dtype or shape changed",
    "nonfinite": "No new NaN or infinity",
    "crashes": "No new crash",
    "mutation": "No new change to an input",
    "determinism": "No new nondeterminism",
    "tolerance": "All values are within tolerance",
    "waivers": "No waiver has expired or is exceeded",
    "upgrade": "The expected upgrade happened",
    "environment": "Nothing else in the environment changed",
}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(comparison: Comparison) -> str:
    """Return the report as XML."""
    kernels, looks = defaultdict(list), diagnose(comparison).looks
    for finding in comparison.findings:
        kernels[finding.kernel or "tensors"].append(_finding(comparison, finding, looks.get(finding.id)))
    return _document(comparison.command, [("numdiff", list(_overall(comparison))), *kernels.items()])


def render_error(command: str, message: str) -> str:
    """Return the report of a command that could not do its job."""
    return _document(
        command, [("numdiff", [_case("numdiff", "evidence", "error", "error", message, [message])])]
    )


def _document(command: str, suites: list[tuple[str, list[Element]]]) -> str:
    root = Element("testsuites", name=f"numdiff {command}")
    root.extend(_suite(name, cases) for name, cases in suites)
    for name in ("tests", "failures", "errors"):
        root.set(name, str(sum(int(suite.attrib[name]) for suite in root)))
    indent(root, " ")
    # ASCII, so that the declaration holds whatever standard output's encoding is.
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="us-ascii").decode()}\n'


def _legal(text: str) -> str:
    """XML has no way to write most control characters, a lone surrogate, or these two."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def _suite(name: str, cases: list[Element]) -> Element:
    counts = {key: str(sum(case.find(tag) is not None for case in cases)) for key, tag in _COUNTED.items()}
    suite = Element("testsuite", {"name": _legal(name), "tests": str(len(cases)), **counts, "time": "0"})
    suite.extend(cases)
    return suite


def _case(group: str, name: str, tag: str, kind: str, message: str, lines: Iterable[str]) -> Element:
    case = Element("testcase", classname=_legal(group), name=_legal(name), time="0")
    text = "\n".join(_legal(line) for said in lines for line in said.split("\n"))[:_MAX_TEXT]
    if tag != "system-out":
        typed = {} if tag == "skipped" else {"type": kind}
        SubElement(case, tag, typed, message=_legal(truncate(message, _MESSAGE_WIDTH))).text = text
    elif text:
        SubElement(case, tag).text = text
    return case


def _finding(comparison: Comparison, finding: Finding, look: Inspection | None) -> Element:
    blocks = finding.gap in BLOCKING_GAPS[comparison.strictness]
    tag = {True: "system-out", None: "skipped", False: "failure"}[finding.passed]
    tag = "error" if VERDICTS[finding.verdict].broken or blocks else tag
    if finding.passed is False:
        said = list(details(finding, look, context_of(comparison, finding)))
        said.append(("explain", shell_line(overview.explain_command(comparison, finding))))
    else:
        said = (
            list(details(finding)) if finding.passed is None or finding.problems or finding.warnings else []
        )
    lines = [f"{label}: {text}" for label, text in said]
    verdict = ", ".join(filter(None, [finding.verdict, multiple_text(finding)]))
    message = f"{verdict}: {finding.reason}" if finding.reason else verdict
    return _case(
        finding.kernel or "tensors",
        finding.id or "tensor",
        tag,
        finding.gap or finding.verdict,
        message,
        lines,
    )


def _overall(comparison: Comparison) -> Iterator[Element]:
    """Yield what no finding says: that too little was compared, and a release's checklist."""
    said = "  ".join(overview.verdict(comparison))
    lines = [
        *("  ".join(row) for row in overview.side_rows(comparison)),
        *overview.general_notes(comparison),
        *comparison.incomplete,
        *comparison.warnings,
        *(f"waiver: {checklist.waiver_text(use)}" for use in comparison.waivers),
        said,
    ]
    lacking = comparison.status == 2 or comparison.incomplete
    yield _case("numdiff", "evidence", "error" if lacking else "system-out", "no evidence", said, lines)
    if filled := comparison.checklist:
        for each in checklist.open_items(comparison, filled):
            item, first = each.item, each.brief[0]
            yield _item(item, f"{item.why} {first}", [*map(str, each.evidence), f"next: {item.advice}"])
        yield from (
            _item(item, "; ".join(item.evidence), item.evidence) for item in checklist.closed_items(filled)
        )


def _item(item: ChecklistItem, message: str, lines: Iterable[str]) -> Element:
    return _case(
        "numdiff.checklist", _ITEM_TESTS[item.key], _ITEM_TAGS[item.state], item.state, message, lines
    )
