from datetime import timedelta

import numpy as np
import pytest
from gating import EARLIER, LATER, TRUE, X, policy, waiver
from snapshots import case, changed, crashed, pair, tensor, write

import numdiff
from numdiff.judge.policy.config import load_policy
from numdiff.judge.waivers import with_waivers

OFF = changed(X, (0, 0), X[0, 0] + 0.25)
NAN = changed(X, (0, 1), np.nan)
ZERO = changed(X, (0, 0), 0)


def judged(folder, new, rules, old=None, **options):
    old, new = pair(folder, old or {"output": X}, new if not isinstance(new, np.ndarray) else {"output": new})
    return numdiff.compare(old, new, policy=policy(folder, rules), **options)


@pytest.mark.parametrize(
    ("new", "terms"),
    [
        (OFF, "max_abs_error = 0.26"),
        (X * np.float32(1.01), "max_rel_error = 0.011"),
        (X * np.float32(1.01), "min_sqnr = 39\nmax_ulp_error = 2e5"),
        (NAN, 'problems = ["nonfinite"]\nmax_nonfinite = 1\nmax_abs_error = 0'),
        (OFF.astype(np.float64), 'problems = ["dtype", "values"]\nmax_abs_error = 1'),
        (crashed(), 'problems = "error"\nunmeasured = true'),
        ({"output": tensor(X, repeats=[OFF])}, 'problems = "nondeterministic"\nmax_abs_error = 0.26'),
    ],
)
def test_a_finding_within_its_waiver_passes_and_stays_in_the_report(tmp_path, new, terms):
    result = judged(tmp_path, new, waiver(terms))
    (finding,) = result.findings
    assert (finding.verdict, finding.passed, result.waivers[0].state) == ("waived", True, "used")
    assert finding.problems
    assert f"waived    {finding.id}" in numdiff.render(result)
    assert result.passed == (finding.assessment is not None)  # A waived crash alone is no evidence.


@pytest.mark.parametrize(
    ("new", "terms", "why"),
    [
        (OFF, "max_abs_error = 0.24", "max_abs_error is 0.24, and the finding has 0.25"),
        (OFF, "max_abs_error = 1\nmax_ulp_error = 10", "max_ulp_error is 10"),
        (X * np.float32(1.01), "min_sqnr = 41", "min_sqnr is 41"),
        (NAN, "max_abs_error = 1e9", "but not nonfinite"),
        (X * np.nan, 'problems = ["nonfinite"]\nmax_nonfinite = 3\nmax_abs_error = 1', "512 NaN"),
        (
            X * np.nan,
            'problems = ["nonfinite"]\nmax_nonfinite = 512\nmax_abs_error = 1',
            "could not be measured",
        ),
        (OFF.astype(np.float64), "max_abs_error = 1", "but not dtype"),
        (crashed(), "max_abs_error = 1", "but not error"),
        ({"output": X[:2]}, "unmeasured = true", "but not shape"),
        (OFF, "unmeasured = true", "no bound"),
        (
            {"output": tensor(OFF, repeats=[X + 9])},
            'problems = ["values", "nondeterministic"]\nmax_abs_error = 1',
            "the finding has 9",
        ),
        (
            {"output": tensor(X, repeats=[NAN])},
            'problems = ["nondeterministic"]\nmax_abs_error = 1',
            "1 NaN",
        ),
    ],
)
def test_a_finding_beyond_its_waiver_fails_and_says_why(tmp_path, new, terms, why):
    result = judged(tmp_path, new, waiver(terms))
    assert (result.status, result.waivers[0].state) == (1, "exceeded")
    assert why in result.failures[0].warnings[-1]


def test_a_relative_bound_is_not_met_by_a_change_to_a_zero(tmp_path):
    assert judged(tmp_path, X, waiver("max_rel_error = 0.5"), old={"output": ZERO}).status == 1


def test_a_changed_plain_value_has_no_error_to_bound(tmp_path):
    result = judged(tmp_path, {"output": "b"}, waiver(), old={"output": "a"})
    assert "could not be measured" in result.failures[0].warnings[0]


def test_a_waiver_holds_on_its_last_day_and_not_after(tmp_path):
    failing = judged(tmp_path, OFF, "")
    rules = load_policy(policy(tmp_path, waiver()))
    assert with_waivers(failing, rules, on=LATER).passed
    late = with_waivers(failing, rules, on=LATER + timedelta(1))
    assert (late.status, late.waivers[0].state) == (1, "expired")
    assert f"expired on {LATER}" in numdiff.render(late)


def test_a_renewal_takes_over_from_an_expired_waiver(tmp_path):
    result = judged(tmp_path, OFF, waiver() + waiver(expires=EARLIER))
    assert result.passed
    assert f"waiver 2 (match 'op/*') is unused, and expired on {EARLIER}" in numdiff.render(result)


def test_an_unused_waiver_is_pointed_out_unless_a_filter_hides_its_findings(tmp_path):
    old, new = pair(tmp_path, {"output": X, "grad.x": X}, {"output": X, "grad.x": X})
    rules = policy(tmp_path, waiver(match="*/grad.x"))
    assert "waiver 1 (match '*/grad.x') is unused" in numdiff.render(numdiff.compare(old, new, policy=rules))
    assert not numdiff.compare(old, new, policy=rules, only="*/output").warnings


def test_verify_takes_the_waivers_that_are_meant_for_it(tmp_path):
    snapshot = write(
        tmp_path / "s", case({"eager": {"output": X}, "triton": {"output": OFF}}, reference={"output": TRUE})
    )
    waived = numdiff.verify(snapshot, policy=policy(tmp_path, waiver()))
    assert waived.passed
    assert {each.outcome for each in waived.findings} == {"pass"}
    rules = policy(tmp_path, waiver('max_abs_error = 1\ncommand = "compare"'))
    assert numdiff.verify(snapshot, policy=rules).status == 1
