"""The temporary folder through which a program's processes hand their calls to ``numdiff run``.

Each process appends its cases to a journal as they are made, and rewrites its tally now and then. So a program that
crashes or is killed loses at most a moment's counts. Tensors are named by their content, and stored once.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from numdiff.snapshot.manifest import Case
from numdiff.snapshot.serde import from_json

REQUEST = "request.json"
JOURNAL_SUFFIX, TALLY_SUFFIX = ".jsonl", ".tally"
CASE_SHARE = 4  # No case takes more than a quarter of the budget.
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


@dataclass
class Tally:
    """What one process has called."""

    counts: dict[str, int] = field(default_factory=dict)  # By the id of a stored case.
    calls: dict[str, int] = field(default_factory=dict)  # By kernel, whether stored or not.
    left_out: dict[str, dict[str, int]] = field(
        default_factory=dict
    )  # The calls of each kernel, by the reason.
    definers: dict[str, str] = field(default_factory=dict)  # The module of each operator that is not torch's.
    import_path: list[str] = field(default_factory=list)
    compiled_graphs: int = 0


def read_spool(spool: Path) -> tuple[list[Case], list[Tally]]:
    """Return every process's cases and tally, in the order of their ranks. A line that was cut short is ignored."""
    journals, tallies = (sorted(spool.glob(f"*{suffix}")) for suffix in (JOURNAL_SUFFIX, TALLY_SUFFIX))
    lines = (line for journal in journals for line in journal.read_bytes().split(b"\n")[:-1])
    cases = [from_json(Case, json.loads(line)) for line in lines]
    return cases, [from_json(Tally, json.loads(each.read_bytes())) for each in tallies]
