"""Every private name of torch that numdiff uses. If one is gone, ``IncompatibleError`` says which.

The catalogue's ``torch._int_mm`` and ``torch._scaled_mm`` are not here, since they are operators under test.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from numdiff.errors import IncompatibleError

COMPILED_CHILD = "_orig_mod"  # The name under which a compiled module holds the original.
INDUCTOR_GRAPH_MODULE = "torch._inductor.output_code"
INDUCTOR_AUTOTUNER_MODULE = "torch._inductor.runtime.triton_heuristics"
INDUCTOR_TIMING_MODULE = "torch._inductor.runtime.benchmarking"
# The functions that compile a frame and a graph, by module. Without one, workers only wait longer for each other.
COMPILERS = {"torch._dynamo.convert_frame": "_compile", "torch._inductor.compile_fx": "_compile_fx_inner"}

_CONFIG_MODULES = {
    "inductor": "torch._inductor.config",
    "dynamo": "torch._dynamo.config",
    "functorch": "torch._functorch.config",
    "compiler": "torch.compiler.config",
}
_CALL_SLOT = "_compiled_call_impl"  # If this attribute is set, ``Module.__call__`` calls it.


def _get(owner: Any, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        holder = getattr(owner, "__name__", type(owner).__name__)
        raise IncompatibleError("torch", str(torch.__version__), f"{holder}.{path}") from None


# Tensors.


def ragged_axis(tensor: Tensor) -> int:
    """Return the ragged axis of a jagged tensor."""
    return _get(tensor, "_ragged_idx")


def stored_values(tensor: Tensor) -> Tensor:
    """Return the dense memory of a tensor of any layout. A sparse one need not be coalesced."""
    if tensor.layout == torch.strided:
        return tensor
    return _get(tensor, "_values")() if tensor.is_sparse else tensor.values()


def negated_view(tensor: Tensor) -> Tensor:
    """Return a view of the same memory whose lazy negation is toggled."""
    return _get(torch, "_neg_view")(tensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Return whether this is one of autograd's zeros that has no memory."""
    return _get(tensor, "_is_zerotensor")()


def is_inside_transform(tensor: Tensor) -> bool:
    """Return whether the tensor is wrapped by a ``torch.func`` transform."""
    return _get(torch, "_C._functorch.is_functorch_wrapped_tensor")(tensor)


def storage_id(tensor: Tensor) -> int:
    """Return a number that tensors share exactly when they share a storage, even an empty one."""
    return _get(tensor.untyped_storage(), "_cdata")


def has_memory(tensor: Tensor) -> bool:
    """Return whether a subclass has elements of its own. One that only wraps other tensors has none."""
    with without_function_modes():
        return tensor.data_ptr() != 0


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if any."""
    return _get(tensor, "_base")


def version_counter(tensor: Tensor) -> int:
    """Return how often the tensor was changed in place, as autograd counts it."""
    return _get(tensor, "_version")


# The dispatcher.


def mkldnn_layout() -> torch.layout:
    """Return the layout of oneDNN's opaque tensors."""
    return _get(torch, "_mkldnn")


def dispatch_keys(prefix: str, device_type: str) -> Any:
    """Return the key set of a backend such as ``SparseCUDA``, for ``redispatch``."""
    name = prefix + _get(torch, "_C._dispatch_key_for_device")(device_type)
    return _get(torch, "_C.DispatchKeySet")(_get(torch, "_C._dispatch_key_parse")(name))


def unregister(library: torch.library.Library) -> None:
    """Remove a library's kernels now, without waiting for the garbage collector."""
    _get(library, "_destroy")()


def without_dispatch_modes() -> AbstractContextManager[None]:
    """Return a context in which no ``__torch_dispatch__`` runs."""
    return _get(torch, "_C._DisableTorchDispatch")()


def without_function_modes() -> AbstractContextManager[None]:
    """Return a context in which no ``__torch_function__`` runs."""
    return _get(torch, "_C.DisableTorchFunction")()


# Autograd.


def next_sequence_number() -> int:
    """Return the number that this thread's next autograd node will get."""
    return _get(torch, "_C._autograd._get_sequence_nr")()


def sequence_number(node: Any) -> int:
    """Return the number that an autograd node got when it was made."""
    return _get(node, "_sequence_nr")()


def accumulated_leaf(node: Any) -> Tensor | None:
    """Return the leaf tensor whose gradient an autograd node accumulates, or None for any other node."""
    return _get(node, "variable") if isinstance(node, _get(torch, "_C._functions.AccumulateGrad")) else None


def current_node() -> Any:
    """Return the autograd node that is running now."""
    return _get(torch, "_C._current_autograd_node")()


def current_backward_pass() -> int:
    """Return the id of the backward pass that is running now, or -1 outside one."""
    return _get(torch, "_C._current_graph_task_id")()


