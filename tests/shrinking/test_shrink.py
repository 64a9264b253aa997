"""``numdiff shrink`` on kernels with planted faults."""

import shlex
import sys

import pytest
from captures import capture, write_kernels
from command import numdiff
from typer.testing import CliRunner

from numdiff.cli.app import app

KERNELS = """
def blocked(x):
    if x.shape[0] == 3:
        os.abort()
    if x.shape[0] == 2:
        return x.sum().double()
    return x[:8].sum()

BOUND = float("inf") if "OLD_SIDE" in os.environ else 1e6
total = Kernel(
    "total",
    inputs=lambda n, rng: {"x": rng.uniform(n, 1, 2)},
    backends={"eager": lambda x: x.sum(), "blocked": blocked},
    sweep={"n": [6, 12]},
)
copy = Kernel(
    "copy",
    inputs=lambda n, rng: {"x": rng.normal(n)},
    backends={"eager": lambda x: x + 0, "clipped": lambda x: x.clamp(-BOUND, BOUND)},
    sweep={"n": [2]},
)
short = Kernel(
    "short",
    inputs=lambda n, rng: {"x": rng.uniform(n, 1, 2)},
    backends={"eager": lambda x: x.sum(), "first": lambda x: x[:8].sum()},
    sweep={"n": [2]},
)
calls = []

def racing(x):
    calls.append(len(x))
    return x + (len(calls) if len(x) > 2 else len(x) - 1)

race = Kernel(
    "race",
    inputs=lambda n, rng: {"x": rng.normal(n)},
    backends={"eager": racing},
    reference=lambda x: x + 0,
    sweep={"n": [3]},
    exclude=lambda variation: variation is not None,
)
plain = Kernel("plain", inputs=vector, backends={"eager": lambda x: x})
"""
FINDING = "total/n=12/blocked/output"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrink")
    capture(
        write_kernels(folder, KERNELS),
        folder / "new",
        "--jobs",
        "1",
        "--thorough",
        "--set",
        "variation=huge,axis0_long",
    )
    return folder


def test_a_finding_of_verify_is_shrunk_past_a_crash_and_another_fault(folder):
    (folder / "repro.py").write_text("# From an earlier finding.")
    lines = numdiff("shrink", "new", FINDING, "kernels.py", "-j1", cwd=folder, status=0).stdout.splitlines()
    assert lines[:2] == ["smallest failing case: n=9", "  values  total/n=9/blocked/output"]
    assert "nearest passing case: n=8" in lines
    assert "wrote repro-2.py" in numdiff(*shlex.split(lines[-1])[1:], cwd=folder, status=1).stdout


def test_a_variation_is_shrunk_with_both_interpreters_and_has_the_plain_case_as_its_neighbour(folder):
    old = folder / "old-python"
    old.write_text(f'#!/bin/sh\nOLD_SIDE=1 exec {shlex.quote(sys.executable)} "$@"\n')
    old.chmod(0o755)
    finding = "copy/n={},variation=huge/clipped/output"
    words = ["shrink", "new", finding.format(2), "kernels.py", "--old-python", old, "-o", "pair", "-j1"]
    lines = numdiff(*words, cwd=folder, status=0).stdout.splitlines()
    assert lines[0] == "smallest failing case: n=1,variation=huge"
    assert "nearest passing case: n=1" in lines
    assert lines[-1].startswith(f"  numdiff explain pair/old pair/new {finding.format(1)} --repro repro")


def test_the_size_that_a_variation_sets_is_lowered_as_an_axis(folder):
    finding = "short/n=2,variation=axis0_long/first/output"
    lines = numdiff("shrink", "new", finding, "kernels.py", "-j1", cwd=folder, status=0).stdout.splitlines()
    assert lines[0] == "smallest failing case: n=9"
    assert {"  inputs: x [9]", "nearest passing case: n=8"} <= set(lines)


def test_a_result_that_varies_fails_in_the_same_way_where_it_is_steadily_wrong(folder):
    words = ["shrink", "new", "race/n=3/eager/output", "kernels.py", "-j1"]
    lines = numdiff(*words, cwd=folder, status=0).stdout.splitlines()
    assert lines[0] == "smallest failing case: n=2" and "nearest passing case: n=1" in lines


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["total/n=6/blocked/output", "kernels.py"], "does not fail in verify"),
        ([FINDING], "a snapshot never chooses code to import"),
        (["plain/x=8/eager/output"], "has no integer axis"),
        (["total/*"], "cases: give the id of one finding"),
        ([FINDING, "kernels.py", "-o", "new"], "does not exist yet"),
        ([FINDING, "kernels.py", "--exact"], "--exact is for a finding of compare"),
    ],
)
def test_what_cannot_be_shrunk_is_refused_with_the_reason(folder, monkeypatch, words, message):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(app, ["shrink", "new", *words])
    assert result.exit_code == 2
    assert message in result.output
