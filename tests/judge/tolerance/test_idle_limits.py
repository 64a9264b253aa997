"""A user's limits that nothing could fail."""

import numpy as np
import pytest
from snapshots import normal, pair

import numdiff
from numdiff import Rule

X = normal(8, 16)


@pytest.mark.parametrize(
    ("rule", "idle"),
    [
        (Rule(min_sqnr=0), True),
        (Rule(mean_rel_error=1), True),
        (Rule(outliers=128), True),
        (Rule(atol=np.float32(9)), True),
        (Rule(min_sqnr=1), False),
        (Rule(mean_rel_error=0.5, outliers=128), False),
        (Rule(atol=0, outliers=np.int64(127)), False),
        (Rule(exact=True), False),
    ],
)
def test_the_note_is_given_just_where_zeros_pass(tmp_path, rule, idle):
    result = numdiff.compare(*pair(tmp_path, {"output": X}, {"output": X * 0}), policy=[rule])
    assert result.passed is idle
    assert any(note.startswith("proves nothing") for note in result.findings[0].notes) is idle
