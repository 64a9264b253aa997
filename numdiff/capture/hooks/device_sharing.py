"""Giving an autotuner the device to itself, since what it times beside other workers could favour another choice.

The workers on a device share a readers-writer lock. Each holds it as a reader while it runs a case, and as the writer
while an autotuner times. It lets go while it compiles, which is most of the time and leaves a GPU idle, and
between two passes if a writer is waiting.
"""

import fcntl
import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal

import torch

from numdiff.capture import devices
from numdiff.capture.hooks.on_import import patch_on_import
from numdiff.compat import torch_private, triton_private

_Activity = Literal["running", "compiling", "timing"]


class DeviceLock:
    """A lock on a device among processes. Its blocks may nest, on any threads. It does nothing until it is opened."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._activities: Counter[_Activity] = Counter()
        self._held = fcntl.LOCK_UN
        self._changing = threading.Lock()

    def open(
        self, folder: str, device: torch.device, waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Join the processes that opened this folder for this device. ``waiting`` is entered for each wait."""
        self._device, self._waiting = device, waiting
        self._file, self._turnstile = (
            os.open(os.path.join(folder, f"{device}.{name}"), os.O_RDWR | os.O_CREAT, 0o600)
            for name in ("lock", "turnstile")
        )

    def shared(self) -> AbstractContextManager[None]:
        """Return a context in which this process uses the device beside others."""
        return self._during("running")

    def exclusive(self) -> AbstractContextManager[None]:
        """Return a context in which no other process uses the device."""
        return self._during("timing")

    def released(self) -> AbstractContextManager[None]:
        """Return a context in which this process needs only the CPU."""
        return self._during("compiling")

    def give_way(self) -> None:
        """If another process is waiting to time, let it go first. All the others wait behind it meanwhile."""
        if self._held != fcntl.LOCK_SH:
            return
        try:
            fcntl.flock(self._turnstile, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._count("running", -1)
            self._count("running", 1)
        else:
            fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    @contextmanager
    def _during(self, activity: _Activity) -> Iterator[None]:
        self._count(activity, 1)
        try:
            yield
        finally:
            self._count(activity, -1)

    def _count(self, activity: _Activity, change: int) -> None:
        if self._file is None:
            return
        with self._changing:
            self._activities[activity] += change
            if (wanted := self._wanted()) == self._held:
                return
            if self._held != fcntl.LOCK_UN:
                self._finish_queued_work()
                fcntl.flock(self._file, fcntl.LOCK_UN)
            if wanted != fcntl.LOCK_UN:
                # A writer waits inside the turnstile, so that a stream of readers cannot keep it out for ever.
                self._acquire(self._turnstile, fcntl.LOCK_EX)
                self._acquire(self._file, wanted)
                fcntl.flock(self._turnstile, fcntl.LOCK_UN)
            self._held = wanted

    def _wanted(self) -> int:
        if self._activities["timing"]:
            return fcntl.LOCK_EX
        idle = self._activities["compiling"] and self._device.type != "cpu"
        return fcntl.LOCK_SH if self._activities["running"] and not idle else fcntl.LOCK_UN

    def _acquire(self, file: int, kind: int) -> None:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            with self._waiting():
                fcntl.flock(file, kind)

    def _finish_queued_work(self) -> None:
        with suppress(RuntimeError):  # A kernel's error stays on the device, and is raised in its own step.
            if not (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                devices.synchronize(self._device)


DEVICE_LOCK = DeviceLock()


def prepare_device_sharing() -> None:
    """Hook the compilers and Inductor's timers. Triton's autotuner is hooked in ``triton_launches``."""
    for module, path in (torch_private.COMPILERS | triton_private.COMPILERS).items():
        patch_on_import(module, functools.partial(_hook_compiler, module, path))
    patch_on_import(torch_private.INDUCTOR_TIMING_MODULE, _hook_timers)


def library_tunes_itself(device: torch.device) -> bool:
    """Return whether cuDNN or TunableOp will time its algorithms. That happens inside an operator, out of reach."""
    return device.type == "cuda" and bool(torch.backends.cudnn.benchmark or torch.cuda.tunable.is_enabled())


def _hook_compiler(module: str, path: str) -> None:
    *holders, name = path.split(".")
    with suppress(AttributeError):
        _run_within(DEVICE_LOCK.released, functools.reduce(getattr, holders, sys.modules[module]), name)


def _hook_timers() -> None:
    for kind, name in torch_private.inductor_timers():
        _run_within(DEVICE_LOCK.exclusive, kind, name)


def _run_within(context: Callable[[], AbstractContextManager[None]], owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    setattr(owner, name, run)
