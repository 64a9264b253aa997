"""Noise as a capture stores it, and as each command then carries it and judges by it."""

import shutil
import subprocess
import sys

import pytest
import torch
from captures import Captured, capture, write_kernels
from command import environment, findings, numdiff

import numdiff as api

KERNELS = """
import torch.nn.functional as F

FAULT = os.environ.get("FAULT")

def chain(x, w):
    if FAULT == "noise" and torch._C._len_torch_dispatch_stack():
        os._exit(3)
    return F.batch_norm(F.linear(x, w), None, None, training=True).relu()

def fused(x, w):
    return (chain(x.float(), w.float()) * (1.05 if FAULT else 1)).to(x.dtype)

def inputs(rng):
    draw = lambda *shape: rng.normal(shape, dtype=torch.bfloat16).requires_grad_()
    return {"x": draw(24, 32), "w": draw(16, 32)}

def wrong_in_its_own_dtype(x):
    return x.exp() * (1.02 if x.dtype == torch.float32 else 1)

@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.sin()

def attend(backend):
    def call(x):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return F.scaled_dot_product_attention(x, x.flip(2), x.flip(3))
    return call

def heads(rng):
    return {"x": rng.normal((1, 1, 16, 16), dtype=torch.bfloat16)}

KERNELS = [
    Kernel("flash", inputs=heads, backends={"eager": attend("FLASH_ATTENTION")}, reference=attend("MATH")),
    Kernel("only_flash", inputs=heads, backends={"eager": attend("FLASH_ATTENTION")}),
    Kernel("chain", inputs=inputs, backends={"eager": chain, "noise": fused}),
    Kernel("gross", inputs=vector, backends={"eager": wrong_in_its_own_dtype}),
    Kernel("narrow", inputs=heads, backends={"eager": lambda x: x.sin().to(torch.float8_e4m3fn)}),
    Kernel("opaque", inputs=lambda rng: {"x": rng.normal(8)}, backends={"eager": opaque}),
]
"""
CASE = "chain/x=24x32,w=16x32"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return write_kernels(tmp_path_factory.mktemp("noise"), KERNELS)


@pytest.fixture(scope="module")
def old(kernels):
    return capture(kernels, kernels.parent / "old")


@pytest.fixture(scope="module")
def faulty(kernels, old):
    """It would crash if it measured the noise again."""
    return capture(kernels, kernels.parent / "faulty", "--inputs-from", old.path, env={"FAULT": "noise"})


def noise_of(captured, kernel="chain"):
    tensors = captured.run(kernel, "reference")["tensors"]
    return {name: (each.get("noise"), each.get("parts", {}).get("noise")) for name, each in tensors.items()}


def by_id(result):
    return {finding.id: finding for finding in result.findings}


def test_outputs_and_both_kinds_of_gradient_get_two_bytes_an_element(old):
    stored = noise_of(old)
    assert set(stored) == {"output", "grad.x", "grad.w", "grad_broadcast.x", "grad_broadcast.w"}
    for name, (_, part) in stored.items():
        spread = old.load(part)
        assert spread.dtype == torch.bfloat16 and spread.shape == old.tensors("chain")[name].shape
        assert (spread > 0).all()


def test_verify_judges_by_it_and_fails_a_gross_fault_in_eager(old):
    found = by_id(api.verify(old.path, policy=[]))
    chain = [each for id, each in found.items() if id.startswith(CASE)]
    assert len(chain) == 10 and all(each.passed and each.tolerance.noise == "measured" for each in chain)
    assert found["gross/x=8/eager/output"].verdict == "values"
    assert found["opaque/x=8/eager/output"].tolerance.noise == "assumed"


def test_the_reason_is_stored_and_said_where_it_cannot_be_measured(old):
    assert "tests::opaque" in old.run("opaque", "reference")["tensors"]["output"]["no_noise"]
    assert "rounding noise could not be measured for only_flash/x=1x1x16x16 (it asks for" in old.said


def test_a_fused_attention_is_held_to_the_noise_of_its_reference(old):
    assert "whole attention" in old.run("only_flash", "reference")["tensors"]["output"]["no_noise"]
    (finding,) = api.verify(old.path, only="flash", policy=[]).findings
    assert finding.passed and finding.tolerance.noise == "measured"


def test_a_replay_uses_olds_noise_and_compare_judges_by_it(old, faulty):
    assert noise_of(faulty) == noise_of(old)
    assert noise_of(faulty, "narrow") == noise_of(old, "narrow") != {"output": (None, None)}
    found = findings("compare", old.path, faulty.path, status=1)
    failed = found[f"{CASE}/noise/output"]
    assert failed["verdict"] == "values" and "times what rounding explains" in failed["reason"]
    assert failed["tolerance"]["noise"] == found[f"{CASE}/eager/output"]["tolerance"]["noise"] == "measured"


def test_it_is_the_same_in_each_capture_and_a_crash_in_it_costs_nothing_else(kernels, old, tmp_path):
    assert noise_of(capture(f"{kernels}:chain", tmp_path / "again")) == noise_of(old)
    crashed = capture(f"{kernels}:chain", tmp_path / "crashed", env={"FAULT": "noise"})
    assert "crashed" in crashed.run("chain", "reference")["tensors"]["output"]["no_noise"]
    assert crashed.run("chain")["tensors"] == old.run("chain")["tensors"]


def test_accept_keeps_the_noise_that_a_later_capture_left_out(kernels, old, tmp_path):
    options = "--inputs-from", old.path, "--no-noise"
    bare = capture(kernels, tmp_path / "bare", *options, env={"FAULT": "factor"})
    assert set(noise_of(bare).values()) == {(None, None)}
    assert by_id(api.compare(bare.path, old.path))[f"{CASE}/noise/output"].tolerance.noise == "assumed"
    baseline = Captured(shutil.copytree(old.path, tmp_path / "baseline"))
    numdiff("accept", baseline.path, bare.path, "--reason", "a new factor", status=0)
    for name, (figures, part) in noise_of(old).items():
        kept, kept_part = noise_of(baseline)[name]
        assert kept == figures and baseline.load(kept_part).equal(old.load(part))


@pytest.mark.parametrize("damage", ["gone", "widened"])
def test_noise_that_was_lost_or_edited_excuses_nothing_and_is_measured_again(
    kernels, old, faulty, tmp_path, damage
):
    copy = shutil.copytree(old.path, tmp_path / "copy")
    file = copy / noise_of(old)["output"][1]["file"]
    if damage == "gone":
        file.unlink()
    else:
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        file.write_bytes(data[:start] + b"\x00\x70" * ((len(data) - start) // 2))
    result = api.compare(copy, faulty.path)
    assert result.status != 0 and by_id(result)[f"{CASE}/reference/output"].passed is not True
    assert noise_of(capture(f"{kernels}:chain", tmp_path / "again", "--inputs-from", copy)) == noise_of(old)


def test_a_repro_script_judges_by_it(kernels, old, faulty, tmp_path):
    script = tmp_path / "bug.py"
    numdiff("explain", old.path, faulty.path, f"{CASE}/noise/grad.x", "--repro", script, cwd=kernels.parent)

    def run(**changes):
        options = {"capture_output": True, "text": True, "cwd": kernels.parent, "check": False}
        return subprocess.run([sys.executable, script], env=environment(**changes), **options)

    assert "times what rounding explains" in run(FAULT="factor").stderr
    assert run().returncode == 0
