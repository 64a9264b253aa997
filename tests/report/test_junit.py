import pytest
from command import numdiff as command
from gating import X, every_verdict, nasty, policy
from junitparser import Error, Failure, JUnitXml, Skipped
from snapshots import case, crashed, write

import numdiff
from numdiff.report import junit


def read(text):
    report = JUnitXml.fromstring(text.encode())
    stated = [(suite.tests, suite.failures, suite.errors, suite.skipped) for suite in report], report.tests
    report.update_statistics()
    assert stated == (
        [(suite.tests, suite.failures, suite.errors, suite.skipped) for suite in report],
        report.tests,
    )
    return report, {each.name: each for suite in report for each in suite}


def test_each_finding_is_a_test_with_its_outcome(tmp_path):
    old, new, rules = every_verdict(tmp_path)
    _, tests = read(command("compare", old, new, "--policy", rules, "--junit", "-", status=1).stdout)
    findings = numdiff.compare(old, new, policy=rules).findings
    assert len(tests) == len(findings) + 1
    for finding in findings:
        failed = Error if finding.verdict in ("error", "corrupt") else Failure
        wanted = {True: [], False: [failed], None: [Skipped]}[finding.passed]
        assert list(map(type, tests[finding.id].result)) == wanted
    assert "max error" in tests["values/n=1/triton/output"].result[0].text
    assert "waived by" in tests["waived/n=1/triton/output"].system_out


@pytest.mark.parametrize("judge", [numdiff.compare, numdiff.release])
def test_text_from_a_snapshot_stays_text(tmp_path, judge):
    old, new, rules = nasty(tmp_path)
    text = junit.render(judge(old, new, policy=rules))
    _, tests = read(text)
    (crash,) = (each.result[0] for name, each in tests.items() if name.endswith("/crash"))
    assert text.isascii()
    assert "<img src=x onerror=alert(1)> [e](f) @g **h** &amp; ]]>" in crash.message
    assert r"\x1b[2J\x00\u202e\ufffe\ud800" in crash.text


@pytest.mark.parametrize(
    ("results", "fields", "judge", "status"),
    [
        ({"output": X}, {}, numdiff.compare, 0),
        (crashed(), {}, numdiff.compare, 2),
        ({"output": X}, {"complete": False}, numdiff.compare, 2),
        ({"output": X}, {"environment": {"torch": {"version": "9"}}}, numdiff.release, 1),
    ],
)
def test_it_is_green_only_when_the_command_passes(tmp_path, results, fields, judge, status):
    old = write(tmp_path / "old", case({"triton": results}))
    result = judge(
        old, write(tmp_path / "new", case({"triton": results}), **fields), policy=policy(tmp_path, "")
    )
    report, _ = read(junit.render(result))
    assert (result.status, bool(report.failures + report.errors)) == (status, bool(status))
