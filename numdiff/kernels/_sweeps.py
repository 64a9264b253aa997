"""Sweeps over hand-picked shapes, where the product of the axes would be too large."""

from collections.abc import Sequence
from typing import Any

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def in_each_float(axes: str, shapes: Sequence[tuple[Any, ...]]) -> list[dict[str, Any]]:
    """One case per shape and float dtype; `axes` names a shape's items, as in "rows cols"."""
    return [
        {**dict(zip(axes.split(), shape, strict=True)), "dtype": dtype}
        for shape in shapes
        for dtype in FLOATS
    ]
