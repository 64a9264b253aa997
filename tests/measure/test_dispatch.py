"""Which engine is started when, and what happens where one cannot be."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_cases import defined, make_job, moved, on_device, tensors

from numdiff.arrays import Array, from_numpy
from numdiff.measure import bitwise, dispatch
from numdiff.measure.bitwise import same_bytes


def pretending(job, **device):
    """The job with its bytes on the host, but marked as being on a device."""
    tensor = SimpleNamespace(data_ptr=lambda: 0, **device)
    return moved(job, lambda a: Array(a.dtype, a.shape, SimpleNamespace(tensor=tensor, read=a.source.read)))


@pytest.mark.parametrize(
    ("interpret", "is_cuda", "asked"), [("0", True, True), ("1", True, False), ("0", False, False)]
)
def test_triton_is_asked_only_for_a_real_gpu(monkeypatch, interpret, is_cuda, asked):
    job, calls = make_job(*tensors("float32", (8, 40), "plain")), []
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    monkeypatch.setattr(dispatch, "SMALLEST_ON_GPU", 0)
    monkeypatch.setattr(dispatch, "REPAYS_TRITON", 0)
    monkeypatch.setattr(dispatch, "_by_triton", calls.append)
    assert dispatch.measure([pretending(job, is_cuda=is_cuda, device="somewhere")]) == [defined(job)]
    assert bool(calls) == asked


def test_each_variant_of_the_gpu_kernel_waits_until_it_repays_compiling(monkeypatch):
    shapes = (16, 256), (32, 256), (64, 64)
    tall, taller, narrow = (make_job(*tensors("float32", shape, "plain")[:2]) for shape in shapes)
    calls = []
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(dispatch, "SMALLEST_ON_GPU", 0)
    monkeypatch.setattr(dispatch, "REPAYS_TRITON", 48 * 256)
    monkeypatch.setattr(dispatch, "_asked_on_gpu", Counter())
    monkeypatch.setattr(dispatch, "_by_triton", lambda job: calls.append(job.old.shape[0]))
    for job in (tall, narrow, taller, narrow, tall):
        dispatch.measure([pretending(job, is_cuda=True, device="cuda:0")])
    assert calls == [32, 16]


def test_a_gpu_kernel_that_fails_is_mentioned_once_and_the_cpu_takes_over(monkeypatch):
    job = make_job(*tensors("float32", (8, 40), "plain"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(dispatch, "SMALLEST_ON_GPU", 0)
    monkeypatch.setattr(dispatch, "REPAYS_TRITON", 0)
    monkeypatch.setattr(dispatch, "_gpu_failures", [])
    broken = SimpleNamespace(measure=lambda job, with_trial: 1 / 0)
    monkeypatch.setattr("numdiff.measure.gpu.engine", broken, raising=False)
    with pytest.warns(UserWarning, match="measures on the CPU.*ZeroDivisionError") as heard:
        assert dispatch.measure([pretending(job, is_cuda=True, device="cuda:0")] * 2) == [defined(job)] * 2
    assert len(heard) == 1


@pytest.mark.parametrize("skew", [None, 0, 1])
def test_one_changed_byte_is_found_in_any_block(monkeypatch, skew):
    monkeypatch.setattr(bitwise, "BLOCK_BYTES", 70_001)
    monkeypatch.setattr(bitwise, "_DEVICE_BLOCK", 1 << 16)
    old = torch.arange(300_003).to(torch.uint8)
    for at in (None, 0, 65_535, 65_536, 135_536, 200_000, 300_002):
        new, heard = old.clone(), []
        new[at or 0] += at is not None
        job = make_job(old, new)
        job = job if skew is None else on_device(job, "cpu", skew=skew)
        assert same_bytes(job.old, job.new, advance=heard.append) == (at is None)
        assert sum(heard) == len(old) if at is None else sum(heard) <= at


def test_signed_zeros_are_not_the_same_bytes():
    assert not same_bytes(from_numpy(np.zeros(3)), from_numpy(-np.zeros(3)))
