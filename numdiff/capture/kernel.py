"""What a user writes to declare a kernel: ``Kernel``, ``Skip`` and ``compiled``."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import FunctionType
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.rule import Rule

Sweep = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_RESERVED_BACKENDS = ("reference", "inputs")
_RESERVED_AXES = ("rng", "device")
_COMPILING_STANCES = ("default", "fail_on_recompile")  # The others run eager, at least at first.
_UNCOMPILED: WeakKeyDictionary[Callable[..., Any], Callable[..., Any]] = WeakKeyDictionary()


class Skip(Exception):
    """Raised by a backend, or by ``inputs``, for a case that it does not support. The reason is recorded.

    >>> raise numdiff.Skip("needs compute capability 9.0")
    """


@dataclass(frozen=True, eq=False)
class Kernel:
    """An operator, its implementations, and the cases to run them on.

    >>> softmax = numdiff.Kernel(
    ...     "softmax",
    ...     inputs=lambda cols, dtype, rng: {"x": rng.normal((64, cols), dtype=dtype).requires_grad_()},
    ...     backends={"eager": lambda x: x.softmax(-1), "triton": fused_softmax},
    ...     sweep={"cols": [127, 1025], "dtype": [torch.float32, torch.bfloat16]},
    ... )

    Args:
        name: The first part of every id.
        inputs: Gets a case's parameters, and ``rng`` or ``device`` if it names them. Returns a dict.
        backends: Callables or modules by name. Each gets the inputs as keyword arguments.
        sweep: The cases: a dict of axes (their product) or a list of dicts.
        full: The cases of ``--size full``, if they are not those of ``sweep``.
        exclude: Gets the parameters that it names, and returns true to leave a case out. It may name
            ``variation``, which is that of ``--thorough``, or None for a case itself.
        reference: Runs on float64 inputs. By default the first backend; ``False`` for none.
        tolerance: Rules that are stored with a snapshot, and apply when it is the old side.
        slow_backends: Backends that the quick size leaves out on a CPU, unless ``--backend`` names them.
    """

    name: str
    _: KW_ONLY
    inputs: Callable[..., Mapping[str, Any]]
    backends: Mapping[str, Callable[..., Any]]
    sweep: Sweep | None = None
    full: Sweep | None = None
    exclude: Callable[..., bool] | None = None
    reference: Callable[..., Any] | Literal[False] | None = None
    tolerance: Rule | Sequence[Rule] | None = None
    slow_backends: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not _is_name(self.name):
            raise NumdiffError(f"a kernel's name must be text without '/', not {self.name!r}")
        fault = next(iter(_faults(self)), None)
        if fault:
            raise NumdiffError(f"kernel {self.name!r}: {fault}")


def rules_of(kernel: Kernel) -> list[Rule]:
    """Return the kernel's own tolerance rules as a list."""
    tolerance = kernel.tolerance
    if tolerance is None:
        return []
    return list(tolerance) if isinstance(tolerance, Sequence) else [tolerance]


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.strip() != "" and "/" not in name


def _faults(kernel: Kernel) -> Iterable[str]:
    if not callable(kernel.inputs):
        yield "inputs must be a function that returns a dict"
    if not isinstance(kernel.backends, Mapping) or not kernel.backends:
        yield "backends must be a dict of one or more callables by name"
    for name, backend in kernel.backends.items():
        if not _is_name(name):
            yield f"a backend's name must be text without '/', not {name!r}"
        if name.lower() in _RESERVED_BACKENDS:
            yield f"no backend may be named {name!r}"
        if not callable(backend):
            yield f"backend {name!r} is not callable"
    for name in kernel.slow_backends:
        if name not in kernel.backends:
            yield f"slow_backends names {name!r}, which is not a backend"
    if not (kernel.reference is None or kernel.reference is False or callable(kernel.reference)):
        yield "reference must be a callable, or False for none"
    if kernel.exclude is not None and not callable(kernel.exclude):
        yield "exclude must be a function of a case's parameters"
    if not all(isinstance(rule, Rule) for rule in rules_of(kernel)):
        yield "tolerance must be a numdiff.Rule or a list of them, such as numdiff.Rule(rtol=1e-3, atol=1e-5)"
    yield from _sweep_faults("sweep", kernel.sweep)
    yield from _sweep_faults("full", kernel.full)


def _sweep_faults(what: str, sweep: Sweep | None) -> Iterable[str]:
    if sweep is None:
        return
    grids = [sweep] if isinstance(sweep, Mapping) else sweep
    if not isinstance(grids, Sequence) or not all(isinstance(grid, Mapping) for grid in grids):
        yield f"{what} must be a dict of axes or a list of dicts"
    if not grids:
        yield f"{what} is an empty list, so it has no cases"
    for axis in {axis for grid in grids for axis in grid}:
        if not isinstance(axis, str) or not axis.isidentifier() or axis in _RESERVED_AXES:
            yield f"{axis!r} cannot name an axis of {what}"


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """``torch.compile(function, fullgraph=True, dynamic=False)``, raising where torch would run eager.

    Nothing is compiled, nor the compiler imported, before the first call. ``options`` go to
    ``torch.compile``. A module's parameters are still captured.

    >>> backends = {"eager": rms_norm, "compile": numdiff.compiled(rms_norm)}
    """

    @functools.cache
    def build() -> Any:
        return torch.compile(function, **{"fullgraph": True, "dynamic": False, **options})

    def call(*args: Any, **kwargs: Any) -> Any:
        if build() is function or torch_private.dynamo_config().disable:
            raise NumdiffError(
                "torch.compile is switched off: unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
            )
        stance, forced = torch_private.compiler_stance()
        if stance not in _COMPILING_STANCES or forced is not None:
            how = f"{stance!r}" if forced is None else f"force_backend={forced!r}"
            raise NumdiffError(f"torch.compile would not compile as asked: remove set_stance({how})")
        with torch_private.dynamo_config().patch(suppress_errors=False):
            return build()(*args, **kwargs)

    _UNCOMPILED[call] = function
    return functools.update_wrapper(call, function, updated=())


def functions_of(kernel: Kernel) -> list[Callable[..., Any]]:
    """Return a kernel's backends, and its own reference if it has one."""
    return [*kernel.backends.values(), *([kernel.reference] if kernel.reference else [])]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that ``compiled`` made this one from, or else this one."""
    return _UNCOMPILED.get(function, function) if isinstance(function, FunctionType) else function


def reset_compiler() -> None:
    """Forget compiled graphs, so that no case depends on those before it.

    Otherwise the second shape compiles a dynamic graph, and the ninth runs eager with only a log line.
    """
    if torch_private.is_dynamo_loaded():
        torch_private.reset_dynamo()
