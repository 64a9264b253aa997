"""Small random graphs of several operators, eager beside `torch.compile`. Each case stores its graph as source.

`seed` chooses the graph. Its steps are called a to g, and `steps` says which of them are kept.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import numdiff
from numdiff.kernels.graphs.generator import STEPS, generate
from numdiff.kernels.graphs.source import function_of


def inputs(seed: int, steps: str, rows: int, cols: int, dtype: torch.dtype) -> dict[str, Any]:
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise numdiff.Skip(f"graphs are not swept in {dtype}")
    if not all(type(each) is int and each >= 0 for each in (seed, rows, cols)):
        raise ValueError(f"seed, rows and cols are whole numbers from 0, not {seed!r}, {rows!r} and {cols!r}")
    if not (isinstance(steps, str) and steps and set(steps) <= set(STEPS)):
        raise ValueError(f"steps takes some of the letters {STEPS}, not {steps!r}")
    source, tensors = generate(seed, steps, rows, cols, dtype)
    return {"source": source, **tensors}


@functools.lru_cache(maxsize=1)
def compiled(source: str) -> Callable[..., Any]:
    return numdiff.compiled(function_of(source))


def sweep(count: int) -> dict[str, Any]:
    return {"seed": range(count), "steps": [STEPS], "rows": [8], "cols": [67], "dtype": [torch.float32]}


graphs = numdiff.Kernel(
    "graphs",
    inputs=inputs,
    backends={
        "eager": lambda source, **tensors: function_of(source)(**tensors),
        "compile": lambda source, **tensors: compiled(source)(**tensors),
    },
    sweep=sweep(16),
    full=sweep(400),
)
