"""A script that was written against the first release's command works in every later release.

It may rely on the flags, the exit statuses, the first word of the last line, the fields of the JSON report and the
names of JUnit's tests. A later release may add flags and fields. ``test_snapshots.py`` runs more of the commands.
"""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from command import command_line, environment
from command import numdiff as command
from jsonschema import Draft202012Validator

import numdiff

STORED = Path(__file__).parent / "format1"
FLAGS, FIELDS, SCHEMA = (
    json.loads((STORED.parent / f"pinned/{name}.json").read_text()) for name in ("flags", "fields", "schema")
)
CLOSE, WRONG = (f"double/cols={cols},dtype=float32/custom/output" for cols in (16, 33))
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}

KERNELS = """
import os
import time
from pathlib import Path

import torch

import numdiff


def inputs(n, width, dtype, rng, device):
    return {"x": rng.integers((n, width), high=8).to(dtype).requires_grad_()}


def eager(x):
    if len(x) == 5 and "STUCK" in os.environ:
        Path("stuck").touch()
        time.sleep(120)
    print("the kernel speaks")
    return x * 2


kernel = numdiff.Kernel(
    "own",
    inputs=inputs,
    backends={"eager": eager, "slow": lambda x: x + x, "unwanted": lambda x: x},
    sweep={"n": [1], "width": [1], "dtype": [torch.float32]},
    full=[{"n": n, "width": 1, "dtype": torch.float32} for n in (3, 4, 5, 6)],
    exclude=lambda n: n == 4,
    reference=lambda x: 2 * x,
    tolerance=[numdiff.Rule(match="*/grad.*", ulps=1)],
    slow_backends=["slow"],
)
"""


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def values_at(node, steps):
    if not steps:
        yield node
    elif steps[0] == "*" and isinstance(node, list):
        for each in node:
            yield from values_at(each, steps[1:])
    elif isinstance(node, dict) and steps[0] in node:
        yield from values_at(node[steps[0]], steps[1:])


def judged(line, *more, status, cwd=STORED):
    """The JSON report, which the release's schema must accept, of a command that exits with ``status``."""
    said = command(*line.split(), *more, "--json", "-", cwd=cwd, status=status)
    report = json.loads(said.stdout)
    Draft202012Validator(SCHEMA).validate(report)
    assert report["status"] == status
    last = {
        0: ("PASSED",),
        1: ("FAILED",),
        2: ("INCOMPLETE", "NOTHING COMPARED", "CANNOT VERIFY", "UNPROVEN"),
    }
    assert said.stderr.splitlines()[-1].startswith(last[status])
    return report


def verdicts(report):
    return {each["id"]: each["verdict"] for each in report["findings"]}


@pytest.mark.parametrize("name", FLAGS)
def test_each_flag_is_accepted(name):
    """An unknown flag is refused before the help is shown, and so is a switch that has come to need a value."""
    valued = [f"{flag}=1" if flag[1] == "-" else f"{flag}1" for flag, value in FLAGS[name].items() if value]
    switches = [word for flag, value in FLAGS[name].items() if not value for word in (flag, "--help")]
    assert name in command(name, *valued, *switches, "-h", status=0).stdout


def test_the_flags_of_the_program_itself():
    assert command("--version", status=0).stdout.split() == ["numdiff", numdiff.__version__]
    schema = json.loads(command("--schema", status=0).stdout)
    assert set(SCHEMA["properties"]) <= set(schema["properties"])
    assert (
        "--show-completion" in (said := command("--help", status=0).stdout) and "--install-completion" in said
    )


@pytest.mark.parametrize("line", FIELDS)
def test_each_json_field_keeps_its_type(line):
    report = judged(line, status=1)
    found = {
        path: {JSON_TYPES.get(type(each), "null") for each in values_at(report, path.split("/"))}
        for path in FIELDS[line]
    }
    released = {path: set(kinds.split()) for path, kinds in FIELDS[line].items()}
    # A field that was only null in this report may come to be filled, within the schema.
    changed = [
        path
        for path, kinds in released.items()
        if not found[path] or (kinds != {"null"} and found[path] - {"null"} != kinds - {"null"})
    ]
    assert changed == []


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("compare old new --unknown --help", 2),
        ("compare old absent", 2),
        ("compare interrupted interrupted", 2),
        ("verify old --only views", 2),
        ("check kernels.py --baseline absent --bisect", 125),
        (f"explain old new {WRONG} --rtol 0.75 --atol 1", 0),
        (f"explain old new {CLOSE} --exact --reference old --policy policy.toml", 1),
        (f"explain new {WRONG} --against late --max-rel-error 0.5", 0),
        ("explain old new faults/x=16/raises", 2),
    ],
)
def test_exit_statuses(line, status):
    assert command(*line.split(), cwd=STORED).returncode == status


def test_a_damaged_file_is_status_1(tmp_path):
    damaged = shutil.copytree(STORED / "baseline", tmp_path / "damaged")
    (damaged / "double/cols=16,dtype=float32/custom-fwd.safetensors").write_bytes(b"short")
    assert verdicts(judged("compare baseline", damaged, "--exact", status=1))[CLOSE] == "corrupt"
    command("show", damaged, "double/*/custom/*", status=1)


def test_the_limits_filters_and_report_files_of_compare(tmp_path):
    files = [word for kind in ("markdown", "junit", "html") for word in (f"--{kind}", tmp_path / kind)]
    line = f"compare old new --only {CLOSE} --only {WRONG} --rtol 0.75 --atol 1 --trust-digests --all"
    report = judged(line, "--reference", "old", *files, status=0)
    assert verdicts(report) == {CLOSE: "close", WRONG: "close"} and report["only"] == [CLOSE, WRONG]
    limits = {"source": "flags", "rtol": 0.75, "atol": 1}
    assert all(each["tolerance"].items() >= limits.items() for each in report["findings"])
    tests = ElementTree.parse(tmp_path / "junit").findall("testsuite[@name='double']/testcase")
    assert len(tests) == 2
    assert "PASSED" in (tmp_path / "markdown").read_text() and "<html" in (tmp_path / "html").read_text()


