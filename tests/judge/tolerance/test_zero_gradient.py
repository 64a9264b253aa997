"""Gradients that are only what a cancellation left."""

import pytest
from snapshots import bfloat16, case, normal, pair, verdicts, write

import numdiff

GRAD = normal(32, 32)
NOISE, OTHER_NOISE = normal(32, 32, seed=1), normal(32, 32, seed=2)
ZERO = 1e-17 * NOISE.astype("float64")


def verdict(tmp_path, name, old, new, true=None):
    reference = None if true is None else {"grad.x": GRAD.astype("float64"), name: true}
    sides = pair(tmp_path, {"grad.x": GRAD, name: old}, {"grad.x": GRAD, name: new}, reference=reference)
    return verdicts(numdiff.compare(*sides))[name]


@pytest.mark.parametrize(
    ("name", "true"), [("grad_broadcast.x", None), ("grad_broadcast.x", ZERO), ("grad.q", ZERO)]
)
@pytest.mark.parametrize("old", [0, 1e-8])
def test_noise_about_zero_passes_and_a_real_value_in_its_place_fails(tmp_path, name, true, old):
    assert verdict(tmp_path / "a", name, old * NOISE, 1e-7 * OTHER_NOISE, true) == "close"
    assert verdict(tmp_path / "b", name, old * NOISE, 1e-3 * OTHER_NOISE, true) == "values"


@pytest.mark.parametrize("name", ["grad_broadcast.x", "grad.q", "output"])
@pytest.mark.parametrize("size", [1e-3, 1e-9, 1e-15, 1e-25])
@pytest.mark.parametrize("cast", [bfloat16, lambda values: values])
def test_a_tiny_real_tensor_that_became_zero_fails(tmp_path, name, size, cast):
    tiny = size * NOISE
    assert verdict(tmp_path, name, cast(tiny), cast(0 * tiny), tiny.astype("float64")) == "values"


@pytest.mark.parametrize("name", ["grad_broadcast.x", "grad.q"])
def test_a_fill_in_one_gradient_sets_no_floor_for_another(tmp_path, name):
    filled = GRAD.copy()
    filled[3, 3] = 1e30
    reference = {"grad.x": filled.astype("float64"), name: NOISE.astype("float64")}
    old, new = ({"grad.x": filled, name: each} for each in (NOISE, NOISE + 0.05 * OTHER_NOISE))
    assert verdicts(numdiff.compare(*pair(tmp_path, old, new, reference=reference)))[name] == "values"


@pytest.mark.parametrize(("error", "expected"), [(0.15, "close"), (0.8, "uncovered")])
def test_one_element_of_a_zero_gradient_is_held_to_the_largest_real_term(tmp_path, error, expected):
    grad, residue = bfloat16(GRAD), 0 * NOISE
    residue[3, 3] = error
    leaves = {"grad.x": grad, "grad_broadcast.x": bfloat16(residue)}
    true = {"grad.x": GRAD.astype("float64"), "grad_broadcast.x": ZERO}
    write(tmp_path / "s", case({"eager": leaves}, reference=true))
    (found,) = (each for each in numdiff.verify(tmp_path / "s").findings if each.name == "grad_broadcast.x")
    assert found.verdict == expected


def test_a_small_gradient_without_a_reference_is_judged_at_its_own_scale(tmp_path):
    assert verdict(tmp_path, "grad.q", 1e-9 * NOISE, 0 * NOISE) == "values"
