"""Which cases a request stands for, and how typed values are read."""

import itertools

import pytest
import torch

from numdiff import Kernel, NumdiffError
from numdiff.capture.plan.axes import parse_values
from numdiff.capture.plan.cases import plan_tasks
from numdiff.capture.plan.sweep import reading_notes
from numdiff.capture_options import CaptureOptions

SWEEP = {"B": [4, 8], "sparsity": [0.1, 0.5], "dtype": [torch.float32]}


def kernel(name="k", **options):
    return Kernel(
        name, **{"inputs": dict, "backends": {"eager": abs, "compile": abs}, "sweep": SWEEP, **options}
    )


def keys(*kernels, **request):
    return [task.job.key for task in plan_tasks(list(kernels), CaptureOptions(**request), on_cpu=True)]


@pytest.mark.parametrize(
    ("text", "declared", "expected"),
    [
        ("bf16, BFloat16,torch.float16", [torch.float32], [torch.bfloat16, torch.bfloat16, torch.float16]),
        ("bf16", ["float32"], ["bfloat16"]),
        ("True,false", [False], [True, False]),
        ("1e-3", [0.5], [0.001]),
        ("1", [0.5], [1.0]),
        ("0.1,0.3", [0.5], [0.1, 0.3]),
        ("4_096,1e3,", [1], [4096, 1000]),
        ("[64, 128]", [1], [64, 128]),
        *(
            (text, [1], list(map(int, text.split(","))))
            for text in ("64,128", "128,256", "512,768", "16, 384")
        ),
        ("16,384", [16, 384], [16, 384]),
        ("none,3", [None, 1], [None, 3]),
        ("4x48,(2, 3)", [(1, 1)], [(4, 48), (2, 3)]),
        ("SUM", ["sum", "mean"], ["sum"]),
        ("a,b", ["a,b"], ["a,b"]),
        ("tanh", [torch.relu, torch.tanh], [torch.tanh]),
    ],
)
def test_values_are_read_as_people_type_them(text, declared, expected):
    parsed = parse_values("axis", text, declared)
    assert parsed == expected and list(map(type, parsed)) == list(map(type, expected))


@pytest.mark.parametrize(
    ("text", "declared", "words"),
    [
        ("0,3", [0.5], "write 0.3 for one value, or 0.0,3.0 for two"),
        ("4,096", [1], "ambiguous"),
        ("16,384", [1], "write axis=16384, or 'axis=16, 384' for 2 values"),
        *((text, [1], "ambiguous") for text in ("1,024", "65,535", "14,336", "1,048,576", "8,192,16,384")),
        ("50,257", [50257], "write axis=50257"),
        ("4x16,384", [(1, 1)], "4x16384"),
        ("1.000", [1], "write 1 or 1000"),
        ("4,48", [(1, 1)], "4x48"),
        ("1.5", [1], "whole number"),
        ("1e999", [1], "whole number"),
        ("many", [1], "is a number, not 'many'"),
        ("", [1], "lacks a value"),
        ("maybe", [True], "True or False"),
        ("bflaot16", [torch.float32], "did you mean 'bfloat16'"),
        ("tahn", [torch.relu, torch.tanh], "did you mean 'tanh'"),
    ],
)
def test_an_ambiguous_or_wrong_value_gets_a_message(text, declared, words):
    with pytest.raises(NumdiffError, match=words):
        parse_values("axis", text, declared)


def test_axes_left_alone_are_still_swept():
    assert keys(kernel(), axes={"B": ["1024"], "dtype": ["bf16", "half"]}) == [
        f"B=1024,sparsity={sparsity},dtype={dtype}"
        for sparsity in (0.1, 0.5)
        for dtype in ("bfloat16", "float16")
    ]


def test_size_exclusions_and_the_first_n():
    large = kernel(full={"B": range(10**12), "M": [1, 2]}, exclude=lambda B: B == 0)
    assert keys(large, size="full", num_inputs=3) == ["B=1,M=1", "B=1,M=2", "B=2,M=1"]
    with pytest.raises(NumdiffError, match="2,000,000,000,000 cases, past the limit of 100,000"):
        keys(large, size="full")


def test_a_list_of_cases_takes_a_fixed_axis_and_drops_the_duplicates():
    listed = kernel(sweep=[{"n": 1, "m": 1}, {"n": 1, "m": 2}, {"n": 2, "m": 2}])
    assert keys(listed, axes={"m": ["5"]}) == ["n=1,m=5", "n=2,m=5"]


def test_values_that_read_alike_stay_apart():
    assert keys(kernel(sweep={"f": [lambda: 1, lambda: 2]})) == ["f=<lambda>", "f=<lambda>#2"]


def test_inputs_do_not_depend_on_the_order_of_axes():
    sweeps = ({"a": [1], "b": [2]}, {"b": [2], "a": [1]})
    assert (
        len({plan_tasks([kernel(sweep=sweep)], CaptureOptions(), on_cpu=True)[0].seed for sweep in sweeps})
        == 1
    )


@pytest.mark.parametrize(
    ("request_", "on_cpu", "expected"),
    [
        ({}, True, ["eager"]),
        ({}, False, ["eager", "compile"]),
        ({"size": "full"}, True, ["eager", "compile"]),
        ({"backends": ["compile"]}, True, ["compile"]),
    ],
)
def test_a_slow_backend_stays_out_of_the_quick_size_on_a_cpu(request_, on_cpu, expected):
    assert (
        plan_tasks([kernel(slow_backends=["compile"])], CaptureOptions(**request_), on_cpu=on_cpu)[
            0
        ].job.backends
        == expected
    )


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"backends": ["eagre"]}, "backend 'eagre': did you mean 'eager'"),
        ({"axes": {"sparsty": ["1"]}}, "'sparsity'"),
    ],
)
def test_a_typo_gets_the_nearest_name(request_, words):
    with pytest.raises(NumdiffError, match=words):
        keys(kernel(), **request_)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "a/b"}, "without '/'"),
        ({"backends": {"Reference": abs}}, "no backend may be named"),
        ({"backends": {"eager": 3}}, "not callable"),
        ({"backends": [abs]}, "must be a dict"),
        ({"sweep": [1, 2]}, "a dict of axes or a list of dicts"),
        ({"sweep": {"rng": [1]}}, "cannot name an axis"),
        ({"tolerance": 1e-3}, "numdiff.Rule"),
    ],
)
def test_a_wrong_declaration_names_its_fault(options, words):
    with pytest.raises(NumdiffError, match=words):
        kernel(**options)


def test_no_list_of_usual_sizes_is_refused():
    sizes = [16, 32, 48, 64, 96, 100, 127, 128, 129, 192, 256, 384, 512, 768]
    refused = []
    for values in itertools.chain(itertools.combinations(sizes, 2), itertools.combinations(sizes, 3)):
        try:
            assert parse_values("n", ",".join(map(str, values)), [1]) == list(values)
        except NumdiffError:
            refused.append(values)
    assert refused == [(16, 384), (32, 768)]


def test_a_list_that_could_be_one_number_is_read_aloud():
    notes = reading_notes([kernel()], CaptureOptions(axes={"B": ["50,257", "4,8", "128,1024"]}))
    assert notes == ["B=50,257 is read as 2 values, 50 and 257; if you meant 50257, write that"]
