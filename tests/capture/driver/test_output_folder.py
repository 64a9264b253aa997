"""Nothing is lost: refusing, replacing, being killed, a full disk, resuming."""

import json
import os
import resource
import shutil
import subprocess
import time

import pytest
from captures import Captured, capture, digests, write_kernels
from command import command_line, environment, numdiff

KERNELS = """
def backend(x):
    if len(x) == 3 and os.environ.get("STALL"):
        open(os.environ["STALL"], "w").write(str(os.getpid()))
        time.sleep(600)
    return x * float(os.environ.get("FACTOR", 2))

scale = Kernel(
    "scale",
    inputs=lambda n, rng: {"x": rng.normal(n)},
    backends={"eager": backend},
    sweep={"n": [1, 2, 3, 50_000]},
)
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("destination")
    return capture(write_kernels(folder, KERNELS), folder / "whole")


@pytest.fixture
def kernels(whole):
    return whole.path.parent / "kernels.py"


def wait_until(holds):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def stalled(kernels, output, journal, *options):
    """A capture in which one worker hangs in the third case, and another has stored the rest."""
    marker = output.with_name("stalled")
    line = command_line("capture", kernels, "-o", output, "--device", "cpu", "--jobs", 2, *options)
    process = subprocess.Popen(line, env=environment(STALL=str(marker)), stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: marker.exists() and journal.read_text().count("\n") == 3)
    except BaseException:
        process.kill()
        raise
    return process


def test_an_existing_snapshot_is_refused(whole, kernels):
    assert "--force" in capture(kernels, whole.path, status=2).said


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_force_never_touches_a_folder_that_is_no_snapshot(tmp_path, kernels, name):
    (tmp_path / name).write_text('{"name": "my web app"}')
    assert "is not a snapshot" in capture(kernels, tmp_path, "--force", status=2).said
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_killed_capture_says_so_excludes_others_and_is_resumed(tmp_path, whole, kernels):
    out = tmp_path / "out"
    process = stalled(kernels, out, out / "journal.jsonl")
    try:
        assert "another capture is writing" in capture(kernels, out, "--force", status=2).said
    finally:
        process.kill()
        process.wait()
    wait_until(lambda: not is_running(int(out.with_name("stalled").read_text())))
    result = numdiff("compare", out, out)
    assert result.returncode != 0 and "incomplete" in result.stdout + result.stderr
    assert "--repeat changed from 2 to 3" in capture(kernels, out, "--resume", "--repeat", 3, status=2).said
    kept, torn = out / "scale/n=1/eager-fwd.safetensors", out / "scale/n=2/eager-fwd.safetensors"
    written = kept.stat().st_mtime_ns
    torn.write_bytes(torn.read_bytes()[:-4] + bytes(4))
    resumed = capture(kernels, out, "--resume", "--jobs", 3)
    assert digests(resumed) == digests(whole) and kept.stat().st_mtime_ns == written
    numdiff("show", out, "--check", status=0)
    assert sorted(file.name for file in out.iterdir()) == ["manifest.json", "scale"]


def test_force_keeps_the_old_snapshot_until_the_new_one_is_whole(tmp_path, whole, kernels):
    out = shutil.copytree(whole.path, tmp_path / "out")
    (out / "scale" / "notes.txt").write_text("mine")
    process = stalled(kernels, out, tmp_path / ".out.numdiff-new" / "journal.jsonl", "--force")
    process.kill()
    process.wait()
    assert Captured(out).manifest == whole.manifest
    numdiff("show", out, "--check", status=0)
    replaced = capture(kernels, out, "--force", "--set", "n=2", "--inputs-from", out, env={"FACTOR": "3"})
    assert (replaced.tensors("scale")["output"] == whole.tensors("scale", "inputs", 1)["x"] * 3).all()
    assert sorted(file.name for file in (out / "scale").iterdir()) == ["n=2", "notes.txt"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out", "stalled"]


def test_a_full_disk_leaves_a_snapshot_that_resume_finishes(tmp_path, whole, kernels):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    full = capture(kernels, tmp_path / "out", "--jobs", 2, status=2, preexec_fn=limit)
    assert "File too large" in full.said and "--resume" in full.said
    assert full.manifest["complete"] is False
    assert digests(capture(kernels, tmp_path / "out", "--resume")) == digests(whole)


def test_a_capture_that_cannot_fit_is_refused_before_it_starts(tmp_path, kernels):
    assert "not enough disk space" in capture(kernels, tmp_path / "out", "--set", "n=1e15", status=2).said
    assert not (tmp_path / "out").exists()


def test_without_an_output_each_capture_gets_a_fresh_folder(tmp_path, whole, kernels):
    numdiff("capture", kernels, "--device", "cpu", "--num-inputs", 1, cwd=tmp_path, status=0)
    (first,) = (tmp_path / "snapshots").iterdir()
    assert first.name.startswith("torch2.") and first.name.endswith("-cpu")
    # Two workers, side by side.
    said = numdiff("capture", kernels, "--device", "cpu,cpu", cwd=tmp_path, status=0).stdout
    assert said.splitlines()[-1] == f"next: numdiff compare snapshots/{first.name} snapshots/{first.name}-2"
    assert digests(Captured(first.with_name(f"{first.name}-2"))) == digests(whole)


def test_resume_after_an_edit_runs_every_case_again(tmp_path, whole):
    out = shutil.copytree(whole.path, tmp_path / "out")
    manifest = whole.manifest
    (out / "journal.jsonl").write_text(json.dumps(manifest.pop("cases")[0]) + "\n")
    manifest["request"]["targets"] = [str(tmp_path / "kernels.py")]
    (out / "manifest.json").write_text(json.dumps({**manifest, "complete": False}))
    resumed = capture(write_kernels(tmp_path, KERNELS.replace('"FACTOR", 2', '"FACTOR", 5')), out, "--resume")
    assert resumed.tensors("scale")["output"] == whole.tensors("scale", "inputs")["x"] * 5


def test_damaged_inputs_are_not_replayed(tmp_path, whole, kernels):
    old = shutil.copytree(whole.path, tmp_path / "old")
    (old / "scale/n=2/inputs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    said = capture(kernels, tmp_path / "new", "--inputs-from", old, status=2).said
    assert "Git LFS pointer" in said and f"Restore {old} from a copy" in said


def test_edited_inputs_are_replayed_after_one_warning(tmp_path, whole, kernels):
    old = shutil.copytree(whole.path, tmp_path / "old")
    data = (file := old / "scale/n=2/inputs.safetensors").read_bytes()
    file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    said = capture(kernels, tmp_path / "new", "--inputs-from", old, "--jobs", 1).said
    (warning,) = [line for line in said.partition("\nstored ")[0].splitlines() if line.startswith("WARNING")]
    assert f"the inputs of 1 case were damaged or edited after capture, in {file}." in warning
    assert f"Restore {old} from a copy" in warning
