"""Capturing large outputs, digests and summaries included, beside torch.save of the same tensors."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.speed.data import COLUMNS, normal
from benchmarks.speed.table import GIB, NUMDIFF, best, command, goal, rate, row, size
from numdiff.measure import compiled

_CASES = 16


def rows(folder: Path, shrink: int) -> Iterator[str]:
    compiled.kernel(careful=False)
    device, each = "cuda" if torch.cuda.is_available() else "cpu", GIB // 2 // shrink
    fixed, whole = (_capture(folder / "snapshot", count, device) for count in (16, each // 4 // COLUMNS))
    tensor, took = normal(each, torch.float32, device), whole - fixed
    rival = best(lambda: [torch.save(tensor, folder / f"{number}.pt") for number in range(4)], 1) * _CASES / 4
    yield row(
        f"`numdiff capture` of {_CASES} outputs of {size(each)} from the {'GPU' if device == 'cuda' else 'CPU'}",
        f"{rate(_CASES * each, took)}, after the {fixed:.1f} s that tiny outputs take",
        f"{rival / took:.1f}x `torch.save` ({rate(_CASES * each, rival)})",
        *([goal("2x", rival / took >= 2)] if device == "cuda" else []),
    )


def _capture(path: Path, count: int, device: str) -> float:
    sweep = "--set", f"rows={count}", "--set", f"seed={','.join(map(str, range(_CASES)))}"
    kernel = Path(__file__).with_name("outputs.py")
    took = command(*NUMDIFF, "capture", kernel, "-o", path, "--device", device, *sweep, repeats=1)
    shutil.rmtree(path)
    return took
