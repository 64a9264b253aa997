"""Every verdict that a finding can have, and what each one means to the rest of the program.

A verdict is a plain ``str``, as the public API promises. The ``Verdict`` type lets mypy catch a misspelt one.
"""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal[
    "identical",
    "close",
    "improved",
    "added",
    "waived",
    "corrupt",
    "error",
    "missing",
    "inputs",
    "shape",
    "dtype",
    "nonfinite",
    "mutation",
    "values",
    "nondeterministic",
    "uncovered",
]
# Why an uncovered finding was not judged:
#   skipped, ignored  The kernel or the user chose so.
#   failed            It crashed, or is all NaN, on both sides.
#   unread            It was not understood, and is known to be equal or to hold no numbers.
#   inconclusive      It differs, or may differ, and numdiff cannot say that this is harmless.
Gap = Literal["skipped", "ignored", "failed", "unread", "inconclusive"]
# How far the user accepts gaps: "strict" is ``--strict``, and "lenient" is ``--allow-inconclusive``.
Strictness = Literal["strict", "default", "lenient"]
# The gaps that keep a comparison from passing.
BLOCKING_GAPS: dict[Strictness, tuple[Gap, ...]] = {
    "strict": ("skipped", "failed", "unread", "inconclusive"),
    "default": ("inconclusive",),
    "lenient": (),
}


@dataclass(frozen=True, kw_only=True)
class VerdictInfo:
    """The properties of a verdict. Waivers, reports and the checklist ask these, and keep no lists of their own."""

    passed: bool | None  # None means that nothing was judged.
    phrase: str = ""  # What follows a count of findings, if the verdict's own name would not be understood.
    checklist_item: str | None = None  # The key of the release checklist's item that this verdict fails.
    about_kernel: bool = True  # False if the snapshots are at fault. Then it cannot be waived or reproduced.
    broken: bool = False  # A file or a run broke. That is an error in JUnit, and it cannot be accepted.
    measured: bool = False  # The finding may have an error that a waiver can bound.
    numeric: bool = False  # The values themselves are wrong.


# Where several failing verdicts apply to one finding, the first in this table becomes its verdict.
VERDICTS: dict[Verdict, VerdictInfo] = {
    "identical": VerdictInfo(passed=True),
    "close": VerdictInfo(passed=True),
    "improved": VerdictInfo(passed=True),
    "added": VerdictInfo(passed=True, phrase="added and not compared"),
    "waived": VerdictInfo(passed=True),
    "corrupt": VerdictInfo(passed=False, checklist_item="intact", about_kernel=False, broken=True),
    "error": VerdictInfo(passed=False, phrase="crashed", checklist_item="crashes", broken=True),
    "missing": VerdictInfo(passed=False, checklist_item="missing"),
    "inputs": VerdictInfo(
        passed=False, phrase="with other inputs", checklist_item="inputs", about_kernel=False
    ),
    "shape": VerdictInfo(passed=False, phrase="with another shape", checklist_item="types"),
    "dtype": VerdictInfo(passed=False, phrase="with another dtype", checklist_item="types", measured=True),
    "nonfinite": VerdictInfo(
        passed=False, phrase="with NaN or infinity", checklist_item="nonfinite", measured=True, numeric=True
    ),
    "mutation": VerdictInfo(passed=False, phrase="with other writes to inputs", checklist_item="mutation"),
    "values": VerdictInfo(
        passed=False, phrase="with wrong values", checklist_item="tolerance", measured=True, numeric=True
    ),
    "nondeterministic": VerdictInfo(passed=False, checklist_item="determinism", measured=True, numeric=True),
    "uncovered": VerdictInfo(passed=None),
}
FAILING = tuple(verdict for verdict, info in VERDICTS.items() if info.passed is False)
