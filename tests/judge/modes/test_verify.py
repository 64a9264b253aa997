import numpy as np
import pytest
from snapshots import case, changed, crashed, normal, nudged, run, tensor, write, write_plain

import numdiff
from numdiff import NumdiffError, Rule

TRUE = normal(64, 64, dtype="float64")
GOOD = TRUE.astype("float32")
PASS, FAIL, CANNOT, NOISY = "pass", "fail", "cannot verify", "baseline nondeterministic"


def off_by(error, seed=1):
    return (TRUE + error * normal(64, 64, seed=seed)).astype("float32")


def verified(tmp_path, backends, *, reference=TRUE, source=None, **options):
    runs = {name: each if hasattr(each, "leaves") else {"output": each} for name, each in backends.items()}
    true = run(skipped="no float64 kernel") if reference is None else {"output": reference}
    return numdiff.verify(write(tmp_path / "one", case(runs, reference=true), source=source), **options)


def outcomes(result):
    return [finding.outcome for finding in result.findings]


@pytest.mark.parametrize(
    ("eager", "triton", "source", "expected", "status"),
    [
        (GOOD, nudged(GOOD), None, [PASS, PASS], 0),
        (GOOD, off_by(5e-4), None, [PASS, FAIL], 1),
        (GOOD, changed(GOOD, (3, 3), 9), None, [PASS, FAIL], 1),
        (GOOD, GOOD.astype("float64"), None, [PASS, FAIL], 1),
        (GOOD, None, None, [PASS, FAIL], 1),
        (GOOD, crashed(), None, [PASS, FAIL], 1),
        (GOOD, run(skipped="needs sm90"), None, [PASS, CANNOT], 0),
        (GOOD, tensor(GOOD, repeats=[off_by(0.1)]), None, [PASS, FAIL], 1),
        (tensor(GOOD, unwritten=1), tensor(GOOD, unwritten=1), None, [FAIL, FAIL], 1),
        # An anchor that is past its own limit.
        (off_by(1e-3), GOOD, None, [CANNOT, PASS], 2),
        (off_by(1e-3), off_by(1e-3, seed=2), None, [CANNOT, CANNOT], 2),
        (off_by(1e-3), off_by(1e-1, seed=2), None, [CANNOT, FAIL], 1),
        (changed(GOOD, (3, 3), np.nan), GOOD, None, [CANNOT, PASS], 2),
        (off_by(1e-4), off_by(1e-4), "reference", [CANNOT, CANNOT], 2),
        (off_by(0.1), off_by(0.1), "reference", [FAIL, FAIL], 1),
        # An anchor that is of no use.
        (crashed(), GOOD, "reference", [FAIL, PASS], 1),
        (run(skipped="no"), off_by(1e-3), "reference", [CANNOT, FAIL], 1),
        (tensor(GOOD, repeats=[off_by(0.1)]), off_by(0.1, seed=2), None, [NOISY, NOISY], 2),
        (tensor(GOOD, repeats=[off_by(0.1)]), GOOD, None, [NOISY, PASS], 2),
        (tensor(GOOD, repeats=[nudged(GOOD)]), GOOD, None, [PASS, PASS], 0),
    ],
)
def test_outcomes(tmp_path, eager, triton, source, expected, status):
    result = verified(tmp_path, {"eager": eager, "triton": triton}, source=source)
    assert (outcomes(result), result.status) == (expected, status)


def test_a_bad_anchor_gets_a_prominent_warning(tmp_path):
    report = numdiff.render(verified(tmp_path, {"eager": off_by(1e-3), "triton": GOOD}))
    assert "UNJUDGED  op/n=1/eager/output: eager is itself past the limit for its dtype" in report
    assert "1 of 2 tensors could not be judged" in report.splitlines()[-1]


def test_equal_bits_are_still_measured_against_the_reference(tmp_path):
    findings = verified(tmp_path, {"eager": GOOD, "triton": GOOD}).findings
    error = np.linalg.norm(GOOD - TRUE) / np.linalg.norm(TRUE)
    assert [each.assessment.new_accuracy.rel_rms_error for each in findings] == pytest.approx(
        [error] * 2, rel=1e-3
    )


@pytest.mark.parametrize("backends", [{"triton": GOOD}, {"eager": run({"output": GOOD}, triton=True)}])
def test_a_custom_kernel_cannot_vouch_for_itself(tmp_path, backends):
    result = verified(tmp_path, backends)
    assert (outcomes(result), result.status) == ([CANNOT], 2)
    assert "is its own reference" in result.findings[0].reason


@pytest.mark.parametrize(
    ("values", "outcome"),
    [(GOOD, PASS), (off_by(1e-4), FAIL), (changed(GOOD, (0, 0), GOOD[0, 0] + 1e-3), FAIL)],
)
def test_a_lone_kernel_is_held_to_the_stated_limit(tmp_path, values, outcome):
    assert outcomes(verified(tmp_path, {"triton": values}, source="reference")) == [outcome]


def test_a_kernel_that_spoils_the_reference_is_blamed_and_eager_is_not(tmp_path):
    wrong = 1.5 * TRUE
    result = verified(tmp_path, {"triton": wrong.astype("float32"), "eager": GOOD}, reference=wrong)
    assert outcomes(result) == [FAIL, CANNOT]


