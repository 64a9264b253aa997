"""A snapshot that the first release stored opens whole, and means the same, in every later release.

The files in ``format1/`` and ``pinned/`` are that release's own. These tests use only the public API and the
command, so a failure is a broken promise: fix the code, and leave the files as they are.
"""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import xxhash
from command import environment
from command import numdiff as command

import numdiff

STORED = Path(__file__).parent / "format1"
VERDICTS = json.loads((STORED.parent / "pinned/verdicts.json").read_text())
# The release's wrong results. Here, the faults are in old and new agrees with the reference.
CORRECTED = {
    "compare new old": dict.fromkeys(
        (
            "faults/x=16/mutation/mutated.x",
            "faults/x=16/shape/output",
            "faults/x=16/nonfinite/output",
            "faults/x=16/error",
        ),
        "improved",
    )
}
SNAPSHOTS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.rglob("manifest.json"))
NUDGED = "double/cols=16,dtype=float32/custom/output"


@pytest.fixture
def copied(tmp_path):
    """Copies stored files and folders into the test's own folder, which it returns."""

    def copy(*names):
        for name in names:
            (shutil.copytree if (STORED / name).is_dir() else shutil.copy)(STORED / name, tmp_path / name)
        return tmp_path

    return copy


def manifest_of(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    if not manifest.get("complete"):
        manifest["cases"] = list(map(json.loads, (folder / "journal.jsonl").read_text().splitlines()))
    return manifest


def id_of(case, *more):
    return "/".join(filter(None, (case.get("kernel"), case.get("key"), *more)))


def runs_of(case):
    return {name: case.get(name, {}) for name in ("inputs", "reference")} | case.get("backends", {})


def entries_in(node):
    if isinstance(node, dict) and "digest" in node:
        yield node
    for each in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from entries_in(each)


def tensors_in(file):
    return {key: bytes(tensor["data"]) for key, tensor in safetensors.deserialize(file.read_bytes())}


def contents(node, folder, path=()):
    """Each field of a manifest by its path, with what a file holds in place of its name, which may change."""
    if isinstance(node, dict) and "digest" in node:
        node = node | {"file": tensors_in(folder / node["file"])[node["key"]], "key": None}
    if isinstance(node, dict) and isinstance(node.get("trace"), str):
        node = node | {"trace": (folder / node["trace"]).read_bytes()}
    if not isinstance(node, dict | list):
        return {path: node}
    children = node.items() if isinstance(node, dict) else enumerate(node)
    return {at: leaf for key, each in children for at, leaf in contents(each, folder, (*path, key)).items()}


def lost(before, after):
    """The paths of the fields that a rewritten snapshot no longer has as they were."""

    def fields(folder):
        manifest = manifest_of(folder)
        texts = {("code", file.name): file.read_bytes() for file in folder.glob("code/*")}
        return (
            contents(manifest | {"cases": {id_of(each): each for each in manifest["cases"]}}, folder) | texts
        )

    now = fields(after)
    return {path for path, value in fields(before).items() if path not in now or now[path] != value}


def verdicts_of(result):
    return {each.id: " ".join(filter(None, (each.verdict, each.outcome))) for each in result.findings}


def test_no_stored_snapshot_is_gone():
    assert len(SNAPSHOTS) == 16


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_plain_json_and_safetensors_read_the_bytes_that_the_digests_name(name):
    folder = STORED / name
    entries = list(entries_in(manifest_of(folder)["cases"]))
    stored = {
        (file.relative_to(folder).as_posix(), key): data
        for file in folder.rglob("*.safetensors")
        for key, data in tensors_in(file).items()
    }
    assert {(entry["file"], entry["key"]) for entry in entries} == set(stored) != set()
    for entry in entries:
        head = f"{entry['dtype']}[{','.join(map(str, entry['shape']))}]".encode()
        assert (
            entry["digest"]
            == f"xxh3-128:{xxhash.xxh3_128_hexdigest(head + stored[entry['file'], entry['key']])}"
        )


@pytest.mark.parametrize(
    "name", [name for name in SNAPSHOTS if not name.startswith(("shards", "interrupted"))]
)
def test_numdiff_reads_those_same_bytes(name):
    """The item ``intact`` holds what numdiff reads to the digests that the test above holds the files to."""
    checklist = numdiff.release(STORED / name, STORED / name).checklist
    states = {item.key: item.state for item in checklist.items}
    assert (states["complete"], states["intact"]) == ("ticked", "ticked")


def test_no_stored_tensor_goes_unread(copied):
    """A changed bit is found wherever it is: in an input, a reference, a repeat, or the indices of a sparse tensor."""
    folder, unread = copied("old") / "old", []
    for case in manifest_of(folder)["cases"]:
        for entry in entries_in(case) if "cols=33" not in case["key"] else ():
            file = folder / entry["file"]
            whole = file.read_bytes()
            body = 8 + int.from_bytes(whole[:8], "little")
            start, stop = (body + at for at in json.loads(whole[8:body])[entry["key"]]["data_offsets"])
            if start < stop:
                file.write_bytes(whole[:start] + bytes([whole[start] ^ 1]) + whole[start + 1 :])
                items = numdiff.release(STORED / "old", folder, only=id_of(case)).checklist.items
                file.write_bytes(whole)
                unread += [entry for item in items if item.key == "intact" and item.state != "failed"]
    assert unread == []


@pytest.mark.parametrize("name", ["old", "recordings/step-replay", "baselines/checks/test_plain/result"])
def test_show_checks_and_names_every_tensor(name):
    check = () if name.startswith("baselines") else ("--check",)  # The release refuses it for these.
    shown = command("show", STORED / name, *check, status=0).stdout
    cases = manifest_of(STORED / name)["cases"]
    ids = [
        id_of(case, backend, tensor)
        for case in cases
        for backend, run in runs_of(case).items()
        for tensor in run.get("tensors", ())
    ]
    assert ids and [id for id in ids if id not in shown] == []


@pytest.mark.parametrize("line", VERDICTS)
def test_the_verdicts_are_those_of_the_release(line):
    name, *places = line.split()
    result, pinned = getattr(numdiff, name)(*(STORED / place for place in places)), VERDICTS[line]
    assert verdicts_of(result) == pinned["findings"] | CORRECTED.get(line, {})
    assert result.first_divergence == pinned["first_divergence"]
    states = {item.key: item.state for item in result.checklist.items} if result.checklist else {}
    assert pinned["checklist"].items() <= states.items()
    unjudged = (
        pinned["status"] == 0 and "uncovered" in result.counts
    )  # It may come to count as lacking evidence.
    assert result.status in ((0, 2) if unjudged else (pinned["status"],))


def test_every_stored_note_reaches_the_reader():
    shown = command("show", STORED / "old", status=0).stdout
    cases = manifest_of(STORED / "old")["cases"]
    notes = {note for case in cases for run in runs_of(case).values() for note in run.get("notes", ())}
    subjects = [
        "it has no backward kernel",
        "kernels.Options",
        "kernels.Tagged",
        "param.shift",
        "requires grad",
    ]
    assert len(notes) == len(subjects) and all(any(each in note for note in notes) for each in subjects)
    assert [each for each in [*subjects, "needs another device", "it is broken"] if each not in shown] == []


def test_explain_finds_the_stored_launch_and_writes_a_script(copied):
    folder = copied("old", "new")
    arguments = ("old", "new", "launched/x=12/triton/output", "--repro", "bug.py")
    said = command("explain", *arguments, cwd=folder, status=1).stdout
    assert "add_one" in said and "BLOCK" in said
    given = tensors_in(STORED / "old/launched/x=12/inputs.safetensors")["x"]
    assert given in tensors_in(folder / "bug.safetensors").values()
    assert compile((folder / "bug.py").read_text(), "bug.py", "exec").co_names


def test_merge_keeps_every_field_of_the_shards(tmp_path):
    shards = [STORED / "shards/2", STORED / "shards/1"]
    command("merge", *shards, "-o", tmp_path / "whole", status=0)
    for shard in shards:
        changed = {path[0] for path in lost(shard, tmp_path / "whole")}
        assert changed <= {"format", "numdiff", "id", "created", "planned", "shard", "part"}
    order = [list(map(id_of, manifest_of(each)["cases"])) for each in (STORED / "old", tmp_path / "whole")]
    assert order[0] == order[1]
    result = numdiff.compare(STORED / "old", tmp_path / "whole")
    assert verdicts_of(result) == VERDICTS["compare old old"]["findings"]


def test_merge_keeps_traces_and_options(tmp_path):
    command("merge", STORED / "options", "-o", tmp_path / "whole", status=0)
    changed = {path[0] for path in lost(STORED / "options", tmp_path / "whole")}
    assert changed <= {"format", "numdiff", "id", "created", "shard", "part"}
    assert all("trace" in case for case in manifest_of(tmp_path / "whole")["cases"])


@pytest.mark.parametrize("name", ["old", "baseline"])
def test_accept_keeps_every_field_but_those_of_the_accepted_tensor(copied, name):
    folder, before = copied(name) / name, manifest_of(STORED / name)
    command("accept", folder, STORED / "new", "--only", NUDGED, "--reason", "a step", status=0)
    accepted = ("cases", "double/cols=16,dtype=float32", "backends", "custom", "tensors", "output")
    changed = {path for path in lost(STORED / name, folder) if path[:6] != accepted}
    assert changed - {("format",), ("numdiff",)} == {("id",)}
    *earlier, last = manifest_of(folder)["accepts"]
    assert len(earlier) == len(before.get("accepts", ()))
    assert (last["into"], last["reason"]) == (before["id"], "a step")
    assert [change["id"] for change in last["changes"]] == [NUDGED]
    assert numdiff.compare(folder, STORED / "new", only=NUDGED).counts == {"identical": 1}


def test_the_history_of_accepts_is_reported():
    arguments = (STORED / "baseline", STORED / "baseline", "--json", "-")
    report = json.loads(command("compare", *arguments, status=0).stdout)
    accepts = [(each["reason"], each["changes"]) for each in report["accepts"]]
    assert accepts == [("the first change", 2), ("the second change", 1)]
    drift = next(each for each in report["drift"] if each["id"] == NUDGED)
    assert (drift["accepts"], drift["first"], drift["now"]) == (2, 0, pytest.approx(1.56e-6, rel=0.01))


def test_capture_replays_the_stored_inputs(copied):
    """``views`` returns the strides, offsets and aliases that it saw, and ``redrawn`` would draw other inputs."""
    folder = copied("kernels.py")
    shutil.copytree(STORED / "baseline", folder / "today")
    arguments = ("kernels.py", "--inputs-from", STORED / "old", "-o", "today", "--force", "--device", "cpu")
    command("capture", *arguments, cwd=folder, status=1)  # Two backends raise.
    result = numdiff.compare(STORED / "old", folder / "today")
    assert verdicts_of(result) == VERDICTS["compare old old"]["findings"]


def test_check_runs_the_stored_cases_that_the_policy_file_names(copied):
    folder = copied("kernels.py", "old", "policy.toml")
    (folder / "policy.toml").rename(folder / "numdiff.toml")
    said = command("check", "--device", "cpu", "--json", "-", cwd=folder)
    report = json.loads(said.stdout)
    assert report["command"] == "check" and said.returncode == report["status"] != 1
    expected = VERDICTS["compare old old"]["findings"] | {
        "faults/x=16/shape/output": "uncovered"
    }  # By a rule.
    assert {each["id"]: each["verdict"] for each in report["findings"]} == expected
    assert manifest_of(folder / ".numdiff/old")["complete"]


@pytest.mark.parametrize("work", ["step", "penalty", "partial"])
def test_a_stored_recording_is_replayed_and_recorded_alike(tmp_path, work):
    code, old = runpy.run_path(str(STORED / "model.py")), STORED / "recordings" / work
    for name, options in (("replay", {"inputs_from": old}), ("plain", {})):
        model = code["Model"]()
        with numdiff.record(model, tmp_path / name, **options):
            code[work](model)
    pinned = VERDICTS[f"compare recordings/{work} recordings/{work}-replay"]["findings"]
    assert verdicts_of(numdiff.compare(old, tmp_path / "replay")) == pinned
    assert numdiff.compare(old, tmp_path / "plain").counts == {"identical": len(pinned)}
    assert numdiff.compare(f"{old}-replay", tmp_path / "replay").counts == {"identical": len(pinned)}


def test_a_replay_of_a_stored_recording_names_the_faulty_module(tmp_path):
    code, old = runpy.run_path(str(STORED / "model.py")), STORED / "recordings/step"
    model = code["Model"](factor=2)
    with numdiff.record(model, tmp_path / "replay", inputs_from=old):
        code["step"](model)
    failures = numdiff.compare(old, tmp_path / "replay").failures
    assert {each.id for each in failures} == {"square/call=1/output", "square/call=1/grad.input.0"}


FIXTURE_ARGUMENTS = """
import numpy as np
import pytest
from checks import VALUES

from numdiff import Rule

EXACT = {"output": VALUES, "more": (VALUES.astype(np.int64), 0.5, "text")}
NEAR = EXACT | {"output": np.nextafter(VALUES, 99)}
OFF = EXACT | {"output": VALUES * 1.01}


@pytest.mark.parametrize(
    ("label", "value", "options", "passes"),
    [
        ("near", NEAR, {}, True),
        ("exact", NEAR, {"exact": True}, False),
        ("off", OFF, {}, False),
        ("rtol", OFF, {"rtol": 0.02}, True),
        ("atol", OFF, {"atol": 0.2}, True),
        ("rule", OFF, {"rule": Rule(min_sqnr=30)}, True),
        ("reference", OFF, {"reference": OFF | {"output": OFF["output"].astype(float)}}, True),
        ("absent", EXACT, {}, False),
    ],
    ids=["near", "exact", "off", "rtol", "atol", "rule", "reference", "absent"],
)
def test_it(numdiff, label, value, options, passes):
    if passes:
        numdiff.check(name="result", value=value, **options)
    else:
        with pytest.raises(AssertionError):
            numdiff.check("result", value, **options)
"""


def run_pytest(folder, *arguments):
    line = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(line, cwd=folder, env=environment(), capture_output=True, text=True).stdout


def test_the_fixture_finds_its_stored_baselines_and_takes_each_argument(copied):
    folder = copied("checks.py", "baselines")
    (folder / "limits.py").write_text(FIXTURE_ARGUMENTS)
    for label in ("near", "exact", "off", "rtol", "atol", "rule", "reference"):
        shutil.copytree(STORED / "baselines/checks/test_plain", folder / f"baselines/limits/test_it[{label}]")
    said = run_pytest(folder, "checks.py", "limits.py")
    assert " 10 passed" in said, said


def test_an_update_leaves_a_stored_baseline_alone_and_writes_one_that_is_absent(copied):
    folder, kept = copied("checks.py"), "checks/test_plain/result"
    shutil.copytree(STORED / "baselines" / kept, folder / "other" / kept)
    assert " 2 passed" in run_pytest(folder, "checks.py", "--numdiff-update", "-o", "numdiff_baselines=other")
    assert manifest_of(folder / "other" / kept) == manifest_of(STORED / "baselines" / kept)
    for name in (name for name in SNAPSHOTS if name.startswith("baselines/")):
        assert numdiff.compare(STORED / name, folder / name.replace("baselines", "other"), exact=True).passed
