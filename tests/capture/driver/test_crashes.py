"""Whatever a kernel does to its process is recorded for that case, and the rest go on."""

import pytest
from captures import capture, write_kernels
from command import findings

KERNELS = """
import ctypes

def fine(x):
    print('{"event": "noise"}')
    return x * 2, os.getpid()

def raising(x):
    raise ValueError("bad [bold]tile")

def skipping(x):
    raise numdiff.Skip("needs Hopper")

class Brittle(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_contiguous()
        return grad * 2

def sized(n, rng):
    return {"x": torch.zeros(n)}

first = Kernel("first", inputs=vector, backends={"eager": fine})
soft = Kernel(
    "soft",
    inputs=vector,
    backends={
        "eager": fine,
        "raising": raising,
        "skipping": skipping,
        "exiting": lambda x: sys.exit(3),
        "brittle": lambda x: Brittle.apply(x),
        "hungry": lambda x: torch.empty(2**50),
        "wide": lambda x: torch.tensor(2**31, dtype=torch.int32),
    },
)
sizes = Kernel("sizes", inputs=sized, backends={"eager": fine}, sweep={"n": [2**50, 4]})
hard = Kernel(
    "hard",
    inputs=vector,
    backends={
        "eager": fine,
        "segfault": lambda x: ctypes.string_at(0),
        "hanging": lambda x: time.sleep(600),
        "after": fine,
    },
)
last = Kernel("last", inputs=vector, backends={"eager": fine})
"""

STICKY = """
import triton
import triton.language as tl

@triton.jit
def wild(x_ptr):
    tl.store(x_ptr + (1 << 40), 1.0)

def illegal(x):
    wild[(1,)](x)
    return x

sticky = Kernel(
    "sticky",
    inputs=vector,
    backends={
        "eager": lambda x: x * 2,
        "illegal": illegal,
        "after": lambda x: x * 2,
        "hungry": lambda x: x.new_empty(2**40),
    },
)
"""


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    return capture(write_kernels(folder, KERNELS), folder / "out", "--timeout", 5, "--jobs", 1, status=1)


@pytest.mark.parametrize(
    ("kernel", "backend", "kind", "words"),
    [
        ("soft", "raising", "exception", "ValueError: bad [bold]tile"),
        ("soft", "exiting", "exception", "SystemExit: 3"),
        ("soft", "hungry", "out_of_memory", "out of memory"),
        ("soft", "wide", "int32_overflow", "int32 overflow"),
        ("sizes", "eager", "out_of_memory", "out of memory"),
        ("hard", "segfault", "crash", "SIGSEGV"),
        ("hard", "hanging", "timeout", "--timeout 5"),
    ],
)
def test_each_failure_is_named(crashed, kernel, backend, kind, words):
    failure = crashed.run(kernel, backend)["failure"]
    assert failure["kind"] == kind
    assert words in failure["message"] and words in crashed.said


def test_the_rest_are_stored_and_the_snapshot_is_whole(crashed):
    assert crashed.manifest["complete"] is True
    for kernel, backend in [
        ("first", "eager"),
        ("soft", "eager"),
        ("hard", "eager"),
        ("hard", "after"),
        ("last", "eager"),
    ]:
        assert (
            crashed.tensors(kernel, backend)["output.0"] == crashed.tensors(kernel, "inputs")["x"] * 2
        ).all()
    assert "output.0" in crashed.tensors("sizes", case=1)
    assert crashed.run("soft", "skipping") == {"skipped": "needs Hopper"}


def test_a_worker_is_reused_until_it_dies(crashed):
    process = {kernel: crashed.run(kernel)["values"]["output.1"] for kernel in ("first", "hard", "last")}
    assert process["first"] != process["hard"] == process["last"]


def test_a_failure_in_a_later_stage_keeps_the_earlier_ones(crashed):
    run = crashed.run("soft", "brittle")
    assert run["failure"]["stage"] == "bwd_broadcast"
    assert run["tensors"].keys() == {"output", "grad.x"}


def test_tracebacks_name_the_line_and_no_folder(crashed):
    assert (
        'kernels.py, line 17: raise ValueError("bad [bold]tile")'
        in crashed.run("soft", "raising")["failure"]["traceback"]
    )
    assert 'File "kernels.py"' in crashed.run("hard", "segfault")["failure"]["traceback"]


def test_a_failure_on_both_sides_is_never_a_pass(crashed):
    assert findings("compare", crashed.path, crashed.path)["hard/x=8/segfault"]["verdict"] == "uncovered"


@pytest.mark.gpu
def test_a_sticky_cuda_error_costs_only_its_own_run(tmp_path):
    captured = capture(write_kernels(tmp_path, STICKY), tmp_path / "out", status=1, device="cuda")
    kinds = {
        name: run.get("failure", {}).get("kind")
        for name, run in captured.cases("sticky")[0]["backends"].items()
    }
    assert kinds == {"eager": None, "illegal": "device_error", "after": None, "hungry": "out_of_memory"}
    assert "illegal memory access" in captured.said
