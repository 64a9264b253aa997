"""Whole commands, start-up included."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.speed.data import COLUMNS, OUTCOMES, changed, normal
from benchmarks.speed.table import GIB, NUMDIFF, command, goal, row, size
from numdiff.measure import compiled

_HERE = Path(__file__).parent
SMALL = (16, 64)


def rows(folder: Path, shrink: int) -> Iterator[str]:
    compiled.kernel(careful=False)
    yield from _beside_script(
        folder, {"x": normal(GIB // shrink, torch.float32)}, f"{size(GIB // shrink)} a side", 10
    )
    count = 10_000 // shrink
    yield from _beside_script(folder, small_tensors(count), f"{count:,} tensors of 1,024 values", 2)
    yield _identical(folder, 4 * GIB // shrink)
    yield _one_case(folder)


def small_tensors(count: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {f"layer.{number}": torch.randn(SMALL, generator=generator) for number in range(count)}


def _beside_script(folder: Path, tensors: dict[str, torch.Tensor], work: str, wanted: int) -> Iterator[str]:
    files = folder / "old.safetensors", folder / "new.safetensors"
    save_file(tensors, files[0])
    for outcome, verdict in OUTCOMES.items():
        save_file({name: changed(tensor, verdict) for name, tensor in tensors.items()}, files[1])
        status = int(verdict != "close")
        took = command(*NUMDIFF, "compare", *files, status=status)
        rival = command(sys.executable, _HERE / "script.py", *files, status=status, repeats=2)
        beside = f"{rival / took:.1f}x a script of `load_file` and `assert_close` ({rival:.1f} s)"
        yield row(
            f"`numdiff compare`, {work}, {outcome}",
            f"{took:.2f} s",
            beside,
            goal(f"{wanted}x", rival / took >= wanted),
        )


def _captured(path: Path, count: int, cases: int) -> Path:
    """A snapshot of so many outputs with ``count`` rows. Returns a copy."""
    sweep = "--set", f"rows={count}", "--set", f"seed={','.join(map(str, range(cases)))}"
    command(*NUMDIFF, "capture", _HERE / "outputs.py", "-o", path, "--device", "cpu", *sweep, repeats=1)
    return shutil.copytree(path, f"{path}-copy")


def _identical(folder: Path, nbytes: int) -> str:
    pair = folder / "large", _captured(folder / "large", nbytes // 16 // 4 // COLUMNS, 16)
    took, rival = command(*NUMDIFF, "compare", *pair), command("diff", "-r", *pair)
    beside = f"{rival / took:.1f}x `diff -r` ({rival:.2f} s)"
    work = f"`numdiff compare`, identical snapshots of {size(nbytes)}"
    return row(work, f"{took:.2f} s", beside, goal("faster", took < rival))


def _one_case(folder: Path) -> str:
    pair = folder / "small", _captured(folder / "small", 16, 1)
    took, rival = (
        command(*NUMDIFF, "compare", *pair, repeats=5),
        command(sys.executable, "-c", "import torch"),
    )
    beside = f"{took / rival:.0%} of `import torch` ({rival:.2f} s)"
    return row("`numdiff compare`, one small case", f"{took:.2f} s", beside, goal("25%", took <= rival / 4))
