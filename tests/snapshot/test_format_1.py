"""The committed pair, captured on an H100, is the fixture of format 1. It must open whole in every release."""

import pytest
from command import ROOT, numdiff
from safetensors import safe_open

from numdiff import compare, verify
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.integrity import is_intact
from numdiff.snapshot.manifest import entries_of

OLD, NEW = "snapshots/h100", "snapshots/h100-tf32"


@pytest.mark.parametrize("location", [OLD, NEW])
def test_it_opens_whole(location):
    snapshot = open_snapshot(ROOT / location)
    assert snapshot.manifest.format == 1 and snapshot.incomplete is None
    assert all(is_intact(case, snapshot.folder) for case in snapshot.manifest.cases)
    listed = {(entry.file, entry.key) for case in snapshot.manifest.cases for entry in entries_of(case)}
    stored = set()
    for file in (ROOT / location).rglob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            stored |= {(file.relative_to(ROOT / location).as_posix(), key) for key in tensors.keys()}  # noqa: SIM118
    assert listed == stored != set()


def test_tf32_fails_the_float32_matmul_and_nothing_else():
    assert verify(ROOT / OLD).passed
    result = compare(ROOT / OLD, ROOT / NEW)
    assert {(each.kernel, each.old.dtype, each.verdict) for each in result.failures} == {
        ("matmul", "float32", "values")
    }
    assert {each.backend for each in result.failures} == {"eager", "compile", "triton"}


def test_the_readme_shows_its_real_report():
    shown = (ROOT / "README.md").read_text().split(f"$ numdiff compare {OLD} {NEW}\n")[1].partition("```")[0]
    said = numdiff("compare", OLD, NEW, cwd=ROOT, status=1).stdout.splitlines()
    assert "diff flags.cuda.matmul.allow_tf32: False -> True" in shown
    assert set(shown.splitlines()) - set(said) == {"..."}
