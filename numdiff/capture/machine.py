"""Finding how many cores and how much memory this process may use, within the limits of a container or a batch job."""

import contextlib
import math
import os
from pathlib import Path

_ROOT = Path("/")


def core_count(root: Path = _ROOT) -> int:
    """Return the number of cores that this process can keep busy."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def available_memory(root: Path = _ROOT) -> int:
    """Return how many bytes of the host's memory new processes can take."""
    amounts = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _text(root / "proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            amounts.append(int(line.split()[1]) * 1024)
    for group in _control_groups(root, "memory"):
        amounts += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(amounts)


def _control_groups(root: Path, controller: str) -> list[Path]:
    """Return the folders of this process's control groups and of those above them, in versions 1 and 2."""
    folders = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)]
    return folders


def _numbers(*files: Path) -> list[int]:
    """Return the whole numbers in these files. Where there is no limit, they hold ``max`` or -1."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""
