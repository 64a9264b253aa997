import pytest
import torch
from captures import capture, write_kernels

import numdiff

KERNELS = """
import fcntl

def marked(x):
    return x + torch.compiler.is_compiling()

def broken(x):
    torch._dynamo.graph_break()
    return x

many = Kernel(
    "many",
    inputs=lambda n: {"x": torch.zeros(n)},
    sweep={"n": range(2, 13)},
    reference=False,
    backends={
        "compile": numdiff.compiled(marked, backend="eager"),
        "plain": torch.compile(marked, backend="eager", dynamic=False),
    },
)
breaking = Kernel("breaking", inputs=vector, backends={"compile": numdiff.compiled(broken, backend="eager")})

def allocating(x):
    y = torch.empty_like(x)
    torch._dynamo.graph_break()
    return y.copy_(x)

def count_graphs(x):
    graphs = []
    scaled = torch.compile(lambda x, by: allocating(x * by), backend=lambda graph, _: graphs.append(graph) or graph)
    return scaled(x, 0.5), scaled(x, 2.0), any("redispatch" in each.code or "ops.aten" in each.code for each in graphs)

floats = Kernel("floats", inputs=lambda: {"x": torch.ones(8)}, backends={"eager": count_graphs}, reference=False)
layer = torch.nn.Linear(8, 2)
module = Kernel(
    "module",
    inputs=lambda rng: {"input": rng.normal(8)},
    backends={
        "eager": layer,
        "compile": numdiff.compiled(layer, backend="aot_eager"),
        "plain": torch.compile(layer, backend="aot_eager"),
    },
)

def may_others_run():
    with open(os.path.join(os.environ["TRITON_CACHE_DIR"].removesuffix("triton"), "cpu.lock")) as lock:
        try:
            return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB) is None
        except BlockingIOError:
            return False

def timed(x):
    from torch._inductor.runtime.benchmarking import benchmarker

    during = []
    benchmarker.benchmark_cpu(lambda: during.append(may_others_run()), warmup=0, rep=0)
    return during[0], any(during), may_others_run()

timing = Kernel("timing", inputs=lambda: {"x": torch.ones(1)}, backends={"eager": timed}, reference=False)
cache = Kernel(
    "cache",
    inputs=vector,
    backends={"eager": lambda x: os.environ["TRITON_CACHE_DIR"] + os.environ["TORCHINDUCTOR_CACHE_DIR"]},
)
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiling")
    stale = {"TRITON_CACHE_DIR": "/stale", "TORCHINDUCTOR_CACHE_DIR": "/stale"}
    return capture(write_kernels(folder, KERNELS), folder / "out", "--jobs", 1, status=1, env=stale)


@pytest.mark.parametrize("backend", ["compile", "plain"])
def test_the_eleventh_shape_is_still_compiled(compiled, backend):
    assert all(compiled.tensors("many", backend, case)["output"].eq(1).all() for case in range(11))


def test_a_graph_break_is_an_error_and_no_eager_run(compiled):
    assert "graph_break" in compiled.run("breaking", "compile")["failure"]["message"]


@pytest.mark.parametrize("backend", ["compile", "plain"])
def test_a_compiled_module_has_the_gradients_of_the_one_inside(compiled, backend):
    eager, other = compiled.tensors("module"), compiled.tensors("module", backend)
    assert other.keys() == eager.keys() and torch.equal(
        other["grad.param.weight"], eager["grad.param.weight"]
    )


def test_dynamo_does_not_compile_the_poisoning(compiled):
    assert [each.tolist() for each in compiled.tensors("floats").values()] == [[0.5] * 8, [2.0] * 8]
    assert compiled.run("floats")["values"] == {"output.2": False}


def test_no_other_worker_runs_while_inductor_times(compiled):
    assert list(compiled.run("timing")["values"].values()) == [False, False, True]


def test_an_earlier_compile_cache_is_not_used(compiled):
    assert "/stale" not in compiled.run("cache")["values"]["output"]


def test_a_compiler_that_is_switched_off_raises(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(numdiff.NumdiffError, match="switched off"):
        numdiff.compiled(lambda x: x)(torch.ones(1))


@pytest.mark.parametrize("stance", ["force_eager", "eager_on_recompile"])
def test_a_stance_that_runs_eager_raises(stance):
    with torch.compiler.set_stance(stance), pytest.raises(numdiff.NumdiffError, match=stance):
        numdiff.compiled(lambda x: x + 1)(torch.ones(1))
