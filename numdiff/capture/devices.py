"""Choosing a torch device, and querying it in the same way for every kind of device."""

import functools
import os
import resource
import sys
from typing import Any

import torch

from numdiff.capture.failures import summary_of
from numdiff.capture.protocol import WorkerMemory
from numdiff.errors import NumdiffError, unknown

_BEST_FIRST = ("cuda", "xpu", "mps")


def open_device(text: str | None) -> torch.device:
    """Return the named device, or the best one, after making it current and testing it."""
    if text is None:
        text = next((kind for kind in _BEST_FIRST if _is_available(kind)), "cpu")
    try:
        device = torch.device(text.strip().lower())
    except RuntimeError:
        raise unknown("device", text, ("cpu", "cuda:0", *_BEST_FIRST)) from None
    if device.type in _BEST_FIRST and not _is_available(device.type):
        raise NumdiffError(f"cannot use the device {text!r}: torch {torch.__version__} finds none here")
    try:
        probe = torch.ones(1, device=device)
        probe.cpu()
    except Exception as error:
        raise NumdiffError(f"cannot use the device {text!r}: {summary_of(error).splitlines()[0]}") from None
    if device.type != "cpu" and hasattr(_module(device.type), "set_device"):
        _module(device.type).set_device(probe.device)
    return probe.device


def _module(kind: str) -> Any:
    return getattr(torch, kind, None)


def properties(device: torch.device) -> Any:
    """Return torch's properties of the device, or None if its kind has none."""
    query = getattr(_module(device.type), "get_device_properties", None)
    return query(device) if query else None


def name_of(device: torch.device) -> str:
    """Return the device's model, or else its kind."""
    return str(getattr(properties(device), "name", device.type))


def peers(device: torch.device) -> list[str]:
    """Return this device and every other of its model. A snapshot from two models would be no use as a baseline."""
    if properties(device) is None:
        return [str(device)]
    others = (torch.device(device.type, index) for index in range(_module(device.type).device_count()))
    return [
        str(device),
        *(str(other) for other in others if other != device and name_of(other) == name_of(device)),
    ]


def memory_bytes(device: torch.device) -> int:
    """Return the device's memory, or the host's if that is less."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(host, getattr(properties(device), "total_memory", host))


def worker_memory(device: torch.device) -> WorkerMemory:
    """Return what this process holds on the host and on the device, and what the device has left."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    module = _module(device.type)
    try:
        return WorkerMemory(host, module.memory_reserved(device), module.mem_get_info(device)[0])
    except (AttributeError, RuntimeError):
        return WorkerMemory(host)


def release_cached_memory(device: torch.device, *, above: int) -> None:
    """Give the device back what torch's allocator keeps for later, if it holds more than so many bytes."""
    module = _module(device.type)
    if hasattr(module, "memory_reserved") and module.memory_reserved(device) > above:
        module.empty_cache()


def synchronize(device: torch.device) -> None:
    """Wait for the device, so that its errors are raised in the step that caused them."""
    if device.type != "cpu" and hasattr(_module(device.type), "synchronize"):
        _module(device.type).synchronize()


def seed_generators(seed: int, device: torch.device) -> None:
    """Do as ``torch.manual_seed`` does. That formats a stack trace for each kind of device that is absent, which
    takes longer than a small kernel.
    """
    if device.type not in ("cpu", "cuda") or _is_available("xpu") or _is_available("mps"):
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if _is_available("cuda"):
        torch.cuda.manual_seed_all(seed)


@functools.cache
def _is_available(kind: str) -> bool:
    return bool(_module(kind).is_available())


def generator_states(device: torch.device) -> list[bytes]:
    """Return the state of the CPU's random number generator, and that of the device's."""
    states = [torch.get_rng_state()]
    if device.type != "cpu" and hasattr(_module(device.type), "get_rng_state"):
        states.append(_module(device.type).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


def is_usable(device: torch.device) -> bool:
    """Return False after a sticky error, such as an illegal address. Only a new process can use the device then."""
    try:
        synchronize(device)
        if hasattr(_module(device.type), "empty_cache"):
            _module(device.type).empty_cache()
        torch.ones(1, device=device).cpu()
    except Exception:
        return False
    return True
