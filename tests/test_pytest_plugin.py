import re

import pytest
from command import ROOT, numdiff
from gating import contents

from numdiff.api.baselines import Baselines, folder_name

pytest_plugins = ["pytester"]

TESTS = """
import os
import numpy as np
import pytest

X = np.linspace(1, 2, 64, dtype=np.float32)

@pytest.mark.parametrize("word", ["a", "A", "a/b", "a%2Fb", "..", "x" * 300])
def test_each(numdiff, word):
    numdiff.check(word, {"y": (X * sum(word.encode()), 3), "loss": 0.5})

class TestOne:
    def test_each(self, numdiff):
        numdiff.check("first", np.nextafter(X, 9) if os.environ.get("CHANGED") else X)
        numdiff.check("second", [X * (1.01 if os.environ.get("CHANGED") else 1)])

class TestTwo:
    def test_each(self, numdiff):
        numdiff.check("first", -X)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda *words: pytester.runpytest_subprocess("-p", "no:hypothesispytest", "--tb=short", *words)


def test_from_no_baseline_to_a_failure_under_xdist(pytester, run, monkeypatch):
    pytester.makepyfile(test_kernels=TESTS)
    missing = run()
    missing.assert_outcomes(failed=8)
    missing.stdout.fnmatch_lines(["*there is none. Write it with pytest --numdiff-update*"])
    assert not (pytester.path / "baselines").exists()

    written = run("--numdiff-update", "-n", "2")
    written.assert_outcomes(passed=8)
    written.stdout.fnmatch_lines(["numdiff: wrote 9 baselines"])
    before = contents(pytester.path / "baselines")
    assert len({name.casefold() for name in before}) == 18

    monkeypatch.setenv("CHANGED", "1")
    changed = run("-n", "2")
    changed.assert_outcomes(passed=7, failed=1)
    changed.stdout.fnmatch_lines(
        ["*'second' fails its baseline*", "*FAIL values  value.0 *times the limit*", "*worst at*"]
    )
    assert contents(pytester.path / "baselines") == before

    run("--numdiff-update").stdout.fnmatch_lines(["numdiff: wrote 2 baselines"])
    after = contents(pytester.path / "baselines")
    assert sum(before[name] != after[name] for name in before | after) == 4


def test_a_run_that_does_not_use_it_imports_nothing_heavy(pytester, run):
    pytester.makepyfile(
        """
        import sys

        def test_imports():
            assert {name for name in sys.modules if name.startswith("numdiff")} == {"numdiff", "numdiff.pytest_plugin"}
            assert not {"numpy", "torch", "typer", "rich"} & set(sys.modules)
        """
    )
    run().assert_outcomes(passed=1)


def baselines(folder, *, update=False):
    return Baselines(folder, update=update, written=lambda path: None)


def test_torch_tensors_of_any_kind_are_held(tmp_path):
    import torch

    x = torch.linspace(-1, 1, 64).reshape(8, 8).requires_grad_()
    value = {"y": x.T.bfloat16(), "sparse": torch.eye(3).to_sparse(), "z": [x * 1j, None]}
    baselines(tmp_path, update=True).check("all", value)
    baselines(tmp_path).check("all", value, exact=True)
    assert "value.y" in numdiff("show", tmp_path / "all", status=0).stdout
    with pytest.raises(AssertionError, match="bfloat16 -> float32"):
        baselines(tmp_path).check("all", value | {"y": x.T})
    with pytest.raises(AssertionError, match=r"value\.more"):
        baselines(tmp_path).check("all", value | {"more": x})


def test_limits_and_a_reference_apply(tmp_path):
    baselines(tmp_path, update=True).check("loss", 1.001)
    baselines(tmp_path).check("loss", 1.002, rtol=1e-2)
    with pytest.raises(AssertionError):
        baselines(tmp_path).check("loss", 1.002)


@pytest.mark.parametrize("value", [None, {}, float("nan"), [1.0, object()]])
def test_a_value_that_proves_nothing_is_not_written(tmp_path, value):
    with pytest.raises(AssertionError, match="cannot be its baseline"):
        baselines(tmp_path, update=True).check("y", value)
    assert contents(tmp_path) == {}


def test_a_damaged_baseline_fails_and_an_update_mends_it(tmp_path):
    import numpy as np

    baselines(tmp_path, update=True).check("y", np.ones(4))
    (tmp_path / "y/value.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(AssertionError, match="git lfs pull"):
        baselines(tmp_path).check("y", np.ones(4))
    baselines(tmp_path, update=True).check("y", np.ones(4))
    baselines(tmp_path).check("y", np.ones(4))


def test_a_name_is_used_once_in_a_test(tmp_path):
    one = baselines(tmp_path, update=True)
    one.check("y", 1.5)
    with pytest.raises(Exception, match="checks 'y' twice"):
        one.check("y", 2.5)


@pytest.mark.parametrize("text", ["con", "nul.x", "a.", "é", "a\\b", "\ud800", ".git", " "])
def test_folder_names_are_legal_everywhere(text):
    assert re.fullmatch(r"\w+~[0-9a-f]{10}", folder_name(text), re.ASCII)
