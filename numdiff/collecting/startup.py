"""Setting a process up for collecting. Python runs this before the program, and before each of its children.

Nothing imports torch or NumPy before the program does, since a program may first set variables that they read.
"""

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
from numdiff.collecting.reach import mark_as_collected
from numdiff.collecting.spool import REQUEST, CollectRequest
from numdiff.collecting.tally import report_unseen
from numdiff.collecting.threads import ThreadReach
from numdiff.snapshot.serde import from_json


def start(spool: str) -> None:
    """Collect this process's calls into the spool, from the moment that it has imported torch."""
    try:
        request = from_json(CollectRequest, json.loads(Path(spool, REQUEST).read_bytes()))
    except FileNotFoundError:  # The program has ended, and a child outlives it.
        return
    if request.functions or request.operators:
        mark_as_collected(Path(spool))
        _Process(Path(spool), request).watch_imports()


class _Process:
    def __init__(self, spool: Path, request: CollectRequest) -> None:
        self._spool, self._request = spool, request
        self._targets = list(map(parse_target, request.functions))
        self._threads = ThreadReach()
        self._waiting: list[tuple[ModuleType, str]] = []  # The named modules that were imported before torch.
        self._watch: Callable[[ModuleType, str], None] = lambda *named: self._waiting.append(named)
        self._after_import: dict[str, Callable[[Any], None]] = {
            "torch": lambda torch: self._guarded(self._collect),
            "multiprocessing.spawn": self._watch_spawned_main,
        }

    def watch_imports(self) -> None:
        """Act after the import of each module that matters here, whichever finder or path leads to it."""
        for kind in (importlib.machinery.SourceFileLoader, importlib.machinery.SourcelessFileLoader):
            kind.create_module = lambda loader, spec: self._before_import(loader, spec)  # type: ignore
        if (name := main_name()) and self._is_named(name):
            at_main_guard(self._watch_main)
        for name in self._after_import.keys() & sys.modules.keys():
            self._after_import[name](sys.modules[name])

    def _watch_main(self) -> None:
        if (name := main_name()) and self._is_named(name):
            if importable_name("__main__"):
                self._watch(sys.modules["__main__"], name)
            else:
                self._report_unseen(NOT_IMPORTABLE)

    def _watch_spawned_main(self, spawn: Any) -> None:
        """Watch the script's functions in a child of ``multiprocessing``, which runs the script as it prepares."""
        prepare = spawn.prepare

        def prepare_and_watch(data: Any) -> None:
            prepare(data)
            self._watch_main()

        spawn.prepare = prepare_and_watch

    def _report_unseen(self, what: str) -> None:
        report_unseen(self._spool, [what])

    def _is_named(self, module: str) -> bool:
        return any(target.picks_module(module) for target in self._targets)

    def _before_import(self, loader: Any, spec: importlib.machinery.ModuleSpec) -> None:
        files = (each for each in self._targets if each.source.endswith(".py"))
        name = next(
            (each.module for each in files if each.source == os.path.abspath(spec.origin or "")), spec.name
        )
        if name not in self._after_import and not self._is_named(name):
            return

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if name in self._after_import:
                self._after_import[name](module)
            if self._is_named(name):
                self._watch(module, name)

        loader.exec_module = exec_module

    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            step(*arguments)
        except Exception as error:  # A child may be in an environment without NumPy, say. It must still run.
            cause = f"{type(error).__name__}: {error}"
            self._report_unseen(f"a process in which collecting could not be set up ({cause})")

    def _collect(self) -> None:
        from numdiff.collecting.collector import Collector
        from numdiff.collecting.functions import FunctionWatcher
        from numdiff.collecting.operators import watch_operators
        from numdiff.compat.torch_dispatcher import COMPILER_MODULE, after_each_compilation

        collector = Collector(self._spool, self._request)
        watch_as_function = watch_operators(collector, self._request.operators, self._threads)
        if self._targets:
            self._watch = FunctionWatcher(collector, self._targets, watch_as_function).watch
        for module, name in self._waiting:
            self._watch(module, name)
        os.register_at_fork(after_in_child=collector.begin_process)
        self._after_import[COMPILER_MODULE] = lambda _: self._guarded(
            after_each_compilation, collector.count_graphs
        )
        if COMPILER_MODULE in sys.modules:
            after_each_compilation(collector.count_graphs)
