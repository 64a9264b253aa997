"""The promise itself, over random captures: a gross change to any stored number never gives exit status 0.

The captures have what could excuse a change: rounding, noise, masks, a poor reference and gaps of every kind.
"""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from snapshots import case, crashed, nudged, run, tensor, write

import numdiff

SHAPES = [(), (1,), (7,), (300,), (8, 33), (2, 3, 64)]
NAMES = ["output.0", "output.1", "grad.x", "mutated.x"]
# Each moves a value by at least the largest ordinary magnitude in its tensor.
CHANGES = [lambda x, size: x + 2 * size, lambda x, size: x - 2 * size, lambda x, size: x + 100 * size]
NONFINITE = [lambda x, size: np.nan, lambda x, size: np.inf]


@st.composite
def results(draw):
    """Return true values, their dtype, and where they are ordinary values and not a mask."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    dtype = np.dtype(draw(st.sampled_from(["float16", "float32", "float64", "int32"])))
    shape = draw(st.sampled_from(SHAPES))
    true = rng.uniform(0.5, 1, shape) * rng.choice([-1, 1], shape) * draw(st.sampled_from([0.01, 1, 50]))
    ordinary = np.ones(shape, bool)
    if dtype.kind == "i":
        true = np.ceil(np.abs(true) * 10)
    elif np.size(true) > 100 and (fill := draw(st.sampled_from([0, 0, -np.inf, -1e4, -1e9, 1e30]))):
        ordinary = rng.random(shape) < draw(st.sampled_from([0.1, 0.5, 0.99]))
        ordinary.flat[0] = True
        true = np.where(ordinary, true, fill if dtype.itemsize > 2 or abs(fill) < 1e5 else -np.inf)
    return np.asarray(true), dtype, ordinary


def rounded_again(values):
    if values.dtype.kind != "f":
        return values
    return np.where(np.isfinite(values), nudged(values), values)


def damaged(draw, values, ordinary):
    size, values = np.abs(values[ordinary]).max(), values.copy()
    change = draw(st.sampled_from(CHANGES + NONFINITE * (values.dtype.kind == "f")))
    places = np.flatnonzero(ordinary)
    start = draw(st.integers(0, len(places) - 1))
    places = places[start : start + draw(st.sampled_from([1, 1, 5, len(places)]))]
    values.reshape(-1)[places] = change(values.reshape(-1)[places], size)
    return values


def snapshots_of(draw, folder):
    """Write old, a harmless twin and a faulty one. Return whether the fault is in a result of a backend."""
    leaves = {name: draw(results()) for name in NAMES[: draw(st.integers(1, len(NAMES)))]}
    stored = {name: true.astype(dtype) for name, (true, dtype, _) in leaves.items()}
    reference = {
        name: true if dtype.kind == "f" else stored[name] for name, (true, dtype, _) in leaves.items()
    }
    reference = draw(st.sampled_from([reference, reference, None, crashed()]))
    old = {
        name: tensor(values, repeats=[rounded_again(values)] * draw(st.integers(0, 1)))
        for name, values in stored.items()
    }
    harmless = {
        name: rounded_again(values) if draw(st.booleans()) else values for name, values in stored.items()
    }
    faulty, inputs = dict(harmless), {"x": np.arange(1, 6, dtype=np.float32)}
    wrong_inputs = dict(inputs)
    for name in draw(st.lists(st.sampled_from([*leaves, "x"]), min_size=1, max_size=3, unique=True)):
        if name == "x":
            wrong_inputs["x"] = damaged(draw, inputs["x"], np.ones(5, bool))
            continue
        wrong = damaged(draw, harmless[name], leaves[name][2])
        faulty[name] = draw(st.sampled_from([wrong, wrong, tensor(harmless[name], repeats=[wrong])]))
    gap = draw(st.sampled_from([{"output": np.ones(3)}, crashed(), run(skipped="needs sm90")]))
    sides = {"old": (old, inputs), "harmless": (harmless, inputs), "faulty": (faulty, wrong_inputs)}
    for side, (made, given_) in sides.items():
        under_test = case({"eager": stored, "triton": made}, inputs=given_, reference=reference)
        write(folder / side, under_test, case({"eager": gap}, kernel="other"))
    return any(faulty[name] is not harmless[name] for name in leaves)


@settings(max_examples=80, phases=[Phase.generate])  # Shrinking whole snapshots takes minutes.
@given(st.data())
def test_a_gross_change_never_passes_and_rounding_alone_does(data):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_results = snapshots_of(data.draw, folder)
        assert numdiff.compare(folder / "old", folder / "harmless", policy=[]).status == 0
        assert numdiff.compare(folder / "old", folder / "faulty", policy=[]).status != 0
        if in_results:
            assert numdiff.verify(folder / "faulty", only="op", policy=[]).status != 0
