import numpy as np
import pytest
from snapshots import normal

from numdiff.arrays import from_numpy
from numdiff.diagnosis.error_map import NONFINITE, error_map
from numdiff.judge.tolerance.assessment import ArrayPair


def profiled(old, new):
    return error_map(ArrayPair(from_numpy(old), from_numpy(new)), height=7, width=11)


@pytest.mark.parametrize("shape", [(), (5,), (300, 301), (2, 70_001), (4, 5, 6, 1)], ids=str)
def test_the_map_and_the_worst_elements_agree_with_brute_force(shape):
    old, new = normal(*shape), normal(*shape, seed=1)
    found = profiled(np.asarray(old), np.asarray(new))
    error = abs(np.float64(new) - np.float64(old))
    flat, (tall, wide) = error.reshape(found.matrix), found.cell
    for row, column in np.ndindex(found.cells.shape):
        assert found.cells[row, column] == flat[row * tall :][:tall, column * wide :][:, :wide].max()
    assert [error[each.index] for each in found.worst] == sorted(flat.reshape(-1))[::-1][:8]


def test_the_histogram_counts_representable_values():
    old = np.ones(100, np.float32)
    new = (old.view(np.int32) + np.repeat(np.int32([0, 1, -2, 4, 0]), [80, 10, 5, 4, 1])).view(np.float32)
    new[-1] = np.nan
    found = profiled(old, new)
    assert found.histogram == [("0", 80), ("1", 10), ("2", 5), ("3-4", 4), ("NaN/Inf", 1)]
    assert found.levels[0, -1] == NONFINITE and found.levels[0, 0] == 0


def test_large_integers_are_exact():
    old = np.full(3, 2**62)
    assert profiled(old, old + np.array([0, 1, 0])).histogram == [("0", 2), ("1", 1)]
