"""Which functions and operators a name picks, and which a replay may call."""

from types import ModuleType

import pytest

from numdiff.capture.calls.functions import functions_in
from numdiff.capture.calls.operators import kernel_name, operator_finder, why_not_replayed
from numdiff.capture.calls.targets import parse_target, picks_operator
from numdiff.errors import NumdiffError

LIBRARY = """
import os, torch
from shutil import rmtree

class Swish(torch.autograd.Function): ...
swish = Swish.apply
def launch(x): ...
def _helper(x): ...
def batches(x): yield x
"""


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("*", ["Swish", "swish", "launch"]),
        ("_*", ["_helper"]),
        ("swish", ["swish"]),
        ("Swish.apply", ["Swish.apply"]),
        ("absent", []),
    ],
)
def test_a_glob_picks_only_the_packages_own_public_functions(name, found):
    module = ModuleType("lib")
    exec(LIBRARY, vars(module))
    functions = functions_in(module, "lib", parse_target(f"lib:{name}"))
    assert list(functions) == [f"lib:{each}" for each in found]
    assert all(functions[each] is module.Swish for each in functions if "wish" in each)


@pytest.mark.parametrize(
    "text", ["lib:", ":f", "*:f", "my lib:f", "lib:f=plain", "lib:f=plain.*:g", "lib=plain:g"]
)
def test_a_malformed_name_is_refused(text):
    with pytest.raises(NumdiffError):
        parse_target(text)


@pytest.mark.parametrize(
    "glob", ["add", "aten.add", "aten::add", "add.Tensor", "torch.ops.aten.add.Tensor", "a*d"]
)
def test_an_operator_may_be_named_in_each_usual_way(glob):
    assert picks_operator(glob, "aten.add.Tensor") and not picks_operator(glob, "aten.addmm")


@pytest.mark.parametrize(
    ("name", "is_replayed"),
    [
        *((name, True) for name in ("aten::mm", "aten::add_.Tensor", "aten::index_copy", "aten::lstm.input")),
        *(
            (name, False)
            for name in ("aten::from_file", "aten::from_file.out", "aten::_print", "aten::clone")
        ),
        *((name, False) for name in ("aten::view", "aten::bernoulli", "c10d::allreduce_", "c10d::send")),
    ],
)
def test_only_operators_that_compute_are_replayed(name, is_replayed):
    operator = operator_finder(kernel_name(name))()
    assert (why_not_replayed(operator) is None) == is_replayed
