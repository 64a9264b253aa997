"""Collecting from a test suite, whose tests also check that nothing disturbs them."""

import os

import pytest
from programs import run_collecting

from numdiff.collecting.selection import select_calls
from numdiff.collecting.spool import CollectRequest

LIBRARY = """
def double(x, factor=2):
    return x * factor


def traced(x):
    return x.cos()
"""
SUITE = """
import inspect
import threading

import pytest
import torch
from library import double, traced
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.mark.parametrize("value", [1.0, 5.0])
def test_double(value):
    assert double(torch.full((3,), value)).tolist() == [2 * value] * 3
    assert str(inspect.signature(double)) == "(x, factor=2)" and "x * factor" in inspect.getsource(double)
    assert double.__defaults__ == (2,)


def test_torch_func_differentiates_a_product_with_a_number():
    x = torch.ones(2)
    assert torch.func.grad(lambda x: (x * 3.0).sum())(x).tolist() == [3, 3]
    assert torch.func.vjp(lambda x: x * 3.0, x)[1](x)[0].tolist() == [3, 3]


def test_a_dispatch_mode_sees_only_the_programs_operators():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **kwargs or {})

    x, names = torch.ones(2), []
    with Names():
        x.exp()
    assert names == ["aten::exp"]


def test_compiled_code_is_one_graph_and_is_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    function = torch.compile(traced, backend=backend, fullgraph=True)
    function(torch.ones(2)), function(torch.ones(2))
    assert graphs == [["cos"]]


def test_a_backward_pass_between_graphs_runs_nothing_of_ours_under_dynamo():
    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda: x.backward(x), backend="eager")()
    assert not any("functorch" in each for each in torch._dynamo.utils.counters["graph_break"])


def test_a_higher_order_operator_runs():
    branches = (lambda x: x.sin(), lambda x: x.tan())
    assert torch.ops.higher_order.cond(torch.tensor(True), *branches, (torch.zeros(1),)).item() == 0


def test_an_error_keeps_its_type():
    with pytest.raises(IndexError):
        torch.ones(2)[torch.tensor([5])]


def test_printing_and_checking():
    torch.testing.assert_close(torch.ones(2), torch.ones(2))
    assert "1." in str(torch.ones(2))


def test_a_thread():
    thread = threading.Thread(target=torch.ones(2).sinh)
    thread.start()
    thread.join()
"""
SPAWNING = """
import multiprocessing, subprocess, sys


def step(x):
    return x + 1


def child():
    import torch
    from library import half

    half(step(torch.ones(2)))


if __name__ == "__main__":
    subprocess.run(f"PYTHONPATH=. {sys.executable} -c 'import torch'", shell=True, check=True)
    multiprocessing.get_context("spawn").Process(target=child).start()
"""
CUSTOM_OPERATOR = """
import torch

@torch.library.custom_op("library::half", mutates_args=())
def half(x: torch.Tensor) -> torch.Tensor:
    with torch.device("meta"):  # A mode works in here as it does without numdiff.
        assert torch.ones(1).is_meta
    return x / 2
"""


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    root, spool = tmp_path_factory.mktemp("suite"), tmp_path_factory.mktemp("spool")
    (root / "library.py").write_text(LIBRARY)
    (root / "test_suite.py").write_text(SUITE)
    request = CollectRequest(["library:*"], ["*"], 10**6, 100)
    plugins = ["-p", "xdist", "-p", "numdiff.pytest_plugin"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
            patch.delenv(name)
        status = run_collecting(["-m", "pytest", *plugins, "-q", "-n", "1"], request, spool)
    assert status == 0
    return select_calls(spool, request, None)


def cases_of(collected, kernel):
    return [case for case in collected.snapshot.manifest.cases if case.kernel == kernel]


def test_each_test_of_a_function_is_a_case_that_names_it_though_xdist_ran_it(collected):
    tests = [case.call.test for case in cases_of(collected, "library:double")]
    assert tests == ["test_suite.py::test_double[1.0]", "test_suite.py::test_double[5.0]"]
    (product,) = cases_of(collected, "aten.mul.Tensor")
    assert (product.call.count, product.call.test) == (2, tests[0])


def test_compiled_code_is_reported_as_unseen(collected):
    assert "the kernels that torch.compile generated: 1 graph" in collected.left_out
    assert not cases_of(collected, "library:traced") and not collected.unseen


def test_threads_and_dispatch_modes_are_seen_but_no_printing_and_no_call_that_raised(collected):
    operators = {name for name in collected.snapshot.manifest.kernels if name.startswith("aten.")}
    assert operators == {"aten.mul.Tensor", "aten.exp", "aten.cos", "aten.sin", "aten.sinh"}


def test_a_spawned_child_has_the_scripts_functions_and_one_without_the_path_is_named(
    tmp_path, tmp_path_factory
):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    (tmp_path / "library.py").write_text(CUSTOM_OPERATOR)
    spool, request = (
        tmp_path_factory.mktemp("spool"),
        CollectRequest([f"{script}:step", "library:*"], [], 10**6, 9),
    )
    assert run_collecting([str(script)], request, spool) == 0
    collected = select_calls(spool, request, None)
    assert list(collected.snapshot.manifest.kernels) == ["library:half", "spawning:step"]
    (said,) = collected.unseen
    assert "', which loaded torch without the collector" in said and "import torch" not in said
    assert not collected.left_out


THREADS_AND_ENDINGS = """
import os, signal, threading
from _thread import start_new_thread
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue


def load():
    import torch

    results.put(torch.ones(2))


def serve():
    requests.get().cosh()


results, requests = SimpleQueue(), SimpleQueue()
if not os.fork():
    threading.Thread(target=load).start()
    results.get().cos()
    os._exit(0)
os.wait()
idle = ThreadPoolExecutor(1)
idle.submit(int).result()
(server := threading.Thread(target=serve)).start()
load()
x = results.get()
x @ x
idle.submit(x.tanh).result()
requests.put(x)
server.join()
start_new_thread(lambda: results.put(x.erf()), ())
results.get()
threading.setprofile(lambda *_: None)
(late := threading.Thread(target=x.sinh)).start()
late.join()

endings = [
    lambda: os.execvp("true", ["true"]),
    lambda: os._exit(0),
    *(lambda each=each: signal.raise_signal(each) for each in (signal.SIGTERM, signal.SIGKILL)),
]
for end in endings:
    if not os.fork():
        for _ in range(50):
            x.sin()
        x.new_ones(600, 600).exp()
        end()
    os.wait()
"""


@pytest.fixture(scope="module")
def threaded(tmp_path_factory):
    root, spool = tmp_path_factory.mktemp("threads"), tmp_path_factory.mktemp("spool")
    (root / "program.py").write_text(THREADS_AND_ENDINGS)
    request = CollectRequest([], ["*"], 10**6, 100)
    assert run_collecting([str(root / "program.py")], request, spool) == 0
    return select_calls(spool, request, None)


def test_a_thread_that_starts_after_torchs_import_is_collected_and_any_other_is_named(threaded):
    kernels = set(threaded.snapshot.manifest.kernels)
    assert kernels == {"aten.dot", "aten.erf", "aten.sinh", "aten.sin"}
    assert sorted(each.partition(", which")[0] for each in threaded.unseen) == [
        "any operators of __main__.serve, concurrent.futures.thread._worker",
        "any operators of the main program",
    ]


def test_counts_and_what_was_left_out_survive_every_way_of_ending(threaded):
    assert sum(case.call.count for case in cases_of(threaded, "aten.sin")) == 200
    assert threaded.left_out == ["calls that are too large for --max-size: 4 calls of aten.exp"]
