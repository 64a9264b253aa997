"""Applying the default rule to a pair: which further passes to make, whether to use the reference, and what to say.

The limits themselves are in ``thresholds``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from numdiff.judge.tolerance.assessment import ArrayPair, RuleResult
from numdiff.judge.tolerance.explicit_rule import outliers_note
from numdiff.judge.tolerance.refinements import MAX_ROW_OFFSET, find_row_offsets, isolated_error_limit
from numdiff.judge.tolerance.thresholds import (
    CHANCE,
    GROSS,
    OVERALL,
    ROUNDING,
    TAIL,
    WIDE_LOCAL,
    WORSE,
    Check,
    ErrorMetrics,
    RuleContext,
    checks,
    error_metrics,
    local_checks,
    may_cancel,
    passes,
    rule_context,
    worst_of,
)
from numdiff.measure.stats import LOCATION_FIELDS, ROUGH, Z_CAP, ErrorStats, StatsRequest
from numdiff.rule import Rule
from numdiff.text import counted

_NO_PEER = ErrorMetrics()
# Twice the error is worth a word, even when chance flatters it a little.
_NOTABLY_WORSE = 1.7
# From so many elements, a look at the first few costs nothing beside a second pass.
_WORTH_A_GUESS, _SAMPLE = 1 << 22, 4096
_REASONS = {
    "local": "an element is {value:.3g} steps from {base}, allowed {limit:.3g}",
    "overall": "overall error {value:.3g} steps from {base}, allowed {limit:.3g}",
    "mean": "mean error {value:.3g} steps from {base}, allowed {limit:.3g}",
    "bias": "bias {value:.3g} steps {direction} zero against {base}, allowed {limit:.3g}",
    "drift": "values moved {direction} zero by {value:.2%} on average against {base}, allowed {limit:.2%}",
    "zeroed": "{value:,.0f} values that are not zero in {base} became zero, allowed {limit:,.0f}",
    "strays": "small values changed by over 1/8 against {base}, {value:,.0f} in all, and no large value changed",
}
# Ill-conditioned bfloat16 gradients are 6 steps from float64; rounding explains no more than this many.
_MOST_STEPS = 16
# In a wide type it may explain more: a few times TF32's error.
_LEAST_RELATIVE = 2.0**-8
# The worst element may be this many times further off, up to half its size.
_LOCAL_FACTOR, _MOST_LOCAL = 8, 0.5
# Old's variation from run to run may widen the limit on the mean to an eighth, and on one element to a half.
_MOST_NOISE = (ROUGH / WORSE, _MOST_LOCAL / WORSE)


def first_request(request: StatsRequest) -> StatsRequest:
    """Return the first pass to make. Where every 16-bit value changed, it can guess the limit on one element.

    A right guess saves the second pass that would count the elements beyond that limit.
    """
    if request.dtype.bits != 16 or request.old.size < _WORTH_A_GUESS:
        return request
    old, new = request.old.values(0, _SAMPLE), request.new.values(0, _SAMPLE)
    if not ((old != new) | (old == 0)).all():
        return request
    return replace(request, local=TAIL * math.log(request.old.size))


@dataclass(slots=True)
class DefaultRule:
    """The default rule, applied to one pair."""

    pair: ArrayPair
    rule: Rule  # It has no limits, but it may allow outliers.
    measure: Callable[[StatsRequest], ErrorStats]  # Makes a further pass over the values.

    def apply(self, request: StatsRequest, first: ErrorStats) -> RuleResult:
        """Judge from ``first``, the statistics of ``request``. Further passes are made only where needed."""
        result = self._judge_finite(request, first)
        if not first.nonfinite or not self._became_finite(request, first, result):
            return result
        note = f"{counted(first.nonfinite, 'value')} became finite, as in the reference"
        stats = result.stats._replace(nonfinite=0)
        return replace(result, stats=stats, improved=True, referenced=True, notes=(note, *result.notes))

    def _became_finite(self, request: StatsRequest, first: ErrorStats, result: RuleResult) -> bool:
        """Return whether new has the reference's finite value wherever old and new disagree on NaN or infinity."""
        if request.reference is None or result.reason or result.too_noisy:
            return False
        request = replace(request, old=request.reference, reference=None)
        stats = self.measure(request)
        if stats.nonfinite or stats.measured != first.measured + first.nonfinite:
            return False
        peer = error_metrics(first.old, request, first) if first.old and result.referenced else _NO_PEER
        return _passes(error_metrics(stats.new, request, stats), peer, rule_context(request, stats))

    def _judge_finite(self, request: StatsRequest, first: ErrorStats) -> RuleResult:
        if first.old is None:
            return self._against_base(request, first, [])
        context = rule_context(request, first)
        old, new = error_metrics(first.old, request, first), error_metrics(first.new, request, first)
        doubt = _reference_doubt(old, first, context)
        if doubt is None:
            result = self._against_base(request, first, [old])
            return result if result.reason or result.too_noisy else _with_accuracy(result, old, new, context)
        result = self._result(first, checks(new, _NO_PEER, context), request)
        if not (first.bad_reference or result.reason or _passes(old, new, context)):
            return replace(result, improved=True)
        request = replace(request, reference=None)
        result = self._against_base(request, self.measure(request), [])
        note = f"judged without the reference, which may compute something else: {doubt}"
        return replace(result, notes=(note, *result.notes))

    def _against_base(
        self, request: StatsRequest, stats: ErrorStats, peers: list[ErrorMetrics]
    ) -> RuleResult:
        """Check new against the base. Old's other runs join the peers, which widen the limits.

        A run that varies by more than rounding explains can turn a failure into no more than an inconclusive result.
        """
        harmless = list(peers)
        wild: list[ErrorMetrics] = []
        for run in self.pair.noise:
            noise = self.measure(replace(request, new=run))
            metrics = error_metrics(noise.new, request, noise)
            (wild if varies_wildly(request, noise) else harmless).append(metrics)
        result = self._against_peers(request, stats, harmless)
        if not (wild and result.reason):
            return result
        widened = self._against_peers(request, stats, harmless + wild)
        if not widened.reason:
            return replace(result, reason=None, too_noisy=True)
        note = (
            f"it fails even these limits, which {self.pair.old_label}'s variation widened far beyond rounding"
        )
        return replace(widened, notes=(*widened.notes, note))

    def _against_peers(
        self, request: StatsRequest, stats: ErrorStats, peers: list[ErrorMetrics]
    ) -> RuleResult:
        context, peer = rule_context(request, stats), worst_of(peers) if peers else _NO_PEER
        side = error_metrics(stats.new, request, stats)
        found = checks(side, peer, context)
        passed = passes(found)
        if not passed and (result := self._without_row_offsets(side, context)):
            return result
        return self._check_elements(side, peer, context, found, passed)

    def _check_elements(
        self, side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext, found: list[Check], passed: bool
    ) -> RuleResult:
        """Take a second look at the worst element, locate those beyond the limit, and allow the rule's outliers."""
        if passed and not self.pair.noise and (limit := isolated_error_limit(side, peer, context)):
            found = local_checks(side, peer, context, local=limit)
        request, stats = self._locate(context.request, context.stats, found[0])
        outside, allowed = stats.beyond - stats.nonfinite, self.rule.outliers
        if not allowed or outside > allowed:
            return self._result(stats, found, request)
        others = found[1:]
        if outside:
            rest = self.measure(replace(request, forgive=True))
            others = checks(error_metrics(rest.new, request, rest), peer, context)[1:]
        outside += int(sum(check.value for check in others if check.name == "strays"))
        if not outside:
            return self._result(stats, found, request)
        if outside > allowed:
            return self._result(stats, [found[0], *others], request)
        others = [check for check in others if check.name != "strays"]
        result = self._result(stats, [Check("outliers", outside, allowed), *others], request)
        return replace(result, notes=(outliers_note(outside, self.rule),), outliers=outside)

    def _without_row_offsets(self, side: ErrorMetrics, context: RuleContext) -> RuleResult | None:
        """Judge what is left after removing an offset from each row, if those explain all but single elements.

        The offsets are an excuse already, so neither a peer nor cancellation widens the limits on what is left.
        """
        if (offsets := find_row_offsets(side, context)) is None:
            return None
        request = replace(context.request, new=offsets.rest)
        rest = context._replace(request=request, stats=self.measure(request))
        side = error_metrics(rest.stats.new, request, rest.stats)
        found = local_checks(side, _NO_PEER, rest)
        if not passes(found[1:]):
            return None
        result = self._check_elements(side, _NO_PEER, rest, found, found[0].share <= 1)
        note = (
            f"each row is shifted, by {offsets.steps:.2g} steps on average, "
            f"as by a mean kept in {request.dtype.name}"
        )
        return replace(
            result,
            stats=_with_locations(context.stats, result.stats),
            limits=result.limits | {"row_offset": MAX_ROW_OFFSET},
            used=max(result.used, offsets.steps / MAX_ROW_OFFSET),
            reason=result.reason and f"apart from the rows' offsets, {result.reason}",
            notes=(note, *result.notes),
        )

    def _locate(
        self, request: StatsRequest, stats: ErrorStats, element: Check
    ) -> tuple[StatsRequest, ErrorStats]:
        """Count the elements beyond the limit again, if the first pass guessed that limit wrongly."""
        if element.share > 1:
            if element.limit == request.local:
                return request, stats
        elif stats.beyond == stats.nonfinite:
            return request, stats
        elif not stats.nonfinite:
            return request, stats._replace(beyond=0, box=None)
        request = replace(request, local=element.limit if element.share > 1 else Z_CAP)
        return request, _with_locations(stats, self.measure(replace(request, places_only=True)))

    def _result(self, stats: ErrorStats, found: list[Check], request: StatsRequest) -> RuleResult:
        limits = {"step": request.step} | {check.name: check.limit for check in found}
        used, referenced = max([check.share for check in found]), request.reference is not None
        reason = _reason(found, "the reference" if referenced else self.pair.old_label) if used > 1 else None
        return RuleResult(stats, limits, used, reason, referenced=referenced)


