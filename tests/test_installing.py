"""A wheel and a git URL both install outside the checkout, and work there."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from command import ROOT
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What git tracks of the package, as it is now."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "numdiff", folder / "numdiff")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "commit",
        "-qm",
        "Test",
        cwd=folder,
    )
    return folder


def test_installing_moves_neither_triton_nor_an_early_build_of_torch():
    declared = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    required = {each.name: each.specifier for each in map(Requirement, re.findall(r'"(.+)"', declared))}
    assert not any("triton" in name for name in required)
    assert all(version in required["torch"] for version in ("2.6.0a0+git1", "2.6.0.dev20241112", "2.14.1"))
    assert "2.5.1" not in required["torch"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_numdiff_captures_and_compares(tmp_path, repository, source):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    # The dependencies are borrowed, so that no index is asked. The checkout's own link is not among them.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/numdiff"
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, repository)
        (package,) = tmp_path.glob("numdiff_torch-*.whl")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, package, cwd=tmp_path)
    assert run(python, "-c", "import numdiff; print(numdiff.__file__)", cwd=tmp_path).startswith(str(site))
    if source == "git":  # This one goes without Triton.
        (site / "without_triton.pth").write_text("import sys; sys.modules['triton'] = None")
    said = run(command, "capture", "softmax", "--device", "cpu", "--num-inputs", 4, "-o", "old", cwd=tmp_path)
    assert source != "git" or "pip install triton" in said
    said = run(command, "compare", "old", "old", "--html", "report.html", cwd=tmp_path)
    assert said.splitlines()[-1].startswith("PASSED")
    assert "softmax" in (tmp_path / "report.html").read_text()
