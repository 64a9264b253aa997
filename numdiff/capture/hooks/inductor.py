"""Recording the graphs that Inductor runs. They are seen when they are called, so cache hits are recorded too."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numdiff.capture.hooks.autotuning import keeping_poison
from numdiff.capture.hooks.generated_code import canonical_inductor, inductor_kernels
from numdiff.capture.hooks.launch_log import LaunchLog, LoggedKernel, active_log
from numdiff.capture.hooks.on_import import patch_on_import
from numdiff.capture.hooks.triton_source import json_setting
from numdiff.compat import torch_private
from numdiff.snapshot.manifest import KernelLaunch


def prepare_inductor() -> None:
    """Hook Inductor now if it is loaded, and otherwise when it is imported."""
    patch_on_import(torch_private.INDUCTOR_GRAPH_MODULE, _hook)
    patch_on_import(torch_private.INDUCTOR_AUTOTUNER_MODULE, _hook_trials)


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


def _hook_trials() -> None:
    """Inductor has an autotuner of its own, which also tunes a user's Triton kernels under ``torch.compile``."""
    kind = torch_private.inductor_autotuner_class()
    original = kind.bench

    @functools.wraps(original)
    def bench(*args: Any, **kwargs: Any) -> Any:
        with keeping_poison([*args, *kwargs.values()]):
            return original(*args, **kwargs)

    kind.bench = bench


def _record(active: LaunchLog, graph: Any) -> None:
    def describe() -> LoggedKernel:
        earlier = sum(key[:2] == (active.stage, "inductor") for key in active.seen)
        name = f"the {'forward' if active.stage == 'fwd' else 'backward'} graph"
        name += f" {earlier + 1}" if earlier else ""
        text = canonical_inductor(torch_private.generated_source(graph))
        kernels = inductor_kernels(text)
        config = dict(_tuned(graph, kernels))
        launched = KernelLaunch("inductor", name, active.stage, 1, config, list(config), generated=text)
        return LoggedKernel(launched, kernels)

    with active.guarded("inductor"):
        active.add("inductor", torch_private.generated_source(graph), describe)


def _tuned(graph: Any, kernels: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """Yield the block sizes that Inductor chose by timing. Those of a pointwise kernel cannot change a result."""
    for namespace in torch_private.generated_namespaces(graph)[-1:]:
        for name in kernels:
            if not name.startswith("triton_poi_"):
                for setting, value in torch_private.tuned_settings(namespace.get(name)).items():
                    yield f"{name}.{setting}", json_setting(value)


@contextmanager
def _with_events(active: LaunchLog, graph: Any) -> Iterator[None]:
    """Give each C++ kernel a profiler event. Inductor's own switch for that would compile different code."""
    names = [
        name for name in inductor_kernels(torch_private.generated_source(graph)) if name.startswith("cpp_")
    ]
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