def _with_locations(stats: ErrorStats, other: ErrorStats) -> ErrorStats:
    return stats._replace(**{name: getattr(other, name) for name in LOCATION_FIELDS})


def _reason(found: list[Check], base: str) -> str:
    check = max(found, key=lambda check: check.share)
    direction = "away from" if check.value > 0 else "towards"
    return _REASONS[check.name].format(
        value=abs(check.value), limit=check.limit, base=base, direction=direction
    )


def _passes(side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext) -> bool:
    return passes(checks(side, worst_of([peer]), context))


def _is_notably_worse(side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext) -> bool:
    return side.weighted > _NOTABLY_WORSE * context.few * max(peer.weighted, ROUNDING)


def _with_accuracy(
    result: RuleResult, old: ErrorMetrics, new: ErrorMetrics, context: RuleContext
) -> RuleResult:
    """Mark a pass as an improvement, or note lost accuracy. It is improved if the change back would not pass clean."""
    if new.rms < old.rms and (_is_notably_worse(old, new, context) or not _passes(old, new, context)):
        return replace(result, improved=True)
    if _is_notably_worse(new, old, context):
        note = f"less accurate, within the limit: {new.weighted:.2g} steps from the reference, old {old.weighted:.2g}"
    elif _is_inaccurate(old, context):
        note = f"old is itself {old.overall:.3g} steps from the reference, which loosens the limits"
    else:
        return result
    return replace(result, notes=(*result.notes, note))


