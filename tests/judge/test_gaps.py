"""Each uncovered finding has a gap, which decides the exit status, and the advice of an inconclusive one works."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from command import numdiff as command
from gating import TRUE, X, policy, twice
from snapshots import case, changed, crashed, run, tensor, write

import numdiff
from numdiff.report import json_report, junit, markdown, page
from numdiff.snapshot.manifest import NO_NUMBERS

GOOD = {"output": X}
NAN = {"output": X * np.nan}
SKIPPED = run(skipped="needs sm90")


def unread(digest=None):
    return run(unread={"output": "it is opaque"}, unread_digests={"output": digest} if digest else {})


SIDES = {
    "skipped on both sides": (SKIPPED, SKIPPED, "skipped"),
    "no results": ({}, {}, "skipped"),
    "only None": ({"output": None}, {"output": None}, "skipped"),
    "crashed on both sides": (crashed(), crashed(), "failed"),
    "all NaN": (NAN, NAN, "failed"),
    "unread and equal": (unread("a"), unread("a"), "unread"),
    "unread without numbers": (unread(NO_NUMBERS), unread(NO_NUMBERS), "unread"),
    "unread and changed": (unread("a"), unread("b"), "inconclusive"),
    "unread and unknown": (unread(), unread(), "inconclusive"),
    "a number became unread": ({"output": 1.5}, unread(NO_NUMBERS), "inconclusive"),
    "unread became a tensor": (unread("a"), GOOD, "inconclusive"),
    "only old crashed": (crashed(), GOOD, "inconclusive"),
}


def beside_a_pass(folder, old, new):
    sides = {"old": old, "new": new}
    return [
        write(folder / name, case({"triton": twice(GOOD)}, kernel="good"), case({"triton": results}))
        for name, results in sides.items()
    ]


@pytest.mark.parametrize("name", SIDES)
def test_the_gap_decides_the_status(tmp_path, name):
    *runs, gap = SIDES[name]
    sides = beside_a_pass(tmp_path, *runs)
    result = numdiff.compare(*sides)
    assert [(each.verdict, each.gap) for each in result.findings] == [("identical", None), ("uncovered", gap)]
    assert bool(result.findings[1].advice) == (gap == "inconclusive")
    assert result.status == (2 if gap == "inconclusive" else 0)
    assert numdiff.compare(*sides, strict=True).status == 2
    assert numdiff.compare(*sides, allow_inconclusive=True).status == 0
    ignored = numdiff.compare(*sides, strict=True, policy=[numdiff.Rule(match="op", ignore=True)])
    assert (ignored.status, ignored.findings[1].gap) == (0, "ignored")


def test_no_switch_passes_a_failure_or_a_comparison_without_numbers(tmp_path):
    sides = beside_a_pass(tmp_path / "a", unread("a"), unread("b"))
    assert numdiff.compare(*sides, only="op", allow_inconclusive=True).status == 2
    sides = beside_a_pass(tmp_path / "b", GOOD, {"output": -X})
    assert numdiff.compare(*sides, allow_inconclusive=True).status == 1


def test_every_report_says_inconclusive_and_what_would_settle_it(tmp_path):
    sides = beside_a_pass(tmp_path, unread("a"), unread("b"))
    for result in (numdiff.compare(*sides), numdiff.release(*sides)):
        advice = result.unsettled[0].advice
        assert numdiff.render(result).splitlines()[-1].startswith("INCONCLUSIVE")
        for text in (
            numdiff.render(result),
            markdown.render(result),
            page.render(result),
            junit.render(result),
        ):
            assert "INCONCLUSIVE" in text and advice in text
        report = json.loads(json_report.render(result))
        assert (report["status"], report["findings"][1]["gap"]) == (2, "inconclusive")
        errors = ElementTree.fromstring(junit.render(result)).iterfind("testsuite[@name='op']//error")
        assert [each.get("type") for each in errors] == ["inconclusive"]
    assert [item.key for item in result.checklist.open_items] == ["tolerance"]


def test_every_report_says_what_was_accepted(tmp_path):
    sides = beside_a_pass(tmp_path, unread("a"), unread("b"))
    for judge in (numdiff.compare, numdiff.release):
        result = judge(*sides, allow_inconclusive=True)
        assert result.passed
        for text in (
            numdiff.render(result),
            markdown.render(result),
            page.render(result),
            junit.render(result),
        ):
            assert "accepted by --allow-inconclusive" in text
        assert json.loads(json_report.render(result))["allow_inconclusive"] is True


def test_the_policy_file_has_both_switches_and_a_flag_overrides_it(tmp_path):
    sides = beside_a_pass(tmp_path, unread("a"), unread("b"))
    lenient = policy(tmp_path, 'Allow-Inconclusive = "yes"\n')
    assert numdiff.compare(*sides, policy=lenient).status == 0
    assert numdiff.compare(*sides, policy=lenient, strict=True).status == 2
    sides = beside_a_pass(tmp_path / "skipped", SKIPPED, SKIPPED)
    strict = policy(tmp_path, "strict = true\n")
    assert (
        command("compare", *sides, "--policy", strict, status=2).stdout.splitlines()[-1][:12]
        == "INCONCLUSIVE"
    )
    command("compare", *sides, "--policy", strict, "--allow-inconclusive", status=0)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("strict = true\nallow_inconclusive = true", "give only one of them"),
        ("strict = 2", "strict must be true or false"),
        ("[[rule]]\nrtol = 1\nstrict = true", "belongs at the top of the policy"),
    ],
)
def test_a_switch_that_is_misused_gets_a_message(tmp_path, text, said):
    with pytest.raises(numdiff.NumdiffError, match=said):
        numdiff.compare(*beside_a_pass(tmp_path, GOOD, GOOD), policy=policy(tmp_path, text))


def test_an_assertion_is_strict_unless_it_is_told_otherwise():
    value = [X, X * np.nan]
    with pytest.raises(AssertionError, match="all NaN"):
        numdiff.assert_close(value, value)
    numdiff.assert_close(value, value, strict=False)
    numdiff.assert_close(value, value, allow_inconclusive=True)


def verified(folder, eager, reference=None, **options):
    cases = [
        case({"eager": GOOD}, kernel="good", reference={"output": TRUE}),
        case({"eager": eager}, reference=reference or {"output": TRUE}),
    ]
    return numdiff.verify(write(folder, *cases), **options)


@pytest.mark.parametrize(
    ("eager", "settled"),
    [(changed(X, (1, 2), np.inf), 1), (changed(X, (1, 2), np.nan), 1), (X * 3.84, 1), (X * 1.001, 0)],
)
def test_an_anchor_that_its_own_reference_contradicts_is_inconclusive_until_a_limit_is_given(
    tmp_path, eager, settled
):
    result = verified(tmp_path / "a", {"output": eager})
    assert result.status == 2 and "--max-rel-error" in result.unsettled[0].advice
    assert verified(tmp_path / "b", {"output": eager}, max_rel_error=0.01).status == settled


def test_an_anchor_that_varies_is_inconclusive_until_a_rule_allows_for_it(tmp_path):
    eager = {"output": tensor(X, repeats=[X * np.float32(1.001)])}
    assert verified(tmp_path / "a", eager).status == 2
    assert verified(tmp_path / "b", eager, policy=[numdiff.Rule(match="op", rtol=0.01)]).status == 0


def test_a_reference_that_crashed_is_inconclusive_and_one_that_was_left_out_is_not(tmp_path):
    assert [each.gap for each in verified(tmp_path / "a", GOOD, crashed()).unsettled] == ["inconclusive"]
    assert verified(tmp_path / "b", GOOD, SKIPPED).status == 0
