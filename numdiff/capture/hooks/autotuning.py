"""Keeping an autotuner's trials from overwriting the poison that the chosen configuration must meet."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from numdiff.capture.hooks.triton_source import tensors_in
from numdiff.capture.poison import poison_byte

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@contextmanager
def keeping_poison(arguments: Iterable[Any]) -> Iterator[None]:
    """After the block, put poison back wherever the memory of these arguments held it before.

    What else a trial wrote stays. A kernel that accumulates without ``reset_to_zero`` is wrong on its first
    call, and that must show.
    """
    poisoned = []
    for tensor in tensors_in(arguments):
        integer = _INTEGERS.get(tensor.element_size(), torch.int64)
        byte = poison_byte(str(tensor.dtype).removeprefix("torch."))
        poison = byte if integer is torch.uint8 else -1
        # The whole storage, since a kernel gets a pointer and may go past the view.
        memory = torch.empty(0, dtype=integer, device=tensor.device).set_(tensor.untyped_storage())
        if (where := memory == poison).any():
            poisoned.append((memory, where, poison))
    try:
        yield
    finally:
        for memory, where, poison in poisoned:
            memory.masked_fill_(where, poison)
