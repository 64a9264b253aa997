"""The terminal and JSON reports of ``compare`` and ``verify`` are what release 0.1.0 gave.

``reports/planted.tar.xz`` holds two captures of ``tests/faults/planted.py`` that the release made on a CPU with
``--configs``: ``old`` with ``VERSION=old``, and ``new`` with ``VERSION=fault`` on the inputs of ``old``. Nothing
is captured here, so no result depends on torch or on the processor.

When a report is changed on purpose, rewrite the expected files and review their diff:

    NUMDIFF_REWRITE_REPORTS=1 pytest tests/released/test_reports.py
"""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from command import ROOT, numdiff

STORED = Path(__file__).with_name("reports")
REWRITE = os.environ.get("NUMDIFF_REWRITE_REPORTS") == "1"
COMMANDS = {
    "planted-compare": "compare old new",
    "planted-compare-all": "compare old new --all",
    "planted-verify-old": "verify old",
    "planted-verify-new": "verify new",
    "planted-verify-limit": "verify new --max-rel-error 0.003",
    "h100-compare": "compare h100 h100-tf32",
    "h100-compare-all": "compare h100 h100-tf32 --all",
    "h100-verify": "verify h100",
    "h100-tf32-verify": "verify h100-tf32",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The snapshots are named by relative paths, so that a report holds no path or time that could vary."""
    root = tmp_path_factory.mktemp("reports")
    with tarfile.open(STORED / "planted.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(root)
    for name in ("h100", "h100-tf32"):
        shutil.copytree(ROOT / "snapshots" / name, root / name)
    (root / ".git").mkdir()  # The search for a policy file ends here.
    return root


def leaves(value, path=""):
    """Each plain value comes with its path, in the report's order. An empty list or table counts as one."""
    if not value or not isinstance(value, dict | list):
        yield path, value
    else:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, f"{path}/{key}")


def agree(found, expected):
    if type(found) is not type(expected):
        return False
    return found == (pytest.approx(expected, rel=1e-6, abs=0) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_report_is_the_released_one(folder, name):
    # With an empty cache, NumPy measures these small tensors, and no kernel compiled for this processor does.
    settings = {"NUMDIFF_CACHE_DIR": str(folder / "cache"), "PYTHONIOENCODING": "utf-8"}
    done = numdiff(*COMMANDS[name].split(), "--json", f"{name}.json", cwd=folder, env=settings)
    assert done.stderr == ""
    screen = f"$ numdiff {COMMANDS[name]}\n{done.stdout}[exit status {done.returncode}]\n"
    record = (folder / f"{name}.json").read_text(encoding="utf-8")
    screen_file = STORED / f"{name}.txt"
    record_file = STORED / f"{name.removesuffix('-all')}.json"  # The flag --all changes only the terminal's.
    if REWRITE:
        screen_file.write_text(screen, encoding="utf-8")
        record_file.write_text(record, encoding="utf-8")

    assert screen == screen_file.read_text(encoding="utf-8")
    found, expected = (dict(leaves(json.loads(text))) for text in (record, record_file.read_bytes()))
    assert list(found) == list(expected)
    assert {at: (found[at], expected[at]) for at in expected if not agree(found[at], expected[at])} == {}