def _most_rounding(context: RuleContext, ceilings: tuple[float, float]) -> tuple[float, float]:
    """Return the largest mean and single errors that rounding explains, in steps, under relative ceilings on each."""
    unit = context.request.step
    most = min(max(_MOST_STEPS * unit, _LEAST_RELATIVE), ceilings[0])
    local = min(_LOCAL_FACTOR * most, ceilings[1])
    return max(most / unit, OVERALL * context.few), max(local / unit, WIDE_LOCAL)


def _at_its_scale(side: ErrorMetrics, context: RuleContext) -> ErrorMetrics:
    """Return the errors at the whole tensor's scale if its terms may have cancelled, and else as they are."""
    return (
        ErrorMetrics(weighted=side.rms, rms=side.rms, local=side.peak) if may_cancel(side, context) else side
    )


def varies_wildly(request: StatsRequest, noise: ErrorStats) -> bool:
    """Return whether another run of old varies by more than rounding explains.

    ``noise`` has that run in new's place. Against a reference, as much error as old's first run has is no variation.
    """
    context = rule_context(request, noise)
    run = _at_its_scale(error_metrics(noise.new, request, noise), context)
    first = _at_its_scale(error_metrics(noise.old, request, noise), context) if noise.old else _NO_PEER
    mean, local = _most_rounding(context, _MOST_NOISE)
    return (
        max(run.weighted, run.mean) > mean + max(first.weighted, first.mean)
        or run.local > local + first.local
    )


def _reference_doubt(old: ErrorMetrics, stats: ErrorStats, context: RuleContext) -> str | None:
    """Return why old's distance from the reference is not rounding, or None if it may be.

    A reference that computes something other than old would excuse any error in new.
    """
    if stats.bad_reference:
        return "it is not finite where old and new are"
    old = _at_its_scale(old, context)
    mean, local = _most_rounding(context, (GROSS, _MOST_LOCAL))
    if max(old.weighted, old.mean) > mean:
        return "old is further from it than rounding explains"
    if old.local > local:
        return "some of old's elements are further from it than rounding explains"
    if not _is_inaccurate(old, context):
        return None
    if abs(old.bias) > old.weighted * max(0.75, CHANCE / context.root):
        return "old differs from it by a steady factor"
    return "new has all of old's distance from it, and more" if _only_adds(stats, context) else None


def _is_inaccurate(old: ErrorMetrics, context: RuleContext) -> bool:
    """Return whether old is so far from the reference that it loosens the limits severalfold."""
    return old.overall > WORSE * OVERALL * context.few


def _only_adds(stats: ErrorStats, context: RuleContext) -> bool:
    """Return whether new's error is old's plus something. Two rounding errors would each have a part of their own."""
    assert stats.old is not None
    if not stats.rms_error:
        return False
    old, new = stats.old.rms / stats.rms_error, stats.new.rms / stats.rms_error
    own = (1 + (old - new) * (old + new)) / 2  # Old's share of the squared difference; new has the rest.
    return own + 2 * old / context.root < 1 / (1 + WORSE**2)
