"""One kernel's doings reach neither the next kernel, nor numdiff's own work, nor the machine afterwards."""

import math
import os
import select
import subprocess
import time

import pytest
import torch
from captures import Captured, capture, write_kernels
from command import command_line, environment

KERNELS = """
import math, pathlib, safetensors

os.chdir(os.path.dirname(__file__))
torch.backends.disable_global_flags()
kept = []

def refuse_float8(tensors, *more, write=safetensors.serialize_file, **options):
    if any("F8" in repr(spec) or "float8" in repr(spec) for spec in tensors.values()):
        raise safetensors.SafetensorError("dtype is not covered")
    return write(tensors, *more, **options)

safetensors.serialize_file = refuse_float8  # As an old version does.

class Unprintable(Exception):
    def __str__(self):
        raise TypeError

def unprintable(x):
    raise Unprintable

def leak(x):
    kept.append(x)
    torch.autocast("cpu").__enter__()
    os.chdir("/")
    return x

def hungry(x):
    if kept:
        raise MemoryError
    return x * 2

def killed(x):
    if kept:
        if sys.platform != "linux":
            os.kill(os.getpid(), 9)
        os.kill(os.getppid(), 9)  # The process that forks the workers. They end with it.
        time.sleep(600)
    return x * 2

def kernel(name, backend, inputs=lambda rng: {"x": rng.normal(8)}):
    return Kernel(name, inputs=inputs, backends={"eager": backend}, reference=False)

kernels = [
    kernel("leak", leak),
    kernel("after", lambda x: (x[None] @ x[:, None], pathlib.Path("kernels.py").exists())),
    kernel("hungry", hungry),
    kernel("leak2", leak),
    kernel("killed", killed),
    kernel("unprintable", unprintable),
    kernel("huge", lambda x: (x, math.factorial(2000))),
    kernel("dtypes", lambda x: {"wide": x, "narrow": x.to(torch.float8_e5m2)}),
    kernel("dropout", lambda x: torch.nn.functional.dropout(x)),
    kernel("named", lambda upstream: upstream * 2, lambda rng: {"upstream": rng.normal(8).requires_grad_()}),
]
"""

WAITING = """
import subprocess

def wait(x):
    # The child holds the pipe open for as long as it lives.
    subprocess.run(["sh", "-c", "echo $$; exec sleep 300"], stdout=os.open("pipe", os.O_WRONLY))

waiting = [Kernel(name, inputs=vector, backends={"eager": wait}) for name in ("one", "other")]
"""


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    (folder / "src").mkdir()
    write_kernels(folder / "src", KERNELS)
    capture("src/kernels.py", "out", "--no-tf32", "--jobs", 1, status=1, cwd=folder)
    return Captured(folder / "out")


def test_the_next_kernel_starts_as_the_file_left_things(captured):
    assert captured.tensors("after")["output.0"].dtype == torch.float32
    assert captured.run("after")["values"] == {"output.1": True}


@pytest.mark.parametrize("kernel", ["hungry", "killed"])
def test_a_lack_of_memory_gets_another_try_in_a_new_worker(captured, kernel):
    assert torch.equal(captured.tensors(kernel)["output"], captured.tensors(kernel, "inputs")["x"] * 2)
    assert "may leak memory" in captured.run(kernel, "inputs")["notes"][0]


def test_frozen_flags_are_set_all_the_same(captured):
    assert captured.manifest["environment"]["flags"]["cudnn.allow_tf32"] is False


def test_an_exception_that_cannot_be_printed_is_still_an_exception(captured):
    failure = captured.run("unprintable")["failure"]
    assert failure["kind"] == "exception" and failure["message"].startswith("Unprintable: ")


def test_a_huge_integer_is_stored_exactly(captured):
    assert int(captured.run("huge")["values"]["output.1"]["int"], 16) == math.factorial(2000)


def test_a_dtype_that_safetensors_lacks_costs_only_its_tensor(captured):
    assert list(captured.tensors("dtypes")) == ["output.wide"]
    assert "cannot store float8_e5m2" in captured.run("dtypes")["unread"]["output.narrow"]


def test_drawing_random_numbers_is_recorded(captured):
    assert captured.run("dropout")["random"] is True and "random" not in captured.run("after")


def test_an_input_named_upstream_gets_its_gradient(captured):
    upstream = captured.tensors("named", "inputs")["upstream.output"]
    assert torch.equal(captured.tensors("named")["grad.upstream"], upstream * 2)


def test_relative_paths_hold_after_a_file_changes_directory(captured):
    folder = captured.path.parent
    targets = ("src/kernels.py:after", "again", "src/kernels.py:named")
    capture(*targets, "--inputs-from", "out", cwd=folder)
    assert torch.equal(
        Captured(folder / "again").tensors("after")["output.0"], captured.tensors("after")["output.0"]
    )


def test_an_exception_outside_any_kernel_is_named(tmp_path):
    source = "Kernel.__hash__ = lambda self: 1 / 0\nk = Kernel('k', inputs=vector, backends={'eager': abs})"
    said = capture(write_kernels(tmp_path, source), tmp_path / "out", status=2).said
    assert "ZeroDivisionError" in said and "memory" not in said


def test_a_killed_capture_leaves_no_process_and_no_cache(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    os.mkfifo(tmp_path / "pipe")
    command = command_line(
        "capture", write_kernels(tmp_path, WAITING), "-o", "out", "--device", "cpu", "-j", 2
    )
    with (
        subprocess.Popen(command, cwd=tmp_path, env=environment(TMPDIR=str(scratch))) as supervisor,
        open(tmp_path / "pipe") as pipe,
    ):
        assert pipe.readline() != pipe.readline()
        assert os.listdir(scratch)
        supervisor.kill()
        assert select.select([pipe], [], [], 60)[0], "a kernel's child is still running"
    deadline = time.monotonic() + 60
    while os.listdir(scratch) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert os.listdir(scratch) == []
