"""The scripts run on the faulty kernels and on the fixed ones, mostly where importing numdiff fails."""

import ast
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from captures import capture, write_kernels
from command import environment
from safetensors.torch import load_file, save_file

import numdiff
from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.plan.cases import plan_tasks
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.report import explanation, json_report, page
from numdiff.report.repro.script import _seed, write_repro
from numdiff.snapshot.manifest import FORMAT, Case, Manifest, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.serde import to_json
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.tensors import MemoryStore

KERNELS = """
import collections, itertools
import triton
import triton.language as tl

BROKEN = {broken}
Both = collections.namedtuple("Both", "x layer")

def kernel(name, good, bad, inputs=lambda rng: {{"x": rng.normal((32, 70)).requires_grad_()}}, **more):
    return Kernel(name, inputs=inputs, backends={{"eager": good, "fast": bad if BROKEN else good}}, **more)

@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, mask=at < n) * 2, mask=at < {end})

def launch(x):
    y, block = torch.empty_like(x), 64 if BROKEN else 32
    double[(triton.cdiv(len(x), block),)](x, y, len(x), block)
    return y

def truncate(x):
    return (x.view(torch.int32) & -65536).view(torch.float32).bfloat16()

def views(rng):
    x = rng.normal((20, 30))
    return {{"a": x[1:].t(), "b": x[:-1].t(), "c": rng.normal(1).expand(19)}}

def by_layout(a, b, c):
    strided = a.stride() == (1, 30) and a.data_ptr() == b.data_ptr() + 120 and c.stride() == (0,)
    return a + b + c + strided

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * ctx.x * dy[0, 0]

class Scribble(Square):
    @staticmethod
    def backward(ctx, dy):
        dx = 2 * ctx.x * dy
        ctx.x.data.mul_(1 if dy.is_contiguous() else 0)
        return dx

class Linear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x * getattr(self, "factor", 1))

def linear(factor):
    layer = Linear(70, 9)
    layer.factor = factor
    return layer

def flagged(x):
    return x * (1.5 if torch.backends.cuda.matmul.allow_tf32 else 1)

CALLS = itertools.count()

def racing(x):
    return x * (1.01 if next(CALLS) % 3 == 1 else 1)

def pair(x, factor=1):
    return {{"y": x.sin(), "more": (x.cos() * factor, 3 * factor, 0.5 * factor)}}

kernels = [
    kernel("race", lambda x: x * 1, racing, lambda rng: {{"x": rng.normal(40)}}),
    kernel("compiled", numdiff.compiled(linear(1), backend="aot_eager"),
           numdiff.compiled(linear(2), backend="aot_eager"), reference=False),
    *(kernel(name, pair, lambda x: pair(x, 2)) for name in ("nested", "count", "number")),
    kernel("untouched", lambda x: x.add_(1) * 1, lambda x: x + 1, lambda rng: {{"x": rng.normal(9)}}),
    kernel("broadcast", lambda x: x * 2, lambda x: x * 3),
    kernel("complex", lambda x: x * 2, lambda x: x.conj() * 2,
           lambda rng: {{"x": torch.complex(rng.normal(20).double(), rng.normal(20).double()).conj()}}),
    kernel("sparse", lambda x: x * 2, lambda x: x * 3, lambda rng: {{"x": rng.normal((6, 6)).relu().to_sparse()}}),
    kernel("blocks", lambda x: x.values() * 2, lambda x: x.values() * (3 if x.values().dim() == 3 else 2),
           lambda rng: {{"x": rng.normal((6, 6)).to_sparse_bsr((2, 3))}}),
    kernel("parameter", lambda x: x * 2, lambda x: x * (2 + isinstance(x, torch.nn.Parameter)),
           lambda rng: {{"x": torch.nn.Parameter(rng.normal(9))}}),
    kernel("scribble", lambda x: x * x, lambda x: Scribble.apply(x)),
    kernel("arguments", lambda x, by, **_: x[0] * by["a"], lambda x, by, **_: x[1] * by["a"],
           lambda rng: {{"x": [rng.normal(9), rng.normal(9)], "by": {{"a": 2.5}}, "in": (torch.half, -torch.inf)}}),
    Kernel("tail", inputs=lambda n, rng: {{"x": rng.normal(n)}}, backends={{"fast": launch}},
           sweep={{"n": [64, 70]}}, reference=lambda x: x * 2),
    kernel("bias", lambda x: x.bfloat16(), truncate, lambda rng: {{"x": rng.normal((64, 64))}}, reference=lambda x: x),
    kernel("dtype", lambda x: x.sin(), lambda x: x.sin().double()),
    kernel("nan", lambda x: x.abs().log(), lambda x: x.log()),
    kernel("crash", lambda x: x + 1, lambda x: x[99]),
    kernel("layout", lambda a, b, c: a + b + c, by_layout, views),
    kernel("upstream", lambda x: x * x, lambda x: Square.apply(x)),
    kernel("weights", linear(1), linear(2)),
    kernel("mutation", lambda x: x + 1, lambda x: x.add_(1), lambda rng: {{"x": rng.normal(9)}}),
    kernel("unwritten", lambda x: x * 0, lambda x: torch.empty_like(x).detach(), lambda rng: {{"x": rng.normal(9)}}),
    kernel("lost", lambda x, y: x + y, lambda x, y: x + y.detach(),
           lambda rng: {{name: rng.normal(9).requires_grad_() for name in "xy"}}),
    kernel("flags", lambda x: x * 1, flagged),
    kernel("integers", lambda x: x.argmax(1), lambda x: x.argmin(1)),
    kernel("objects", lambda both: both.layer(both.x), lambda both: both.layer(-both.x),
           lambda n, rng: {{"both": Both(rng.normal((8, n)), torch.nn.Linear(n, 5))}}, sweep={{"n": [6]}}),
    kernel("jagged", lambda x: x * 2, lambda x: x * 3,
           lambda rng: {{"x": torch.nested.nested_tensor_from_jagged(rng.normal((9, 4)), torch.tensor([0, 2, 9]))}}),
]
"""
FAULTS = {
    "race": "output",
    "compiled": "grad.param.weight",
    "nested": "grad.x",
    "count": "output.more.1",
    "number": "output.more.2",
    "untouched": "mutated.x",
    "broadcast": "grad_broadcast.x",
    "complex": "output",
    "sparse": "output",
    "blocks": "output",
    "parameter": "output",
    "scribble": "mutated.x (in the broadcast pass)",
    "arguments": "output",
    "tail": "output",
    "bias": "output",
    "dtype": "output",
    "nan": "output",
    "crash": None,
    "layout": "output",
    "upstream": "grad.x",
    "weights": "grad.param.weight",
    "mutation": "mutated.x",
    "unwritten": "output",
    "lost": "grad.y",
    "flags": "output",
    "integers": "output",
    "objects": "output",
    "jagged": "output",
}
INSTALLED, STATES = ("number", "softmax", "verify"), ("broken", "fixed")
# Far nearer to the good result than to the bad one, but too noisy for float32.
NEARLY = """
noisy = lambda x: x * (2 + 6e-5 * (-1) ** torch.arange(70))
broadcast = Kernel("broadcast", inputs=vector, backends={"fast": noisy})
"""
# torch is imported once, and each script runs in a fork, which keeps the test quick.
RUNNER = """
import gc, json, os, runpy, sys, traceback
os.environ["TRITON_INTERPRET"] = "1"
sys.modules["numdiff"] = None
import torch, torch._dynamo, torch._inductor.config, safetensors.torch, triton.runtime.interpreter
torch.compile(lambda: None, backend="aot_eager")  # As the kernels' files do. It imports 400 modules.
gc.freeze()
statuses = []
for sys.argv in json.loads(sys.argv[1]):
    if os.fork() == 0:
        if sys.argv[0] == "installed":
            del sys.modules["numdiff"], sys.argv[0]
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            code = getattr(error, "code", 1)
            print(sys.argv, code)
            os._exit(1 if isinstance(code, str) else code)
        os._exit(0)
    statuses.append(os.waitstatus_to_exitcode(os.wait()[1]))
print(json.dumps(statuses))
"""


