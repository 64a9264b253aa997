"""Numbers inside tensor subclasses and other objects are compared, or leave the result inconclusive."""

import array
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import numdiff
from numdiff.api.tensors import in_memory
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy

X = torch.linspace(1, 2, 8)


class Wrapper(torch.Tensor):
    def __new__(cls, **members):
        made = torch.Tensor._make_wrapper_subclass(cls, X.shape)
        vars(made).update(members)
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.detach.default
        return cls(**vars(args[0]))


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def with_scale(scale):
    tensor = X.clone()
    tensor.scale = torch.tensor(scale)
    return tensor


def cyclic(tensor):
    made = SimpleNamespace(inner=tensor, lock=threading.Lock(), name="cache", dtype=torch.float32)
    made.itself = made
    return made


def layer(factor):
    made = nn.Linear(8, 1, bias=False)
    made.weight.data = X[None] * factor
    return made


def judged(old, new):
    return compare_snapshots(in_memory((X, old), "old"), in_memory((X, new), "new"), Policy())


READ = {
    "a wrapped tensor": lambda factor: Wrapper(inner=X * factor),
    "a wrapper's scale": lambda factor: Wrapper(inner=X, scale=torch.tensor(factor)),
    "a wrapper in a wrapper": lambda factor: Wrapper(parts=[Wrapper(inner=X * factor)]),
    "a subclass with memory": lambda factor: torch.Tensor._make_subclass(Dispatching, X * factor),
    "a tensor's attribute": with_scale,
    "an object that holds itself": lambda factor: cyclic(X * factor),
    "an array in a deque": lambda factor: deque([X.numpy() * factor]),
    "a partial": lambda factor: partial(torch.mul, X * factor),
    "a module": layer,
}


@pytest.mark.parametrize("kind", READ)
def test_what_an_object_holds_is_judged_like_any_result(kind):
    make = READ[kind]
    assert [judged(make(1.0), make(factor)).status for factor in (1.0, 1 + 2e-7, 0.5)] == [0, 0, 1]


def test_a_plain_number_in_a_wrapper_is_compared():
    assert [each.id for each in judged(Wrapper(inner=X, zero=0), Wrapper(inner=X, zero=8)).failures] == [
        "value.1.zero"
    ]


def test_the_mask_of_a_masked_array_is_compared():
    old, new = (np.ma.array(X.numpy(), mask=X.numpy() > edge) for edge in (1.2, 1.8))
    assert [each.id for each in judged(old, new).failures] == ["value.1.mask"]


def test_an_object_that_is_held_twice_is_compared_in_both_places():
    old = SimpleNamespace(keys=(shared := [X]), values=shared)
    new = SimpleNamespace(keys=[X], values=[X * 2])
    assert [each.id for each in judged(old, new).failures] == ["value.1.values.0"]


@pytest.mark.parametrize("make", [lambda value: array.array("d", [value]), lambda value: {value}])
def test_an_object_that_cannot_be_opened_passes_only_if_it_is_equal(make):
    assert [judged(make(1.0), make(value)).status for value in (1.0, 0.5)] == [0, 2]


@pytest.mark.parametrize("make", [lambda: Wrapper(get=lambda: X), lambda: (each for each in X)])
def test_an_object_that_hides_its_numbers_is_inconclusive(make):
    assert [each.id for each in judged(make(), make()).unsettled] == ["value.1"]


@pytest.mark.parametrize("value", [object(), len, lambda: 0, torch.strided, torch.empty(2, device="meta")])
def test_an_object_without_numbers_passes(value):
    result = judged(value, value)
    assert result.passed and [each.gap for each in result.findings] == [None, "unread"]


@pytest.mark.parametrize("replay", [False, True])
def test_a_wrapper_is_read_in_a_recording(tmp_path, replay):
    def record(name, factor, **options):
        model = nn.Identity()
        model.forward = lambda x: Wrapper(inner=x * factor)
        with numdiff.record(model, tmp_path / name, **options):
            model(X)
        return tmp_path / name

    old = record("old", 1)
    new = record("new", 0.5, inputs_from=old if replay else None)
    assert numdiff.compare(old, new).first_divergence == "(model)/call=1/output.inner"
