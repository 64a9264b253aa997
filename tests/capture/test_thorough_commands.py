"""A snapshot from `capture --thorough` in the commands that replay it and reproduce its findings."""

import runpy
import sys

import pytest
from captures import capture, write_kernels

import numdiff
from numdiff.report.repro.script import write_repro

KERNELS = """
FIXED = os.environ.get("FIXED")
scales = []

def stale(x, scale):
    scales.append(scale)
    return x * scale * (1 if FIXED or scales[-3:-1] != [scale / 4, scale / 2] else 2)

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0] * (2 if FIXED else 3)

def scaled(rng):
    return {"x": rng.normal(8), "scale": 0.5}

def shortcut(x, scale):
    return x if scale == 1 and not FIXED else x * scale

def buffered(x, scale, buffers={}):
    return torch.mul(x, scale, out=None if FIXED else buffers.setdefault(x.dtype, torch.empty_like(x)))

def by_identity(x, scale, seen={}):
    return (x if FIXED else seen.setdefault(x, x.clone())) * scale

buffer = Kernel("buffer", inputs=scaled, backends={"eager": buffered})
cache = Kernel("cache", inputs=scaled, backends={"eager": by_identity})
history = Kernel("history", inputs=scaled, backends={"eager": lambda x, scale: x * scale, "mine": stale})
alias = Kernel("alias", inputs=scaled, backends={"eager": lambda x, scale: x * scale, "mine": shortcut})
slope = Kernel("slope", inputs=vector, backends={"eager": lambda x: Square.apply(x)})
zero = Kernel(
    "zero", inputs=vector, backends={"eager": lambda x: -x if FIXED else 0 - x}, reference=lambda x: -x
)
"""
VARIATIONS = "variation=signed_zeros,unit_scalars,after_other_values,before_another_call,channels_last"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thorough")
    kernels = write_kernels(folder, KERNELS)
    return capture(kernels, folder / "old", "--thorough", "--set", VARIATIONS, "--jobs", "1")


def test_a_replay_inherits_the_variations_and_their_inputs(old):
    new = capture(old.path.with_name("kernels.py"), old.path.with_name("new"), "--inputs-from", old.path)
    assert "left out 8 variations" in old.said and "left out 8 variations" in new.said
    assert "capturing 6 cases and up to 30 variations of 6 kernels" in old.said
    assert "made anew" not in new.said
    result = numdiff.compare(old.path, new.path, strict=True)
    assert result.passed and result.same_inputs == 28


@pytest.mark.parametrize("kernel", ["history", "buffer", "cache", "alias", "slope", "zero"])
def test_a_script_shows_the_fault_until_it_is_fixed(old, kernel, monkeypatch):
    result, script = numdiff.verify(old.path), old.path.with_name(f"{kernel}.py")
    write_repro(result, next(each for each in result.failures if each.kernel == kernel), str(script))

    def run():
        with monkeypatch.context() as patch:  # The script replaces these with stand-ins.
            for name in ("Kernel", "Skip", "Rule", "NumdiffError", "compiled", "Rng"):
                patch.setattr(numdiff, name, getattr(numdiff, name))
            patch.setattr(sys, "argv", [str(script)])
            patch.setattr(sys, "path", list(sys.path))
            patch.setenv("TRITON_INTERPRET", "1")
            try:
                runpy.run_path(str(script))
            finally:
                sys.modules.pop("kernel_under_test", None)

    with pytest.raises(SystemExit, match="FAULT"):
        run()
    monkeypatch.setenv("FIXED", "1")
    run()
