"""Noting which code a worker loads, so that ``--resume`` keeps no result of code that has changed since.

``sys.modules`` would miss files that are run by path, libraries that ctypes opens and the sources of extensions
that are built on demand. Python's audit events report all of them.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from numdiff.snapshot.sources import CHANGED, source_digest, source_name

_PACKAGE = str(Path(__file__).parents[1])
_PYTHON = (".py", ".pyc")
_COMPILED_FROM = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".hip", ".metal", ".cl")
_CODE = (*_PYTHON, *_COMPILED_FROM, ".ptx", ".cubin", ".hsaco", ".zip", ".egg", ".whl")
SITES = ("site-packages", "dist-packages")
# Installed copies of these are large. The environment has the versions of the first three, and they or numdiff
# bring the others.
_FRAMEWORK = ("torch", "triton", "numpy", "nvidia", "sympy", "safetensors")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class SourceLog:
    """The code that this process has loaded. ``source_log`` makes it."""

    def __init__(self) -> None:
        self._project = os.getcwd()
        self._temporary = tempfile.gettempdir()
        self._older_temporaries = set(os.listdir(self._temporary))
        # The time of each file's last change, as it was when it was loaded.
        self._unread: dict[str, int] = {}
        self._noted: set[str] = set()
        self._digests: dict[str, str] = {}
        for module in list(sys.modules.values()):
            if type(module) is ModuleType:
                self._note(vars(module).get("__file__"))

    def digests(self) -> dict[str, str]:
        """Return the digest of each source that was loaded so far, by name."""
        while self._unread:
            path, modified = self._unread.popitem()
            name = source_name(path, project=None if _installed_as(path) else self._project)
            if (digest := source_digest(path)) is not None:
                edited = os.path.isfile(path) and os.stat(path).st_mtime_ns != modified
                self._digests[name] = CHANGED if edited else digest
        return dict(self._digests)

    def digests_and_import_path(self) -> dict[str, str]:
        """Return ``digests`` with ``sys.path``, which decides what a later import will find."""
        folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
        names = (source_name(each, project=self._project) for each in folders if not self._is_generated(each))
        return self.digests() | {"sys.path": os.pathsep.join(names)}

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note(arguments[0], _CODE)
        elif event == "import":
            self._note(arguments[1])  # Only an extension module comes with its file.
        elif event == "ctypes.dlopen":
            self._note(arguments[0])

    def _note(self, file: Any, endings: str | tuple[str, ...] = "") -> None:
        # The file may be None or a descriptor, or not exist. An error here would be raised in the user's code.
        with contextlib.suppress(TypeError, ValueError, OSError):
            if not (path := os.fsdecode(file)).endswith(endings):
                return
            source = self._source_of(os.path.abspath(path))
            if source is not None and source not in self._noted:
                self._unread[source] = os.stat(source).st_mtime_ns
                self._noted.add(source)

    def _source_of(self, path: str) -> str | None:
        """Return the file or the package that stands for a loaded file, or None if it is not to be recorded."""
        in_cache = "__pycache__" in path or (sys.pycache_prefix and _is_below(path, sys.pycache_prefix))
        if in_cache and path.endswith(".pyc"):
            path = importlib.util.source_from_cache(path)
        if package := _installed_as(path):
            if os.path.basename(package) in _FRAMEWORK:
                return None
            return package if path.endswith(_PYTHON) else path
        if _is_below(path, _PACKAGE):
            return _PACKAGE
        return None if _is_below(path, os.path.dirname(os.__file__)) or self._is_generated(path) else path

    def _is_generated(self, path: str) -> bool:
        """Return whether a path is in a compiler's cache, or in a temporary folder that is newer than this log."""
        if any(_is_below(path, os.environ[name]) for name in _CACHE_VARIABLES if name in os.environ):
            return True
        first = path.removeprefix(self._temporary + os.sep).partition(os.sep)[0]
        return _is_below(path, self._temporary) and first not in self._older_temporaries


@cache
def source_log() -> SourceLog:
    """Return this process's log. The first call starts it, and must come before any of the user's code runs."""
    log = SourceLog()
    sys.addaudithook(log.on_audit_event)
    return log


def _installed_as(path: str) -> str | None:
    """Return the top-level package or module that a file belongs to, if it is installed."""
    parts = path.split(os.sep)
    site = next((index for index, part in enumerate(parts[:-1]) if part in SITES), None)
    return None if site is None else os.sep.join(parts[: site + 2])


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip(os.sep) + os.sep)
