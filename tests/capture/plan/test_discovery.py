"""Where kernels come from, and which interpreter runs them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from captures import Captured, capture, write_kernels
from command import numdiff

from numdiff import NumdiffError
from numdiff.capture.plan.discovery import load_kernels

TWO = """
def never(x):
    open(os.environ["RAN"], "w")

pair = [
    Kernel(
        name, inputs=lambda n, rng: {"x": rng.normal(n)}, backends={"eager": never}, sweep={"n": [250, 10**9]}
    )
    for name in "ab"
]
shaped = Kernel("shaped", inputs=lambda: {"x": torch.randn(48, 97)}, backends={"eager": never})
"""

SPY = """
import importlib.util

def look(x):
    return (
        x * 2,
        sys.prefix,
        [name for name in ("typer", "xxhash", "leaked") if importlib.util.find_spec(name)] == [],
    )

spy = Kernel("spy", inputs=vector, backends={"eager": look})
"""


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def names(*targets):
    return [kernel.name for kernel in load_kernels(list(targets))]


def test_a_file_a_module_and_one_kernel_of_either(importable):
    write_kernels(importable, TWO, "mine.py")
    assert names("mine.py") == names("mine") == ["a", "b", "shaped"]
    assert names("mine.py:b", "mine:shaped") == ["b", "shaped"]
    assert not (importable / "__pycache__").exists()


def test_a_variable_picks_the_kernels_that_it_holds(importable):
    write_kernels(importable, TWO + "b = table = {'only': shaped}", "mine.py")
    assert names("mine.py:pair") == ["a", "b"] and names("mine.py:table") == ["shaped"]
    assert names("mine.py:b") == ["b"]


def test_a_file_is_a_whole_module(importable):
    write_kernels(importable, TWO, "mine.py")
    names("mine.py")
    assert importlib.util.find_spec("mine").origin == str(importable / "mine.py")


def test_a_file_does_not_hide_an_installed_package_of_its_name(importable, monkeypatch):
    (package := importable / "site" / "mine").mkdir(parents=True)
    (package / "__init__.py").write_text("INSTALLED = True")
    sys.path.append(str(package.parent))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    write_kernels(importable, "from mine import INSTALLED" + TWO, "mine.py")
    assert names("mine.py") == ["a", "b", "shaped"]


def test_another_package_adds_kernels_through_an_entry_point(importable):
    write_kernels(importable, TWO, "their_module.py")
    (importable / "theirs-1.0.dist-info").mkdir()
    (importable / "theirs-1.0.dist-info/METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (importable / "theirs-1.0.dist-info/entry_points.txt").write_text(
        "[numdiff.kernels]\ntheir-ops = their_module:pair\n"
    )
    assert names("their-ops") == ["a", "b"]


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("", "sofmax", "did you mean 'softmax'"),
        ("", "mien.py", "did you mean 'mine.py'"),
        ("", "mine.py", "mine.py has no numdiff.Kernel"),
        (TWO, "mine.py:shapd", "did you mean 'shaped'"),
        (
            "all = [Kernel(name, inputs=dict, backends={'eager': abs}) for name in ('ops.lu', 'ops.nn.f.gelu')]",
            "mine.py:ops.gelu",
            "did you mean 'ops.nn.f.gelu'",
        ),
        (
            "import no_such_package",
            "mine",
            r"cannot load mine: ModuleNotFoundError.*no_such_package.*mine.py, line 9",
        ),
        ("def (", "mine.py", "cannot load mine.py: SyntaxError.*line 9"),
        ("sys.exit(0)", "mine.py", "cannot load mine.py: SystemExit"),
        (
            TWO + "again = Kernel('a', inputs=dict, backends={'eager': abs})",
            "mine.py",
            "two kernels are named 'a'",
        ),
    ],
)
def test_a_target_that_cannot_be_loaded_names_the_cause(importable, source, target, words):
    write_kernels(importable, source, "mine.py")
    with pytest.raises(NumdiffError, match=words):
        names(target)


def test_list_shows_cases_and_sizes_and_runs_nothing(tmp_path):
    write_kernels(tmp_path, TWO, "mine.py")
    said = numdiff("list", "mine", cwd=tmp_path, env={"RAN": str(tmp_path / "ran")}, status=0).stdout
    assert "4 kB  a/n=250" in said and "16 GB  b/n=1000000000" in said and "shaped/x=48x97" in said
    assert "5 cases, about 32 GB on disk" in said
    assert not (tmp_path / "ran").exists()


def test_an_import_that_kills_the_worker_gets_a_message(tmp_path):
    said = capture(write_kernels(tmp_path, "os.abort()"), tmp_path / "out", status=2).said
    assert "SIGABRT" in said and "while loading the kernels" in said


def test_an_unknown_device_gets_a_message(tmp_path):
    assert "did you mean 'cuda'" in capture("softmax", tmp_path / "out", device="cdua", status=2).said


def test_another_interpreter_needs_three_packages_and_gets_none_of_ours(tmp_path):
    other = tmp_path / "other"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", other], check=True)
    (site,) = other.glob("lib/python*/site-packages")
    kernels, options = write_kernels(tmp_path, SPY), ("--python", other / "bin/python")

    def lend(*packages):
        for package in filter(None, map(importlib.util.find_spec, packages)):
            home = Path(
                package.submodule_search_locations[0]
                if package.submodule_search_locations
                else package.origin
            )
            for each in (home, home.with_name(f"{home.name}.libs")):
                (site / each.name).symlink_to(each)

    lend("torch", "torchgen", "typing_extensions", "sympy", "mpmath", "numpy", "nvidia")
    assert "lacks safetensors" in capture(kernels, tmp_path / "out", *options, status=2).said
    lend("safetensors")
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/leaked.py").touch()
    before = sorted(os.listdir(site))
    path = os.pathsep.join([str(tmp_path / "ours"), *sys.path])
    capture(kernels, tmp_path / "out", *options, env={"PYTHONPATH": path})
    assert Captured(tmp_path / "out").run("spy")["values"] == {"output.1": str(other), "output.2": True}
    assert sorted(os.listdir(site)) == before
