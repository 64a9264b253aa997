"""Hooking Triton: logging its launches, compiled or interpreted, and pinning an autotuner's choice."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from numdiff.capture.hooks.autotuning import keeping_poison
from numdiff.capture.hooks.device_sharing import DEVICE_LOCK
from numdiff.capture.hooks.generated_code import canonical_amdgcn, canonical_ptx
from numdiff.capture.hooks.launch_log import LaunchLog, LoggedKernel, active_log, pause_logging
from numdiff.capture.hooks.triton_interpreter import interpret, prepare_interpreter, skip_for
from numdiff.capture.hooks.triton_source import constants_of, json_setting, launch_options, source_of
from numdiff.capture.kernel import Skip
from numdiff.compat import triton_private
from numdiff.snapshot.manifest import KernelLaunch

_COMPILES_FOR = ("cuda", "xpu")
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_OPTION_DEFAULTS = (("num_ctas", 1), ("maxnreg", None))


@dataclass(frozen=True, eq=False)
class PinnedConfig:
    """One configuration of one autotuned kernel."""

    autotuner: Any
    config: Any


@dataclass
class TritonActivity:
    """Records what Triton did during one backend's runs."""

    pin: PinnedConfig | None = None
    triton: bool = False
    interpreted: bool = False
    # What the autotuners had to choose from, by label.
    choices: dict[str, PinnedConfig] = field(default_factory=dict)
    tuned: list[str] = field(default_factory=list)  # The settings of the autotuner that is launching now.
    trial: ExitStack | None = None  # The autotuner's trial that has begun, until its first launch.


_watchers: list[TritonActivity] = []
_used_autotuners: list[Any] = []  # In this case.


def prepare_triton(device: torch.device) -> None:
    """Install the hooks. Call this before anything imports Triton, which reads ``TRITON_INTERPRET`` on import."""
    if device.type not in _COMPILES_FOR:
        os.environ["TRITON_INTERPRET"] = "1"
    if not triton_private.is_installed():
        return
    autotuner = triton_private.autotuner_class()
    _wrap(triton_private.compiled_kernel_class(), _run_compiled)
    _wrap(autotuner, _run_autotuned)
    if hasattr(autotuner, triton_private.TRIAL_METHOD):  # Without it, each autotuned run says what it lacks.
        _wrap(autotuner, _run_trial, triton_private.TRIAL_METHOD)
    if triton_private.is_interpreting():
        prepare_interpreter()
        _wrap(triton_private.interpreted_kernel_class(), _run_interpreted)


@contextmanager
def watch_triton(launches: TritonActivity) -> Iterator[None]:
    """Record Triton's activity in the block into ``launches``."""
    _watchers.append(launches)
    try:
        yield
    finally:
        _watchers.pop()


def forget_tuning() -> None:
    """Make each autotuner choose anew. A choice that it kept would depend on which cases its worker ran before."""
    while _used_autotuners:
        triton_private.forget_choices(_used_autotuners.pop())


def _wrap(owner: Any, replacement: Callable[..., Any], method: str = "run") -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        launches = _watchers[-1] if _watchers else TritonActivity()
        return replacement(launches, original, self, args, kwargs)

    setattr(owner, method, run)


