import json
import re

import pytest
from captures import capture, digests, write_kernels

import numdiff
from numdiff.diagnosis.kernel_diff import changed_runs

pytestmark = pytest.mark.gpu

KERNELS = """
import triton
import triton.language as tl

@triton.jit
def double(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)

tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=["n"])(double)

def launching(kernel, **settings):
    def backend(x):
        y = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), **settings)
        return y
    return backend

def square(rng):
    return {"x": rng.normal((256, 256)).requires_grad_()}

own = Kernel("own", inputs=lambda rng: {"x": rng.normal(1000)}, reference=False,
    backends={"fixed": launching(double, BLOCK=1024), "tuned": launching(tuned), "view": lambda x: x[1:]})
product = Kernel("product", inputs=square, backends={"eager": lambda x: x @ x})
fused = Kernel("fused", inputs=square, backends={"compile": numdiff.compiled(lambda x: x.sin().sum(-1))})
"""


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    def captured(source, *options):
        folder = tmp_path_factory.mktemp("gpu")
        return capture(write_kernels(folder, source), folder / "out", *options, device="cuda:0")

    edited = "\n\n" + KERNELS.replace("BLOCK=1024", "BLOCK=512")
    return captured(KERNELS, "--no-tf32"), captured(edited, "--tf32", "--trace")


SHORT = """
import triton
import triton.language as tl

# The configuration that wins writes only half of the output.
@triton.autotune([triton.Config({"SHARE": share}) for share in (1, 2)], key=[])
@triton.jit
def copy(x_ptr, y_ptr, N: tl.constexpr, SHARE: tl.constexpr):
    for start in range(0, N // SHARE, 256):
        at = start + tl.arange(0, 256)
        tl.store(y_ptr + at, tl.load(x_ptr + at))

def short(x):
    y = torch.empty_like(x)
    copy[(1,)](x, y, x.numel())
    return y

k = Kernel("short", inputs=lambda rng: {"x": rng.normal(1 << 18)}, reference=False,
    backends={"triton": short, "compile": numdiff.compiled(short)})
"""


def test_trials_do_not_hide_what_the_chosen_configuration_leaves_unwritten(tmp_path):
    captured = capture(write_kernels(tmp_path, SHORT), tmp_path / "out", "--repeat", 1, device="cuda:0")
    for backend in ("triton", "compile"):
        assert captured.tensors("short", backend)["output"].isnan().sum() == 1 << 17, backend


def test_ptxas_and_cublas_are_recorded(snapshots):
    environment = snapshots[0].manifest["environment"]
    assert re.fullmatch(r"1\d\.\d+\.\d+", environment["triton"]["ptxas"])
    assert environment["cuda"]["cublas"].split(".")[0] == environment["cuda"]["version"].split(".")[0]


def launched(snapshot, kernel, backend):
    code = snapshot.run(kernel, backend)["code"]
    assert code.get("libraries") and "gaps" not in code, code
    return code.get("kernels", [])


def test_a_triton_kernel_has_its_ptx_and_no_library_kernel_beside_it(snapshots):
    old = snapshots[0]
    (fixed,), (tuned,) = launched(old, "own", "fixed"), launched(old, "own", "tuned")
    assert (fixed["config"]["BLOCK"], fixed["config"]["num_warps"]) == (1024, 4)
    assert ".entry double(" in (old.path / "code" / fixed["generated"]).read_text()
    assert "count" not in tuned and "BLOCK" in tuned["tuned"] and tuned["source"] == fixed["source"]


def test_numdiffs_own_fills_and_copies_are_not_listed(snapshots):
    assert launched(snapshots[0], "own", "view") == []


def test_inductors_code_is_the_same_in_another_process(snapshots):
    old, new = (
        [each for each in launched(side, "fused", "compile") if each["kind"] == "inductor"]
        for side in snapshots
    )
    assert [each.get("stage", "fwd") for each in old][:2] == ["fwd", "bwd"]
    assert any(setting.endswith(".num_warps") for setting in old[0].get("config", {})), old
    texts = [
        [(side.path / "code" / each["generated"]).read_text() for each in graphs]
        for side, graphs in zip(snapshots, (old, new), strict=True)
    ]
    assert texts[0] == texts[1] and "@triton.jit" in texts[0][0]


def test_a_block_size_and_tf32_are_named(snapshots):
    comparison = numdiff.compare(*(side.path for side in snapshots))
    changes = {str(run): change for run, change in changed_runs(comparison).items()}
    assert changes["own/x=1000/fixed"].sentence.startswith(
        "launch configuration of double: BLOCK 1024 -> 512"
    )
    assert changes["product/x=256x256/eager"].kinds == ("library",)


def test_a_block_size_and_a_trace_leave_the_numbers_alone(snapshots):
    old, new = (
        {key: each for key, each in digests(side).items() if key[0][:4] == "own/"} for side in snapshots
    )
    assert old and old == new


@pytest.mark.parametrize("kernel", ["own", "fused"])
def test_a_trace_has_the_source_on_its_kernel_events(snapshots, kernel):
    new = snapshots[1]
    events = json.loads((new.path / new.cases(kernel)[0]["trace"]).read_text())["traceEvents"]
    kernels = [each for each in events if each.get("cat") == "kernel"]
    ours = [each for each in kernels if each["name"].startswith(("double", "triton_"))]
    assert len(ours) >= 2, kernels
    assert all(f"def {each['name']}(" in each["args"].get("source", "") for each in ours), ours
