"""What goes into judging one tensor's values, and what comes out."""

from dataclasses import dataclass, field
from typing import Literal

from numdiff.arrays import Array
from numdiff.rule import Rule

Number = int | float | complex


@dataclass(frozen=True, slots=True)
class Pair:
    """Two tensors of one shape, in any dtypes, and all that is known of what they should be."""

    old: Array
    new: Array
    reference: Array | None = None  # Of the same shape.
    rule: Rule | None = None  # None, or a rule without limits, means the default rule.
    noise: tuple[Array, ...] = ()  # Old's other runs, where they differed: harmless by definition.
    floor: float = 0.0  # A lower bound on the scale, where the values are what a cancellation left.
    always_measure: bool = False  # Measure against the reference even when old's and new's bytes are equal.

    def of(self, old: Array, new: Array) -> "Pair":
        """The same of other arrays, in a quarter of the time that ``replace`` takes."""
        return Pair(old, new, self.reference, self.rule, self.noise, self.floor, self.always_measure)


@dataclass(frozen=True, slots=True)
class Worst:
    """One element, and the error that its limit allows."""

    index: tuple[int, ...]
    old: Number
    new: Number
    reference: Number | None = None
    allowed: float | None = None


@dataclass(frozen=True, slots=True)
class Accuracy:
    """One side's error against the reference."""

    rel_rms_error: float
    max_abs_error: float


@dataclass(frozen=True, slots=True)
class Assessment:
    """The verdict on a pair's values, with its evidence. A figure is None where it is undefined.

    The errors are of new against old, over the elements finite in both. ``uncovered`` means that both sides
    are all NaN; ``corrupt``, that reading raised ``DamagedError``, whose message is ``reason``.
    """

    verdict: Literal["identical", "close", "improved", "values", "nonfinite", "uncovered", "corrupt"]
    problems: tuple[str, ...] = ()  # Which of "nonfinite" and "values" apply.
    reason: str | None = None  # For a failure: the limit that was exceeded, with both figures.
    notes: tuple[str, ...] = ()
    limits: dict[str, float | bool] = field(default_factory=dict)  # Those applied, by name.
    limit_used: float | None = None  # The largest share of any limit; above 1 fails.
    max_abs_error: int | float | None = None
    max_abs: Worst | None = None  # Where that error is.
    max_rel_error: float | None = None
    max_ulp_error: int | None = None
    rms_error: float | None = None
    sqnr_db: float | None = None
    cosine_similarity: float | None = None
    mean_rel_error: float | None = None
    bias_ulps: float | None = None  # Positive: away from zero.
    rtol_to_pass: float | None = None  # The smallest that passes alone.
    atol_to_pass: float | None = None
    old_accuracy: Accuracy | None = None
    new_accuracy: Accuracy | None = None
    reference_used: bool = False
    exceeding: int = 0  # Elements beyond their limit, mismatched NaN and infinities included.
    nonfinite: int = 0  # Elements whose NaN or infinity is not matched on the other side.
    worst: Worst | None = None  # For a failure: the element furthest beyond its limit.
    region: tuple[tuple[int, int], ...] | None = None  # The half-open box around the failing elements.
