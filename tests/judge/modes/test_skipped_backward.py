import pytest
from snapshots import case, normal, run, verdicts, write

import numdiff

X = normal(8, 16)
WHOLE = {"output": X, "grad.x": X, "grad_broadcast.x": X}
SKIPPED = run({"output": X}, notes=["the backward pass was skipped: it is too large"])


def snapshot(path, triton):
    reference = {name: values.astype("float64") for name, values in WHOLE.items()}
    return write(path, case({"eager": WHOLE, "triton": triton}, reference=reference))


def test_verify_leaves_it_uncovered(tmp_path):
    result = numdiff.verify(snapshot(tmp_path / "new", SKIPPED))
    assert result.passed
    assert [each.reason for each in result.findings if each.passed is None] == SKIPPED.fields["notes"]


@pytest.mark.parametrize(
    ("old", "new", "name", "verdict"),
    [
        (WHOLE, SKIPPED, "grad.x", "missing"),
        (SKIPPED, WHOLE, "grad.x", "added"),
        (SKIPPED, SKIPPED, "triton", "uncovered"),
    ],
)
def test_compare_misses_it_only_if_old_ran_it(tmp_path, old, new, name, verdict):
    result = numdiff.compare(snapshot(tmp_path / "old", old), snapshot(tmp_path / "new", new))
    assert verdicts(result)[name] == verdict
    assert result.passed == (verdict != "missing")
