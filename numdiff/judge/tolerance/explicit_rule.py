"""Applying a user's own limits. Integers come here too, and must be equal unless a rule says otherwise."""

import math
from dataclasses import replace

from numdiff.judge.tolerance.assessment import RuleResult, mean_rel_error, sqnr_db
from numdiff.measure.stats import ErrorStats, StatsRequest
from numdiff.rule import Rule, has_limits


def with_limits(request: StatsRequest, rule: Rule) -> StatsRequest:
    """Return the request with the rule's limits on each element."""
    if rule.exact and request.old.dtype is request.new.dtype:
        return replace(request, bitwise=True)
    if rule.exact or not has_limits(rule):  # Bits of two dtypes cannot be compared, so their values are.
        return replace(request, tolerance=(0.0, 0.0))
    given = rule.rtol is not None or rule.atol is not None
    return replace(request, tolerance=(rule.rtol or 0.0, rule.atol or 0.0) if given else None, ulps=rule.ulps)


def apply_limits(stats: ErrorStats, rule: Rule) -> RuleResult:
    """Hold the statistics to every limit that the rule gives."""
    limits = _element_limits(rule)
    outside = stats.beyond - stats.nonfinite
    shares, reasons, notes = [0.0], [], []
    if limits:
        shares.append(outside / rule.outliers if rule.outliers and outside else stats.worst)
    if outside > rule.outliers:
        reasons.append(_elements_reason(outside, limits, rule))
    elif outside:
        notes.append(outliers_note(outside, rule.outliers))
    if rule.min_sqnr is not None:
        limits["min_sqnr"], sqnr = rule.min_sqnr, sqnr_db(stats)
        shares.append(10 ** min((rule.min_sqnr - sqnr) / 20, 300))
        if sqnr < rule.min_sqnr:
            reasons.append(f"SQNR {sqnr:.1f} dB, at least {rule.min_sqnr:g} dB required")
    if rule.mean_rel_error is not None:
        limits["mean_rel_error"] = most = rule.mean_rel_error
        # Where old is all 0 there is no relative error to take, and any change is too much.
        mean = math.inf if stats.from_zero and not stats.nonzero else mean_rel_error(stats) or 0.0
        shares.append(mean / most if most else math.inf if mean else 0.0)
        if mean > most:
            reasons.append(f"mean relative error {mean:.3g}, allowed {most:g}")
    if rule.outliers:
        limits["outliers"] = rule.outliers
    reason, outliers = "; ".join(reasons) or None, outside if outside <= rule.outliers else 0
    return RuleResult(stats, limits, max(shares), reason, notes=tuple(notes), outliers=outliers)


def outliers_note(count: int, allowed: int) -> str:
    """Return the note that says how many of the allowed outliers were used."""
    return f"{count:,} of the {allowed:,} outliers that the rule allows"


def _element_limits(rule: Rule) -> dict[str, float | bool]:
    if rule.exact or not has_limits(rule):
        return {"exact": True}
    limits: dict[str, float | bool] = {}
    if rule.rtol is not None or rule.atol is not None:
        limits |= {"rtol": rule.rtol or 0.0, "atol": rule.atol or 0.0}
    if rule.ulps is not None:
        limits["ulps"] = rule.ulps
    return limits


def _elements_reason(count: int, limits: dict[str, float | bool], rule: Rule) -> str:
    elements = f"{count:,} {'element' if count == 1 else 'elements'}"
    allowed = f", {rule.outliers:,} allowed" if rule.outliers else ""
    if "exact" in limits:
        return f"{elements} not {'bitwise ' * rule.exact}equal{allowed}"
    return f"{elements} beyond {', '.join(f'{name} {limit:g}' for name, limit in limits.items())}{allowed}"
