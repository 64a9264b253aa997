"""The search, against faults whose smallest case is known."""

import pytest

from numdiff.shrinking.search import Search, size_axes


def search(start, fails, valid=lambda **_: True, width=16, steps=None, swept=()):
    def result(params):
        values = {axis: int(text) if text.isdigit() else text for axis, text in params.items()}
        return "other" if not valid(**values) else "fails" if fails(**values) else "passes"

    params = {axis: str(value) for axis, value in start.items()}
    found = Search(params, lambda cases: list(map(result, cases)), size_axes(params, ["seed"]), steps, width)
    return found.shrink(), found.neighbour([params, *swept]), len(found.results)


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda cols: cols > 512, 513),
        (lambda cols: cols >= 777, 777),
        (lambda cols: cols > 700 and cols % 2, 701),
        (lambda cols: cols > 128 and cols % 32, 129),
        (lambda cols: cols % 64 == 39 and cols > 100, 103),
    ],
)
def test_one_size_is_lowered_to_the_first_that_fails(fails, smallest, width):
    best, neighbour, tried = search({"cols": 100_007}, fails, width=width)
    assert (best, neighbour) == ({"cols": str(smallest)}, {"cols": str(smallest - 1)})
    assert tried < 150


def test_sizes_that_the_kernel_refuses_are_stepped_over():
    best, neighbour, _ = search({"k": 4096}, lambda k: k > 200, valid=lambda k: k % 8 == 0)
    assert (best, neighbour) == ({"k": "208"}, {"k": "200"})


def test_equal_sizes_are_lowered_together():
    best, _, _ = search({"m": 300, "n": 300}, lambda m, n: m > 40, valid=lambda m, n: m == n)
    assert best == {"m": "41", "n": "41"}


def test_each_size_of_a_shape_is_lowered_and_other_axes_stay():
    start = {"shape": "4x16384", "seed": 7, "dim": -1, "dtype": "float32"}
    best, neighbour, _ = search(start, lambda shape, **_: int(shape.split("x")[1]) > 1024)
    assert best == {"shape": "1x1025", "seed": "7", "dim": "-1", "dtype": "float32"}
    assert neighbour == best | {"shape": "1x1024"}


def test_a_fault_of_the_smallest_size_has_a_larger_neighbour_or_none():
    assert search({"rows": 1}, lambda rows: rows == 1)[:2] == ({"rows": "1"}, {"rows": "2"})
    assert search({"rows": 64}, lambda rows: True)[:2] == ({"rows": "1"}, None)


def test_a_distant_neighbour_is_found_among_powers_of_two_and_the_swept_sizes():
    assert search({"cols": 200}, lambda cols: cols % 128)[:2] == ({"cols": "1"}, {"cols": "128"})
    swept = [{"cols": "96"}, {"cols": "auto"}, {}]
    assert search({"cols": 200}, lambda cols: cols % 96, swept=swept)[1] == {"cols": "96"}


@pytest.mark.parametrize(
    ("fails", "kept"),
    [
        (lambda steps: {"b", "f"} <= set(steps), "bf"),
        (lambda steps: "g" in steps and bool({"a", "c"} & set(steps)), "ag"),
    ],
)
def test_steps_are_left_out_until_each_is_needed(fails, kept):
    best, neighbour, _ = search({"steps": "abcdefg"}, fails, steps="steps")
    assert best == {"steps": kept}
    assert neighbour["steps"] in kept and len(neighbour["steps"]) == 1