def run_backward(outputs: list[Tensor], gradients: list[Tensor], *, keep_graph: bool = False) -> None:
    """Do as ``torch.autograd.backward`` does, which would take most of a second to import SymPy and check shapes."""
    if torch.overrides.has_torch_function(outputs):  # A subclass or a mode may replace the public function.
        torch.autograd.backward(outputs, gradients, retain_graph=keep_graph)
    else:
        run = _get(torch, "autograd.graph._engine_run_backward")
        run(
            tuple(outputs),
            tuple(gradients),
            keep_graph,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the backward pass that is running now ends."""
    _get(torch, "autograd.Variable._execution_engine.queue_callback")(callback)


# Modules.


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its own parameters. Changing it changes the module."""
    return _get(module, "_parameters")


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its own buffers. Changing it changes the module."""
    return _get(module, "_buffers")


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Return the dicts in which a module keeps the hooks around its calls, by the names of their attributes."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return {name: _get(module, name) for name in names}


def has_global_module_hooks() -> bool:
    """Return whether a hook is registered around the calls of all modules."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return any(_get(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def keeping_version_counter(tensor: Tensor) -> AbstractContextManager[None]:
    """Afterwards, autograd does not know of the writes to a tensor. Their values must have been undone too."""
    return _get(torch.autograd.grad_mode, "_unsafe_preserve_version_counter")(tensor)


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module came from ``torch.compile``, or was compiled in place."""
    return COMPILED_CHILD in dict(module.named_children()) or _get(module, _CALL_SLOT) is not None


@contextmanager
def intercept_calls(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send the module's calls to ``wrapper(module, call, *args, **kwargs)``, outside all of its hooks."""
    compiled = _get(module, _CALL_SLOT)
    vars(module)[_CALL_SLOT] = partial(wrapper, module, compiled or _get(module, "_call_impl"))
    try:
        yield
    finally:
        vars(module).pop(_CALL_SLOT, None)
        if compiled is not None:
            vars(module)[_CALL_SLOT] = compiled


# Dynamo and Inductor. Importing them takes seconds, so callers first ask whether they are loaded.


def is_dynamo_loaded() -> bool:
    """Return whether anything in this process has imported Dynamo."""
    return "torch._dynamo" in sys.modules


def dynamo_config() -> Any:
    """Return Dynamo's settings."""
    return _get(torch, "_dynamo.config")


def reset_dynamo() -> None:
    """Make Dynamo forget every graph that it has compiled."""
    _get(torch, "_dynamo.reset")()


def wrap_inductor_allocators(wrapper: Callable[..., Tensor]) -> None:
    """Make generated code allocate through ``wrapper(allocate, *args)``. It goes past the dispatcher otherwise."""
    guards = _get(torch, "_C._dynamo.guards")
    for name in ("_empty_strided_cpu", "_empty_strided_cuda", "_empty_strided_xpu"):
        if hasattr(guards, name) or not name.endswith("xpu"):  # Not every build has an XPU allocator.
            setattr(guards, name, partial(wrapper, _get(guards, name)))


def is_inductor_in_use() -> bool:
    """Return whether Inductor has been asked to compile anything."""
    return "torch._inductor.graph" in sys.modules


def compiled_graph_class() -> Any:
    """Return the class of Inductor's compiled graphs, or None if it is not loaded or is gone."""
    return getattr(sys.modules.get(INDUCTOR_GRAPH_MODULE), "CompiledFxGraph", None)


def generated_namespaces(graph: Any) -> list[dict[str, Any]]:
    """Return the globals of each module that was loaded from a compiled graph's code. The latest is last."""
    key = _get(graph, "cache_key")
    return [
        vars(each)
        for each in _get(torch, "_inductor.codecache.PyCodeCache.modules")
        if getattr(each, "key", None) == key
    ]


def inductor_autotuner_class() -> Any:
    """Return the class whose ``bench`` times one configuration of a kernel that Inductor launches."""
    _get(sys.modules[INDUCTOR_AUTOTUNER_MODULE], "CachingAutotuner.bench")
    return sys.modules[INDUCTOR_AUTOTUNER_MODULE].CachingAutotuner


def inductor_timers() -> list[tuple[Any, str]]:
    """Return the class and the name of each method through which Inductor times the choices that it has."""
    module = sys.modules[INDUCTOR_TIMING_MODULE]
    base = _get(module, "Benchmarker")
    kinds = {each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base)}
    return [(kind, name) for kind in kinds for name in vars(kind) if name.startswith("benchmark_")]


def generated_source(graph: Any) -> str:
    """Return the module that Inductor generated for a compiled graph."""
    return _get(graph, "source_code")


def tuned_settings(kernel: Any) -> dict[str, Any]:
    """Return the configuration that Inductor has settled on for a Triton kernel, or {} for anything else."""
    if INDUCTOR_AUTOTUNER_MODULE not in sys.modules or not isinstance(kernel, inductor_autotuner_class()):
        return {}
    if len(launchers := _get(kernel, "launchers")) != 1:  # It has not run yet.
        return {}
    options = {option: _get(launchers[0], f"config.{option}") for option in ("num_warps", "num_stages")}
    return {**_get(launchers[0], "config.kwargs"), **options}


