"""The CPU engine over mapped files, beside memcmp and other comparators. Rates count old's and new's bytes."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.data import COLUMNS, OUTCOMES, changed, sides, stored
from benchmarks.speed.table import GIB, best, goal, median_in_turns, rate, row, size
from numdiff.arrays import Array
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.measure import compiled, dispatch
from numdiff.measure.stats import StatsRequest
from numdiff.measure.threads import thread_count

_WANTED = {torch.float32: 60, torch.bfloat16: 40}  # Times ``assert_close``.
_WANTED_WITH_NOISE = 30
_SAMPLE = 16  # The slowest tools get this part of the data.


def rows(folder: Path, shrink: int) -> Iterator[str]:
    compiled.kernel(careful=False)
    for dtype in _WANTED:
        yield from _beside_assert_close(folder, GIB // shrink, dtype)


def _beside_assert_close(folder: Path, nbytes: int, dtype: torch.dtype) -> Iterator[str]:
    name, (old, true) = str(dtype).removeprefix("torch."), sides(nbytes, dtype)
    reference = stored(folder / "reference", true if dtype == torch.float32 else true.float())
    noise = stored(folder / "noise", true.abs_().bfloat16())
    del true
    rival = best(partial(failing_assert_close, changed(old, "values"), old), 1)
    yield row(
        f"`memcmp` on all cores, {name}, {size(nbytes)} a side", rate(2 * nbytes, best(_memcmp(old), 5))
    )
    yield row(f"failing `assert_close`, {name}", rate(2 * nbytes, rival))

    def timed(label: str, work: Callable[[], object], wanted: int | None = None) -> str:
        (took,) = median_in_turns(work, repeats=5)
        goals = [goal(f"{wanted}x", rival / took >= wanted)] if wanted else []
        return row(
            f"CPU engine, {name}, {label}",
            rate(2 * nbytes, took),
            f"{rival / took:.0f}x `assert_close`",
            *goals,
        )

    old_file = stored(folder / "old", old)
    for outcome, verdict in OUTCOMES.items():
        arrays = old_file, stored(folder / "new", changed(old, verdict)), reference, noise
        yield timed(f"{outcome}, with a reference", partial(judged, ArrayPair(*arrays[:3]), verdict))
        for label, shape in _shapes(old.numel()) if verdict == "close" else _shapes(old.numel())[:1]:
            shaped = [Array(array.dtype, shape, array.source) for array in arrays]
            yield timed(
                f"{outcome}, {label}", partial(judged, ArrayPair(*shaped[:2]), verdict), _WANTED[dtype]
            )
            work = partial(_measured_with_noise, *shaped, verdict)
            yield timed(f"{outcome}, {label}, with a reference and noise", work, _WANTED_WITH_NOISE)
    masked = [side.masked_fill(old > 0.7, -torch.inf) for side in (old, changed(old, "close"))]
    pair = ArrayPair(stored(folder / "old", masked.pop(0)), stored(folder / "new", masked.pop()))
    yield timed("a quarter masked with -inf", partial(judged, pair, "close"))
    yield from _others(old[: len(old) // _SAMPLE]) if dtype == torch.float32 else _noisy(folder, old)


def _shapes(elements: int) -> list[tuple[str, tuple[int, ...]]]:
    return [
        (f"rows of {COLUMNS:,}", (elements // COLUMNS, COLUMNS)),
        ("1-D", (elements,)),
        ("4 long rows", (4, elements // 4)),
        ("rows of 64", (elements // 64, 64)),
        ("rows of 16", (elements // 16, 16)),
    ]


def _measured_with_noise(old: Array, new: Array, reference: Array, noise: Array, verdict: str) -> None:
    """The noise is the reference's size, and an element may be 4 spacings of the dtype off."""
    request = StatsRequest(
        old, new, reference, old.dtype, old.dtype.eps, 2.0**-126, local=4.0, noise=noise, cap=2.0
    )
    (found,) = dispatch.measure([request])
    if isinstance(found, Exception) or bool(found.beyond) != (verdict == "values"):
        raise RuntimeError(f"expected {verdict}, but found {found}")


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
