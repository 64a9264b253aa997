"""Patching a module only once something imports it, since importing a compiler takes seconds."""

import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


def patch_on_import(module: str, patch: Callable[[], None]) -> None:
    """Call ``patch`` now if the module is loaded, and otherwise when it has been imported."""
    if module in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _OnImport(module, patch))


class _OnImport:
    """An import hook that patches one module."""

    def __init__(self, module: str, patch: Callable[[], None]) -> None:
        self._module, self._patch = module, patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self._module else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._patch()

            spec.loader.exec_module = exec_module
        return spec
