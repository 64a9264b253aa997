"""Applies the default rule to a pair: which passes to make, whether to use the reference, and what to say."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar

from numdiff.judge import default_rule, neighbours, row_offsets, trust
from numdiff.judge.assessment import Pair
from numdiff.judge.default_rule import Errors, Setting, Test, errors, tests, worst_of
from numdiff.judge.evidence import Ruling
from numdiff.judge.explicit_rule import outliers_note
from numdiff.measure.stats import LOCATION_FIELDS, Z_CAP, ErrorStats, StatsRequest
from numdiff.rule import Rule

T = TypeVar("T")
Passes = Generator[StatsRequest, ErrorStats, T]  # Yields each pass that it needs, and is sent the totals.

_NO_PEER = Errors()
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


def first_pass(job: StatsRequest) -> StatsRequest:
    """Where every 16-bit value changed, the limit on one element is known beforehand, which can save a pass."""
    if job.dtype.bits != 16 or job.old.size < _WORTH_A_GUESS:
        return job
    old, new = job.old.values(0, _SAMPLE), job.new.values(0, _SAMPLE)
    if not ((old != new) | (old == 0)).all():
        return job
    return replace(job, local=default_rule.TAIL * math.log(job.old.size))


def ruling(pair: Pair, rule: Rule, job: StatsRequest, first: ErrorStats) -> Passes[Ruling]:
    """Judge from ``first``, the totals of ``job``, making more passes only where they are needed."""
    if first.old is None:
        return (yield from _against_base(pair, rule, job, first, []))
    setting = default_rule.setting(job, first)
    old, new = errors(first.old, job, first), errors(first.new, job, first)
    doubt = trust.doubt(old, first, setting)
    if doubt is None:
        found = yield from _against_base(pair, rule, job, first, [old])
        return found if found.reason else _with_accuracy(found, old, new, setting)
    found = _ruled(first, tests(new, _NO_PEER, setting), job)
    if not (first.bad_reference or found.reason or _passes(old, new, setting)):
        return replace(found, improved=True)
    job = replace(job, reference=None)
    found = yield from _against_base(pair, rule, job, (yield job), [])
    note = f"judged without the reference, which may compute something else: {doubt}"
    return replace(found, notes=(note, *found.notes))


def _against_base(
    pair: Pair, rule: Rule, job: StatsRequest, totals: ErrorStats, peers: list[Errors]
) -> Passes[Ruling]:
    for run in pair.noise:
        noise = yield replace(job, new=run)
        peers = [*peers, errors(noise.new, job, noise)]
    setting, peer = default_rule.setting(job, totals), worst_of(peers) if peers else _NO_PEER
    side = errors(totals.new, job, totals)
    found = tests(side, peer, setting)
    passed = default_rule.passes(found)
    if not passed and (rest := (yield from _without_offsets(pair, rule, side, peer, setting))):
        return rest
    return (yield from _by_elements(pair, rule, side, peer, setting, found, passed))


def _by_elements(
    pair: Pair, rule: Rule, side: Errors, peer: Errors, setting: Setting, found: list[Test], passed: bool
) -> Passes[Ruling]:
    """Take a second look at the worst element, locate those beyond the limit, and forgive the rule's outliers."""
    if passed and not pair.noise and (alone := neighbours.limit(side, peer, setting)):
        found = tests(side, peer, setting, local=alone)
    job, totals = yield from _located(setting.job, setting.totals, found[0])
    outside = totals.beyond - totals.nonfinite
    if not rule.outliers or outside > rule.outliers:
        return _ruled(totals, found, job)
    others = found[1:]
    if outside:
        rest = yield replace(job, forgive=True)
        others = tests(errors(rest.new, job, rest), peer, setting)[1:]
    outside += int(sum(test.value for test in others if test.name == "strays"))
    if not outside:
        return _ruled(totals, found, job)
    if outside > rule.outliers:
        return _ruled(totals, [found[0], *others], job)
    others = [test for test in others if test.name != "strays"]
    ruled = _ruled(totals, [Test("outliers", outside, rule.outliers), *others], job)
    return replace(ruled, notes=(outliers_note(outside, rule),))


