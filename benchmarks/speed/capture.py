"""Whole captures, the cost of starting one and of each case, and large outputs beside torch.save."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.speed.data import COLUMNS, normal
from benchmarks.speed.table import GIB, NUMDIFF, best, command, goal, median_in_turns, rate, row, size
from numdiff.measure import compiled

_CASES = 16
_SMALL = Path(__file__).with_name("small.py")
_BARE = "import torch; torch.randn(8, 64, device={!r}, requires_grad=True).softmax(-1).sum().backward()"


def rows(folder: Path, shrink: int) -> Iterator[str]:
    compiled.kernel(careful=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    yield _built_in(folder, device, 40)
    yield _built_in(folder, device, 12, "torch_ops", "--backend", "eager")
    yield _one_case(folder, device)
    yield _sweep(folder, 10_000 // shrink)
    yield _large_outputs(folder, device, GIB // 2 // shrink)


def _built_in(folder: Path, device: str, target: int, *words: str) -> str:
    took = _capture(folder, *words)
    goals = [goal(f"{target} s", took <= target)] if device == "cuda" else []
    return row(f"`{' '.join(['numdiff capture', *words])}`", f"{took:.1f} s", "", *goals)


def _one_case(folder: Path, device: str) -> str:
    took, bare = median_in_turns(
        lambda: _capture(folder, _SMALL, "--num-inputs", 1),
        lambda: command(sys.executable, "-c", _BARE.format(device), repeats=1),
        repeats=3,
    )
    beside = f"{took / bare:.2f}x the time of a bare torch script ({bare:.1f} s)"
    return row(
        "`numdiff capture` of one small eager case", f"{took:.1f} s", beside, goal("1.5x", took <= 1.5 * bare)
    )


def _sweep(folder: Path, count: int) -> str:
    def cpu_seconds(cases: int) -> float:
        before = os.times()
        _capture(folder, _SMALL, "--num-inputs", cases, "--device", "cpu", "--no-noise")
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system

    each = 1000 * (cpu_seconds(count) - cpu_seconds(1)) / count
    work = f"A small eager case in a sweep of {count:,} on the CPU, forward and backward, with `--no-noise`"
    return row(work, f"{each:.1f} ms of CPU, in all processes", "", goal("8 ms", each <= 8))


def _large_outputs(folder: Path, device: str, each: int) -> str:
    fixed, whole = (_capture_outputs(folder, count, device) for count in (16, each // 4 // COLUMNS))
    tensor, took = normal(each, torch.float32, device), whole - fixed
    rival = best(lambda: [torch.save(tensor, folder / f"{number}.pt") for number in range(4)], 1) * _CASES / 4
    return row(
        f"`numdiff capture` of {_CASES} outputs of {size(each)} from the {'GPU' if device == 'cuda' else 'CPU'}",
        f"{rate(_CASES * each, took)}, after the {fixed:.1f} s that tiny outputs take",
        f"{rival / took:.1f}x `torch.save` ({rate(_CASES * each, rival)})",
        *([goal("2x", rival / took >= 2)] if device == "cuda" else []),
    )


def _capture_outputs(folder: Path, count: int, device: str) -> float:
    sweep = "--set", f"rows={count}", "--set", f"seed={','.join(map(str, range(_CASES)))}"
    return _capture(folder, Path(__file__).with_name("outputs.py"), "--device", device, *sweep)


def _capture(folder: Path, *words: object) -> float:
    took = command(*NUMDIFF, "capture", *words, "-o", folder / "snapshot", repeats=1)
    shutil.rmtree(folder / "snapshot")
    return took
