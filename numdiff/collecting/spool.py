"""The temporary folder through which a program's processes hand their calls to ``numdiff run``.

Each process appends its cases to a journal as they are made, and counts its calls in a tally. So a process that crashes
or is killed loses nothing. Tensors are named by their content, and stored once.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

REQUEST = "request.json"
STARTUP = "startup"  # The folder on ``PYTHONPATH`` through which a process begins to collect.
JOURNAL_SUFFIX = ".jsonl"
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


def process_stem(spool: Path) -> Path:
    """Return the path, without a suffix, of a process's own files. They sort by rank, and then by age."""
    rank = os.environ.get("RANK", "")
    return spool / f"{int(rank) if rank.isdecimal() else 0:06}-{time.time_ns()}-{os.getpid()}"
