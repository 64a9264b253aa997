"""``numdiff run`` on one program, and the other commands on its snapshot."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from captures import Captured
from command import environment, numdiff
from report_schema import validate
from typer.testing import CliRunner

from numdiff.capture.tensors import to_array
from numdiff.cli.app import app
from numdiff.snapshot.integrity import digest

OPS = """
import os

import torch

ERROR = float(os.environ.get("PLANTED_ERROR", 0))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())) * (1 + ERROR)


swish = Swish.apply


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        if not grad.is_contiguous():
            raise ValueError("the gradient is strided")
        return grad * 2


def scale(x, factor=2.0, *, shift=0.0):
    return x * factor + shift


def configured(x, settings):
    return x


@torch.library.custom_op("mylib::cube", mutates_args=())
def _cube(x: torch.Tensor) -> torch.Tensor:
    return x**3 * (1 + ERROR)


@torch.library.custom_op("mylib::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x**2
"""
PLAIN = """
import torch

def Swish(x):
    return torch.nn.functional.silu(x)

def square(x):
    return x * x
"""
PROGRAM = """
import multiprocessing
import sys

print("numpy" in sys.modules or "torch" in sys.modules, sys.argv[1:])
sys.modules["xxhash"] = None  # As in an environment that has nothing of numdiff's.
import torch

import numdiff
from mylib.ops import Dense, _cube as cube, configured, scale as renamed, swish

torch.manual_seed(0)
weight, x = torch.randn(160, 128), torch.randn(4, 160, requires_grad=True)
for _ in range(3):
    y = swish(x @ weight)
y.backward(y.detach())
print(x.grad.flatten().tolist()[::99])
Dense.apply(x)
cube(x)  # It has no derivative.
with torch.no_grad():
    torch.randn(1, 160) @ weight
    weight.t() @ weight
    renamed(torch.randn(3, 5).t(), 3.0, shift=1.0)
    configured(x, object())
    torch.ops.mylib.square(x)
    for length in range(1, 21):
        torch.randn(2, length).softmax(-1)
    torch.linalg.svd(torch.randn(4, 4))
    torch.set_float32_matmul_precision("medium")
    torch.randn(3, 3) @ torch.randn(3, 3)
child = multiprocessing.get_context("fork").Process(target=lambda: torch.randn(7).erf_())
child.start()
child.join()
model = torch.nn.Tanh()
with numdiff.record(model, "recorded"):
    model(x)
sys.exit(3)
"""
TWINS = ("--function", "mylib.ops:Swish=mylib.plain:Swish", "--function", "mylib.ops:square=mylib.plain:*")
FUNCTIONS = ("--function", "mylib.ops:*", *TWINS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("program")
    (root / "mylib").mkdir()
    for name, text in {"mylib/ops.py": OPS, "mylib/plain.py": PLAIN, "train.py": PROGRAM}.items():
        (root / name).write_text(text)
    return root


@pytest.fixture(scope="module")
def ran(folder):
    functions = (*FUNCTIONS, "--function", "mylib.ops:scale=absent:scale")
    options = ("-o", "old", *functions, "--ops", "mm,_softmax,erf_,*svd,normal_,mylib::*,absent", "--jobs", 1)
    return numdiff(
        "run",
        *options,
        "--",
        "train.py",
        "--jobs",
        "2",
        cwd=folder,
        env={"PYTEST_CURRENT_TEST": ""},
        status=3,
    )


@pytest.fixture(scope="module")
def old(folder, ran):
    return Captured(folder / "old")


@pytest.fixture(scope="module")
def new(folder, old):
    """A replay in two shards, without the script, of code with an error."""
    (folder / "train.py").unlink()
    for shard in (1, 2):
        options = ("--inputs-from", "old", *FUNCTIONS, "--shard", f"{shard}/2", "--jobs", 1)
        numdiff("capture", *options, "-o", shard, cwd=folder, env={"PLANTED_ERROR": "0.01"}, status=0)
    assert inside("merge", folder / "1", folder / "2", "-o", folder / "new").exit_code == 0
    return Captured(folder / "new")


def inside(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "300"})


def report(*arguments):
    found = json.loads(inside(*arguments, "--json", "-").stdout)
    validate(found)
    return found


def line_of(text):
    return next(number for number, line in enumerate(PROGRAM.splitlines(), 1) if text in line)


def test_the_program_has_its_own_arguments_output_and_results(ran):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(160, 128, generator=generator), torch.randn(4, 160, generator=generator)
    h = x @ weight
    gradient = (h * h.sigmoid() * h.sigmoid() * (1 + h * (1 - h.sigmoid()))) @ weight.T
    assert ran.stdout == f"False ['--jobs', '2']\n{gradient.flatten().tolist()[::99]}\n"


def test_a_case_has_the_real_inputs_the_line_and_the_count(old):
    (case,) = old.cases("mylib.ops:Swish")
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(160, 128, generator=generator), torch.randn(4, 160, generator=generator)
    assert torch.equal(old.tensors("mylib.ops:Swish", "inputs")["x"], x @ weight)
    assert case["call"]["sites"] == [f"train.py:{line_of('swish(x @')}: y = swish(x @ weight)"]
    assert case["call"]["count"] == old.manifest["kernels"]["mylib.ops:Swish"]["calls"] == 3
    assert set(case["backends"]["own"]["tensors"]) == {"output", "grad.x", "grad_broadcast.x"}
    assert all("noise" in entry for entry in case["reference"]["tensors"].values())


def test_a_renamed_function_keeps_its_strides_and_plain_arguments(old):
    inputs = old.run("mylib.ops:scale", "inputs")
    assert inputs["tensors"]["x"]["stride"] == [1, 5] and inputs["values"] == {"factor": 3.0, "shift": 1.0}
    x = old.tensors("mylib.ops:scale", "inputs")["x"]
    assert torch.equal(old.tensors("mylib.ops:scale", "own")["output"], x * 3 + 1)


def test_only_the_picked_operators_are_cases_and_a_child_process_counts(old):
    operators = {name for name in old.manifest["kernels"] if ":" not in name}
    assert operators == {"aten.mm", "aten._softmax", "aten.erf_", "aten._linalg_svd", "mylib.cube"}
    before = old.tensors("aten.erf_", "inputs")["self"]
    assert torch.equal(old.tensors("aten.erf_")["output"], before.erf())


def test_singular_vectors_are_not_judged_since_their_signs_are_free(old):
    matrix = old.tensors("aten._linalg_svd", "inputs")["A"]
    (result,) = old.tensors("aten._linalg_svd").values()
    assert torch.equal(result, torch.linalg.svd(matrix).S)


def test_an_operator_without_a_derivative_is_captured_forward_and_that_is_said(ran, old):
    run = old.run("mylib.cube", "own")
    assert list(run["tensors"]) == ["output"] and "failure" not in run
    assert "only the forward pass is captured" in ran.stderr
    assert (
        "left out: backward passes that raised an exception: of mylib.cube" in inside("show", old.path).stdout
    )


def test_a_call_that_refuses_a_broadcast_gradient_loses_only_that_pass(ran, old, new):
    for side in (old, new):
        run = side.run("mylib.ops:Dense", "own")
        assert list(run["tensors"]) == ["output", "grad.x"] and "failure" not in run
    assert "the gradient is strided" in ran.stderr
    assert (
        "broadcast gradient that raised an exception: of mylib.ops:Dense" in inside("show", old.path).stdout
    )


def test_growing_shapes_are_sampled(old):
    lengths = [case["inputs"]["tensors"]["self"]["shape"][1] for case in old.cases("aten._softmax")]
    assert lengths == [1, 2, 3, 4, 8, 16]
    assert old.manifest["kernels"]["aten._softmax"]["calls"] == 20


def test_a_shared_weight_and_its_transpose_are_stored_once_also_by_a_replay(old, new):
    weight = torch.randn(160, 128, generator=torch.Generator().manual_seed(0))
    for side in (old, new):
        cases = side.cases("aten.mm")
        entries = [entry for case in cases for entry in case["inputs"]["tensors"].values()]
        files = [entry["file"] for entry in entries if sorted(entry["shape"]) == [128, 160]]
        assert len(files) == 5 and len(set(files)) == 1
        both = next(case for case in cases if case["params"]["self"] == "128x160")
        assert torch.equal(side.load(both["backends"]["eager"]["tensors"]["output"]), weight.t() @ weight)
        transpose = both["inputs"]["tensors"]["self"]
        assert transpose["stride"] == [1, 128] and transpose["digest"] == digest(to_array(weight.t()))
        assert inside("show", side.path, "--check").exit_code == 0


def test_a_call_is_replayed_under_the_flags_that_the_program_had_set(new):
    flags = {
        case["params"]["self"]: case["backends"]["eager"].get("flags", {}) for case in new.cases("aten.mm")
    }
    assert flags["3x3"]["float32_matmul_precision"] == "medium" and flags["4x160"] == {}


def test_it_says_what_it_left_out_and_whose_data_it_holds(ran, old):
    for said in (ran.stderr, inside("show", old.path).stdout):
        assert "left out: all but a sample of similar calls: 14 calls of aten._softmax" in said
        assert "left out: calls with an argument of type object: 1 call of mylib.ops:configured" in said
        assert re.search(r"left out: random operators: \d+ calls of aten.normal_", said)
        assert "left out: any calls after the program's exit with status 3" in said
    assert "WARNING --ops absent matches no operator" in ran.stderr
    assert re.search(r"the program has ended.*\n.*--max-cases shortens this.*\n.*\ncapturing", ran.stderr)
    assert not list(old.path.parent.glob("old-calls-*"))
    assert "the program's own activations and weights" in ran.stderr
    assert (
        "--inputs-from old" in ran.stderr and "--import-path" not in ran.stderr
    )  # Nothing installed is pinned.
    assert "y = swish(x @ weight) (3 calls)" in inside("show", old.path, "mylib.ops:Swish/*").stdout


def test_a_recording_is_made_without_numdiffs_dependencies(folder, ran):
    shown = inside("show", folder / "recorded", "--check")
    assert shown.exit_code == 0 and "PASSED  the digests of" in shown.stdout


def test_a_twin_that_cannot_be_imported_costs_only_its_reference(ran, old):
    assert "cannot load absent" in ran.stderr and old.tensors("mylib.ops:scale", "own")
    assert "cannot load absent" in old.run("mylib.ops:scale", "reference")["failure"]["message"]


def test_verify_holds_a_function_or_custom_operator_to_its_twin_and_cannot_judge_one_without(old):
    findings = report("verify", old.path, "--only", "mylib.ops:*")["findings"]
    passed = {(each["id"].partition("/")[0], each["passed"]) for each in findings}
    assert passed == {
        ("mylib.ops:Swish", True),
        ("mylib.ops:square", True),
        ("mylib.ops:scale", None),
        ("mylib.ops:Dense", None),
    }


def test_compare_names_the_faults_with_their_lines_and_the_most_frequent_first(old, new):
    found = report("compare", old.path, new.path)
    failed = {re.sub("/.*/", " ", each["id"]): each for each in found["findings"] if not each["passed"]}
    assert set(failed) == {"mylib.ops:Swish grad.x", "mylib.ops:Swish grad_broadcast.x", "mylib.cube output"}
    assert failed["mylib.cube output"]["called_at"].startswith(f"train.py:{line_of('cube(x)')}: cube(")
    assert any(note.startswith("not collected from the program: ") for note in found["notes"])
    rows = re.findall(r"^(mylib\S+) +(\d+) ", inside("compare", old.path, new.path).stdout, re.MULTILINE)
    assert rows[:2] == [("mylib.ops:Swish", "3"), ("mylib.cube", "1")]
    assert inside("release", old.path, new.path).exit_code == 1


def test_a_repro_script_shows_the_fault(folder, old, new):
    id = f"mylib.ops:Swish/{old.cases('mylib.ops:Swish')[0]['key']}/own/grad.x"
    assert inside("explain", old.path, new.path, id, "--repro", folder / "bug.py").exit_code == 1
    variables = environment(PLANTED_ERROR="0.01", PYTHONPATH="")
    done = subprocess.run(
        [sys.executable, "bug.py"], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith("FAULT: ")


def test_a_replay_imports_nothing_that_the_command_line_does_not_name(folder, old):
    for command in (["capture", "--inputs-from"], ["check", "--baseline"]):
        refused = inside(*command, old.path)
        assert refused.exit_code == 2 and "--function mylib.ops:Swish=mylib.plain:Swish" in refused.output


def test_check_calls_no_absent_or_unsafe_operator_or_function_and_finds_them_missing(folder, old):
    baseline = Path(shutil.copytree(old.path, folder / "edited"))
    (folder / "unnamed.py").write_text("open('imported', 'w')")
    manifest = old.manifest
    names = [
        "aten.gone",
        "aten.from_file",
        "aten.save",
        "c10d.allreduce_",
        "mylib.ops:os.system",
        "unnamed:f",
    ]
    for name, case in zip(
        names, [each for each in manifest["cases"] if "softmax" in each["kernel"]], strict=True
    ):
        case["kernel"] = name
        case["backends"] = {"eager" if name.startswith("aten") else "own": case["backends"]["eager"]}
        manifest["kernels"][name] = manifest["kernels"]["aten._softmax"] | {"target": "unnamed"}
    (baseline / "manifest.json").write_text(json.dumps(manifest))
    done = numdiff(
        "check", "--baseline", baseline, *FUNCTIONS, "--jobs", 1, "--json", "-", cwd=folder, status=1
    )
    findings = json.loads(done.stdout)["findings"]
    failed = {each["id"].partition("/")[0]: each for each in findings if not each["passed"]}
    assert {name: each["verdict"] for name, each in failed.items()} == dict.fromkeys(names, "missing")
    assert "has no operator aten.gone" in failed["aten.gone"]["reason"]
    assert "is not called" in failed["aten.from_file"]["reason"]
    assert not (folder / "imported").exists()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run", "give the program after --"),
        ("run -- python mylib/ops.py", "leave the interpreter out"),
        ("run -- absent.py", "there is no script absent.py"),
        ("run --max-size lots -- mylib/ops.py", "--max-size takes a size such as 500MB"),
        ("run --function mylib -- mylib/ops.py", "--function takes MODULE:NAME"),
        ("run --device gpu -- mylib/ops.py", "cuda"),
        ("run --ops mm --no-ops -- mylib/ops.py", "contradict"),
        ("run -o old -- mylib/ops.py", "--force"),
        ("run --python absent-python -- mylib/ops.py", "absent-python"),
        ("capture softmax --function mylib.ops:scale", "--function is for 'numdiff run'"),
        ("capture --inputs-from old --function mylib.ops:* --set n=3", "holds a program's calls"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_runs(folder, old, monkeypatch, line, said):
    monkeypatch.chdir(folder)
    refused = inside(*line.split())
    assert refused.exit_code == 2 and said in refused.output


def test_a_command_without_resume_does_not_advise_it(folder, old, monkeypatch):
    monkeypatch.chdir(folder)
    Path("cut").mkdir()
    Path("cut/manifest.json").write_text(json.dumps(old.manifest | {"complete": False, "cases": []}))
    for line in (
        ("run", "-o", "cut", "mylib/ops.py"),
        ("check", "-o", "cut", "--baseline", "old", *FUNCTIONS),
    ):
        refused = inside(*line)
        assert refused.exit_code == 2 and "is writing it: replace it with --force" in refused.output


def test_a_program_that_computes_nothing_leaves_no_snapshot(tmp_path):
    (tmp_path / "idle.py").write_text("print(input())")
    done = numdiff("run", "-o", "old", "--", "idle.py", cwd=tmp_path, input="hello", status=2)
    assert done.stdout == "hello\n" and "no call was collected" in done.stderr
    assert not (tmp_path / "old").exists()


INTERRUPTING = """
import os, signal, time
from pathlib import Path

import torch


def first(x):
    return x + 1


def second(x):
    if __name__ != "__main__" and Path("pid").exists():
        while not Path("old/journal.jsonl").read_text():
            time.sleep(0.01)
        os.kill(int(Path("pid").read_text()), signal.SIGINT)
        time.sleep(600)
    return x.sigmoid().add_(1)  # Its backward pass raises.


if __name__ == "__main__":
    Path("pid").write_text(str(os.getppid()))
    first(torch.ones(64)), second(torch.full((2,), 2.0, requires_grad=True))
"""


def test_an_interrupted_capture_is_finished_by_the_printed_command_without_the_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(INTERRUPTING)
    options = ("-o", "old", "--function", "__main__:*", "--no-ops", "--no-noise", "--jobs", 1)
    cut = numdiff(
        "run", *options, "--", "src/train.py", cwd=tmp_path, status=130, preexec_fn=as_in_a_terminal
    )
    (reminder,) = tmp_path.glob("old-calls-*/finish.txt")
    assert reminder.read_text() in cut.stderr
    (tmp_path / "pid").unlink()
    again = inside("run", "-o", tmp_path / "old", "--", tmp_path / "src/train.py")
    assert again.exit_code == 2 and "--resume" not in again.output
    assert f"finish it with the command in {reminder.relative_to(tmp_path)}, replace" in again.output
    assert "the finish.txt that 'numdiff run' left" in inside("show", tmp_path / "old").output
    done = numdiff(*shlex.split(reminder.read_text().splitlines()[1])[1:], cwd=tmp_path, status=0)
    assert "1 already stored" in done.stdout
    assert "--no-noise --import-path src --inputs-from old -o old-new" in done.stdout
    old = Captured(tmp_path / "old")
    assert old.manifest["complete"] and "inputs_from" not in old.manifest["request"]
    assert old.cases("train:second")[0]["call"]["no_backward"] and old.tensors("train:second", "own")
    assert not (tmp_path / "pid").exists()


PREEMPTED = """
import os, signal, sys, time

import lib, torch

lib.f(torch.ones(2))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(60)
"""


def test_a_program_that_ends_cleanly_on_sigterm_has_its_own_status_and_its_calls_are_stored(tmp_path):
    for folder in ("my src", "tmp"):
        (tmp_path / folder).mkdir()
    (tmp_path / "my src/lib.py").write_text("def f(x):\n    return x.sin()\n")
    (tmp_path / "my src/train.py").write_text(PREEMPTED)
    options = ("-o", "old", "--function", "lib:f", "--no-ops", "--", "my src/train.py")
    done = numdiff("run", *options, cwd=tmp_path, env={"TMPDIR": str(tmp_path / "tmp")}, status=0)
    (reminder,) = tmp_path.glob("old-calls-*/finish.txt")
    assert reminder.read_text() in done.stderr and str(tmp_path / "my src") in done.stderr
    assert "left out: any calls that the program gave up when it was sent SIGTERM" in done.stderr
    assert len(Captured(reminder.parent).cases("lib:f")) == 1
    assert not (tmp_path / "old").exists() and not list((tmp_path / "tmp").iterdir())


@pytest.mark.gpu
def test_on_a_gpu_the_backward_thread_and_arguments_on_the_host_are_collected(tmp_path):
    lines = [
        "import torch",
        "x = torch.randn(8, 8, device='cuda', requires_grad=True)",
        "y = x.tanh() * torch.tensor(2.0)",
        "y.backward(y.detach())",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    numdiff("run", "-o", "old", "--jobs", 1, "--", "train.py", cwd=tmp_path, status=0)
    old = Captured(tmp_path / "old")
    assert old.cases("aten.tanh_backward")[0]["call"]["sites"] == [f"train.py:4: {lines[3]}"]
    assert old.cases("aten.mul.Tensor")[0]["call"]["on_host"] == ["other"]
    assert inside("verify", old.path).exit_code == 0
