from dataclasses import replace

import pytest

from numdiff.diagnosis.kernel_diff import changed_runs, code_change
from numdiff.judge.results import Comparison, make_finding
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.manifest import Case, KernelLaunch, LaunchedCode, Manifest, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import Difference
from numdiff.snapshot.storage.code_texts import text_name, write_text
from numdiff.snapshot.storage.folder import LocalFolder

KERNEL = KernelLaunch(
    "triton", "soft", config={"BLOCK": 1024, "num_warps": 4}, source="a.py", generated="a.ptx"
)
BACKWARD = replace(KERNEL, name="back", stage="bwd")
GRAPH = KernelLaunch("inductor", "the forward graph", generated="g.py")
FINDING = make_finding(TensorId("k", "a=1,b=2", "triton", "output"), "values")


def ran(*kernels, stages=("fwd", "bwd"), **fields):
    return LaunchedCode(list(stages), list(kernels), **fields)


def on_gpu(*kernels):
    return ran(*kernels, libraries=True)


def compared(old, new, folder="nowhere", **fields):
    def snapshot(key, code):
        manifest = Manifest(1, True, cases=[Case("k", key, backends={"triton": Run(code=code)})])
        return Snapshot("side", manifest, None, LocalFolder(str(folder)))

    return Comparison("compare", snapshot("a=1,b=2", old), snapshot("b=2,a=1", new), [FINDING], **fields)


def tuned(config):
    return replace(GRAPH, config=config, tuned=list(config))


def library(name):
    return KernelLaunch("library", name)


RESIZED = replace(KERNEL, config={"BLOCK": 512, "num_warps": 4}, generated="b.ptx")
INTERPRETED = replace(KERNEL, config={"BLOCK": 1024}, generated=None)
COMPILED_SAME = "none of source, launch configuration or generated code changed"


@pytest.mark.parametrize(
    ("old", "new", "kinds", "sentence"),
    [
        (
            on_gpu(KERNEL),
            on_gpu(replace(KERNEL, count=2)),
            (),
            "none of source, launch configuration, generated code or library kernels changed",
        ),
        (ran(KERNEL), ran(RESIZED), ("launch",), "launch configuration of soft: BLOCK 1024 -> 512"),
        (ran(KERNEL), ran(KERNEL, RESIZED), ("launch",), "launch configuration of soft: BLOCK 1024 -> 512"),
        (ran(KERNEL, RESIZED), ran(RESIZED, KERNEL), (), COMPILED_SAME),
        (
            ran(*(replace(KERNEL, config={"N": n, "PRECISION": "ieee"}) for n in range(3))),
            ran(*(replace(KERNEL, config={"N": n, "PRECISION": "tf32"}) for n in range(3))),
            ("launch",),
            "launch configuration of soft: PRECISION ieee -> tf32",
        ),
        (
            ran(tuned({f"triton_per_fused_add_mul_{n}.XBLOCK": 1 for n in range(9)})),
            ran(tuned({f"triton_per_fused_add_mul_{n}.XBLOCK": 8 for n in range(9)})),
            ("launch",),
            "launch configuration of the forward graph (autotuned): XBLOCK 1 -> 8 in 9 kernels",
        ),
        (
            ran(KERNEL),
            ran(replace(KERNEL, name="softer", source="b.py")),
            ("source",),
            "source of softer (in place of soft)",
        ),
        (ran(KERNEL), ran(replace(KERNEL, source="b.py", generated="b.ptx")), ("source",), "source of soft"),
        (ran(KERNEL), ran(replace(KERNEL, generated="b.ptx")), ("generated",), "generated code of soft"),
        (
            ran(GRAPH),
            ran(replace(GRAPH, generated="h.py")),
            ("generated",),
            "generated code of the forward graph",
        ),
        (ran(GRAPH), ran(GRAPH), (), "the generated code did not change"),
        (on_gpu(library("sgemm")), on_gpu(library("tf32")), ("library",), "library kernels: sgemm -> tf32"),
        (
            on_gpu(KERNEL, library("sgemm")),
            ran(INTERPRETED),
            (),
            "none of source or launch configuration changed",
        ),
        (ran(KERNEL, BACKWARD), ran(KERNEL), ("source",), "source of back (no longer launched)"),
        (
            ran(KERNEL, BACKWARD),
            ran(KERNEL, stages=["fwd"]),
            (),
            f"{COMPILED_SAME}, as far as both sides ran",
        ),
        (ran(KERNEL), ran(stages=[]), (), "no kernel was recorded on both sides"),
        (ran(KERNEL), ran(gaps={"triton": "why"}), (), "no kernel was recorded on both sides; why"),
        (
            ran(),
            ran(),
            (),
            "no Triton or Inductor kernel ran, and library kernels are recorded only on a GPU",
        ),
    ],
)
def test_the_sentence_claims_only_what_was_recorded(old, new, kinds, sentence):
    comparison = compared(old, new)
    change = code_change(comparison, FINDING)
    assert (change.kinds, change.sentence) == (kinds, sentence)
    assert changed_runs(comparison) == ({FINDING.origin.leaf(None): change} if kinds else {})


def test_launch_differences_are_values():
    assert code_change(compared(ran(KERNEL), ran(RESIZED)), FINDING).launch == [
        Difference("soft.BLOCK", 1024, 512)
    ]


def test_a_side_without_a_record_gives_none():
    assert code_change(compared(None, ran(KERNEL)), FINDING) is None


def test_a_filter_narrows_the_changed_runs():
    assert changed_runs(replace(compared(ran(KERNEL), ran(RESIZED), only=("other/*",)), findings=[])) == {}


def diff_of(folder, *texts):
    names = [text_name(text.encode(), "py") for text in texts]
    for name, text in zip(names, texts, strict=True):
        write_text(folder / "code" / name, text.replace("\n", "\r\n").encode())
    ((_, lines),) = code_change(
        compared(*(ran(replace(KERNEL, source=name)) for name in names), folder), FINDING
    ).diffs()
    return lines


def test_a_late_change_in_a_long_text_keeps_its_line_number(tmp_path):
    text = "".join(f"line {number}\n" for number in range(1, 50_001))
    lines = diff_of(tmp_path, text, text.replace("line 40000\n", "changed\n"))
    assert lines[2] == "@@ -39997,7 +39997,7 @@" and lines[6:8] == ["-line 40000", "+changed"]
    assert len(lines) == 11


def test_a_long_diff_is_cut_and_says_so(tmp_path):
    lines = diff_of(tmp_path, "old\n" * 50_000, "new\n" * 50_000)
    assert len(lines) == 401 and lines[-1].startswith("... cut here")


def test_a_missing_text_is_said():
    ((_, lines),) = code_change(compared(ran(KERNEL), ran(replace(KERNEL, source="b.py"))), FINDING).diffs()
    assert lines == ["no diff: cannot read nowhere/code/a.py: No such file or directory"]
