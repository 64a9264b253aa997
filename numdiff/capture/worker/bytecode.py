"""Compiling torch's Python files on the idle cores, where it was installed without bytecode and none can be written.

That is so in many container images, and in an environment that uv made and ``--python`` must not change. Python would
then compile torch at every start, and its compiler once more in each worker, which takes several times as long as
importing them. The bytecode goes into the capture's temporary folder.
"""

import compileall
import importlib.util
import os
import sys
from collections.abc import Iterator

from numdiff.capture.machine import core_count

_PACKAGES = ("numdiff", "numpy", "torch", "triton", "sympy", "mpmath", "networkx")  # As they are imported.
_UNUSED_FOLDERS = ("__pycache__", "include", "testing", "tests")


def compile_in_background(folder: str) -> list[int]:
    """If torch lacks bytecode, keep this process's in ``folder``. Return the ids of the processes that compile it."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None or torch.cached is None or os.path.exists(torch.cached):
        return []
    if not sys.dont_write_bytecode and os.access(os.path.dirname(torch.origin), os.W_OK):
        return []  # Python is about to store it for good.
    sys.pycache_prefix, sys.dont_write_bytecode = folder, False
    count = core_count() - 1
    return [_fork_compiler(number, count) for number in range(count)]


def _fork_compiler(number: int, count: int) -> int:
    if child := os.fork():
        return child
    try:
        quiet = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(quiet, stream)
        os.nice(19)
        for position, file in enumerate(_source_files()):
            if position % count == number:
                compileall.compile_file(file, quiet=2)
    finally:
        os._exit(0)


def _source_files() -> Iterator[str]:
    for spec in filter(None, map(importlib.util.find_spec, _PACKAGES)):
        for package in spec.submodule_search_locations or ():
            for folder, inner, names in os.walk(package):
                inner[:] = sorted(name for name in inner if name not in _UNUSED_FOLDERS)
                yield from (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py"))
