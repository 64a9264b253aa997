"""Peak resident memory of the whole command, and how its time grows with bytes and with tensors."""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.speed.commands import small_tensors
from benchmarks.speed.data import COLUMNS, OUTCOMES, changed, normal
from benchmarks.speed.table import GIB, NUMDIFF, command, goal, row, size
from numdiff.measure import compiled

# A child starts with its parent's peak, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
_LINEAR = 12  # Ten times the work may take this many times as long.


def rows(folder: Path, shrink: int) -> Iterator[str]:
    compiled.kernel(careful=False)
    files = folder / "old.safetensors", folder / "new.safetensors"
    old = normal(GIB // 8 // shrink, torch.float32)
    for outcome, verdict in OUTCOMES.items():
        (short, least), (long, most) = (_large(files, old, verdict, copies) for copies in (8, 80))
        yield row(
            f"`numdiff compare`, one tensor of {size(8 * old.nbytes)} and of {size(80 * old.nbytes)} a side, {outcome}",
            f"{least / 1e6:.0f} and {most / 1e6:.0f} MB resident; {short:.2f} and {long:.2f} s",
            f"{long / short:.1f}x the time",
            goal("400 MB", max(least, most) <= 400e6),
            goal("linear", long / short <= _LINEAR),
        )
    counts = 10_000 // shrink, 100_000 // shrink
    short, long = (_many(files, count) for count in counts)
    work, beside = (
        f"`numdiff compare`, {counts[0]:,} and {counts[1]:,} tensors",
        f"{long / short:.1f}x the time",
    )
    yield row(work, f"{short:.2f} and {long:.2f} s", beside, goal("linear", long / short <= _LINEAR))


def _large(files: tuple[Path, Path], old: torch.Tensor, verdict: str, copies: int) -> tuple[float, int]:
    """Seconds and bytes."""
    for path, block in zip(files, (old, changed(old, verdict)), strict=True):
        entry = {
            "dtype": "F32",
            "shape": [copies * len(old), COLUMNS],
            "data_offsets": [0, copies * old.nbytes],
        }
        with path.open("wb") as file:
            file.write(struct.pack("<Q", 248) + json.dumps({"x": entry}).encode().ljust(248))
            file.writelines([block.numpy().data] * copies)
            file.flush()
            os.fsync(file.fileno())  # Or writing it back competes with the command.
    words = [sys.executable, "-c", _MEASURE, *NUMDIFF, "compare", *map(str, files)]
    runs = [subprocess.check_output(words, text=True).split() for _ in range(3)]
    if any(int(status) != (verdict != "close") for status, _, _ in runs):
        raise RuntimeError(f"expected {verdict}, but found {runs}")
    return min(float(run[1]) for run in runs), max(int(run[2]) for run in runs)


def _many(files: tuple[Path, Path], count: int) -> float:
    tensors = small_tensors(count)
    save_file(tensors, files[0])
    save_file({name: changed(tensor, "close") for name, tensor in tensors.items()}, files[1])
    return command(*NUMDIFF, "compare", *files, repeats=2)