def test_the_flags_of_verify(tmp_path):
    arguments = ("--only", WRONG, "--against", "late", "--max-rel-error", 0.5, "--json", tmp_path / "report")
    said = command("verify", STORED / "new", *arguments, "--all", status=0).stdout
    (finding,) = json.loads((tmp_path / "report").read_text())["findings"]
    assert (finding["id"], finding["outcome"]) == (WRONG, "pass") and WRONG in said


def test_a_release_passes_when_each_item_is_ticked_and_is_unproven_without_evidence(tmp_path):
    (tmp_path / "policy.toml").write_text('[release]\nmay_change = ["variables"]\n')
    line = f"release old new --only {WRONG} --rtol 0.75 --atol 1 --policy"
    assert judged(line, tmp_path / "policy.toml", status=0)["passed"] is True
    report = judged("release old new --only views/*/output.same --policy", tmp_path / "policy.toml", status=2)
    assert {item["key"]: item["state"] for item in report["checklist"]["items"]}["tolerance"] == "unproven"


def test_the_items_of_a_checklist_keep_their_keys_and_their_names_in_junit(tmp_path):
    report = judged(f"release old new --only {WRONG} --junit", tmp_path / "junit", status=1)
    tests = ElementTree.parse(tmp_path / "junit").findall(".//testcase[@classname='numdiff.checklist']")
    released = json.loads((STORED.parent / "pinned/checklist.json").read_text())
    assert {item["key"] for item in report["checklist"]["items"]} >= set(released)
    assert {test.get("name") for test in tests} >= set(released.values())


def test_accept_changes_nothing_in_a_dry_run_and_removes_when_told(tmp_path):
    old = shutil.copytree(STORED / "old", tmp_path / "old")
    arguments = ("accept", old, STORED / "baseline", "--only", "views", "--remove", "--all")
    assert "views" in command(*arguments, "--dry-run", status=0).stdout
    assert manifest_of(old) == manifest_of(STORED / "old")
    command(*arguments, status=0)
    assert set(manifest_of(STORED / "old")["kernels"]) - set(manifest_of(old)["kernels"]) == {"views"}


def test_an_interrupted_capture_is_status_130_and_resumes_with_its_flags(tmp_path):
    (tmp_path / "own.py").write_text(KERNELS)
    cases = "--size full --num-inputs 2 --set width=2 --dtype bf16 --backend eager --backend slow --configs"
    work = (
        "--mode bwd --repeat 3 --no-broadcast --reference --poison --code --tf32 --device cpu --timeout 300"
    )
    line = f"capture own.py:own --output out {cases} {work} --compile-cache cache --no-space-check".split()
    line += ["--python", sys.executable]
    # A shell's background job ignores Ctrl-C, and its children would too.
    options = {"cwd": tmp_path, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command_line(*line), env=environment(STUCK="1"), **options) as process:
        while process.poll() is None and not (tmp_path / "stuck").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and not manifest_of(tmp_path / "out").get("complete")
    said = command(*line, "--resume", "--verify", "--verbose", cwd=tmp_path, status=0)
    assert "the kernel speaks" in said.stdout + said.stderr and "PASSED" in said.stdout
    assert {each.id for each in numdiff.verify(tmp_path / "out").findings} == {
        f"own/n={n},width=2,dtype=bfloat16/{backend}/grad.x" for n in (3, 5) for backend in ("eager", "slow")
    }
    manifest = manifest_of(tmp_path / "out")
    assert {run["runs"] for case in manifest["cases"] for run in case["backends"].values()} == {3}
    assert manifest["environment"]["flags"]["cuda.matmul.allow_tf32"] is True
    assert manifest["kernels"]["own"]["reference"] == "reference"
    assert manifest["kernels"]["own"]["rules"] == [{"match": "*/grad.*", "ulps": 1}]


def test_check_repeats_the_stored_options_and_takes_its_own_flags(tmp_path):
    shutil.copy(STORED / "kernels.py", tmp_path)
    shutil.copytree(STORED / "baseline", tmp_path / "today")
    line = "check kernels.py:double -o today --force --bisect --exact --no-tf32 --device cpu --timeout 300 -v"
    report = judged(
        line, "--baseline", STORED / "options", "--python", sys.executable, status=0, cwd=tmp_path
    )
    stored = numdiff.compare(STORED / "options", STORED / "options").findings
    assert verdicts(report) == {each.id: "identical" for each in stored} and len(stored) == 4
    for case in manifest_of(tmp_path / "today")["cases"]:
        assert case["backends"]["eager"]["runs"] == 3 and "tensors" not in case.get("reference", {})


def test_list_names_the_cases_of_a_package_s_entry_point(tmp_path):
    (package := tmp_path / "ops-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: ops\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[numdiff.kernels]\nmy-ops = kernels:double\n")
    shutil.copy(STORED / "kernels.py", tmp_path)
    line = "list my-ops --set cols=9 --dtype f16 --layouts --backend eager --mode fwd --device cpu"
    said = command(
        *line.split(), "--no-broadcast", "--no-reference", "--shard", "1/1", cwd=tmp_path, status=0
    )
    layouts = ("", ",layout=transposed", ",layout=sliced", ",layout=misaligned")
    assert {f"double/cols=9,dtype=float16{each}" for each in layouts} <= set(said.stdout.split())
