"""Stored snapshots with measured noise, variations, a program's calls or optimizer steps keep their meaning."""

import shutil
from pathlib import Path

import pytest
from command import numdiff as command

import numdiff

STORED = Path(__file__).parent / "additions"


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("variations", "softmax/x=2x8,variation=large/mine/output"),
        ("calls", "library:scale/"),
        ("steps", "1/call=1/output"),
        ("history", "total/x=8,variation=after_other_shapes/mine/output"),
        ("transposes", "library:scale/"),
    ],
)
def test_they_open_whole_and_the_fault_is_found(name, first):
    result = numdiff.release(STORED / name / "old", STORED / name / "new")
    states = {item.key: item.state for item in result.checklist.items}
    assert (states["complete"], states["intact"]) == ("ticked", "ticked")
    assert (result.first_divergence or result.failures[0].id).startswith(first)


def test_the_stored_noise_still_sets_the_limits():
    result = numdiff.verify(STORED / "variations/old")
    assert result.passed and {each.tolerance.noise for each in result.findings} == {"measured"}


@pytest.mark.parametrize(("name", "count"), [("calls", 2), ("transposes", 3)])
def test_the_stored_calls_can_be_replayed(tmp_path, name, count):
    shutil.copytree(STORED / name / "old", tmp_path / "old")
    (tmp_path / "library.py").write_text("def scale(x, factor):\n    return x * factor\n")
    said = command("check", "--baseline", "old", "--function", "library:scale", cwd=tmp_path, status=0).stdout
    assert f"PASSED  {count} tensors" in said
