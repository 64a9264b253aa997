"""What a script from ``--repro`` calls where numdiff is installed, so that it judges as ``compare`` and ``verify`` do.

Scripts that were written earlier import ``judge`` from here, so its arguments must keep their meaning.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from numdiff.arrays import Array
from numdiff.capture.tensors import on_host, to_array
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.dtype_limit import dtype_limit
from numdiff.judge.tolerance.values import assess
from numdiff.rule import Rule
from numdiff.snapshot.manifest import Noise
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import MeasuredNoise


def judge(
    got: torch.Tensor,
    good: torch.Tensor,
    *,
    reference: torch.Tensor | None = None,
    repeats: Sequence[torch.Tensor] = (),
    floor: float = 0.0,
    floor_peak: float = 0.0,
    by_dtype: bool = False,
    max_rel_error: float | None = None,
    spread: torch.Tensor | None = None,
    measured: Mapping[str, Any] | None = None,
    **limits: Any,
) -> None:
    """Return if ``got`` passes, and otherwise end the script: with status 1 if it fails, and 2 if that is open.

    With ``by_dtype``, ``good`` holds the true values, and ``got`` is held to the limit for its dtype. ``repeats`` are
    other runs of ``good``. ``spread`` and the figures in ``measured`` are the noise, which replaces that limit.
    """
    rule = Rule(**limits)
    true = None if reference is None else _array(reference)
    pair = ArrayPair(
        _array(good), _array(got), true, rule, tuple(map(_array, repeats)), floor, floor_peak=floor_peak
    )
    if spread is not None and measured is not None and spread.shape == got.shape:
        pair = replace(pair, noise=MeasuredNoise(_array(spread), Noise(**measured)))
    if by_dtype and not pair.noise and pair.new.dtype.inexact and pair.new.size:
        limit = dtype_limit(pair.new.dtype, summarise(pair.old), floor, max_rel_error, floor_peak)
        pair = replace(pair, rule=limit.element_rule(rule))
        found = limit.apply(assess([pair])[0], pair)
    else:
        (found,) = assess([pair])
    if found.problems:
        sys.exit(f"FAULT: {found.reason}")
    if found.gap == "inconclusive":
        sys.stdout.write(f"INCONCLUSIVE: {found.reason}\n")
        sys.exit(2)


def _array(tensor: torch.Tensor) -> Array:
    return on_host(to_array(tensor))
