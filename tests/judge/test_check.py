"""One leaf: tensors, plain values, mutations, repeats and unwritten memory."""

import numpy as np
import pytest
from snapshots import bfloat16, changed, normal, nudged, pair, run, tensor, verdicts

import numdiff

X = normal(8, 16)
WRONG = changed(X, (3, 5), 40)
NAN = np.full_like(X, np.nan)


def judged(tmp_path, old, new, name="output", **options):
    result = numdiff.compare(*pair(tmp_path, {name: old}, {name: new}), **options)
    return result.findings[0], result.status


@pytest.mark.parametrize(
    ("old", "new", "problems"),
    [
        (X, WRONG, ("values",)),
        (X * 1e-20, X * 0, ("values",)),
        (X, X.reshape(16, 8), ("shape",)),
        (X, X[:4].astype("float64"), ("shape", "dtype")),
        (X, X.astype("float64"), ("dtype",)),
        (bfloat16(X), WRONG, ("dtype", "values")),
        (X[:0], X[:0].astype("float16"), ("dtype",)),
        (X, changed(X, (0, 0), np.nan), ("nonfinite",)),
        (np.array([2**62]), np.array([2**62 + 1]), ("values",)),
        (X, None, ("missing",)),
        (None, X * 0, ("shape",)),
        (X, 1.5, ("shape",)),
        (1.5, None, ("missing",)),
        (1.5, 1.6, ("values",)),
        (1.5, float("nan"), ("nonfinite",)),
        (0.1, 0.1 + 1e-9, ("values",)),
        (1j, 2j, ("values",)),
        (1, 2, ("values",)),
        (1, True, ("dtype",)),
        (1, 1.0, ("dtype",)),
        ("mean", "sum", ("values",)),
    ],
)
def test_what_fails(tmp_path, old, new, problems):
    finding, status = judged(tmp_path, old, new)
    assert (finding.problems, finding.verdict, status) == (problems, problems[0], 1)
    assert finding.reason


@pytest.mark.parametrize(
    ("old", "new", "verdict", "status"),
    [
        (X, X, "identical", 0),
        (X, nudged(X), "close", 0),
        (float(X[0, 0]), float(nudged(X)[0, 0]), "close", 0),
        (0.1, 0.1 + 2e-17, "close", 0),
        (NAN, NAN, "uncovered", 2),
        (None, None, "uncovered", 2),
        (X[:0], X[:0], "identical", 2),
        ("mean", "mean", "identical", 2),
    ],
)
def test_only_numbers_are_evidence(tmp_path, old, new, verdict, status):
    finding, found = judged(tmp_path, old, new)
    assert (finding.verdict, found) == (verdict, status)


def test_a_dtype_change_is_still_measured(tmp_path):
    finding, _ = judged(tmp_path, X.astype("float16"), X)
    assert finding.reason == "float16 -> float32; values within the tolerance"
    assert finding.assessment.max_abs_error == np.abs(X.astype("float16") - X).max()


def test_leaves_on_one_side(tmp_path):
    old = run({"output.0": X, "output.1": X, "output.3": X, "grad.w": None}, unread={"output.4": "an object"})
    new = run(
        {"output.0": X, "output.2": X, "grad.w": None}, unread={"output.3": "odd", "output.4": "an object"}
    )
    assert verdicts(numdiff.compare(*pair(tmp_path, old, new))) == {
        "output.0": "identical",
        "output.1": "missing",
        "output.2": "added",
        "output.3": "missing",
        "output.4": "uncovered",
        "grad.w": "uncovered",  # There is no gradient at all.
    }


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [(None, X, "mutation"), (X, None, "mutation"), (X, X, "identical"), (X, -X, "values")],
)
def test_changed_inputs_are_compared(tmp_path, old, new, verdict):
    sides = ({"output": X} | ({} if left is None else {"mutated.x": left}) for left in (old, new))
    assert verdicts(numdiff.compare(*pair(tmp_path, *sides))) == {"output": "identical", "mutated.x": verdict}


def test_new_noise_within_the_limit_is_a_note(tmp_path):
    finding, status = judged(tmp_path, X, tensor(X, repeats=[nudged(X)]))
    assert status == 0
    assert finding.notes == (f"new varies from run to run, by up to {np.abs(nudged(X) - X).max():.3g}",)


def test_the_worst_run_is_judged(tmp_path):
    finding, _ = judged(tmp_path, X, tensor(X, repeats=[nudged(X), WRONG]))
    assert (finding.problems, finding.assessment.worst.index) == (("nondeterministic",), (3, 5))


@pytest.mark.parametrize(
    ("repeat", "problems"), [(X, ("values", "nondeterministic")), (nudged(WRONG), ("values",))]
)
def test_a_wrong_first_run_is_nondeterministic_only_if_the_noise_matters(tmp_path, repeat, problems):
    assert judged(tmp_path, X, tensor(WRONG, repeats=[repeat]))[0].problems == problems


def test_olds_noise_is_harmless(tmp_path):
    first, second, third = (X + 1e-3 * normal(8, 16, seed=seed) for seed in (1, 2, 3))
    assert judged(tmp_path / "quiet", first, third)[1] == 1
    assert judged(tmp_path / "noisy", tensor(first, repeats=[second]), tensor(third, repeats=[first]))[1] == 0


def test_a_result_whose_shape_newly_varies_fails(tmp_path):
    steady, varying = {"output": X}, run({"output": X}, varying=["output"])
    assert verdicts(numdiff.compare(*pair(tmp_path / "a", steady, varying))) == {"output": "nondeterministic"}
    assert numdiff.compare(*pair(tmp_path / "b", varying, varying)).passed


def test_unwritten_memory_fails_when_new_and_is_named_when_shared(tmp_path):
    poisoned = tensor(np.arange(9), unwritten=3)
    finding, status = judged(tmp_path / "a", np.arange(9), poisoned)
    assert (status, finding.reason) == (1, "3 elements in new came from memory that was never written")
    shared = numdiff.compare(*pair(tmp_path / "b", {"output": poisoned}, {"output": poisoned}))
    assert shared.passed
    assert "WARNING   op/n=1/triton/output: 3 elements in old came from memory" in numdiff.render(shared)


def test_a_changed_stride_is_a_note_unless_the_axis_has_one_element(tmp_path):
    finding, status = judged(tmp_path / "a", tensor(X, stride=[16, 1]), tensor(X, stride=[1, 8]))
    assert (status, finding.notes) == (0, ("stride changed: [16, 1] -> [1, 8]",))
    assert not judged(tmp_path / "b", tensor(X[:1], stride=[16, 1]), tensor(X[:1], stride=[1, 1]))[0].notes


@pytest.mark.parametrize(
    ("values", "options", "note"),
    [
        (X * 0, {}, "it is all zero"),
        (X * 1e-6, {"atol": 1e-3}, "zeros would pass"),
        (X, {"atol": 1e-3}, None),
    ],
)
def test_a_tensor_that_proves_nothing_says_so(tmp_path, values, options, note):
    notes = judged(tmp_path, values, values, **options)[0].notes
    assert note in notes[0] if note else not notes
