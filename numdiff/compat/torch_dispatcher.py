"""The private names of torch's dispatcher through which ``numdiff run`` sees a program's operators.

A ``TorchDispatchMode`` would disturb the program: under one, operators such as ``svdvals`` and the gradient of ``prod``
take other algorithms, and ``torch.compile`` does not compile. Kernels at a dispatch key that torch leaves unused
change neither. The key lies above autocast and autograd, and autograd hands it on to its own threads.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from numdiff.compat.torch_private import _get, is_inside_transform, skip_frame, untraced

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _get(torch, "_C._dispatch_key_parse")(_KEY_NAME)
_compile_context = _get(torch, "_guards.CompileContext.try_get")
COMPILER_MODULE = "torch._dynamo.convert_frame"  # It is imported only once a program compiles.

# Returns a context in which this thread's operators do not reach their handlers.
unwatched = partial(_get(torch, "_C._ExcludeDispatchKeyGuard"), _get(torch, "_C.DispatchKeySet")(_KEY))


def start_watching() -> None:
    """Let every operator that has no handler pass the key. This must come before ``watch_this_thread``."""
    _library("_").fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    # Operators such as ``torch.cond`` and flex attention are dispatched in Python, which knows no such fallback.
    module, keys_of = _get(torch, "_ops"), _get(torch, "_ops._compute_keyset")
    module._compute_keyset = lambda *args, **kwargs: keys_of(*args, **kwargs).remove(_KEY)
    run_backward = _get(torch, "autograd._engine_run_backward")
    is_transformed = untraced(lambda outputs: any(map(is_inside_transform, filter(torch.is_tensor, outputs))))

    def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_transformed(outputs):
            return run_backward(outputs, *args, **kwargs)
        # ``torch.func.grad`` saves the 2 of ``x * 2`` as a tensor without storage, which cannot be handed to Python.
        with unwatched():
            return run_backward(outputs, *args, **kwargs)

    skip_frame(backward, with_callees=False)
    vars(torch.autograd)["_engine_run_backward"] = backward


def watch_operator(name: str, handler: Callable[..., Any]) -> None:
    """Send an operator's calls to ``handler``, on the threads that call ``watch_this_thread``.

    One fallback for all operators would not do: torch cannot find a Python fallback while a dispatch mode is active.
    """
    _library(name.partition("::")[0]).impl(name, handler, _KEY_NAME)


@cache  # A library's kernels are removed when it is collected.
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def watch_this_thread() -> None:
    """Send this thread's operators to their handlers."""
    _get(torch, "_C._dispatch_tls_set_dispatch_key_included")(_KEY, True)


def operator_names() -> list[str]:
    """Return the name of every registered operator, such as ``aten::add.Tensor``."""
    return _get(torch, "_C._dispatch_get_all_op_names")()


def schema_named(name: str) -> Any:
    """Return the schema of a registered operator, without making the operator's Python object."""
    base, _, overload = name.partition(".")
    return _get(torch, "_C._dispatch_find_schema_or_throw")(base, overload).schema()


def is_registered(name: str) -> bool:
    """Return whether the dispatcher has an operator of this name."""
    try:
        schema_named(name)
    except RuntimeError:
        return False
    return True


def schema_of(operator: Any) -> Any:
    """Return an operator's schema."""
    return _get(operator, "_schema")


def custom_operator_name(value: Any) -> str | None:
    """Return a name such as ``mylib::rope`` if ``torch.library.custom_op`` or ``triton_op`` made the value."""
    is_custom = issubclass(type(value), _get(torch, "_library.custom_ops.CustomOpDef"))
    return _get(value, "_qualname") if is_custom else None


def is_composite(name: str) -> bool:
    """Return whether an operator only calls other operators, on every device."""
    has_kernel = _get(torch, "_C._dispatch_has_kernel_for_dispatch_key")
    own = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel(name, "CompositeImplicitAutograd") and not any(has_kernel(name, key) for key in own)


def takes_numbers_as_tensors(schema: Any) -> bool:
    """Return whether Python may give this operator a number where its schema has a tensor."""
    namespace, _, name = schema.name.partition("::")
    return namespace == "prims" or (
        namespace == "aten" and _get(torch, "_C._should_allow_numbers_as_tensors")(name)
    )


def compiled_graph_count() -> int:
    """Return how many graphs ``torch.compile`` has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return _get(utils, "counters")["stats"]["unique_graphs"] if utils else 0


def after_each_compilation(action: Callable[[], None]) -> None:
    """Call ``action`` now, and whenever ``torch.compile`` compiles a frame. ``COMPILER_MODULE`` must be imported."""
    action()
    _get(sys.modules[COMPILER_MODULE], "register_bytecode_hook")(lambda *_: action())


def is_tracing() -> bool:
    """Return whether operators are being traced into a graph now, by ``torch.compile`` or by ``torch.jit``."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing() or _compile_context())
