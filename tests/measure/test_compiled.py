"""When Numba is imported, where it caches, and what happens where it cannot."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from numdiff.measure import compiled
from numdiff.measure.cpu import kernel

PROGRAM = """
import sys
import numpy as np
from numdiff.arrays import from_numpy
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.measure import compiled, dispatch
{setup}
old = np.linspace(1, 2, 500_000, dtype=np.float32)
verdict = assess([ArrayPair(from_numpy(old), from_numpy(np.nextafter(old, 3)))])[0].verdict
print(verdict, bool(sys.modules.get("numba")), compiled.is_loaded())
"""
LARGE = "dispatch.REPAYS_LOADING = 0"


def run(setup=""):
    words = [sys.executable, "-W", "error", "-c", PROGRAM.format(setup=setup)]
    return subprocess.check_output(words, text=True).strip()


def stand_in(job, addresses, shape, scratch, results, box):
    """It has the kernel's signature, and compiles in a moment."""
    return True


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDIFF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernel, "measure_window", stand_in)
    monkeypatch.setattr(compiled, "_loaded", {})
    yield tmp_path / "cache"
    assert not list(Path(__file__).parent.rglob("*.nb[ci]")), "Numba wrote beside the source"


def came_from_cache(**options):
    """Ask for the kernel as a new process would."""
    compiled._loaded.clear()
    return bool(compiled.kernel(careful=False, **options).stats.cache_hits)


def test_a_small_job_does_not_import_numba_and_a_large_one_loads_the_cached_kernel(kernels):
    assert (run(), run(LARGE)) == ("close False False", "close True True")


def test_a_job_of_middle_size_does_not_wait_for_a_compile(cache):
    assert run(LARGE) == "close False False"


@pytest.mark.parametrize(
    "setup", ["sys.modules['numba'] = None", "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'"]
)
def test_numpy_stands_in_silently_where_numba_is_missing_or_off(cache, setup):
    verdict, _, loaded = run(f"{setup}; {LARGE}; dispatch.REPAYS_COMPILING = 0").split()
    assert (verdict, loaded) == ("close", "False")


def test_a_kernel_is_cached_in_the_chosen_folder_and_numbas_setting_is_kept(cache):
    before = numba.config.CACHE_DIR
    assert [came_from_cache(), came_from_cache(may_compile=False)] == [False, True]
    assert compiled.kernel(careful=True, may_compile=False) is None
    assert list(cache.rglob("*.nbc")) and before == numba.config.CACHE_DIR


def test_a_kernel_that_fails_to_compile_warns_once(cache, monkeypatch):
    def broken(careful, folder):
        raise RuntimeError("in pass 3\nno such instruction")

    monkeypatch.setattr(compiled, "_compile", broken)
    with pytest.warns(UserWarning, match=r"with NumPy.*RuntimeError: no such instruction") as seen:
        assert [compiled.kernel(careful=careful) for careful in (False, True, False)] == [None] * 3
    assert len(seen) == 1


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_truncated_cache_is_started_anew(cache, suffix):
    came_from_cache()
    (file,) = cache.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:100])
    assert [came_from_cache() for _ in range(3)] == [False, False, True]


def test_a_cache_folder_that_cannot_be_made_is_no_error(cache):
    cache.touch()
    assert [came_from_cache(), came_from_cache()] == [False, False]


def test_a_cache_that_cannot_be_written_is_still_read(cache, monkeypatch):
    came_from_cache()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert came_from_cache(may_compile=False)
    assert not compiled.kernel(careful=False).stats.cache_path.startswith(str(cache))


def test_another_users_cache_is_not_run(cache, monkeypatch):
    came_from_cache()
    if mine := os.getuid():
        monkeypatch.setattr(os, "getuid", lambda: mine + 1)
    else:
        os.chown(next(cache.iterdir()), 1, 1)
    assert not came_from_cache()
