import json
import shutil

import pytest
from captures import capture, digests, write_kernels

import numdiff
from numdiff.diagnosis.kernel_diff import changed_runs
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.integrity import is_intact
from numdiff.snapshot.manifest import files_of
from numdiff.snapshot.storage.code_texts import read_text

pytest.importorskip("triton")

KERNELS = """
import triton
import triton.language as tl

SCALE = tl.constexpr(2.0)

@triton.jit
def scaled(x):
    return x * SCALE

@triton.jit
def edited(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, scaled(tl.load(x_ptr + at, at < n)), at < n)

@triton.jit
def copy(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, at < n), at < n)

tuned = triton.autotune([triton.Config({"BLOCK": size}, num_warps=2) for size in (4, 8)], key=["n"])(copy)

def launching(kernel, times=1, **settings):
    def backend(x):
        y = torch.empty_like(x)
        for _ in range(times):
            kernel[lambda meta: (triton.cdiv(8, meta["BLOCK"]),)](x.detach(), y, 8, **settings)
        return y
    return backend

def shy(x):
    if torch.autograd.profiler._is_profiler_enabled:
        raise RuntimeError("no profiler, please")
    return x

def failing(x):
    raise ValueError("no luck\\n    quoted_" + "secret = 1")  # commented_secret

plain = Kernel("plain", inputs=lambda n, rng: {"x": rng.normal(8)}, sweep={"n": [1, 2]}, reference=False,
    backends={
        "edited": launching(edited, BLOCK=8), "resized": launching(copy, BLOCK=16),
        "often": launching(copy, 30, BLOCK=8), "tuned": launching(tuned), "failing": failing, "shy": shy,
    })
fused = Kernel("fused", inputs=vector, reference=False, backends={"compile": numdiff.compiled(lambda x: x.sin())})
"""
EDITED = "\n\n" + KERNELS.replace("x * SCALE", "x + SCALE").replace("BLOCK=16", "BLOCK=32")
# A graph that is compiled first moves the compiler's counters.
EARLIER = """
first = Kernel("first", inputs=vector, backends={"compile": numdiff.compiled(torch.cos, backend="aot_eager")})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("code")


def captured(folder, name, source, *options):
    (folder / f"{name}-source").mkdir()
    kernels = write_kernels(folder / f"{name}-source", source)
    quick = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    return capture(kernels, folder / name, "--compile-cache", folder / "cache", *options, status=1, env=quick)


@pytest.fixture(scope="module")
def old(folder):
    return captured(folder, "old", KERNELS)


@pytest.fixture(scope="module")
def new(folder, old):
    return captured(folder, "new", EARLIER + EDITED, "--trace")


@pytest.fixture(scope="module")
def private(folder, new):
    shutil.copytree(new.path, folder / "private")
    (folder / "private/code" / f"{'0' * 20}.py").write_text("orphaned_secret")
    return captured(folder, "private", EDITED.partition("fused =")[0], "--no-code", "--trace", "--force")


def launched(snapshot, kernel, backend):
    return snapshot.run(kernel, backend)["code"]["kernels"]


def text(snapshot, name):
    return (snapshot.path / "code" / name).read_text()


def sources_in_trace(snapshot, kernel):
    events = json.loads((snapshot.path / snapshot.cases(kernel)[0]["trace"]).read_text())["traceEvents"]
    return [(each["name"], each["args"]["source"]) for each in events if "source" in each.get("args", {})]


def test_a_kernel_has_its_helpers_constants_and_grid(old):
    (kernel,) = launched(old, "plain", "edited")
    assert (kernel["name"], kernel["config"]) == ("edited", {"BLOCK": 8, "grid": [1]})
    source = text(old, kernel["source"])
    assert source.startswith("SCALE = tl.constexpr(2.0)\n\n\n@triton.jit\ndef scaled(x):")
    assert "def edited(" in source and "def copy(" not in source


def test_many_launches_are_one_record_that_counts_one_run(old):
    assert [kernel["count"] for kernel in launched(old, "plain", "often")] == [30]


def test_an_autotuners_choice_is_marked(old):
    (kernel,) = launched(old, "plain", "tuned")
    assert (kernel["config"]["BLOCK"], kernel["config"]["num_warps"], kernel["config"]["grid"]) == (4, 2, [2])
    assert {"BLOCK", "num_warps"} <= set(kernel["tuned"])


def test_inductors_code_is_the_same_from_its_cache(folder, old, new):
    forward, backward = launched(old, "fused", "compile")
    assert ".sin()" in text(old, forward["generated"]) and ".cos()" in text(old, backward["generated"])
    assert len(list((folder / "cache/inductor/fxgraph").glob("*/*/*"))) == 2  # Nothing was compiled again.
    assert backward["stage"] == "bwd" and launched(new, "fused", "compile") == [forward, backward]


def test_each_text_is_stored_once_and_holds_no_path(folder, old):
    files = list((old.path / "code").iterdir())
    assert len(files) == 4
    assert not any(str(folder) in file.read_text() or "AOT ID" in file.read_text() for file in files)


def test_compare_names_what_changed_and_nothing_else(old, new):
    changes = changed_runs(numdiff.compare(old.path, new.path))
    assert {str(run): change.sentence for run, change in changes.items()} == {
        f"plain/n={n}/{backend}": sentence
        for n in (1, 2)
        for backend, sentence in [
            ("edited", "source of edited"),
            ("resized", "launch configuration of copy: BLOCK 16 -> 32"),
        ]
    }
    ((_, lines),) = changes[TensorId("plain", "n=1", "edited")].diffs()
    assert [line for line in lines[2:] if line[0] in "+-"] == [
        "-    return x * SCALE",
        "+    return x + SCALE",
    ]


def test_a_trace_leaves_the_numbers_alone(old, new):
    before, after = digests(old), digests(new)
    assert {file.rpartition("/")[2] for (file, key), each in before.items() if after[file, key] != each} == {
        "edited-fwd.safetensors"
    }


def test_a_trace_has_the_source_on_each_kernels_event(new):
    events = sources_in_trace(new, "plain")
    assert [name for name, _ in events].count("copy") == 32
    assert all(f"def {name}(" in source for name, source in events)
    forward, backward = sources_in_trace(new, "fused")
    assert forward[0].startswith("cpp_fused") and ".sin()" in forward[1] and ".cos()" in backward[1]


def test_a_traced_run_that_fails_is_a_note(new):
    run = new.run("plain", "shy")
    assert "failure" not in run and "output" in run["tensors"]
    assert "note: in 2 runs, the trace is incomplete: the profiled run failed (RuntimeError" in new.said


def test_no_code_leaves_no_source_anywhere(new, private):
    assert "commented_secret" in json.dumps(new.manifest) and "quoted_secret" in json.dumps(new.manifest)
    stored = b"".join(file.read_bytes() for file in private.path.rglob("*") if file.is_file())
    assert b"tl.load" not in stored and b"_secret" not in stored
    failure = private.run("plain", "failing")["failure"]
    assert failure["message"] == "ValueError: no luck" and failure["traceback"].startswith(
        "kernels.py, line "
    )


def test_no_code_still_shows_a_change(old, private):
    change = changed_runs(numdiff.compare(old.path, private.path))[TensorId("plain", "n=1", "edited")]
    assert change.diffs() == [("source of edited", ["no diff: new was captured with --no-code"])]


def test_the_cases_list_every_file_and_need_their_texts(new, tmp_path):
    copy = shutil.copytree(new.path, tmp_path / "copy")
    snapshot = numdiff.compare(copy, copy).new
    cases = snapshot.manifest.cases
    assert set(snapshot.folder.files()) == {"manifest.json"}.union(*map(files_of, cases))
    run = cases[1].backends["edited"]
    assert "def edited(" in read_text(snapshot.folder, run.code.kernels[0].source) and is_intact(
        cases[1], snapshot.folder
    )
    (copy / "code" / run.code.kernels[0].source).write_text("cut")
    assert not is_intact(cases[1], snapshot.folder)


def test_a_text_outside_the_snapshot_is_refused(old, tmp_path):
    name = launched(old, "plain", "edited")[0]["source"]
    (tmp_path / "manifest.json").write_text(json.dumps(old.manifest).replace(name, "../../other.py"))
    with pytest.raises(numdiff.NumdiffError, match="outside the snapshot"):
        numdiff.compare(tmp_path, tmp_path)
