"""``--resume`` keeps a case only while all the code that it loaded is the same."""

import os
import shutil
import sys
from dataclasses import replace

import pytest
from captures import capture, write_kernels
from gating import X, edit_manifest
from snapshots import ENVIRONMENT, case, write
from xxhash import _xxhash

from numdiff import NumdiffError
from numdiff.capture.plan.replay import code_change, finished_cases
from numdiff.capture.protocol import CapturePlan, CaseJob
from numdiff.capture.source_log import SourceLog
from numdiff.capture_options import CaptureOptions
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.manifest import AcceptRecord, Case, Failure, Run
from numdiff.snapshot.sources import changed_sources, source_digest
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.writer import open_writer

KERNELS = """
import ctypes, runpy
import outside

def backend(x):
    import late, installed.factor
    ctypes.CDLL("./library.so")
    open("extension.cu").close()
    return x * outside.N * late.N * installed.factor.N * runpy.run_path("by_path.py")["N"]

scale = Kernel("scale", inputs=vector, backends={"eager": backend})
"""
SOURCES = {
    "project/late.py": "./late.py",
    "project/by_path.py": "./by_path.py",
    "project/extension.cu": "./extension.cu",
    "project/library.so": "./library.so",
    "lib/outside.py": "~/lib/outside.py",
    "site-packages/installed/factor.py": "~/site-packages/installed",
}


def test_an_edit_to_any_code_that_a_case_loaded_runs_it_again(tmp_path, monkeypatch):
    for file in SOURCES:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("N = 2\n")
    project = tmp_path / "project"
    shutil.copy(_xxhash.__file__, project / "library.so")
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(str(tmp_path / each) for each in ("lib", "site-packages"))
    )
    line = (write_kernels(project, KERNELS), project / "out", "--resume")
    first = capture(*line)
    before, recorded = first.tensors("scale")["output"], first.manifest["sources"]
    assert not any("sources" in each for each in first.manifest["cases"])
    loaded = {"sys.path": recorded["sys.path"]}
    assert changed_sources(recorded, loaded) == []
    for file, name in SOURCES.items():
        content = (tmp_path / file).read_bytes()
        (tmp_path / file).write_text("N = 3\n")
        assert changed_sources(recorded, loaded) == [name]
        (tmp_path / file).write_bytes(content)
    (project / "late.py").write_text("N = 2 * 4\n")
    second = capture(*line)
    assert "every stored case runs again, as ./late.py changed" in second.said
    assert (second.tensors("scale")["output"] == before * 4).all()


def test_a_file_that_is_edited_while_its_case_runs_never_matches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "modules", {})
    log, file = SourceLog(), tmp_path / "ops.py"
    monkeypatch.undo()
    file.write_text("N = 2\n")
    log.on_audit_event("open", (str(file), "r", os.O_RDONLY))
    file.write_text("N = 3\n")
    os.utime(file, (1, 1))
    assert changed_sources(log.digests(), {"./ops.py": source_digest(str(file))}) == ["./ops.py"]


@pytest.fixture
def stored(tmp_path):
    return write(tmp_path / "out", case({"eager": {"output": X}}), sources={"sys.path": "./."})


def plan(**sources):
    return CapturePlan(ENVIRONMENT, [], 0, {}, [CaseJob(0, "op", "", {}, ["eager"], "op")], sources=sources)


def test_another_import_path_or_no_record_of_the_code_keeps_nothing(stored):
    same, other = plan(**{"sys.path": "./."}), plan(**{"sys.path": "/fork"})
    assert code_change(open_snapshot(stored), same) is None
    assert code_change(open_snapshot(stored), other) == "sys.path changed"
    edit_manifest(stored, sources={})
    assert "does not say which code" in code_change(open_snapshot(stored), same)
    edit_manifest(stored, accepts=[AcceptRecord("today")])
    with pytest.raises(NumdiffError, match="holds accepted results"):
        code_change(open_snapshot(stored), same)


@pytest.mark.parametrize(("kind", "kept"), [("exception", 1), ("crash", 0), ("timeout", 0)])
def test_a_case_that_ended_its_worker_runs_again(stored, kind, kept):
    (whole,) = open_snapshot(stored).manifest.cases
    edit_manifest(stored, cases=[replace(whole, backends={"eager": Run(failure=Failure(kind, "no"))})])
    assert len(finished_cases(open_snapshot(stored), CaptureOptions(), plan())) == kept


@pytest.mark.parametrize("remote", [False, True])
def test_an_interrupted_capture_knows_the_code_of_each_stored_case(tmp_path, stored, remote):
    place = Url(f"memory://{tmp_path.name}/cut") if remote else tmp_path / "cut"
    with open_writer(place) as writer:
        writer.begin(open_snapshot(stored).manifest, [])
        writer.add(Case("op", "n=1", sources={"./a.py": "1", "./b.py": "1"}))
        writer.add(Case("op", "n=2", sources={"./b.py": "2"}))
    manifest = open_snapshot(str(place)).manifest
    assert manifest.sources == {"sys.path": "./.", "./a.py": "1", "./b.py": ""}
    assert [each.sources for each in manifest.cases] == [{}, {}]
