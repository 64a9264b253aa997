"""Compiling the CPU kernels with Numba, or loading them from its cache. The manual gives ``kernel`` to users."""

import hashlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from numdiff.measure.fallback import warn_of_fallback

Kernel = Callable[..., bool]  # It is ``cpu.kernel.measure_window``, and releases the GIL.

# Numba notices a change only in the kernel's own file, so these name the folder of the cache.
_SOURCES = ("cpu/*.py", "stats.py", "tiles.py", "totals.py")
_lock = threading.Lock()
_loaded: dict[bool, Kernel | None] = {}


def kernel(*, careful: bool, may_compile: bool = True) -> Kernel | None:
    """Return the kernel that works in float64, or the quick one that works in float32.

    Return None if it would have to be compiled and may not be, or if Numba is missing or cannot compile here.

    Example, to fill the cache of a CI image:
        kernel(careful=False); kernel(careful=True)
    """
    with _lock:
        if careful not in _loaded:
            if not (may_compile or _is_cached(careful)):
                return None
            try:
                _loaded[careful] = _load(careful)
            except Exception as error:  # NumPy gives the same verdicts, though far more slowly.
                warned, _loaded[careful] = None in _loaded.values(), None
                # Numba is optional in an environment that only captures.
                if not (warned or isinstance(error, ModuleNotFoundError)):
                    warn_of_fallback("with NumPy, which is slower", "CPU", error)
        return _loaded[careful]


def is_loaded() -> bool:
    """Return whether this process has paid for importing Numba and loading a kernel."""
    return any(_loaded.values())


def _load(careful: bool) -> Kernel | None:
    import numba

    if numba.config.DISABLE_JIT:
        return None
    try:
        with _writable(_folder(careful)) as folder:
            return _compile(careful, folder)
    except Exception:  # The cache may be damaged or the disk full. The next process starts it anew.
        shutil.rmtree(_folder(careful), ignore_errors=True)
        return _compile(careful, None)


def _compile(careful: bool, folder: Path | None) -> Kernel:
    import numba

    from numdiff.measure.cpu import records
    from numdiff.measure.cpu.kernel import measure_window

    config, index = numba.config, numba.int64
    scratch, totals = (
        (numba.float64 if careful else numba.float32)[:, ::1],
        numba.from_dtype(records.TOTALS)[::1],
    )
    signature = numba.boolean(
        numba.from_dtype(records.JOB), index[:, ::1], index[::1], scratch, totals, index[:, ::1]
    )
    theirs, config.CACHE_DIR = config.CACHE_DIR, str(folder or "")
    try:
        found: Kernel = numba.njit(signature, cache=folder is not None, nogil=True, error_model="numpy")(
            measure_window
        )
    finally:
        config.CACHE_DIR = theirs
    return found


@contextmanager
def _writable(folder: Path) -> Iterator[Path]:
    """Yield the folder, or else a temporary copy: given one that it cannot write, Numba writes beside the package."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if _is_trusted(folder) and all(os.access(each, os.W_OK) for each in (folder, *folder.iterdir())):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="numdiff-") as copy:
        for file in folder.glob("*/*") if _is_trusted(folder) else ():
            Path(copy, file.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(file, Path(copy, file.parent.name, file.name))
        yield Path(copy)


def _is_trusted(folder: Path) -> bool:
    """Return whether the folder exists and is this user's or root's. What it holds is code, and would be run."""
    try:
        return folder.stat().st_uid in (0, os.getuid() if hasattr(os, "getuid") else 0)
    except OSError:
        return False


def _is_cached(careful: bool) -> bool:
    return _is_trusted(_folder(careful)) and any(_folder(careful).glob("*/*.nbc"))


def _folder(careful: bool) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "numdiff"
    return (
        Path(os.environ.get("NUMDIFF_CACHE_DIR") or usual)
        / f"{'careful' if careful else 'quick'}-{_version()}"
    )


@cache
def _version() -> str:
    package = Path(__file__).parent
    digest = hashlib.sha256(f"{sys.version} {package}".encode(errors="replace"))
    for source in sorted(path for pattern in _SOURCES for path in package.glob(pattern)):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
