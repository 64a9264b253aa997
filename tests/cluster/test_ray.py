"""Captures and comparisons on a real two-node cluster."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest
from captures import Captured, capture, digests, write_kernels
from command import command_line, environment, numdiff
from object_store import running_store, url
from ray_cluster import running_cluster, sandbox, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the tests find Ray's processes in /proc"),
]

KERNELS = """
from pathlib import Path
from helpers.scaling import scaled

LOG = Path(LOGS)
SHIFT = float((Path(__file__).parent / "shift.txt").read_text())

def inputs(rows, dtype, rng):
    return {"x": rng.normal((rows, 33), dtype=dtype).requires_grad_()}

def softmax(x):
    node = os.environ.get("NODE")
    with open(LOG / "calls", "a") as calls:
        print(node, os.getpid(), len(x), x.dtype, __file__, file=calls)
    if node and (LOG / "hold").exists():  # The second node never finishes a case, and the head waits for its end.
        (LOG / f"at-{node}").touch()
        while node == "second" or (LOG / "hold").exists():
            time.sleep(0.05)
    return scaled(x + SHIFT).softmax(-1)

def crash(x):
    with open(LOG / "crashes", "a") as crashes:
        print("once", file=crashes)
    os.abort()

sweep = {"rows": [3, 50, 3000], "dtype": [torch.float32, torch.bfloat16]}
soft = Kernel("soft", inputs=inputs, backends={"eager": softmax}, sweep=sweep)
crashing = Kernel("crashing", inputs=vector, backends={"eager": lambda x: x.sin(), "bad": crash})
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "logs").mkdir()
    (folder / "helpers").mkdir()
    (folder / "helpers/__init__.py").touch()
    (folder / "helpers/scaling.py").write_text("def scaled(x):\n    return x * 1.5\n")
    (folder / "shift.txt").write_text("0.25")
    write_kernels(folder, KERNELS.replace("LOGS", repr(str(folder / "logs"))))
    return folder


@pytest.fixture(scope="module")
def local(project):
    return capture("kernels.py", project / "local", cwd=project, status=1)


@pytest.fixture
def logs(project, local):
    for file in (project / "logs").iterdir():
        file.unlink()
    return project / "logs"


def without_nodes(captured):
    """Tracebacks of crashes name threads by address."""
    cases = captured.manifest["cases"]
    for case in cases:
        case.pop("node", None)
        for run in case["backends"].values():
            run.get("failure", {}).pop("traceback", None)
    return cases


def tensor_files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.safetensors")}


def test_losing_a_node_costs_only_its_running_case_and_changes_no_bit(cluster, project, local, logs):
    (logs / "hold").touch()
    command = command_line("capture", "kernels.py", "-o", "spread", "--ray", cluster.address)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=project, env=environment(**cluster.env), **options) as driver:
        try:
            until(
                lambda: len(list(logs.glob("at-*"))) == 2 or driver.poll() is not None, "a case on each node"
            )
            cluster.ask("kill second")
            (logs / "hold").unlink()
            said = driver.communicate(timeout=600)[0]
        finally:
            driver.kill()
    cluster.ask("add second")
    assert driver.returncode == 1 and "1 of 8 runs FAILED" in said, said
    spread = Captured(project / "spread")
    assert tensor_files(spread.path) == tensor_files(local.path)
    assert without_nodes(spread) == without_nodes(local)
    assert spread.manifest["kernels"] == local.manifest["kernels"]
    assert all(case["device"] == "cpu" and "127.0.0.1" in case["node"] for case in spread.manifest["cases"])
    assert (logs / "crashes").read_text() == "once\n"

    calls = [line.split() for line in (logs / "calls").read_text().splitlines()]
    assert [node for node, *_ in calls].count("second") == 1
    assert len({pid for node, pid, *_ in calls if node == "head"}) < 6, (
        "workers serve several of the six cases"
    )
    assert not any(file.startswith(str(project)) for *_, file in calls), "the nodes ran their own copies"


def test_nodes_upload_to_the_store_and_replay_inputs_that_only_the_driver_sees(
    cluster, project, local, tmp_path
):
    pytest.importorskip("moto")
    with running_store() as store:
        # Each process resolves this path in its own working directory.
        options = ["--inputs-from", "/proc/self/cwd/local", "--ray", cluster.address, "--no-space-check"]
        capture(f"{project}/kernels.py:soft", url("ray"), *options, cwd=project, env=cluster.env)
        stored = Captured(store.download("ray", tmp_path))
        assert digests(stored) == {
            key: each for key, each in digests(local).items() if key[0].startswith("soft")
        }
        assert tensor_files(tmp_path).items() <= tensor_files(local.path).items()
        assert stored.manifest["kernels"]["soft"]["target"] == f"{project}/kernels.py:soft"


