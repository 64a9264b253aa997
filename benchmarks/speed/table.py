"""Timing, and the rows of the table."""

import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from numdiff.measure.threads import thread_count

GIB = 1 << 30
HEADER = "| work | measured | beside | target |\n|---|---|---|---|"
NUMDIFF = (sys.executable, "-m", "numdiff")


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numpy", "numba"))
    processor = named[1] if named else platform.machine()
    return f"{thread_count()} cores of {processor}{gpu}; Python {platform.python_version()}, {versions}."


def best(work: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of some runs, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def median_in_turns(*works: Callable[[], object], repeats: int) -> list[float]:
    """Each one's median, taking turns. On a shared machine, memory is twice as fast now and then."""
    turns = [[best(work, 1) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def command(*words: object, status: int = 0, repeats: int = 3) -> float:
    def run() -> None:
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
        if done.returncode != status:
            raise RuntimeError(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}")

    return best(run, repeats)


def size(nbytes: int) -> str:
    return f"{nbytes / GIB:.3g} GiB"


def rate(nbytes: int, seconds: float) -> str:
    value = nbytes / seconds / 1e9
    return f"{value:,.0f} GB/s" if value >= 100 else f"{value:.3g} GB/s"


def goal(text: str, met: bool) -> str:
    return f"{text}: {'met' if met else '**missed**'}"


def row(work: str, measured: str, beside: str = "", *goals: str) -> str:
    return f"| {work} | {measured} | {beside} | {'; '.join(goals)} |"
