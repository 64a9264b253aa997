"""The history variations of kernels with one implementation, whose calls are made in new processes."""

import pytest
from captures import capture

import numdiff

KERNELS = """
import functools, os, threading
import numpy as np
import torch
from numdiff import Kernel

local, held, state = threading.local(), torch.zeros(()), {}
weight, own = torch.ones(9), torch.Generator().manual_seed(0)
unseeded = float(np.random.default_rng().uniform(1, 2))

@functools.cache
def table():
    return {}

def in_a_cache(x):
    return x / table().setdefault("largest", float(x.abs().max()))

def in_a_thread(x):
    return x / vars(local).setdefault("largest", float(x.abs().max()))

def in_a_tensor(x):
    return x / (held if held else held.copy_(x.abs().max()))

class FirstLength(torch.nn.Module):
    length = None

    def forward(self, x):
        self.length = self.length or x.shape[-1]
        return x.sum(-1) / self.length

def folds(x):
    if not state.get("folded"):
        weight.mul_(0.5)
        state["folded"] = True
    return x * weight.to(x)

@functools.cache
def library():
    return torch.library.Library("first_calls", "DEF")

def registers(x):
    library()
    return x.sin()

@functools.cache
def drawn(generator):
    return torch.randn(9, generator=generator)

def crashes_at_first(x, home=os.getpgid(0)):
    if os.getpid() != home:
        os._exit(1)
    return x.sin()

def kernel(name, function, wanted="after_other_values"):
    return Kernel(
        name,
        inputs=lambda rng: {"x": rng.normal((4, 9))},
        backends={"eager": function},
        exclude=lambda variation: variation not in (None, wanted),
    )

kernels = [kernel(each.__name__, each) for each in (in_a_cache, in_a_thread, in_a_tensor, folds, registers)]
kernels += [
    kernel("first_length", FirstLength(), "after_other_shapes"),
    kernel("own_generator", lambda x: x * drawn(own).to(x)),
    kernel("global_generator", lambda x: x * drawn(None).to(x)),
    kernel("unseeded", lambda x: x * unseeded),
    kernel("crashes", crashes_at_first),
]
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def result(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_calls")
    (folder / "kernels.py").write_text(KERNELS)
    options = ["--thorough", "--jobs", "1", "--no-noise", "--repeat", "1"]
    return numdiff.verify(capture(folder / "kernels.py", folder / "old", *options, device=request.param).path)


def findings_of(result, kernel):
    found = [each for each in result.findings if each.kernel == kernel and "variation" in each.key]
    assert found
    return found


def notes_of(result, kernel):
    return result.new.case(findings_of(result, kernel)[0].origin).backends["eager"].notes


@pytest.mark.parametrize("kernel", ["in_a_cache", "in_a_thread", "in_a_tensor", "first_length"])
def test_what_the_first_call_leaves_behind_fails_wherever_it_is_kept(result, kernel):
    (finding,) = findings_of(result, kernel)
    assert finding.passed is False and "calls before it" in finding.reason


@pytest.mark.parametrize("kernel", ["folds", "registers", "own_generator"])
def test_what_is_done_once_in_a_process_passes(result, kernel):
    assert all(each.passed for each in result.findings if each.kernel == kernel)
    assert not notes_of(result, kernel)


@pytest.mark.parametrize("kernel", ["global_generator", "unseeded", "crashes"])
def test_a_kernel_that_is_another_in_each_process_passes_with_a_note(result, kernel):
    assert all(each.passed for each in findings_of(result, kernel))
    assert "no steady result in a new process" in notes_of(result, kernel)[0]
