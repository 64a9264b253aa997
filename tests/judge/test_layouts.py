import numpy as np
import pytest
from snapshots import changed, jagged, normal, nudged, pair, sparse

import numdiff

ROWS = normal(9, 4)


def judged(tmp_path, old, new, **options):
    return numdiff.compare(*pair(tmp_path, {"grad.w": old}, {"grad.w": new}, **options)).findings[0]


def dense(rows, values):
    result = np.zeros((50, 4), values.dtype)
    result[rows] = values
    return result


def test_sparse_tensors_meet_on_the_union_of_their_indices(tmp_path):
    old, new = sparse([[3, 7, 40]], ROWS[:3], (50, 4)), sparse([[3, 9, 40]], ROWS[:3], (50, 4))
    assessment = judged(tmp_path, old, new).assessment
    assert (assessment.verdict, assessment.region) == ("values", ((7, 10), (0, 4)))
    assert assessment.max_abs.index == (7, np.abs(ROWS[1]).argmax())


@pytest.mark.parametrize(
    "new",
    [
        sparse([[3, 5, 7]], changed(ROWS[[0, 0, 1]], 1, 0), (50, 4)),
        sparse([np.repeat([3, 7], 4), np.tile(range(4), 2)], ROWS[:2].reshape(-1), (50, 4)),
        dense([3, 7], ROWS[:2]),
    ],
)
def test_the_same_values_in_another_layout_are_identical(tmp_path, new):
    assert judged(tmp_path, sparse([[3, 7]], ROWS[:2], (50, 4)), new).verdict == "identical"


def test_a_dense_reference_serves_sparse_results(tmp_path):
    old, new = (sparse([[3, 7]], values, (50, 4)) for values in (ROWS[:2], nudged(ROWS[:2])))
    finding = judged(tmp_path, old, new, reference={"grad.w": dense([3, 7], ROWS[:2].astype("float64"))})
    assert finding.passed and finding.assessment.reference_used


def test_a_sparse_tensor_that_lost_all_its_values_fails(tmp_path):
    none, some = sparse([[]], ROWS[:0], (50, 4)), sparse([[3]], ROWS[:1], (50, 4))
    assert (
        judged(tmp_path / "a", some, none).verdict == judged(tmp_path / "b", none, some).verdict == "values"
    )
    assert judged(tmp_path / "c", none, none).verdict == "identical"


@pytest.mark.parametrize("indices", [[[3, 50]], [[-1, 3]], [[3]], [[4, 4]]])
def test_indices_that_do_not_fit_are_damage(tmp_path, indices):
    old, new = sparse([[3, 7]], ROWS[:2], (50, 4)), sparse(indices, ROWS[:2], (50, 4))
    assert judged(tmp_path, old, new).verdict == "corrupt"


def test_the_worst_jagged_element_is_given_by_row_and_position(tmp_path):
    old, new = (jagged(values, [0, 2, 2, 9]) for values in (ROWS, changed(ROWS, (5, 1), 30)))
    result = numdiff.compare(*pair(tmp_path, {"output": old}, {"output": new}))
    assert result.findings[0].assessment.region == ((2, 3), (3, 4), (1, 2))
    assert "at [2, 3, 1] (batch row 2, position 3)" in numdiff.render(result)


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        (jagged(ROWS, [0, 3, 3, 9]), "shape"),
        (jagged(ROWS, [0, 2, 2, 9], [2, 0, 6]), "shape"),
        (jagged(ROWS, [0, 2, 9]), "shape"),
        (ROWS, "shape"),
        (jagged(ROWS, np.array([0, 2, 2, 9], np.int32), [2, 0, 7]), "identical"),
    ],
)
def test_differing_offsets_are_a_shape_mismatch(tmp_path, new, verdict):
    assert judged(tmp_path, jagged(ROWS, [0, 2, 2, 9]), new).verdict == verdict
