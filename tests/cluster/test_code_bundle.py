import os

import pytest

from numdiff import NumdiffError
from numdiff.cluster import code_bundle

FILES = {
    "ops/kernels.py": "import numpy, beside\nfrom package.inner import f\nW = open('weights.bin')\n",
    "ops/beside.py": "def f():\n    from loose.deep import g\n",
    "ops/weights.bin": "",
    "ops/unused.py": "",
    "ops/.env": "TOKEN=1",
    "loose/deep.py": "",
    "loose/unused.py": "",
    "package/__init__.py": "",
    "package/inner.py": "",
    "package/source/kernel.cu": "",
    "package/baseline/manifest.json": "",
}
PACKAGE = {"package/__init__.py", "package/inner.py", "package/source/kernel.cu"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)


def packed(*targets):
    return set(map(os.path.relpath, code_bundle.bundle_code(list(targets))))


def test_a_file_brings_what_it_imports_and_names_and_nothing_else():
    own = {"ops/kernels.py", "ops/beside.py", "ops/weights.bin", "loose/deep.py"}
    assert packed("softmax", "ops/kernels.py:one") == own | PACKAGE


def test_a_module_of_the_working_directory_brings_its_package():
    assert packed("package.inner", "installed.elsewhere") == PACKAGE


def test_a_link_finds_its_neighbours_on_the_node():
    os.symlink("ops/kernels.py", "link.py")
    assert {"link.py", "beside.py", "weights.bin"} <= packed("link.py")


def test_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(code_bundle, "MAX_BYTES", 10)
    with pytest.raises(NumdiffError, match="install them there"):
        packed("ops/kernels.py")
