"""Setting a process up for collecting. Python runs this before the program, and before each of its children.

Nothing imports torch or NumPy before the program does, since a program may first set variables that they read.
"""

import atexit
import contextlib
import importlib.machinery
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from numdiff.capture.calls.targets import parse_target
from numdiff.collecting.main_module import NOT_IMPORTABLE, at_main_guard, importable_name, main_name
from numdiff.collecting.spool import REQUEST, CollectRequest, Tally, process_stem, write_tally
from numdiff.snapshot.serde import from_json


def start(spool: str) -> None:
    """Collect this process's calls into the spool, from the moment that it has imported torch."""
    try:
        request = from_json(CollectRequest, json.loads(Path(spool, REQUEST).read_bytes()))
    except FileNotFoundError:  # The program has ended, and a child outlives it.
        return
    if request.functions or request.operators:
        _Process(Path(spool), request).watch_imports()


class _Process:
    def __init__(self, spool: Path, request: CollectRequest) -> None:
        self._spool, self._request = spool, request
        self._targets = list(map(parse_target, request.functions))
        self._waiting: list[tuple[ModuleType, str]] = []  # The named modules that were imported before torch.
        self._watch: Callable[[ModuleType, str], None] = lambda *named: self._waiting.append(named)

    def watch_imports(self) -> None:
        """Act after the import of torch and of each named module, whichever finder or path leads to it."""
        for kind in (importlib.machinery.SourceFileLoader, importlib.machinery.SourcelessFileLoader):
            kind.create_module = lambda loader, spec: self._before_import(loader, spec)  # type: ignore
        if (name := main_name()) and self._is_named(name):
            at_main_guard(
                lambda: self._watch(sys.modules["__main__"], name) if importable_name("__main__") else None
            )
        if "torch" in sys.modules:
            self._begin()

    def _is_named(self, module: str) -> bool:
        return any(target.picks_module(module) for target in self._targets)

    def _before_import(self, loader: Any, spec: importlib.machinery.ModuleSpec) -> None:
        files = (each for each in self._targets if each.source.endswith(".py"))
        name = next(
            (each.module for each in files if each.source == os.path.abspath(spec.origin or "")), spec.name
        )
        if name != "torch" and not self._is_named(name):
            return

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if name == "torch":
                self._begin()
            if self._is_named(name):
                self._watch(module, name)

        loader.exec_module = exec_module

    def _begin(self) -> None:
        try:
            self._collect()
        except Exception as error:  # A child may be in an environment without NumPy, say. It must still run.
            reason = f"a process in which nothing could be collected ({type(error).__name__}: {error})"
            with contextlib.suppress(OSError):
                write_tally(process_stem(self._spool), Tally(unseen=[reason]))

    def _collect(self) -> None:
        from numdiff.collecting.collector import Collector
        from numdiff.collecting.functions import FunctionWatcher
        from numdiff.collecting.operators import watch_operators

        collector = Collector(self._spool, self._request)
        if self._request.operators:
            watch_operators(collector, self._request.operators)
        if self._targets:
            self._watch = FunctionWatcher(collector, self._targets).watch
        for module, name in self._waiting:
            self._watch(module, name)
        if (main := main_name()) and self._is_named(main) and not importable_name("__main__"):
            collector.tally.unseen.append(NOT_IMPORTABLE)
        os.register_at_fork(after_in_child=collector.begin_process)
        atexit.register(collector.save_tally)
        end_process = os._exit

        def save_and_exit(status: int) -> Any:  # The children of ``multiprocessing`` end this way.
            collector.save_tally()
            end_process(status)

        os._exit = save_and_exit