def _run_trial(launches: TritonActivity, run: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    with pause_logging(), keeping_poison([*args, *kwargs.values()]), ExitStack() as launches.trial:
        try:
            return run(tuner, *args, **kwargs)
        finally:
            launches.trial = None


def _run_compiled(launches: TritonActivity, run: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
    if triton_private.is_gluon(kernel) and triton_private.is_interpreting():
        skip_for("cannot run Gluon")
    launches.triton = True
    result = launch_and_log(run, kernel, args, kwargs, tuned=launches.tuned, interpreted=False)
    if launches.trial is not None:  # A trial's first launch compiles, and those that follow are timed.
        launches.trial.enter_context(DEVICE_LOCK.exclusive())
        launches.trial = None
    return result


def _run_interpreted(launches: TritonActivity, run: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
    def launch() -> Any:
        launches.triton = launches.interpreted = True
        return launch_and_log(run, kernel, args, kwargs, tuned=launches.tuned, interpreted=True)

    return interpret(launch, [*args, *kwargs.values()])


def _run_autotuned(launches: TritonActivity, run: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    configs = triton_private.declared_configs(tuner)
    if len(configs) < 2:
        return run(tuner, *args, **kwargs)
    if tuner not in _used_autotuners:
        _used_autotuners.append(tuner)
    allowed = triton_private.allowed_configs(tuner, args, kwargs)
    choices = {_label(tuner, config): PinnedConfig(tuner, config) for config in allowed}
    launches.choices |= choices
    pin = launches.pin
    # By label, since a pruning function may make new objects for each launch.
    pinned = pin is not None and pin.autotuner is tuner and _label(tuner, pin.config) in choices
    if pin is not None and pinned:
        configs = [pin.config]
    elif triton_private.is_interpreting():  # There is nothing to time.
        configs = allowed[:1]
    if not hasattr(tuner, triton_private.TRIAL_METHOD) and (active := active_log()):
        active.lacks("triton", "this Triton's autotuner does not tell its trials from its choice")
    launches.tuned = [*dict.fromkeys(name for config in allowed for name in config.kwargs), *_CONFIG_OPTIONS]
    try:
        with triton_private.replaced_configs(tuner, configs):
            return run(tuner, *args, **kwargs)
    except triton_private.out_of_resources_error() as error:
        if pinned:  # The autotuner would never have chosen it.
            raise Skip(f"this configuration does not fit the device: {error}") from None
        raise
    finally:
        launches.tuned = []


def _label(tuner: Any, config: Any) -> str:
    options = ((name, getattr(config, name, None)) for name in _CONFIG_OPTIONS)
    settings = [*config.kwargs.items(), *(option for option in options if option not in _OPTION_DEFAULTS)]
    text = ",".join(f"{name}={value}" for name, value in settings).replace("/", "_")
    return f"{triton_private.tuned_function_name(tuner)},{text}"


# Logging one launch, compiled or interpreted.

_ASSEMBLY = {  # By the name under which a compiled kernel holds it.
    "ptx": functools.lru_cache(256)(canonical_ptx),
    "amdgcn": functools.lru_cache(256)(canonical_amdgcn),
}


def launch_and_log(
    run: Any, kernel: Any, args: Any, kwargs: Any, *, tuned: list[str], interpreted: bool
) -> Any:
    """Call ``run``, and log the launch. One that raises is logged too, since its source may be the cause."""
    active = active_log()
    if active is None or kwargs.get("warmup"):
        return run(kernel, *args, **kwargs)
    grids = [kwargs.get("grid")]
    if callable(grids[0]):
        kwargs = {**kwargs, "grid": functools.partial(_note_grid, grids[0], grids)}
    result = None
    try:
        with active.event(getattr(getattr(kernel, "fn", None), "__name__", "triton")):
            result = run(kernel, *args, **kwargs)
        return result
    finally:
        with active.guarded("triton"):
            _record(active, kernel, None if interpreted else result, args, kwargs, grids[-1], tuned)


def _note_grid(grid: Any, grids: list[Any], arguments: Any) -> Any:
    grids.append(grid(arguments))
    return grids[-1]


def _record(
    active: LaunchLog, kernel: Any, compiled: Any, args: Any, kwargs: Any, grid: Any, tuned: list[str]
) -> None:
    constants = constants_of(kernel, args, kwargs)
    config = {
        name: json_setting(value) for name, value in (constants | launch_options(compiled, kwargs)).items()
    }

    def describe() -> LoggedKernel:
        name, source = kernel.fn.__name__, source_of(kernel, constants.values())
        sizes = {"grid": [int(size) for size in grid]} if isinstance(grid, tuple | list) else {}
        stages = {} if compiled is None else compiled.asm
        language = next((each for each in _ASSEMBLY if each in stages), None)
        assembly = language and _ASSEMBLY[language](stages[language])
        chosen = [setting for setting in tuned if setting in config]
        launched = KernelLaunch("triton", name, active.stage, 1, config | sizes, chosen, source, assembly)
        events = dict.fromkeys([name, getattr(compiled, "name", name)], source)
        return LoggedKernel(launched, events, held=(kernel, compiled), is_ptx=language == "ptx")

    active.add("triton", (id(kernel), id(compiled), repr(config)), describe)