def test_a_node_with_other_software_is_named_and_not_mixed_in(cluster, project, logs, tmp_path):
    source = f"""
        from pathlib import Path
        node, logs = os.environ["NODE"], Path({str(logs)!r})
        if (logs / "planner").exists() and (logs / "planner").read_text() != node:
            torch.__version__ = "9.9.9"
        else:
            (logs / "planner").write_text(node)

        def wait_for_the_refusal(x):
            time.sleep(600)

        kernel = Kernel("k", inputs=lambda n, rng: vector(rng), backends={{"eager": wait_for_the_refusal}},
                        sweep={{"n": [1, 2, 3]}})
    """
    kernels = write_kernels(tmp_path, textwrap.dedent(source))
    refused = capture(kernels, tmp_path / "mixed", "--ray", cluster.address, env=cluster.env, status=2)
    assert "the Ray node 127.0.0.1" in refused.said and "torch.version is 9.9.9 there" in refused.said
    assert not refused.manifest["complete"]


@pytest.fixture(scope="module")
def changed(project, local):
    """The local snapshot with a wrong element, a rounding error and a lost file."""
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(local.path, project / "changed")
    for key, factor in (("rows=50,dtype=float32", 2), ("rows=3000,dtype=float32", 1 + 2e-7)):
        tensors = load_file(folder / f"soft/{key}/eager-fwd.safetensors")
        save_file({"output": tensors["output"] * factor}, folder / "edited")
        (folder / "edited").replace(folder / f"soft/{key}/eager-fwd.safetensors")
    (folder / "soft/rows=3,dtype=bfloat16/eager-bwd.safetensors").unlink()
    return folder


def test_compare_gives_the_local_report_whether_or_not_nodes_see_the_files(cluster, project, changed):
    arguments = ("compare", "/proc/self/cwd/local", "changed", "--json", "-")
    here = numdiff(*arguments, cwd=project, status=1)
    there = numdiff(*arguments, "--ray", cluster.address, cwd=project, env=cluster.env, status=1)
    assert {"identical", "close", "values", "corrupt"} <= set(json.loads(here.stdout)["counts"])
    assert (there.stdout, there.stderr) == (here.stdout, here.stderr)


def test_ray_local_stays_on_this_machine_and_ends_its_processes(project, changed):
    arguments = ("compare", project / "local", changed, "--only", "soft/rows=50*", "--html", "-")
    with sandbox() as box:
        there = numdiff(*arguments, "--ray", "local", cwd=box.folder, env=box.env, status=1)
    assert there.stdout == numdiff(*arguments, status=1).stdout


HUNGRY = """
import time
import ray  # Before numdiff can set its variables.
from numdiff.cluster.session import as_task, connected, spread

attempts, needs = [], {"CPU": 1}
with connected("local"):
    print(sorted({"working_dir", "py_executable"} & set(ray.get_runtime_context().runtime_env)))
    task = as_task(lambda seconds: time.sleep(seconds), needs)
    [(_, result)] = spread([600], lambda item, _: attempts.append(item) or task.remote(item), needs)
print("attempts:", len(attempts), type(result).__name__)
"""


@pytest.mark.skipif("NUMDIFF_RAY_MEMORY" not in os.environ, reason="slow: set NUMDIFF_RAY_MEMORY=1 to run it")
def test_a_task_that_is_out_of_memory_gets_four_attempts_and_uv_uploads_nothing():
    """To this memory monitor every task is too large. Ray knows ``uv run`` by the parent's command line."""
    monitor = {"RAY_memory_monitor_refresh_ms": "50", "RAY_memory_usage_threshold": "0.0001"}
    with sandbox() as box:
        (box.folder / "hungry.py").write_text(HUNGRY)
        (box.folder / "run").write_text(f"{shlex.quote(sys.executable)} hungry.py\nexit $?\n")
        options = {"cwd": box.folder, "env": environment(**box.env | monitor), "capture_output": True}
        result = subprocess.run(["uv", "run"], executable="/bin/sh", text=True, timeout=300, **options)
    assert {"[]", "attempts: 4 OutOfMemoryError"} <= set(result.stdout.splitlines()), result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ray", "nonsense"], "--ray takes local, auto, HOST:PORT"),
        (["--ray", "local", "--device", "cuda:1"], "Ray chooses each GPU"),
    ],
)
def test_a_wrong_request_is_refused_before_ray_starts(tmp_path, options, message):
    assert message in numdiff("capture", "softmax", "-o", tmp_path / "out", *options, status=2).stderr
