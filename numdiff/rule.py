"""A user's own limits for some tensors, in place of the default rule."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any

from numdiff.dtypes import parse_dtype
from numdiff.errors import NumdiffError

_NUMBERS = ("rtol", "atol", "ulps", "min_sqnr", "mean_rel_error")
_SWITCHES = ("exact", "unordered", "ignore")


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Limits for the tensors whose id matches ``match`` and whose dtype is ``dtype``.

    Every limit that is given must hold. With none of ``rtol``, ``atol``, ``ulps``, ``min_sqnr``,
    ``mean_rel_error`` and ``exact``, the default rule applies.

    >>> numdiff.Rule(match="*/grad.*", dtype="bf16", min_sqnr=30, reason="atomics in backward")
    """

    match: str = "*"  # A glob over ids; ``*`` crosses ``/``.
    dtype: str | None = None  # Old's dtype.
    command: str | None = None  # "compare" or "verify", for a rule that is meant for only one of them.
    rtol: float | None = None  # |new - old| <= atol + rtol * |old|; one alone sets the other to 0.
    atol: float | None = None
    ulps: float | None = None  # At most this many representable values from old, in each element.
    min_sqnr: float | None = None  # In dB, over the whole tensor.
    mean_rel_error: float | None = None  # The mean of |new - old| / |old| where old is not 0.
    exact: bool = False  # Bitwise.
    outliers: int = 0  # So many finite elements may exceed the limit for each element.
    unordered: bool = False  # Sort the last axis of both sides first: top-k indices with ties.
    ignore: bool = False
    reason: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", parse_dtype(str(self.dtype)).name)
        for name in (*_NUMBERS, "outliers"):  # As from ``np.finfo``. A snapshot stores them as JSON.
            value = getattr(self, name)
            if type(value) not in (bool, int, float) and isinstance(value, numbers.Real):
                object.__setattr__(
                    self, name, int(value) if isinstance(value, numbers.Integral) else float(value)
                )
        self._require("match", isinstance(self.match, str), "a glob in quotes")
        self._require("command", self.command in (None, "compare", "verify"), "'compare' or 'verify'")
        self._require("reason", isinstance(self.reason, str | None), "text")
        self._require("outliers", type(self.outliers) is int and self.outliers >= 0, "a count")
        for name in _SWITCHES:
            self._require(name, isinstance(getattr(self, name), bool), "true or false")
        limits = [name for name in _NUMBERS if getattr(self, name) is not None]
        for name in limits:
            self._require(name, _is_limit(getattr(self, name)), "a finite number, 0 or more")
        if self.exact and limits:
            raise NumdiffError(f"exact is bitwise, so it cannot be combined with {limits[0]}")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise NumdiffError(f"{name} must be {wanted}, not {getattr(self, name)!r}")


def _is_limit(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def has_limits(rule: Rule) -> bool:
    """Whether the rule replaces the default rule's limits."""
    return rule.exact or any(getattr(rule, name) is not None for name in _NUMBERS)


def stated(rule: Rule) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = ((field, getattr(rule, field.name)) for field in fields(rule))
    return {field.name: value for field, value in values if value != field.default}


def limits_text(rule: Rule) -> str:
    """What it asks, without where it applies or why: ``atol 0.01, unordered``."""
    asked = ((key, value) for key, value in stated(rule).items() if not isinstance(value, str))
    return ", ".join(key if value is True else f"{key} {value:g}" for key, value in asked)
