"""The JUnit report: a suite for each kernel, and a test case for each finding.

It holds a failure or an error exactly when the exit status is not 0.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from numdiff.judge.results import ChecklistItem, Comparison, Finding
from numdiff.judge.verdicts import BLOCKING_GAPS, VERDICTS, Gap
from numdiff.report import overview
from numdiff.report.details import details
from numdiff.text import printable, truncate

_MESSAGE_WIDTH = 400
_MAX_TEXT = 100_000  # libxml2, which many readers use, refuses a text of 10 MB.
_ITEM_TAGS = {"failed": "failure", "unproven": "error", "not required": "skipped", "ticked": "system-out"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(comparison: Comparison) -> str:
    kernels = defaultdict(list)
    for finding in comparison.findings:
        kernels[finding.kernel or "tensors"].append(_finding(finding, BLOCKING_GAPS[comparison.strictness]))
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


def _finding(finding: Finding, blocking: tuple[Gap, ...]) -> Element:
    tag = {True: "system-out", None: "skipped", False: "failure"}[finding.passed]
    tag = "error" if VERDICTS[finding.verdict].broken or finding.gap in blocking else tag
    told = finding.passed is not True or finding.problems or finding.warnings
    lines = [f"{label}: {text}" for label, text in details(finding)] if told else []
    message = f"{finding.verdict}: {finding.reason}" if finding.reason else finding.verdict
    return _case(
        finding.kernel or "tensors",
        finding.id or "tensor",
        tag,
        finding.gap or finding.verdict,
        message,
        lines,
    )


def _overall(comparison: Comparison) -> Iterator[Element]:
    """What no finding says: that too little was compared, and a release's checklist."""
    said = "  ".join(overview.verdict(comparison))
    lines = [
        *("  ".join(row) for row in overview.side_rows(comparison)),
        *overview.general_notes(comparison),
        *comparison.incomplete,
        *comparison.warnings,
        said,
    ]
    lacking = comparison.status == 2 or comparison.incomplete
    yield _case("numdiff", "evidence", "error" if lacking else "system-out", "no evidence", said, lines)
    yield from map(_item, comparison.checklist.items if comparison.checklist else ())


def _item(item: ChecklistItem) -> Element:
    return _case(
        "numdiff.checklist",
        item.title,
        _ITEM_TAGS[item.state],
        item.state,
        "; ".join(item.evidence),
        item.evidence,
    )
