"""The temporary folder through which a program's processes hand their calls to ``numdiff run``.

Each process appends its cases to a journal as they are made, and rewrites its tally now and then. So a program that
crashes or is killed loses at most a moment's counts. Tensors are named by their content, and stored once.
"""

import contextlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from numdiff.snapshot.serde import dumps

REQUEST = "request.json"
STARTUP = "startup"  # The folder on ``PYTHONPATH`` through which a process begins to collect.
JOURNAL_SUFFIX, TALLY_SUFFIX = ".jsonl", ".tally"
CASE_SHARE = 4  # No case takes more than a quarter of the budget.
SHARED_FROM = 1 << 16  # Bytes. A smaller input stays in the file of each case that has it.
# What is left out is described by these words, or by an operator's kind.
TOO_LARGE = "calls that are too large for --max-size"
OVER_BUDGET = "calls beyond --max-size or --max-cases"


@dataclass(frozen=True)
class CollectRequest:
    """Says what to collect."""

    functions: list[str]
    operators: list[str]  # Globs. An empty list collects none.
    max_bytes: int
    max_cases: int
    code: bool = True  # Whether a call site quotes its line.
    sample: bool = True  # Whether similar calls are thinned out.


@dataclass
class Tally:
    """What one process has called."""

    counts: dict[str, int] = field(default_factory=dict)  # By the id of a stored case.
    calls: dict[str, int] = field(default_factory=dict)  # By kernel, whether stored or not.
    left_out: dict[str, dict[str, int]] = field(default_factory=dict)  # By reason, and then by kernel.
    definers: dict[str, str] = field(default_factory=dict)  # The module of each operator that is not torch's.
    import_path: list[str] = field(default_factory=list)
    compiled_graphs: int = 0
    unseen: list[str] = field(default_factory=list)  # What could not even be counted.
    elementwise: list[str] = field(default_factory=list)  # The operators that are.


def write_tally(stem: Path, tally: Tally) -> None:
    """Write a process's tally in place of its last one."""
    unfinished = stem.with_suffix(".next")
    unfinished.write_text(dumps(tally), encoding="ascii")
    unfinished.replace(stem.with_suffix(TALLY_SUFFIX))


def report_unseen(spool: Path, unseen: list[str]) -> None:
    """Add sentences about calls that could not even be counted."""
    with contextlib.suppress(OSError):
        write_tally(process_stem(spool), Tally(unseen=unseen))


def process_stem(spool: Path) -> Path:
    """Return the path, without a suffix, of a process's own files. They sort by rank, and then by age."""
    rank = os.environ.get("RANK", "")
    return spool / f"{int(rank) if rank.isdecimal() else 0:06}-{time.time_ns()}-{os.getpid()}"
