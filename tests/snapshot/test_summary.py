import statistics

import numpy as np
import pytest

from numdiff.arrays import from_numpy
from numdiff.snapshot.summary import summarise


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f2", 1), ("f4", 1e30), ("f4", 1e-40), ("f8", 1e300), ("f8", 1e-300)]
)
def test_statistics_of_the_finite_elements_at_any_magnitude(dtype, scale):
    values = (np.random.default_rng(0).normal(3, 1, 1000) * scale).astype(dtype)
    finite = values.tolist()
    summary = summarise(from_numpy(np.append(values, np.array([np.nan, np.inf, -np.inf], dtype))))
    assert (summary.min, summary.max, summary.nan, summary.inf) == (min(finite), max(finite), 1, 2)
    assert summary.mean == pytest.approx(statistics.mean(finite), rel=1e-12, abs=0)
    assert summary.std == pytest.approx(
        scale * statistics.stdev(each / scale for each in finite), rel=1e-12, abs=0
    )


def test_blocks_are_combined():
    values = np.arange(3_000_000, dtype=np.float32)
    summary = summarise(from_numpy(values))
    assert (summary.mean, summary.std) == pytest.approx(
        (1_499_999.5, values.astype(np.float64).std(ddof=1)), rel=1e-12
    )


def test_integers_stay_exact_and_nothing_has_no_statistics():
    assert summarise(from_numpy(np.array([2**64 - 1, 2**63 + 1], np.uint64))).min == 2**63 + 1
    assert summarise(from_numpy(np.zeros((0, 3)))).mean is None