def compiler_settings() -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the value and the starting value of each setting of ``torch.compile`` that may have changed.

    The starting value allows for environment variables. A module that is not loaded has no changed settings.
    """
    for prefix, name in _CONFIG_MODULES.items():
        if (module := sys.modules.get(name)) is not None:
            unset = _get(torch, "utils._config_module._UNSET_SENTINEL")
            entries = _get(module, "_config")
            for key, value in _overrides(entries, unset).items():
                fields = ("env_value_force", "env_value_default", "default")
                forced, *starts = (_get(entries[key], field) for field in fields)
                if forced is unset:
                    yield f"{prefix}.{key}", value, next(each for each in starts if each is not unset)
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        yield "dynamo.stance", _get(frames, "_stance.stance"), "default"


def _overrides(entries: dict[str, Any], unset: object) -> dict[str, Any]:
    """Return the settings that were assigned to. This runs around every call, and torch's own way is far slower."""
    if isinstance(_get(next(iter(entries.values())), "user_override"), ContextVar):
        return {
            key: value for key, each in entries.items() if (value := each.user_override.get()) is not unset
        }
    return {key: each.user_override for key, each in entries.items() if each.user_override is not unset}


def set_compiler_setting(name: str, value: Any) -> None:
    """Change a setting in one of the compiler's ``config`` modules, by a name such as ``inductor.freezing``."""
    prefix, _, key = name.partition(".")
    setattr(sys.modules[_CONFIG_MODULES[prefix]], key, value)


def compiler_stance() -> tuple[str, Any]:
    """Return the stance that ``torch.compiler.set_stance`` set, and the backend that it forces, if any."""
    if "torch._dynamo" not in sys.modules:
        return "default", None
    stance = _get(torch, "_dynamo.eval_frame._stance")
    return stance.stance, stance.backend


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do as ``torch.compiler.disable`` does, without the seconds that importing Dynamo takes."""
    set_callback = _get(torch, "_C._dynamo.eval_frame.set_eval_frame")

    def call(*args: Any, **kwargs: Any) -> Any:
        callback = set_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_callback(callback)

    skip_frame(call, with_callees=True)
    return call


def skip_frame(function: Callable[..., Any], *, with_callees: bool) -> None:
    """Keep Dynamo from compiling a function that is called between graphs."""
    frames = _get(torch, "_C._dynamo.eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        skip = _get(frames, "_FrameAction.SKIP")
        callees = skip if with_callees else _get(frames, "_FrameAction.DEFAULT")
        frames.set_code_exec_strategy(function.__code__, _get(frames, "_FrameExecStrategy")(skip, callees))
    else:  # torch 2.6.
        _get(frames, "skip_code")(function.__code__)


class UntracedDispatchMode(TorchDispatchMode):
    """A ``TorchDispatchMode`` that does not import Dynamo.

    Recent versions of torch hide each subclass's ``__torch_dispatch__`` from Dynamo in a way that imports it at the
    first operator. This hides it with ``untraced``.
    """

    def __init_subclass__(cls) -> None:
        if "__torch_dispatch__" in vars(cls):
            cls.__torch_dispatch__ = untraced(vars(cls)["__torch_dispatch__"])


# The state of the process.


def unfrozen_flags() -> AbstractContextManager[None]:
    """Return a context in which ``torch.backends`` can be set, even after torch's test suite has frozen it."""
    return _get(torch, "backends.__allow_nonbracketed_mutation")()


def default_device() -> torch.device | None:
    """Return what ``torch.set_default_device`` was last given."""
    return getattr(getattr(_get(torch, "_GLOBAL_DEVICE_CONTEXT"), "device_context", None), "device", None)


def mode_depths() -> tuple[int, int]:
    """Return how many ``TorchFunctionMode`` and ``TorchDispatchMode`` objects are entered."""
    return _get(torch, "_C._len_torch_function_stack")(), _get(torch, "_C._len_torch_dispatch_stack")()


def leave_modes(depths: tuple[int, int]) -> None:
    """Leave the modes that were entered since ``mode_depths`` gave these numbers."""
    for _ in range(mode_depths()[0] - depths[0]):
        _get(torch, "overrides._pop_mode")()  # ``torch.device`` pushes its mode without entering it.
    entered = _get(torch, "utils._python_dispatch._get_current_dispatch_mode_stack")()
    for mode in reversed(entered[depths[1] :]):
        mode.__exit__(None, None, None)


# Devices and process groups.


def launch_marker_kernel() -> None:
    """Launch a tiny CUDA kernel that the profiler reports as ``spin_kernel``."""
    _get(torch, "cuda._sleep")(1)


def default_store() -> Any:
    """Return the key-value store of the default process group."""
    return _get(torch, "distributed.distributed_c10d._get_default_store")()