@pytest.mark.parametrize(
    ("eager", "expected"),
    [
        (GOOD, [CANNOT, PASS, FAIL]),
        (tensor(GOOD, repeats=[-GOOD]), [NOISY, NOISY, NOISY]),
        (tensor(GOOD, unwritten=2), [FAIL, PASS, FAIL]),
    ],
)
def test_without_a_reference_eager_itself_is_the_measure(tmp_path, eager, expected):
    result = verified(tmp_path, {"eager": eager, "a": nudged(GOOD), "b": off_by(0.01)}, reference=None)
    assert outcomes(result) == expected


def test_against_picks_the_anchor(tmp_path):
    backends = {"eager": GOOD, "loose": off_by(2e-5), "triton": off_by(2e-5, seed=2)}
    assert outcomes(verified(tmp_path / "a", backends)) == [PASS, FAIL, FAIL]
    assert outcomes(verified(tmp_path / "b", backends, against="loose")) == [PASS, PASS, PASS]
    with pytest.raises(NumdiffError, match="did you mean 'loose'"):
        verified(tmp_path / "c", backends, against="lose")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_rel_error": 2e-3}, [PASS, PASS]),
        ({"max_rel_error": 5e-4}, [PASS, FAIL]),
        ({"max_rel_error": 1e-12}, [FAIL, FAIL]),
        ({"max_rel_error": 2e-3, "reference": None}, [CANNOT, PASS]),
        ({"max_rel_error": 5e-4, "reference": None}, [CANNOT, FAIL]),
        ({"atol": 0.01}, [PASS, PASS]),
        ({"policy": [Rule(min_sqnr=70)]}, [PASS, FAIL]),
        ({"policy": [Rule(exact=True)]}, [PASS, FAIL]),
        ({"policy": [Rule(match="*/triton/*", ignore=True)]}, [PASS, CANNOT]),
        ({"only": "*/eager/*"}, [PASS]),
    ],
)
def test_a_users_limit_replaces_the_anchor(tmp_path, options, expected):
    assert outcomes(verified(tmp_path, {"eager": GOOD, "triton": off_by(1e-3)}, **options)) == expected


def test_lost_gradients_and_changed_inputs_fail(tmp_path):
    eager = {"output": GOOD, "grad.x": GOOD, "grad.w": GOOD}
    triton = {"output": GOOD, "grad.x": None, "mutated.x": GOOD}
    true = dict.fromkeys(eager, TRUE)
    result = numdiff.verify(write(tmp_path / "one", case({"eager": eager, "triton": triton}, reference=true)))
    failures = {finding.name: finding.verdict for finding in result.failures}
    assert failures == {"grad.x": "missing", "grad.w": "missing", "mutated.x": "mutation"}


def test_cancellation_and_underflow_are_within_the_stated_limit(tmp_path):
    true = {"output": 1e-7 * TRUE, "grad.x": TRUE, "grad_broadcast.x": 1e-17 * TRUE, "output.n": 0.1}
    own = {
        "output": (1e-7 * TRUE).astype("float16"),
        "grad.x": GOOD,
        "grad_broadcast.x": 1e-7 * normal(64, 64, seed=3),
    }
    own["output.n"] = float(np.float32(0.1))
    result = numdiff.verify(write(tmp_path / "one", case({"eager": own}, reference=true)))
    assert outcomes(result) == [PASS] * 4


def test_plain_files_cannot_be_verified(tmp_path):
    with pytest.raises(NumdiffError, match="is not a capture"):
        numdiff.verify(write_plain(tmp_path / "a.safetensors", y=GOOD))


@pytest.mark.parametrize(
    ("given", "made"), [("float64", "float64"), ("int64", "int64"), ("int64", "float32")]
)
def test_eager_against_the_very_same_computation_is_no_evidence(tmp_path, given, made):
    results = {"output": (TRUE * 9).astype(made)}
    options = {"inputs": {"x": TRUE.astype(given)}, "reference": results}
    assert numdiff.verify(write(tmp_path / "alone", case({"eager": results}, **options))).status == 2
    assert numdiff.verify(
        write(tmp_path / "two", case({"eager": results, "mine": results}, **options))
    ).passed


def test_a_reason_names_the_anchor(tmp_path):
    (finding,) = verified(tmp_path, {"eager": GOOD, "mine": off_by(0.1)}, reference=None).failures
    assert "against eager" in finding.reason


def test_no_reason_speaks_of_an_old_that_verify_does_not_have(tmp_path):
    (finding,) = verified(tmp_path, {"mine": GOOD * float("nan")}).findings
    assert "from the reference" in finding.reason and "old" not in finding.reason.split()


def test_another_anchor_than_the_one_asked_for_is_named(tmp_path):
    results, true = {"output": GOOD}, {"output": TRUE}
    both = case({"eager": results, "mine": results}, reference=true)
    root = write(tmp_path / "one", both, case({"eager": results}, kernel="other", reference=true))
    assert numdiff.verify(root, against="mine").notes == (
        "eager takes the place of mine in 1 case without it",
    )
    assert numdiff.verify(root, against="mine", only="op").notes == ()


@pytest.mark.parametrize("anchor", ["eager", "old style"])
def test_a_reason_calls_the_other_backend_by_its_name(tmp_path, anchor):
    root = write(
        tmp_path / "one", case({anchor: {"output": GOOD}, "mine": {"output": GOOD * np.float32(1.01)}})
    )
    (failure,) = numdiff.verify(root).failures
    assert f" against {anchor}, and the limit" in failure.reason and " old, " not in failure.reason
