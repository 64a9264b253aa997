"""Three faults and a harmless change, each to be named from the report alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from captures import capture
from command import environment, numdiff

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
CHANGES = Path(__file__).with_name("changes.py")


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    old, new = (tmp_path_factory.mktemp("changes") / version for version in ("old", "new"))
    capture(CHANGES, old, "--trace", device=DEVICE, env={"VERSION": "old"})
    capture(CHANGES, new, "--trace", "--inputs-from", old, device=DEVICE, env={"VERSION": "new"})
    return old, new


@pytest.fixture(scope="module")
def report(sides):
    """The one screen, and the JSON report's record."""
    file = sides[1].with_name("report.json")
    return numdiff("compare", *sides, "--json", file, status=1).stdout, json.loads(file.read_text())


def failures(report, kernel):
    return [
        each
        for each in report[1]["findings"]
        if each["id"].startswith(f"{kernel}/") and each["passed"] is False
    ]


def test_the_screen_names_each_change(report, capsys):
    with capsys.disabled():
        print(f"\n{report[0]}")
    causes = ("the last partial tile", "tail mask, along cols", "TF32", "bfloat16 that truncates")
    assert [each for each in (*causes, "BLOCK 128 -> 256") if each not in report[0]] == []


@pytest.mark.parametrize(
    ("kernel", "count", "kind"), [("tail", 3, "tail"), ("cast", 6, "truncation"), ("product", 1, "precision")]
)
def test_each_failure_has_its_pattern(report, kernel, count, kind):
    assert [[one["kind"] for one in each["patterns"][:1]] for each in failures(report, kernel)] == [
        [kind]
    ] * count


def test_a_block_size_is_a_launch_difference_that_passes(report):
    changes = [each for each in report[1]["code_changes"] if each["id"].startswith("block/")]
    assert not failures(report, "block") and len(changes) == 6
    assert all(each["sentence"] == "launch configuration of row_sum: BLOCK 128 -> 256" for each in changes)


def test_the_trace_has_the_source_on_its_kernel_events(sides):
    events = json.loads((sides[1] / "block" / "cols=200" / "trace.json").read_text())["traceEvents"]
    ours = [each for each in events if each.get("name") == "row_sum" and each.get("cat") == "kernel"]
    assert ours and all("def row_sum(" in each["args"]["source"] for each in ours)


@pytest.mark.parametrize("kernel", ["tail", "cast", "product"])
def test_a_script_fails_until_the_fault_is_fixed(sides, report, kernel, tmp_path):
    script = tmp_path / "bug.py"
    numdiff("explain", *sides, failures(report, kernel)[0]["id"], "--repro", script, status=1)
    for version, status, word in (("new", 1, "FAULT"), ("old", 0, "FIXED")):
        done = subprocess.run(
            [sys.executable, script], env=environment(VERSION=version), capture_output=True, text=True
        )
        assert done.returncode == status and word in done.stdout + done.stderr, done.stdout + done.stderr
