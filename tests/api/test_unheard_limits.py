"""No limit that is given to ``assert_close`` is dropped without a word."""

import numpy as np
import pytest

import numdiff
from numdiff import Rule

X = np.linspace(1, 2, 64, dtype="float32")


def test_a_rule_that_matches_nothing_and_a_partial_reference_warn():
    with pytest.warns(UserWarning, match="matches nothing") as said:
        numdiff.assert_close(X, X, rule=Rule(match="output", exact=True))
    assert said[0].filename == __file__
    with pytest.warns(UserWarning, match="no reference of the right shape for 1 of 2"):
        numdiff.assert_close((X, X), (X, X), reference=(X.astype("float64"),))


@pytest.mark.parametrize(
    "options", [{"rtol": 0.1, "rule": Rule(min_sqnr=100)}, {"rule": Rule(command="verify", exact=True)}]
)
def test_a_rule_that_would_not_apply_is_refused(options):
    with pytest.raises(numdiff.NumdiffError, match="rule"):
        numdiff.assert_close(X, X, **options)
