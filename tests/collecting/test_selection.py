"""Sampling calls and fitting them into the budget, with a collector in this process."""

import itertools
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from numdiff.capture.tensors import to_array
from numdiff.capture_options import CaptureOptions
from numdiff.collecting.collector import Collector, SeenCall
from numdiff.collecting.sampling import Sampler
from numdiff.collecting.selection import select_calls
from numdiff.collecting.spool import CollectRequest
from numdiff.collecting.stored_calls import store_calls
from numdiff.errors import DamagedError
from numdiff.snapshot.integrity import digest


@pytest.fixture
def collect(tmp_path):
    """Collects calls, each given as a kernel and its arguments. The first argument stands for the result."""

    def collect(calls, *, max_bytes=10**7, max_cases=100, sample=True, elementwise=()):
        request = CollectRequest([], ["*"], max_bytes, max_cases, sample=sample)
        collector = Collector(tmp_path, request)
        for kernel in elementwise:
            collector.tally.add("elementwise", kernel)
        for kernel, *values in calls:
            arguments = {f"x{number}": value for number, value in enumerate(values)}
            if finish := collector.observe(SeenCall(kernel, arguments, len(values))):
                finish(values[0])
        found = select_calls(tmp_path, request, None)
        return SimpleNamespace(
            cases=found.snapshot.manifest.cases,
            snapshot=found.snapshot,
            kernels=found.snapshot.manifest.kernels,
            left_out="\n".join(found.left_out),
        )

    return collect


def test_shapes_strides_dtypes_and_plain_arguments_make_calls_distinct_and_values_do_not(collect):
    x = torch.ones(2, 2)
    same = [(x, 1), (x * 2, 1), (x * 3, 1)]
    others = [(x.t(), 1), (x.double(), 1), (torch.ones(3, 2), 1), (x, 2), (x, True), (x, 1.0)]
    cases = collect([("aten.op", *each) for each in same + others]).cases
    assert [case.call.count for case in cases] == [3, 1, 1, 1, 1, 1, 1]
    assert len({case.key for case in cases}) == 7


def test_two_series_that_take_turns_are_each_sampled():
    sampler = Sampler()
    shapes = [(width, length) for length in range(10, 110) for width in (64, 1000)]
    kept = [shape for shape in shapes if sampler.keeps("family", shape)]
    for width in (64, 1000):
        assert [length - 9 for each, length in kept if each == width] == [1, 2, 3, 4, 8, 16, 32, 64]


def test_sampling_can_be_switched_off(collect):
    assert len(collect([("aten.op", torch.ones(n)) for n in range(1, 11)], sample=False).cases) == 10


def test_a_late_kernel_gets_a_case_however_many_came_before(collect):
    early = [("aten.early", torch.ones(n)) for n in range(1, 20)]
    found = collect([*early, ("aten.late", torch.ones(1))], max_cases=2, sample=False)
    assert [case.kernel for case in found.cases] == ["aten.early", "aten.late"]
    assert "calls beyond --max-size or --max-cases: 18 calls of aten.early" in found.left_out


def test_the_budget_goes_to_the_most_frequent_calls(collect):
    calls = [("aten.op", torch.full((1000 + n,), 1.0)) for n in range(10) for _ in range(n + 1)]
    found = collect([*calls, ("aten.huge", torch.ones(10**5))], max_bytes=100_000, sample=False)
    assert [case.call.count for case in found.cases] == [7, 8, 9, 10]  # Each is 4 kB in and 16 kB of results.
    assert "too large for --max-size: 1 call of aten.huge" in found.left_out


def test_further_cases_of_an_elementwise_operator_come_last(collect):
    adds = [("aten.add", torch.ones(n)) for n in (1, 2, 3) for _ in range(9)]
    found = collect(
        [*adds, *(("aten.mm", torch.ones(n)) for n in (5, 6))], max_cases=3, elementwise=["aten.add"]
    )
    assert [case.kernel for case in found.cases] == ["aten.add", "aten.mm", "aten.mm"]


def test_a_small_view_does_not_bring_its_whole_buffer(collect):
    (case,) = collect([("aten.op", torch.zeros(10**6)[500_001:500_009])]).cases
    entry = case.inputs.tensors["x0"]
    assert entry.storage_bytes <= 256 + 32 and entry.offset * 4 % 256 == 500_001 * 4 % 256


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_every_order_of_a_weights_axes_is_one_stored_tensor_and_reads_back_as_it_was(collect, dtype):
    weight = torch.arange(24).reshape(2, 3, 4).to(dtype)
    views = [weight.permute(axes) for axes in itertools.permutations(range(3))]
    found = collect([("aten.op", each) for each in views], sample=False)
    entries = [case.inputs.tensors["x0"] for case in found.cases]
    assert len({entry.file for entry in entries}) == 1
    for entry, view in zip(entries, views, strict=True):
        assert digest(found.snapshot.store.array(entry)) == digest(to_array(view))
        assert torch.equal(view.permute(entry.stored_axes or (0, 1, 2)), weight)
        assert (entry.shape, entry.stride) == (list(view.shape), list(view.stride()))
    with pytest.raises(DamagedError, match="does not have the axes"):
        found.snapshot.store.array(replace(entries[0], stored_axes=[0, 0, 7]))


def test_calls_that_cannot_be_kept_beside_the_output_go_to_the_temporary_folder(
    collect, tmp_path, monkeypatch
):
    spooled = collect([("aten.op", torch.ones(2, 3).t())]).snapshot
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    calls = store_calls(spooled, CaptureOptions(), tmp_path / "file" / "old")
    assert calls.location.startswith(str(tmp_path / "numdiff-calls-"))
    assert calls.store.array(calls.manifest.cases[0].inputs.tensors["x0"]).shape == (3, 2)


def test_a_call_that_cannot_be_stored_is_counted(collect):
    found = collect(
        [("aten.a", torch.eye(2).to_sparse()), ("lib:f", torch.ones(1), print), ("lib:g", 3, print)]
    )
    assert not found.cases
    assert found.left_out.splitlines() == [
        "calls on sparse, nested, quantized or meta tensors: 1 call of aten.a",
        "calls with an argument of type builtin_function_or_method: 1 call of lib:f",
        "calls without a tensor to compute from: 1 call of lib:g",
    ]
