"""The CPU engine over mapped files, beside memcmp and other comparators. Rates count old's and new's bytes."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.data import OUTCOMES, changed, sides, stored
from benchmarks.speed.table import GIB, best, goal, median_in_turns, rate, row, size
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.measure import compiled
from numdiff.measure.threads import thread_count

_SHARES_OF_MEMCMP = {torch.float32: 0.4, torch.bfloat16: 0.2}
_SAMPLE = 16  # The slowest tools get this part of the data.


def rows(folder: Path, shrink: int) -> Iterator[str]:
    compiled.kernel(careful=False)
    nbytes = GIB // shrink
    for dtype, wanted in _SHARES_OF_MEMCMP.items():
        name, (old, true) = str(dtype).removeprefix("torch."), sides(nbytes, dtype)
        old_file, reference = stored(folder / "old", old), stored(folder / "reference", true)
        del true
        memcmp, rival = _memcmp(old), best(partial(failing_assert_close, changed(old, "values"), old), 1)
        yield row(
            f"`memcmp` on all cores, {name}, {size(nbytes)} a side",
            rate(2 * nbytes, *median_in_turns(memcmp, repeats=11)),
        )
        yield row(f"failing `assert_close`, {name}", rate(2 * nbytes, rival))
        yield from _others(old[: len(old) // _SAMPLE]) if dtype == torch.float32 else ()
        for outcome, verdict in OUTCOMES.items():
            new_file = stored(folder / "new", changed(old, verdict))
            for base in (None, reference):
                work = partial(judged, ArrayPair(old_file, new_file, base), verdict)
                took, limit = median_in_turns(work, memcmp, repeats=11)
                goals = goal("50x", rival / took >= 50), goal(f"{wanted:.0%}", limit / took >= wanted)
                yield row(
                    f"CPU engine, {name}, {outcome}{', float64 reference' if base else ''}",
                    rate(2 * nbytes, took),
                    f"{rival / took:.0f}x `assert_close`, {limit / took:.0%} of `memcmp`",
                    *(() if base else goals),
                )
        yield from _noisy(folder, old) if dtype == torch.bfloat16 else ()


def _noisy(folder: Path, like: torch.Tensor) -> Iterator[str]:
    """Nearer to a real kernel: a tenth of the values are masked to 0, and noise changes some of the others."""
    generator = torch.Generator().manual_seed(1)

    def normal() -> torch.Tensor:
        return torch.randn(like.shape, generator=generator, dtype=like.dtype)

    old = normal()
    kept = normal() > -1.28
    new = (old + normal() / 512).mul_(kept)
    old_file, share = stored(folder / "old", old.mul_(kept)), (old != new).sum() / old.numel()
    for fault, rows in (
        ("", None),
        (", a fault in one row", slice(100, 101)),
        (", a fault in each row", slice(None)),
    ):
        if rows:
            new[rows, -1] += 1
        pair = ArrayPair(old_file, stored(folder / "new", new))
        took = best(partial(judged, pair, "values" if rows else "close"), 5)
        yield row(
            f"CPU engine, bfloat16 with zeros, {share:.0%} changed by noise{fault}",
            rate(2 * old.nbytes, took),
        )


def judged(pair: ArrayPair, verdict: str) -> None:
    (found,) = assess([pair])
    if found.verdict != verdict:
        raise RuntimeError(f"expected {verdict}, but found {found}")


def failing_assert_close(new: torch.Tensor, old: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(new, old)
        raise RuntimeError("assert_close was meant to fail")


def _memcmp(old: torch.Tensor) -> Callable[[], object]:
    """Of equal bytes that are already resident: the limit for anything that reads both sides."""
    copy, threads, memcmp = old.clone(), thread_count(), ctypes.CDLL(None).memcmp
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    part = old.nbytes // threads

    def compare(number: int) -> int:
        return memcmp(old.data_ptr() + number * part, copy.data_ptr() + number * part, part)

    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(compare, range(threads)))


def _others(sample: torch.Tensor) -> Iterator[str]:
    old = sample.numpy()
    for outcome, verdict in OUTCOMES.items():
        new = changed(sample, verdict).numpy()
        for name, tool in (
            ("`numpy.testing.assert_allclose`", _assert_allclose),
            ("Polygraphy", _polygraphy),
        ):
            work = f"{name}, float32, {outcome}, {size(old.nbytes)} a side"
            try:
                yield row(work, rate(2 * old.nbytes, best(partial(tool, old, new), 2)))
            except ModuleNotFoundError:
                yield row(work, "not installed")


def _assert_allclose(old: np.ndarray, new: np.ndarray) -> None:
    with contextlib.suppress(AssertionError):
        np.testing.assert_allclose(new, old, rtol=1.3e-6, atol=1e-5)


def _polygraphy(old: np.ndarray, new: np.ndarray) -> None:
    from polygraphy.comparator import CompareFunc, IterationResult
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    CompareFunc.simple()(*(IterationResult({"x": side}, runner_name="side") for side in (old, new)))
