"""Which engine is started when, and what happens where one cannot be."""

import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_cases import defined, make_job, moved, on_device, tensors

from numdiff.arrays import Array, from_numpy
from numdiff.measure import bitwise, dispatch
from numdiff.measure.bitwise import same_bytes
from numdiff.measure.cpu import kernel_cache

PROGRAM = """
import sys
from collections import Counter
{setup}
import numpy as np
from numdiff.arrays import from_numpy
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.measure import dispatch
old = np.linspace(1, 2, {size}, dtype=np.float32)
{tuning}
verdict = assess([ArrayPair(from_numpy(old), from_numpy(np.nextafter(old, 3)))])[0].verdict
loaded = getattr(sys.modules.get("numdiff.measure.cpu.kernel_cache"), "_loaded", dict())
print(verdict, *(name for name in ("llvmlite", "numba") if sys.modules.get(name)), any(k for k, _ in loaded.values()))
"""


def run(cache, size, setup="", tuning=""):
    program = PROGRAM.format(size=size, setup=setup, tuning=tuning)
    env = os.environ | {"NUMDIFF_CACHE_DIR": str(cache)}
    return subprocess.check_output([sys.executable, "-W", "error", "-c", program], env=env, text=True).strip()


@pytest.fixture
def cache(kernels, tmp_path, monkeypatch):
    """A cache folder of the test's own, with the quick kernel in it."""
    stored = kernel_cache._stored(False) or kernel_cache._compile(False)
    monkeypatch.setenv("NUMDIFF_CACHE_DIR", str(tmp_path / "cache"))
    kernel_cache._store(False, *stored)
    return tmp_path / "cache"


def test_a_small_job_imports_no_compiler(cache):
    assert run(cache, 500_000) == "close False"


def test_a_cached_kernel_is_loaded_without_numba(cache):
    assert run(cache, 1 << 20) == "close llvmlite True"


def test_a_job_of_middle_size_does_not_wait_for_a_compile(tmp_path):
    assert run(tmp_path, 1 << 20) == "close llvmlite False"


@pytest.mark.parametrize("missing", ["numba", "llvmlite"])
def test_numpy_stands_in_where_a_package_is_missing(tmp_path, missing):
    printed = run(
        tmp_path, 1 << 20, f"sys.modules['{missing}'] = None", "dispatch.REPAYS_COMPILING = 0"
    ).split()
    assert (printed[0], printed[-1]) == ("close", "False")


def test_a_kernel_that_fails_to_compile_warns_once(tmp_path, monkeypatch):
    def broken(careful):
        raise RuntimeError("in pass 3\nno such instruction")

    monkeypatch.setenv("NUMDIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "_loaded", {})
    monkeypatch.setattr(kernel_cache, "_compile", broken)
    with pytest.warns(UserWarning, match=r"with NumPy.*RuntimeError: no such instruction") as seen:
        assert [kernel_cache.kernel(careful=careful) for careful in (False, True, False)] == [None] * 3
    assert len(seen) == 1


def test_a_damaged_cache_file_is_not_run(cache):
    (file,) = cache.iterdir()
    assert kernel_cache._stored(False)
    file.write_bytes(file.read_bytes()[:-1])
    assert kernel_cache._stored(False) is None


def test_a_cache_folder_that_cannot_be_made_is_no_error(cache, tmp_path, monkeypatch):
    stored = kernel_cache._stored(False)
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMDIFF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    kernel_cache._store(False, *stored)
    assert kernel_cache._stored(False) is None


PLAIN_PROCESSOR = """
from engine_cases import FLOATS, differences, seeded_job
from numdiff.measure import dispatch
from numdiff.measure.cpu import host
llvm = host.host_cpu()[0]
host.host_cpu = lambda: (llvm, "generic", "")
from numdiff.measure.compiled import kernel
assert host.register_bits() == 256 and kernel(careful=False)
dispatch.SMALLEST_CALL = dispatch.REPAYS_LOADING = 0
jobs = [seeded_job(number, dtype=FLOATS[number % 3]) for number in range(90)]
print([wrong for job, found in zip(jobs, dispatch.measure(jobs)) if (wrong := differences(found, job))])
"""


def test_the_kernel_is_right_without_the_processors_extensions():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", PLAIN_PROCESSOR], env=env, text=True).strip() == "[]"
    )


def test_numba_leaves_optimising_until_the_kernel_is_whole():
    from numdiff.measure.cpu import build

    assert build._PIPELINE is build._Drafting


def pretending(job, **device):
    """The job with its bytes on the host, but marked as being on a device."""
    tensor = SimpleNamespace(**device)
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
    tall, taller, short = (make_job(*tensors("float32", (rows, 256), "plain")[:2]) for rows in (16, 32, 17))
    calls = []
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(dispatch, "SMALLEST_ON_GPU", 0)
    monkeypatch.setattr(dispatch, "REPAYS_TRITON", 48 * 256)
    monkeypatch.setattr(dispatch, "_asked_on_gpu", Counter())
    monkeypatch.setattr(dispatch, "_by_triton", lambda job: calls.append(job.old.shape[0]))
    for job in (tall, short, taller, short, tall):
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
