"""An upstream fix is an improvement, and what only looks like one is not."""

import numpy as np
import pytest
from gating import TRUE, X
from snapshots import case, crashed, pair, verdicts, write

import numdiff

PURE, IN_PLACE = {"output": X}, {"output": X, "mutated.x": X}
TRUE_PURE, TRUE_IN_PLACE = {"output": TRUE}, {"output": TRUE, "mutated.x": TRUE}


@pytest.mark.parametrize(
    ("old", "new", "reference", "expected"),
    [
        (PURE, IN_PLACE, TRUE_IN_PLACE, {"output": "identical", "mutated.x": "improved"}),
        (PURE, IN_PLACE | {"mutated.x": -X}, TRUE_IN_PLACE, {"output": "identical", "mutated.x": "mutation"}),
        (PURE, IN_PLACE, TRUE_PURE, {"output": "identical", "mutated.x": "mutation"}),
        (IN_PLACE, PURE, TRUE_IN_PLACE, {"output": "identical", "mutated.x": "mutation"}),
        (IN_PLACE, PURE, TRUE_PURE, {"output": "identical", "mutated.x": "mutation"}),
        ({"output": X[:3]}, PURE, TRUE_PURE, {"output": "improved"}),
        ({"output": X[:3]}, {"output": -X}, TRUE_PURE, {"output": "shape"}),
        (crashed(), PURE, TRUE_PURE, {"triton": "improved"}),
        (crashed(), {"output": X * np.float32(1.01)}, TRUE_PURE, {"triton": "uncovered"}),
        (crashed(), PURE, TRUE_IN_PLACE, {"triton": "uncovered"}),
        (crashed(), PURE, crashed(), {"triton": "uncovered"}),
    ],
)
def test_new_is_improved_only_where_it_agrees_with_the_reference(tmp_path, old, new, reference, expected):
    assert verdicts(numdiff.compare(*pair(tmp_path, old, new, reference=reference))) == expected


@pytest.mark.parametrize(("source", "verdict"), [("eager", "improved"), ("reference", "mutation")])
def test_a_backend_may_stop_changing_an_input_that_the_plain_one_leaves_alone(tmp_path, source, verdict):
    sides = [
        write(tmp_path / name, case({"eager": PURE, "triton": results}, reference=TRUE_PURE), source=source)
        for name, results in (("old", IN_PLACE), ("new", PURE))
    ]
    assert verdicts(numdiff.compare(*sides))["mutated.x"] == verdict
