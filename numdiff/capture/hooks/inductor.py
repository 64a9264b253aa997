"""Recording the graphs that Inductor runs. They are seen when they are called, so cache hits are recorded too."""

import functools
import importlib.machinery
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numdiff.capture.hooks.generated_code import canonical_inductor, inductor_kernels
from numdiff.capture.hooks.launch_log import LaunchLog, LoggedKernel, active_log
from numdiff.capture.hooks.triton_source import json_setting
from numdiff.compat import torch_private
from numdiff.snapshot.manifest import KernelLaunch


class _OnImport:
    """An import hook that patches Inductor once a kernel imports it, since importing it takes seconds."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = (
            importlib.machinery.PathFinder.find_spec(name, path)
            if name == torch_private.INDUCTOR_GRAPH_MODULE
            else None
        )
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _hook()

            spec.loader.exec_module = exec_module
        return spec


def prepare_inductor() -> None:
    """Hook Inductor now if it is loaded, and otherwise when it is imported."""
    if torch_private.INDUCTOR_GRAPH_MODULE in sys.modules:
        _hook()
    else:
        sys.meta_path.insert(0, _OnImport())


def check_hook(active: LaunchLog) -> None:
    """Record a gap in the log if Inductor is in use and could not be hooked."""
    graph = torch_private.compiled_graph_class()
    if torch_private.is_inductor_in_use() and not getattr(graph, "_numdiff_hooked", False):
        active.lacks("inductor", f"this torch has no {torch_private.INDUCTOR_GRAPH_MODULE}.CompiledFxGraph")


def _hook() -> None:
    kind = torch_private.compiled_graph_class()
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


def _tuned(graph: Any, kernels: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Yield the block sizes that Inductor chose by timing. Those of a pointwise kernel cannot change a result."""
    for namespace in torch_private.generated_namespaces(graph)[-1:]:
        for name in kernels:
            launchers = getattr(namespace.get(name), "launchers", [])
            if len(launchers) == 1 and not name.startswith("triton_poi_"):
                config = getattr(launchers[0], "config", None)
                options = {option: getattr(config, option, None) for option in ("num_warps", "num_stages")}
                for setting, value in {**getattr(config, "kwargs", {}), **options}.items():
                    yield f"{name}.{setting}", json_setting(value)


@contextmanager
def _with_events(active: LaunchLog, graph: Any) -> Iterator[None]:
    """Give each C++ kernel a profiler event. Inductor's own switch for that would compile different code."""
    names = [name for name in inductor_kernels(graph.source_code) if name.startswith("cpp_")]
    originals = [
        (space, name, space[name])
        for space in torch_private.generated_namespaces(graph)
        for name in names
        if name in space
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
