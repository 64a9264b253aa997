"""Choosing a torch device, and querying it in the same way for every kind of device."""

import os
from typing import Any

import torch

from numdiff.capture.failures import summary_of
from numdiff.errors import NumdiffError, unknown

_BEST_FIRST = ("cuda", "xpu", "mps")


def open_device(text: str | None) -> torch.device:
    """Return the named device, or the best one, after making it current and testing it."""
    if text is None:
        text = next((kind for kind in _BEST_FIRST if _module(kind).is_available()), "cpu")
    try:
        device = torch.device(text.strip().lower())
    except RuntimeError:
        raise unknown("device", text, ("cpu", "cuda:0", *_BEST_FIRST)) from None
    if device.type in _BEST_FIRST and not _module(device.type).is_available():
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


def synchronize(device: torch.device) -> None:
    """Wait for the device, so that its errors are raised in the step that caused them."""
    if device.type != "cpu" and hasattr(_module(device.type), "synchronize"):
        _module(device.type).synchronize()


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