def _without_offsets(
    pair: Pair, rule: Rule, side: Errors, peer: Errors, setting: Setting
) -> Passes[Ruling | None]:
    """The ruling on what is left, if an offset in each row explains all but single elements."""
    if (offsets := row_offsets.found(side, setting)) is None:
        return None
    job = replace(setting.job, new=offsets.rest)
    rest = setting._replace(job=job, totals=(yield job))
    side = errors(rest.totals.new, job, rest.totals)
    found = tests(side, peer, rest)
    if not default_rule.passes(found[1:]):
        return None
    ruled = yield from _by_elements(pair, rule, side, peer, rest, found, found[0].share <= 1)
    note = (
        f"each row is shifted, by {offsets.steps:.2g} steps on average, as by a mean kept in {job.dtype.name}"
    )
    return replace(
        ruled,
        totals=_with_places(setting.totals, ruled.totals),
        limits=ruled.limits | {"row_offset": row_offsets.MOST},
        used=max(ruled.used, offsets.steps / row_offsets.MOST),
        reason=ruled.reason and f"apart from the rows' offsets, {ruled.reason}",
        notes=(note, *ruled.notes),
    )


def _located(job: StatsRequest, totals: ErrorStats, element: Test) -> Passes[tuple[StatsRequest, ErrorStats]]:
    """The first pass counts elements beyond a guess at the limit. Count again if that was wrong."""
    if element.share > 1:
        if element.limit == job.local:
            return job, totals
    elif totals.beyond == totals.nonfinite:
        return job, totals
    elif not totals.nonfinite:
        return job, totals._replace(beyond=0, box=None)
    job = replace(job, local=element.limit if element.share > 1 else Z_CAP)
    return job, _with_places(totals, (yield replace(job, places_only=True)))


def _with_places(totals: ErrorStats, other: ErrorStats) -> ErrorStats:
    return totals._replace(**{name: getattr(other, name) for name in LOCATION_FIELDS})


def _ruled(totals: ErrorStats, found: list[Test], job: StatsRequest) -> Ruling:
    limits = {"step": job.step} | {test.name: test.limit for test in found}
    used, referenced = max([test.share for test in found]), job.reference is not None
    return Ruling(
        totals, limits, used, _reason(found, referenced) if used > 1 else None, referenced=referenced
    )


def _reason(found: list[Test], referenced: bool) -> str:
    test = max(found, key=lambda test: test.share)
    base, direction = "the reference" if referenced else "old", "away from" if test.value > 0 else "towards"
    return _REASONS[test.name].format(value=abs(test.value), limit=test.limit, base=base, direction=direction)


def _passes(side: Errors, peer: Errors, setting: Setting) -> bool:
    return default_rule.passes(tests(side, worst_of([peer]), setting))


def _notably_worse(side: Errors, peer: Errors, setting: Setting) -> bool:
    return side.weighted > _NOTABLY_WORSE * setting.few * max(peer.weighted, default_rule.ROUNDING)


def _with_accuracy(found: Ruling, old: Errors, new: Errors, setting: Setting) -> Ruling:
    """A pass is an improvement if the way back would fail or get the note that accuracy was lost."""
    if new.rms < old.rms and (_notably_worse(old, new, setting) or not _passes(old, new, setting)):
        return replace(found, improved=True)
    if _notably_worse(new, old, setting):
        note = f"less accurate, within the limit: {new.weighted:.2g} steps from the reference, old {old.weighted:.2g}"
    elif trust.is_inaccurate(old, setting):
        note = f"old is itself {old.overall:.3g} steps from the reference, which loosens the limits"
    else:
        return found
    return replace(found, notes=(*found.notes, note))
