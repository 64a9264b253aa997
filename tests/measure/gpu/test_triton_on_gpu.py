"""The GPU engine on a GPU. Each variant of the kernel takes seconds to compile, so each test keeps to a few."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from itertools import product

import pytest
import torch
from engine_cases import (
    FLOATS,
    KINDS,
    LIMITS,
    SHAPES,
    defined,
    differences,
    job_at_the_limit,
    make_job,
    on_device,
    seeded_job,
    tensors,
    with_noise,
)
from tied_cases import TIED, tied_job

import numdiff
from numdiff.capture.tensors import to_array
from numdiff.measure import dispatch
from numdiff.measure.bitwise import same_bytes

pytestmark = pytest.mark.gpu

BASES = ["old", "reference", "noise"]
VARIANTS = [
    *((dtype, (48, 512), {}, BASES[number % 3], 0) for number, dtype in enumerate(FLOATS)),
    *(("float32", shape, {}, BASES[number % 3], number % 2) for number, shape in enumerate(SHAPES[1:])),
    *(("bfloat16", (35, 600), limits, "old", 0) for limits in LIMITS),
    *((dtype, (35, 600), {}, "noise", 0) for dtype in ("float32", "bfloat16", "float64")),
]


@pytest.fixture(autouse=True)
def _compile_at_once(monkeypatch):
    monkeypatch.setattr(dispatch, "REPAYS_TRITON", 0)


@pytest.fixture
def triton_engine():
    from numdiff.measure.gpu import engine

    return engine


@pytest.mark.parametrize(("dtype", "shape", "limits", "base", "skew"), VARIANTS, ids=str)
def test_totals_are_the_definitions(triton_engine, monkeypatch, dtype, shape, limits, base, skew):
    monkeypatch.setattr(triton_engine, "_programs", lambda *_: 2)
    wrong, declined = {}, set()
    for number in range(3 * len(KINDS)):
        job = seeded_job(
            number, dtype=dtype, shape=shape, limits=limits, referenced=base != "old", noisy=base == "noise"
        )
        found = triton_engine.measure(on_device(job, "cuda", skew=skew), with_trial=True)
        if found is None:
            declined.add(KINDS[number % len(KINDS)])
        elif unequal := differences(found, job):
            wrong[number] = unequal
    assert wrong == {}
    assert declined <= ({"subnormal", "huge", "masked", "patterns", "wiped"} if dtype == "float64" else set())


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("shape", [(256, 2048), (3, 700, 128), (300_001,), (100, 1002)], ids=str)
def test_the_first_of_equal_errors_is_named(triton_engine, monkeypatch, dtype, shape):
    for kind, programs in product(TIED, (1, 7, 4000)):
        monkeypatch.setattr(triton_engine, "_programs", lambda *_, programs=programs: programs)
        job = tied_job(kind, dtype, shape)
        found = triton_engine.measure(on_device(job, "cuda"))
        assert (kind, programs, differences(found, job)) == (kind, programs, {})
        assert kind != "constant" or found.worst_at == defined(job).worst_at


@pytest.mark.parametrize("with_nan", [False, True])
def test_the_parts_of_a_large_tensor_are_joined(triton_engine, monkeypatch, with_nan):
    monkeypatch.setattr(triton_engine, "_programs", lambda *_: 9)
    monkeypatch.setattr(triton_engine, "_LONGEST_RUN", 3)
    old, new, _ = tensors("float32", (256, 2048), "far")
    if with_nan:
        old[3, 4] = new[3, 4] = new[250, 2000] = float("nan")
    job = make_job(old, new)
    assert differences(triton_engine.measure(on_device(job, "cuda")), job) == {}


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("float8_e4m3fn", "float16")], ids=str)
def test_sides_of_two_dtypes_are_measured(triton_engine, dtypes):
    for kind in ("plain", "far", "sparse", "nonfinite"):
        job = make_job(*(tensors(dtype, (35, 600), kind)[side] for side, dtype in enumerate(dtypes)))
        assert differences(triton_engine.measure(on_device(job, "cuda"), with_trial=True), job) == {}


@pytest.mark.parametrize("power", [-140, 140])
def test_a_step_beyond_float32_is_measured_in_float64(triton_engine, power):
    job = replace(with_noise(make_job(*tensors("float32", (35, 600), "sparse"))), step=2.0**power)
    assert differences(triton_engine.measure(on_device(job, "cuda")), job) == {}


def test_noise_that_is_on_the_host_leaves_the_request_to_the_host():
    job = with_noise(make_job(*tensors("float32", (512, 512), "plain")))
    (found,) = dispatch.measure([replace(on_device(job, "cuda"), noise=job.noise)])
    assert differences(found, job) == {}
    assert not dispatch._gpu_failures


@pytest.mark.parametrize("kind", ["plain", "far", "rows", "nonfinite"])
def test_a_verdict_is_the_same_on_the_gpu_and_on_the_host(kind):
    from numdiff.judge.tolerance.assessment import ArrayPair
    from numdiff.judge.tolerance.values import assess

    sides = tensors("float32", (2048, 1024), kind)[:2]
    host, device = (
        assess([ArrayPair(*(to_array(side.to(place)) for side in sides))])[0] for place in ("cpu", "cuda")
    )
    assert (device.verdict, device.max_abs, device.region) == (host.verdict, host.max_abs, host.region)
    assert device.worst is host.worst is None or astuple(device.worst)[:3] == astuple(host.worst)[:3]
    assert device.limit_used == pytest.approx(host.limit_used, rel=1e-5)
    assert not dispatch._gpu_failures


@pytest.mark.parametrize("shape", [(2**31 + 5000,), (2**19 + 19, 4096)], ids=str)
def test_a_fault_beyond_two_to_the_31_is_found_in_little_memory(shape, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB on the GPU")
    monkeypatch.setattr(dispatch, "_on_numpy", lambda jobs, places, _: pytest.fail() if places else {})
    monkeypatch.setattr(dispatch, "_on_cpu", lambda jobs, places, *_: pytest.fail() if places else {})
    old = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    new, at = old.clone(), old.numel() - 7
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert same_bytes(to_array(old), to_array(new))
    new.view(-1)[at] = 3
    assert not same_bytes(to_array(old), to_array(new))
    (found,) = dispatch.measure([make_job(old, new)])
    index = [at] if len(shape) == 1 else list(divmod(at, 4096))
    assert (found.max_abs, found.max_abs_at, found.worst_at, found.beyond) == (2, at, at, 1)
    assert found.box == tuple((place, place + 1) for place in index)
    assert found.measured == found.nonzero == old.numel()
    with pytest.raises(AssertionError, match=str(index[0])):
        numdiff.assert_close(new, old)
    assert torch.cuda.max_memory_allocated() - before < 64 << 20


@pytest.mark.parametrize("power", range(-6, 2))
def test_an_element_exactly_at_the_limit_is_within_it(triton_engine, power):
    found = triton_engine.measure(on_device(job_at_the_limit(2.0**power), "cuda"))
    assert (found.new.max_z, found.beyond) == (2, 0)


def test_each_comparison_reads_the_values_that_it_shows_afresh():
    from numdiff.judge.tolerance.assessment import ArrayPair
    from numdiff.judge.tolerance.values import assess

    old = torch.randn(1024, 1024, device="cuda")
    new = old.clone()
    pair = ArrayPair(to_array(old), to_array(new))
    assert assess([pair])[0].verdict == "identical"
    for row, value in ((0, 50.0), (0, 60.0), (700, 70.0)):
        new.copy_(old)[row, 3] = value
        worst = assess([pair])[0].worst
        assert (worst.index, worst.old, worst.new) == ((row, 3), old[row, 3].item(), value)


def test_equal_bytes_are_told_after_the_work_on_the_callers_stream_and_in_any_thread():
    old = torch.randn(1 << 20, device="cuda")
    new = old.clone()
    pair = to_array(old), to_array(new)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        new[5] = 7
        assert not same_bytes(*pair)
        assert pair[1].values(5, 6) == [7]
    with ThreadPoolExecutor(1) as other:
        assert not other.submit(same_bytes, *pair).result()
        assert other.submit(same_bytes, pair[0], pair[0]).result()


def test_what_the_kernel_does_not_take_is_measured_on_the_host():
    counts = torch.arange(1 << 19, device="cuda")
    with pytest.raises(AssertionError, match="524,288 elements"):
        numdiff.assert_close(counts + 1, counts)
    huge = counts.double() * 1e300
    numdiff.assert_close(huge * (1 + 2.0**-52), huge)
    numdiff.assert_close(counts.float() * (1 + 2.0**-23), counts.float().cpu())


def test_a_kernel_that_sees_no_fault_is_dropped_and_the_fault_is_found(triton_engine, monkeypatch):
    from numdiff.measure.gpu import self_test

    launch = triton_engine._launch
    monkeypatch.setattr(triton_engine, "_launch", lambda job, *rest: launch(replace(job, new=job.old), *rest))
    monkeypatch.setattr(self_test, "_passed", set())
    monkeypatch.setattr(dispatch, "_gpu_failures", [])
    old = torch.randn(1024, 1024, device="cuda")
    with (
        pytest.warns(UserWarning, match="as this Triton compiles it"),
        pytest.raises(AssertionError, match="values"),
    ):
        numdiff.assert_close(old * 1.01, old)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mask_on_the_device_sets_no_scale(dtype):
    scores = torch.randn(600, 512, generator=torch.Generator().manual_seed(0)).cuda()
    old, close, wrong = ((scores * factor).to(dtype) for factor in (1, 1 + 2.0**-22, 1.1))
    for each in (old, close, wrong):
        each[:, 500:] = -1e9
    numdiff.assert_close(close, old)
    with pytest.raises(AssertionError, match="judged apart"):
        numdiff.assert_close(wrong, old)