def run_scripts(folder, lines):
    command = [sys.executable, "-u", "-c", RUNNER, json.dumps(lines)]
    done = subprocess.run(
        command, cwd=folder, env=environment(OMP_NUM_THREADS="1"), capture_output=True, text=True
    )
    return json.loads(done.stdout.splitlines()[-1]), done.stdout + done.stderr


def failure(result, kernel):
    return next(each for each in result.failures if (each.kernel, each.name) == (kernel, FAULTS[kernel]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("repro")
    options = ("--repeat", "2", "--set", "rows=5", "--set", "cols=127", "--dtype", "float32")
    fixed = write_kernels(root, KERNELS.format(broken=False, end="n"), "fixed.py")
    broken = write_kernels(root, KERNELS.format(broken=True, end="n // BLOCK * BLOCK"), "broken.py")
    capture(fixed, root / "old", "softmax", *options)
    capture(broken, root / "new", "softmax", *options, "--inputs-from", root / "old", "--tf32", status=1)
    return root


@pytest.fixture(scope="module")
def result(folder):
    """A built-in kernel has no fault, so one is planted in the old side's stored output."""
    file = next((folder / "old" / "softmax").glob("*cols=127*/triton-fwd.safetensors"))
    save_file({"output": load_file(file)["output"] * 2}, file)
    return numdiff.compare(
        folder / "old", folder / "new", policy=[numdiff.Rule(match="softmax/*", rtol=0.01)]
    )


@pytest.fixture(scope="module")
def statuses(folder, result):
    lines = {}
    for kernel in FAULTS:
        write_repro(result, failure(result, kernel), str(folder / "out" / f"{kernel}.py"))
        lines |= {
            (kernel, "broken"): [f"out/{kernel}.py"],
            (kernel, "fixed"): [f"out/{kernel}.py", "fixed.py"],
        }
    built_in = next(each for each in result.failures if each.kernel == "softmax")
    write_repro(result, built_in, str(folder / "a" / "bug.py"))
    source = shutil.copytree(folder / "a", folder / "b") / "bug_code" / "kernels" / "softmax.py"
    source.write_text(source.read_text().replace("/ total[:, None]", "* 2 / total[:, None]"))
    lines |= {("softmax", "broken"): ["a/bug.py"], ("softmax", "fixed"): ["b/bug.py"]}
    script = folder / "out" / "flags.py"
    off = script.read_text().replace("torch.backends.cuda.matmul.allow_tf32 = True", "")
    script.with_name("off.py").write_text(off)
    lines["flags", "fixed"] = ["out/off.py"]
    write_repro(verified := numdiff.verify(folder / "new"), failure(verified, "bias"), str(folder / "v.py"))
    lines |= {("verify", "broken"): ["v.py"], ("verify", "fixed"): ["v.py", "fixed.py"]}
    lines["absent"] = ["out/nan.py", "nowhere.py"]
    for name in INSTALLED:
        lines |= {("installed", name, state): ["installed", *lines[name, state]] for state in STATES}
    write_kernels(folder, NEARLY, "nearly.py")
    lines["nearly"] = ["installed", "out/broadcast.py", "nearly.py"]
    codes, said = run_scripts(folder, list(lines.values()))
    return dict(zip(lines, codes, strict=True)), said


@pytest.mark.parametrize("kernel", [*FAULTS, "softmax", "verify"])
def test_it_fails_while_the_fault_is_there_and_passes_once_fixed(statuses, kernel):
    codes, said = statuses
    assert (codes[kernel, "broken"], codes[kernel, "fixed"]) == (1, 0), said


@pytest.mark.parametrize("kernel", INSTALLED)
def test_it_does_so_too_where_numdiff_is_installed(statuses, kernel):
    codes, said = statuses
    assert [codes["installed", kernel, state] for state in STATES] == [1, 0], said


def test_there_it_fails_what_compare_fails(statuses):
    good = torch.full([32, 70], 2.0)
    with pytest.raises(AssertionError, match="values"):
        numdiff.assert_close(good + 6e-5 * (-1) ** torch.arange(70), good, good.double())
    assert statuses[0]["nearly"] == 1, statuses[1]


@pytest.mark.parametrize("axis", ["n", "layout"])
@pytest.mark.parametrize("layouts", [False, True])
def test_the_seed_is_that_of_the_capture(axis, layouts):
    kernel = numdiff.Kernel("k", inputs=lambda **_: {}, backends={"eager": abs}, sweep={axis: ["sliced"]})
    request = CaptureOptions(layouts=layouts)
    tasks = plan_tasks([kernel], request, on_cpu=True)
    cases = [Case("k", task.job.key, task.job.params) for task in tasks]
    manifest = Manifest(FORMAT, True, request=to_json(request), cases=cases)
    snapshot = Snapshot("new", manifest, MemoryStore(), LocalFolder(""))
    assert [_seed(case, snapshot) for case in cases] == [CaseInputs(task, Run()).seed for task in tasks]


def test_only_the_crash_fails_by_raising_and_a_missing_file_is_no_fault(statuses):
    codes, said = statuses
    assert said.count("Traceback") == 1 and "IndexError" in said, said
    assert codes["absent"] == 2 and "CANNOT RUN" in said


def test_no_file_is_overwritten_unasked(folder, result, tmp_path):
    finding = failure(result, "nan")
    (tmp_path / "r.safetensors").write_text("mine")
    with pytest.raises(NumdiffError, match="exists"):
        write_repro(result, finding, str(tmp_path / "r.py"))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
    assert all(each.exists() for each in write_repro(result, finding, str(tmp_path / "r.py"), force=True))
    with pytest.raises(NumdiffError, match="kernel's own file"):
        write_repro(result, finding, str(folder / "broken.py"), force=True)


def test_text_from_a_snapshot_stays_text(result, tmp_path):
    odd = "'''\"\"\"\nraise SystemExit(7)\\\ud800\x1b"
    script = write_repro(result, replace(failure(result, "nan"), id=odd, reason=odd), str(tmp_path / "r.py"))[
        0
    ]
    assert script.read_text().count(ascii(odd)) == 2
    plain = write_repro(result, failure(result, "nan"), str(tmp_path / "r.py"), force=True)[0].read_text()
    write_repro(result, replace(failure(result, "nan"), id=odd, reason=odd), str(script), force=True)
    assert ast.dump(ast.parse(script.read_text())) == ast.dump(ast.parse(plain))


@pytest.mark.parametrize("kernel", ["tail", "bias", "nan", "crash", "upstream", "integers", "race"])
def test_a_common_fault_takes_few_lines(result, kernel, tmp_path):
    script = write_repro(result, failure(result, kernel), str(tmp_path / "r.py"))[0]
    assert len(script.read_text().splitlines()) < 80


def test_plain_files_are_refused(tmp_path):
    files = [tmp_path / f"{n}.safetensors" for n in (1, 2)]
    for n, file in enumerate(files):
        save_file({"x": torch.full([4], n)}, file)
    result = numdiff.compare(*files)
    with pytest.raises(NumdiffError, match="holds no kernel's inputs"):
        write_repro(result, result.failures[0], str(tmp_path / "r.py"))
    assert sorted(tmp_path.iterdir()) == files


def test_a_recording_is_refused(tmp_path):
    for name, layer in (("old", torch.nn.ReLU()), ("new", torch.nn.Tanh())):
        model = torch.nn.Sequential(layer)
        with numdiff.record(model, tmp_path / name):
            model(torch.arange(8.0))
    result = numdiff.compare(tmp_path / "old", tmp_path / "new")
    with pytest.raises(NumdiffError, match="a recording holds no code"):
        write_repro(result, result.failures[0], str(tmp_path / "r.py"))


def test_every_report_says_which_code_changed(result):
    finding, record = failure(result, "tail"), json.loads(json_report.render(result))
    code = next(each["code"] for each in record["findings"] if each["id"] == finding.id)
    assert (
        code["changed"][:2] == ["source", "launch"]
        and {"path": "double.BLOCK", "old": 32, "new": 64} in code["launch"]
    )
    assert "tail/n=64/fast" in [each["id"] for each in record["code_changes"]]
    text = numdiff.render(result, everything=True)
    assert (
        f"  code       changed {code['sentence']}\n" in text
        and "note      tail/n=64/fast: passes, with changed source" in text
    )
    explained = explanation.render(result, finding)
    assert (
        "double.BLOCK: 32 -> 64" in explained and "flags.cuda.matmul.allow_tf32: False -> True" in explained
    )
    assert all("n // BLOCK * BLOCK" in each for each in (explained, page.render(result)))
