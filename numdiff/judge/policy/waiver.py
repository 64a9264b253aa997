"""Waivers, which let a known failure pass until a date and within a bound. ``judge.waivers`` applies them."""

import math
from dataclasses import dataclass
from datetime import date
from typing import Literal

from numdiff.errors import NumdiffError, unknown
from numdiff.judge.verdicts import FAILING, VERDICTS, VerdictInfo

BOUNDS = ("max_abs_error", "max_rel_error", "max_ulp_error", "min_sqnr")

WaiverState = Literal["used", "unused", "expired", "exceeded"]


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """One ``[[waiver]]`` table of a policy file."""

    match: str
    reason: str
    expires: date  # The last day on which it holds, in UTC.
    owner: str | None = None  # Who answers for the failure, and will fix it.
    problems: tuple[str, ...] = ("values",)
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    max_ulp_error: float | None = None
    min_sqnr: float | None = None
    max_nonfinite: int = 0  # Elements with a NaN or an infinity that the other side lacks.
    unmeasured: bool = False  # It also covers findings that have no error to bound, such as a crash.
    command: str | None = None

    def __post_init__(self) -> None:
        for name in ("match", "reason", *["owner"] * (self.owner is not None)):
            text = getattr(self, name)
            self._require(name, isinstance(text, str) and bool(text.strip()), "text that is not blank")
        self._require("command", self.command in (None, "compare", "verify"), "'compare' or 'verify'")
        self._require("unmeasured", isinstance(self.unmeasured, bool), "true or false")
        self._require("max_nonfinite", type(self.max_nonfinite) is int and self.max_nonfinite >= 0, "a count")
        for name, bound in self.bounds.items():
            finite = type(bound) in (int, float) and 0 <= bound < math.inf
            self._require(name, finite, "a finite number, 0 or more")
        self._check_problems()
        if not self.bounds and not self.unmeasured:
            raise NumdiffError(f"it needs a bound on the error: {', '.join(BOUNDS[:-1])} or {BOUNDS[-1]}")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise NumdiffError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    def _check_problems(self) -> None:
        self._require("problems", bool(self.problems), "one verdict or more")
        failing: dict[str, VerdictInfo] = {name: VERDICTS[name] for name in FAILING}
        for problem in self.problems:
            if problem not in failing:
                raise unknown(
                    "problem", problem, [name for name, info in failing.items() if info.about_kernel]
                )
            if not failing[problem].about_kernel:
                raise NumdiffError(f"problems: {problem!r} cannot be waived, as it leaves nothing to judge")
            if not failing[problem].measured and not self.unmeasured:
                raise NumdiffError(f"problems: {problem!r} has no error to bound, so add unmeasured = true")
        if ("nonfinite" in self.problems) != bool(self.max_nonfinite):
            raise NumdiffError("'nonfinite' among the problems and a max_nonfinite above 0 go together")

    @property
    def bounds(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in BOUNDS if getattr(self, name) is not None}


@dataclass(frozen=True)
class WaiverUse:
    """Says which findings one waiver let pass in a comparison, and which it refused."""

    name: str  # "numdiff.toml, waiver 2"
    waiver: Waiver
    state: WaiverState
    waived: tuple[str, ...] = ()  # The ids of the findings that it let pass.
    refused: tuple[str, ...] = ()  # Those that it matches, and that still fail.
