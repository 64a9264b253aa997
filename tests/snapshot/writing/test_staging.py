"""Replacing a snapshot loses nothing and leaves nothing, wherever it is interrupted."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from command import environment
from gating import X, contents
from snapshots import case, write

from numdiff import NumdiffError
from numdiff.capture.driver.output_folder import latest_sibling
from numdiff.formats.opening import open_snapshot
from numdiff.gate.accepting import accept
from numdiff.snapshot import shards
from numdiff.snapshot.integrity import first_fault
from numdiff.snapshot.manifest import ShardPlan, files_of
from numdiff.snapshot.storage.folder import copy_files
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.writer import open_writer

MINE = {"NOTES.md": b"mine", "op/n=1/plot.png": b"also mine"}
TENSORS = {"op/n=1/inputs.safetensors", "op/n=1/triton-fwd.safetensors"}


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def new(tmp_path):
    results = case({"triton": {"output": X + 1}}, inputs={"x": X})
    write(tmp_path / "shard", results, shard=[1, 1], part=ShardPlan("plan", 1, [0]))
    return write(tmp_path / "new", results)


@pytest.fixture
def old(tmp_path):
    root = write(tmp_path / "home" / "old", case({"triton": {"output": X}}, inputs={"x": X}))
    for name, data in MINE.items():
        (root / name).write_bytes(data)
    return root


@pytest.fixture(scope="module")
def killer():
    line = [sys.executable, Path(__file__).with_name("replace_and_die.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, env=environment(), **pipes) as process:

        def run(*order):
            print(json.dumps(order, default=str), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield run


def output(place):
    snapshot = open_snapshot(place)
    assert snapshot.incomplete is None and first_fault(snapshot, snapshot.manifest.cases) is None
    return snapshot.manifest.cases[0].backends["triton"].tensors["output"].digest


def put(source, place, *, finish=True, **options):
    """Write a snapshot as a capture does, and return the cases that an earlier attempt offered."""
    opened = open_snapshot(source)
    with open_writer(place, resumable=True, **options) as writer:
        writer.begin(opened.manifest, [])
        for each in opened.manifest.cases:
            copy_files(opened.folder, files_of(each), writer.root)
            writer.add(each)
        if finish:
            writer.finish(opened.manifest)
        return writer.earlier.manifest.cases if writer.earlier else []


def assert_tidy(root):
    assert os.listdir(root.parent) == [root.name] and not (root / ".lock").exists()
    assert set(contents(root)) == {"manifest.json", *TENSORS, *MINE}


@pytest.mark.parametrize(
    ("way", "number", "exchange"),
    [
        ("accept", signal.SIGKILL, True),
        ("accept", signal.SIGINT, False),
        ("merge", signal.SIGKILL, True),
        ("ranks", signal.SIGKILL, True),
    ],
)
def test_a_kill_at_any_step_leaves_old_or_new_with_the_users_files(killer, old, new, way, number, exchange):
    names, outcomes = {output(old): "old", output(new): "new"}, []
    for step in itertools.count(1):
        target = shutil.copytree(old, new.parent / str(step) / "old")
        status = killer(way, target, new, step, number, exchange)
        assert status in (0, 130, -signal.SIGKILL)
        outcomes.append(names[output(target)])
        assert contents(target).items() >= MINE.items()
        if status:
            assert killer(way, target, new, 0, number, exchange) == 0
        assert output(target) == output(new)
        assert_tidy(target)
        if not status:
            break
    assert [outcome for outcome, _ in itertools.groupby(outcomes[:-1])] == ["old", "new"]


def test_a_swap_that_was_killed_between_its_two_renames_is_finished(killer, old, new):
    for step in itertools.count(1):
        target = shutil.copytree(old, new.parent / str(step) / "old")
        assert killer("merge", target, new, step, signal.SIGKILL, False) == -signal.SIGKILL
        if not target.exists():
            break
    assert put(new, target, resume=True) == open_snapshot(new).manifest.cases
    assert_tidy(target)


@pytest.mark.parametrize("restored", [False, True])
def test_resume_takes_nothing_that_was_staged_for_a_deleted_snapshot(old, new, restored):
    backup = shutil.copytree(old, new.with_name("backup"))
    put(new, old, force=True, finish=False)
    assert put(new, old, resume=True, finish=False) == open_snapshot(new).manifest.cases
    shutil.rmtree(old)
    if restored:
        shutil.copytree(backup, old)
    assert put(new, old, resume=True) == (open_snapshot(backup).manifest.cases if restored else [])
    assert os.listdir(old.parent) == ["old"]


def test_resume_at_a_url_takes_nothing_that_was_staged_for_a_deleted_snapshot(tmp_path, old, new):
    url = Url(f"memory://{tmp_path.name}/old")
    put(old, url)
    put(new, url, force=True, finish=False)
    assert put(new, url, resume=True, finish=False) == open_snapshot(new).manifest.cases
    fsspec.filesystem("memory").rm([f"{url}/manifest.json", f"{url}/op"], recursive=True)
    assert put(new, url, resume=True) == []
    assert set(open_snapshot(str(url)).folder.files()) == {"manifest.json", *TENSORS}


@pytest.mark.parametrize("hidden", [".old.numdiff-new", ".old.numdiff-old-0123abcd"])
def test_a_replaced_snapshot_never_comes_back_but_files_stranded_in_it_do(old, new, hidden):
    old.rename(old.with_name(hidden))
    shutil.copytree(new, old)
    assert put(new, old, force=True, resume=True) == []
    assert_tidy(old)


def test_links_empty_folders_and_files_in_the_way_are_kept(tmp_path, old):
    (old / "empty").mkdir(mode=0o700)
    (old / "latest").symlink_to("op")
    (old / "other").write_text("in the way")
    put(write(tmp_path / "other", case({"triton": {"output": X}}, kernel="other")), old, force=True)
    assert (old / "empty").stat().st_mode & 0o777 == 0o700 and os.readlink(old / "latest") == "op"
    assert (old / "other.old").read_text() == "in the way" and os.listdir(old.parent) == ["old"]


@pytest.mark.parametrize("options", [{"force": True}, {"resume": True}])
@pytest.mark.parametrize("extension", ["txt", "py", "ptx"])
def test_no_stored_source_outlives_the_cases_that_listed_it(old, new, extension, options):
    (old / "code").mkdir()
    (old / "code" / f"{'a' * 20}.{extension}").write_text("secret")
    put(new, old, **options)
    assert_tidy(old)
    assert not (old / "code").exists()


def test_a_full_disk_is_named_with_the_way_to_go_on(old, new, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shards, "copy_files", full)
    parts = [open_snapshot(new.with_name("shard"))]
    for place, state in (
        (old, "What was there is untouched"),
        (new.with_name("out"), "The snapshot is incomplete"),
    ):
        with pytest.raises(NumdiffError) as caught:
            shards.merge_shards(parts, place, force=True)
        assert str(caught.value).startswith(f"cannot write to {place}: No space left on device. {state}; run")
    with pytest.raises(NumdiffError, match=r"No space left on device$"), open_writer(old, force=True):
        full()
    assert_tidy(old)


def test_an_accept_of_nothing_leaves_a_capture_that_can_be_resumed(old, new):
    put(new, old, force=True, finish=False)
    assert accept(open_snapshot(old), open_snapshot(old)).accepted is None
    assert put(new, old, resume=True) == open_snapshot(new).manifest.cases


def test_only_a_capture_of_the_same_cases_is_suggested_for_comparison(tmp_path):
    results = {"triton": {"output": X}}
    own = write(tmp_path / "own", case(results))
    write(tmp_path / "recording", case(results), kind="recording")
    write(tmp_path / "value", case(results), kind="value")
    write(tmp_path / "unrelated", case(results, kernel="other"))
    assert latest_sibling(own, []) is None
    related = write(tmp_path / "related", case(results))
    assert latest_sibling(own, []) == related
