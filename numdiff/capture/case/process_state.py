"""Undoing what a kernel changes in its process, so that no result depends on the runs before it."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from numdiff.capture.torch_flags import FLAGS
from numdiff.compat import torch_private

# Libraries note in such variables, once, where their tools and caches are. They would not set them again.
_PLACES = ("_PATH", "_DIR")
_PLAIN = (bool, int, float, str, type(None))
_UNREADABLE = object()


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


@contextmanager
def restored_state() -> Iterator[None]:
    """Run the block, and then put back the settings that it changed. Gradients are on inside it."""
    before = _read_all(_SETTINGS)
    try:
        with torch.inference_mode(False):  # Leaving this also restores autograd's modes.
            yield
    finally:
        if _read_all(_SETTINGS) != before:
            with torch_private.unfrozen_flags():
                # Twice, since torch has two sets of names for TF32, and setting one changes the other.
                for setting, value in [*zip(_SETTINGS, before, strict=True)] * 2:
                    if value is not _UNREADABLE and _read_all([setting]) != [value]:
                        setting.write(value)


def start_threads() -> None:
    """Start torch's threads now. They keep the handling of denormals that is in force when they start."""
    torch.ones(torch.get_num_threads() << 16, device="cpu")


def _read_all(settings: list[_Setting]) -> list[Any]:
    """Return each value. A version lacks some, and the older TF32 getters raise once the newer setters were used."""
    values = [_UNREADABLE] * len(settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index, setting in enumerate(settings):
            try:
                values[index] = setting.read()
            except (AttributeError, RuntimeError, FileNotFoundError):
                continue
    return values


def _changed_compiler_settings() -> dict[str, tuple[Any, Any]]:
    """Return the value and the starting value of each that was changed. Lists and dicts are registries, and stay."""
    return {
        name: (value if isinstance(value, _PLAIN) else _UNREADABLE, start)
        for name, value, start in torch_private.compiler_settings()
        if isinstance(start, _PLAIN) and value != start and name != "dynamo.stance"
    }


def _set_compiler_settings(wanted: dict[str, tuple[Any, Any]]) -> None:
    values = {name: start for name, (_, start) in _changed_compiler_settings().items()}
    for name, value in (values | {name: value for name, (value, _) in wanted.items()}).items():
        if value is not _UNREADABLE:
            torch_private.set_compiler_setting(name, value)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _leave_autocast(depth: int) -> None:
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _set_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        if not name.endswith(_PLACES) and not name.startswith("_"):  # Or it is private to a library.
            del os.environ[name]
    os.environ.update(variables)


def _current_stream() -> Any:
    """Return CUDA's current stream, which also names the current device."""
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else _UNREADABLE


def _set_stream(stream: torch.cuda.Stream) -> None:
    torch.cuda.synchronize()
    torch.cuda.set_device(stream.device)
    torch.cuda.set_stream(stream)


_SETTINGS = [
    *(_Setting(flag.read, flag.write) for flag in FLAGS.values()),
    _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda mode: torch.set_anomaly_enabled(*mode),
    ),
    *(
        _Setting(partial(read, kind), partial(write, kind))
        for kind in ("cpu", "cuda", "xpu", "mps")
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
    _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    _Setting(_autocast_depth, _leave_autocast),
    _Setting(torch_private.default_device, torch.set_default_device),
    _Setting(torch_private.mode_depths, torch_private.leave_modes),
    _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),  # torch has no getter.
    _Setting(torch.get_num_threads, torch.set_num_threads),
    _Setting(_current_stream, _set_stream),
    _Setting(
        torch_private.compiler_stance,
        lambda stance: torch.compiler.set_stance(stance[0], force_backend=stance[1]),
    ),
    _Setting(_changed_compiler_settings, _set_compiler_settings),
    _Setting(np.geterr, lambda handling: np.seterr(**handling)),
    _Setting(os.getcwd, os.chdir),
    _Setting(os.environ.copy, _set_variables),
]
