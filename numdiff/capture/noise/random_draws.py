"""Giving a float64 run the random numbers that the same code draws in its own dtype.

From one seed, torch draws other numbers in another dtype. A reference with another dropout mask would be of no use.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from numdiff.compat.torch_private import UntracedDispatchMode


class RandomDraws(UntracedDispatchMode):
    """Records what each random operator returns. After ``replay`` it hands those values out again, in order."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: deque[tuple[Any, Tensor]] = deque()
        self._replaying = False

    def replay(self) -> None:
        self._replaying = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = operator(*args, **(kwargs or {}))
        is_dropout = operator is torch.ops.aten.native_dropout.default
        drawn = returned[1] if is_dropout else returned
        if torch.Tag.nondeterministic_seeded not in operator.tags or type(drawn) is not Tensor:
            return returned
        if not self._replaying:
            self._drawn.append((operator, drawn.clone()))
        elif self._drawn and self._drawn[0][0] is operator and self._drawn[0][1].shape == drawn.shape:
            drawn.copy_(self._drawn.popleft()[1])
            if is_dropout and 0 < args[1] < 1 and args[2] is not False:
                returned[0].copy_(args[0] * drawn / (1 - args[1]))
        return returned
