"""The GPU engine, beside a device copy and a failing assert_close. Rates count old's and new's bytes."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import numdiff
from benchmarks.speed.cpu import failing_assert_close, judged
from benchmarks.speed.table import GIB, best, rate, row, size
from numdiff.capture.tensors import to_array
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.rule import Rule
from numdiff.snapshot.manifest import Noise
from numdiff.snapshot.tensors import MeasuredNoise

SHAPES = {"rows of 4,096": (-1, 4096), "1-D": (-1,), "rows of 64": (-1, 64), "rows of 4,097": (-1, 4097)}
_REPEATS = 15


def rows(folder: Path, shrink: int) -> Iterator[str]:
    if not torch.cuda.is_available():
        yield row("GPU engine", "no GPU")
        return
    for dtype in (torch.float32, torch.bfloat16):
        yield from _rows_for(dtype, GIB // shrink)


def _rows_for(dtype: torch.dtype, nbytes: int) -> Iterator[str]:
    name, (true, old, new) = str(dtype).removeprefix("torch."), results(dtype, nbytes)
    copy, _ = _timed(partial(torch.empty_like(old).copy_, old))
    rival, extra = _timed(partial(failing_assert_close, old + 0.5, old))
    yield row(f"device copy, {name}, {size(nbytes)}", rate(2 * nbytes, copy))
    yield row(f"failing `assert_close`, {name}", f"{rival * 1e3:.1f} ms, {extra:,.0f} MiB extra")
    for label, work in works(true, old, new):
        took, extra = _timed(work)
        yield row(
            f"{name}, {label}",
            f"{took * 1e3:.2f} ms, {extra:.1f} MiB extra",
            f"{rival / took:.1f}x `assert_close`, {copy / took:.0%} of a copy",
        )


def results(dtype: torch.dtype, nbytes: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return a flat reference, and two results that differ as real ones do: by a rounding here and there."""
    torch.manual_seed(0)
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    true = torch.randn(nbytes // dtype.itemsize, dtype=wider, device="cuda")
    return true, true.to(dtype), torch.normal(true, torch.finfo(dtype).eps / 8).to(dtype)


def works(
    true: torch.Tensor, old: torch.Tensor, new: torch.Tensor
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield each comparison with its label."""
    wrong = old + 0.5
    for label, shape in SHAPES.items():
        yield f"{label}, within the limit", partial(judged, _pair(old, new, shape=shape), "close")
        yield f"{label}, all beyond it", partial(judged, _pair(old, wrong, shape=shape), "values")
    yield "half zeros", partial(judged, _pair(old.relu(), new.relu()), "close")
    yield "with a reference", partial(judged, _pair(old, new, true), "close")
    spread, dtype = (
        to_array((true.abs() + 1).bfloat16().view(-1, 4096)),
        str(old.dtype).removeprefix("torch."),
    )
    noise = MeasuredNoise(spread, Noise(dtype, unit=4 * torch.finfo(old.dtype).eps))
    for label, side, verdict in (("within the limit", new, "close"), ("all beyond it", wrong, "values")):
        pair = replace(_pair(old, side, true), noise=noise)
        yield f"with a reference and noise, {label}", partial(judged, pair, verdict)
    yield (
        "with `rtol` and `atol`",
        partial(judged, replace(_pair(old, new), rule=Rule(rtol=0.1, atol=0.1)), "close"),
    )
    with_nan = [side.index_fill(0, torch.tensor([7], device="cuda"), torch.nan) for side in (old, new)]
    yield "with a NaN on both sides", partial(judged, _pair(*with_nan), "close")
    yield "whole `numdiff.assert_close`, passing", partial(_whole_call, new, old)
    yield "whole `numdiff.assert_close`, failing", partial(_whole_call, wrong, old)


def _pair(*tensors: torch.Tensor, shape: tuple[int, ...] = (-1, 4096)) -> ArrayPair:
    count = len(tensors[0]) // shape[-1] * shape[-1]
    old, new, *reference = (to_array(tensor[:count].view(shape)) for tensor in tensors)
    return ArrayPair(old, new, reference[0] if reference else None)


def _whole_call(new: torch.Tensor, old: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        numdiff.assert_close(new.view(-1, 4096), old.view(-1, 4096))


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    """Return the median seconds until the device is idle, and the MiB allocated on it meanwhile."""
    work()  # The first call may compile a kernel.
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    took = statistics.median(best(lambda: (work(), torch.cuda.synchronize()), 1) for _ in range(_REPEATS))
    return took, (torch.cuda.max_memory_allocated() - before) / 2**20
