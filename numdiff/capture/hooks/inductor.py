"""Recording the graphs that Inductor runs. They are seen as they are called, so cache hits count."""

import functools
import importlib.machinery
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numdiff.capture.hooks.generated_code import canonical_inductor, inductor_kernels
from numdiff.capture.hooks.launch_log import LaunchLog, LoggedKernel, active_log
from numdiff.capture.hooks.triton_source import json_setting
from numdiff.snapshot.manifest import KernelLaunch

_MODULE = "torch._inductor.output_code"


class _OnImport:
    """Importing Inductor takes seconds, so the hook waits until a kernel does."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _hook(module)

            spec.loader.exec_module = exec_module
        return spec


def prepare_inductor() -> None:
    if _MODULE in sys.modules:
        _hook(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _OnImport())


def check_hook(active: LaunchLog) -> None:
    """Notes it if Inductor is in use, and out of sight."""
    graph = getattr(sys.modules.get(_MODULE), "CompiledFxGraph", None)
    if "torch._inductor.graph" in sys.modules and not getattr(graph, "_numdiff_hooked", False):
        active.lacks("inductor", f"this torch has no {_MODULE}.CompiledFxGraph")


def _hook(module: Any) -> None:
    kind = getattr(module, "CompiledFxGraph", None)
    if kind is None or "__call__" not in vars(kind):
        return
    original = kind.__call__

    @functools.wraps(original)
    def call(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        active = active_log()
        if active is None:
            return original(graph, *args, **kwargs)
        with ExitStack() as stack:
            stack.callback(_record, active, graph)  # Afterwards, when its kernels are tuned.
            if active.tracing:
                with active.guarded("inductor"):
                    stack.enter_context(_with_events(active, graph))
            return original(graph, *args, **kwargs)

    kind.__call__ = call
    kind._numdiff_hooked = True


def _record(active: LaunchLog, graph: Any) -> None:
    def describe() -> LoggedKernel:
        earlier = sum(key[:2] == (active.stage, "inductor") for key in active.seen)
        name = f"the {'forward' if active.stage == 'fwd' else 'backward'} graph"
        name += f" {earlier + 1}" if earlier else ""
        text = canonical_inductor(graph.source_code)
        kernels = inductor_kernels(text)
        config = dict(_tuned(graph, kernels))
        launched = KernelLaunch("inductor", name, active.stage, 1, config, list(config), generated=text)
        return LoggedKernel(launched, kernels)

    with active.guarded("inductor"):
        active.add("inductor", graph.source_code, describe)


def _namespaces(graph: Any) -> list[dict[str, Any]]:
    """Those of the modules that were loaded from the graph's code; the latest is last."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    key = getattr(graph, "cache_key", "")
    return [vars(module) for module in getattr(cache, "modules", ()) if getattr(module, "key", None) == key]


def _tuned(graph: Any, kernels: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Block sizes are chosen by timing, and are not in the code. A pointwise kernel's cannot change a result."""
    for namespace in _namespaces(graph)[-1:]:
        for name in kernels:
            launchers = getattr(namespace.get(name), "launchers", [])
            if len(launchers) == 1 and not name.startswith("triton_poi_"):
                config = getattr(launchers[0], "config", None)
                options = {option: getattr(config, option, None) for option in ("num_warps", "num_stages")}
                for setting, value in {**getattr(config, "kwargs", {}), **options}.items():
                    yield f"{name}.{setting}", json_setting(value)


@contextmanager
def _with_events(active: LaunchLog, graph: Any) -> Iterator[None]:
    """Inductor's own switch for profiling C++ kernels would compile other code."""
    names = [name for name in inductor_kernels(graph.source_code) if name.startswith("cpp_")]
    originals = [
        (space, name, space[name]) for space in _namespaces(graph) for name in names if name in space
    ]

    def traced(name: str, kernel: Any, *args: Any) -> Any:
        with active.event(name):
            return kernel(*args)

    for space, name, kernel in originals:
        space[name] = functools.partial(traced, name, kernel)
    try:
        yield
    finally:
        for space, name, kernel in originals:
            space[name] = kernel
