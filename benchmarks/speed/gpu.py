"""The GPU engine, beside a device copy and assert_close. Rates count old's and new's bytes."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import numdiff
from benchmarks.speed.cpu import failing_assert_close, judged
from benchmarks.speed.data import OUTCOMES, changed, sides
from benchmarks.speed.table import GIB, best, goal, rate, row, size
from numdiff.capture.tensors import to_array
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess


def rows(folder: Path, shrink: int) -> Iterator[str]:
    if not torch.cuda.is_available():
        yield row("GPU engine", "no GPU")
        return
    nbytes = GIB // shrink
    for dtype in (torch.float32, torch.bfloat16):
        name, (old, true) = str(dtype).removeprefix("torch."), sides(nbytes, dtype, "cuda")
        limit, _ = _timed(partial(torch.empty_like(old).copy_, old))
        rival, extra = _timed(partial(failing_assert_close, changed(old, "values"), old))
        yield row(f"device copy, {name}, {size(nbytes)}", rate(2 * nbytes, limit))
        yield row(
            f"failing `assert_close` on the GPU, {name}", f"{rate(2 * nbytes, rival)}, {extra:,.0f} MiB extra"
        )
        for outcome, verdict in OUTCOMES.items():
            new = changed(old, verdict)
            for base in (None, to_array(true)):
                took, extra = _timed(partial(judged, ArrayPair(to_array(old), to_array(new), base), verdict))
                goals = (
                    goal("70%", limit / took >= 0.7),
                    goal("15x", rival / took >= 15),
                    goal("64 MiB", extra < 64),
                )
                yield row(
                    f"GPU engine, {name}, {outcome}{', float64 reference' if base else ''}",
                    f"{rate(2 * nbytes, took)}, {extra:.1f} MiB extra",
                    f"{limit / took:.1%} of a copy, {rival / took:.1f}x `assert_close`",
                    *(() if base else goals),
                )
            took, _ = _timed(partial(_whole_call, new, old))
            beside = f"{rival / took:.1f}x `assert_close`"
            yield row(f"whole `numdiff.assert_close`, {name}, {outcome}", rate(2 * nbytes, took), beside)
        yield from _noisy_rows(old, limit, rival)


def _noisy_rows(like: torch.Tensor, limit: float, rival: float) -> Iterator[str]:
    """As real results differ: signs change near zero, and some values do not change."""
    torch.manual_seed(0)
    true, name = torch.randn_like(like, dtype=torch.float32), str(like.dtype).removeprefix("torch.")
    old, new = true.to(like.dtype), torch.normal(true, torch.finfo(like.dtype).eps / 4).to(like.dtype)
    for kind, pair in (("noise", (old, new)), ("noise and half zeros", (old.relu(), new.relu()))):
        took, extra = _timed(partial(assess, [ArrayPair(*map(to_array, pair))]))
        beside = f"{limit / took:.1%} of a copy, {rival / took:.1f}x `assert_close`"
        yield row(
            f"GPU engine, {name}, {kind}", f"{rate(2 * like.nbytes, took)}, {extra:.1f} MiB extra", beside
        )


def _whole_call(new: torch.Tensor, old: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        numdiff.assert_close(new, old)


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds until the device is idle, and MiB allocated on it meanwhile."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    took = best(lambda: (work(), torch.cuda.synchronize()), 10)
    return took, (torch.cuda.max_memory_allocated() - before) / 2**20
