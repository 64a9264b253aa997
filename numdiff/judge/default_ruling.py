"""Applies the default rule to a pair: which passes to make, whether to use the reference, and what to say."""

from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar

from numdiff.judge import default_rule, trust
from numdiff.judge.assessment import Pair
from numdiff.judge.default_rule import Errors, Setting, Test
from numdiff.judge.evidence import Ruling
from numdiff.judge.explicit_rule import outliers_note
from numdiff.measure.tiles import tiling
from numdiff.measure.totals import Job, Totals
from numdiff.rule import Rule

T = TypeVar("T")
Passes = Generator[Job, Totals, T]  # Yields each pass that it needs, and is sent the totals.

_NO_PEER = Errors()
# Five roundings in place of one, as eager code has, cost a factor of 2.2; a note starts a little below.
_NOTABLY_WORSE = 1.8
_REASONS = {
    "local": "an element is {value:.3g} steps from {base}, allowed {limit:.3g}",
    "overall": "overall error {value:.3g} steps from {base}, allowed {limit:.3g}",
    "mean": "mean error {value:.3g} steps from {base}, allowed {limit:.3g}",
    "bias": "bias {value:.3g} steps {direction} zero against {base}, allowed {limit:.3g}",
    "drift": "values moved {direction} zero by {value:.2%} on average against {base}, allowed {limit:.2%}",
    "zeroed": "{value:,.0f} values that are not zero in {base} became zero, allowed {limit:,.0f}",
}


def ruling(pair: Pair, rule: Rule, job: Job, first: Totals) -> Passes[Ruling]:
    """Judge from ``first``, the totals of ``job``, making more passes only where they are needed."""
    if first.old is None:
        return (yield from _against_base(pair, rule, job, first, []))
    setting, old = _setting(job, first), default_rule.errors(first.old, first)
    doubt = (
        "it is not finite where old and new are" if first.bad_reference else trust.doubt(old, first, setting)
    )
    if doubt is None:
        found = yield from _against_base(pair, rule, job, first, [old])
        return _with_accuracy(found, old, default_rule.errors(first.new, first), setting)
    if not first.bad_reference:
        found = _ruled(
            first, default_rule.tests(default_rule.errors(first.new, first), _NO_PEER, setting), job
        )
        if found.reason is None and not _passes(old, default_rule.errors(first.new, first), setting):
            return replace(found, improved=True)
    job = replace(job, reference=None)
    found = yield from _against_base(pair, rule, job, (yield job), [])
    note = f"judged without the reference, which may compute something else: {doubt}"
    return replace(found, notes=(note, *found.notes))


def _against_base(pair: Pair, rule: Rule, job: Job, totals: Totals, peers: list[Errors]) -> Passes[Ruling]:
    for run in pair.noise:
        noise = yield replace(job, new=run)
        peers = [*peers, default_rule.errors(noise.new, noise)]
    setting, peer = _setting(job, totals), default_rule.worst_of(peers)
    tests = default_rule.tests(default_rule.errors(totals.new, totals), peer, setting)
    if (
        tests[0].limit != job.local
        and totals.beyond > totals.nonfinite
        and (tests[0].share > 1 or totals.nonfinite)
    ):
        job = replace(job, local=tests[0].limit)
        totals = yield job
    if tests[0].share <= 1 and not totals.nonfinite:
        totals = totals._replace(beyond=0) if totals.beyond else totals
    outside = totals.beyond - totals.nonfinite
    if not 0 < outside <= rule.outliers:
        return _ruled(totals, tests, job)
    rest = yield replace(job, forgive=True)
    others = default_rule.tests(default_rule.errors(rest.new, rest), peer, setting)[1:]
    found = _ruled(totals, [Test("outliers", outside, rule.outliers), *others], job)
    return replace(found, notes=(outliers_note(outside, rule),))


def _setting(job: Job, totals: Totals) -> Setting:
    rows, cancelled = tiling(job.old.shape).rows, job.floor > totals.rms_base
    return Setting(job.dtype, totals.weight, rows, job.reference is not None, cancelled)


def _ruled(totals: Totals, tests: list[Test], job: Job) -> Ruling:
    limits = {"step": job.step} | {test.name: test.limit for test in tests}
    used, referenced = max([test.share for test in tests]), job.reference is not None
    return Ruling(
        totals, limits, used, _reason(tests, referenced) if used > 1 else None, referenced=referenced
    )


def _reason(tests: list[Test], referenced: bool) -> str:
    test = max(tests, key=lambda test: test.share)
    base, direction = "the reference" if referenced else "old", "away from" if test.value > 0 else "towards"
    return _REASONS[test.name].format(value=abs(test.value), limit=test.limit, base=base, direction=direction)


def _passes(side: Errors, peer: Errors, setting: Setting) -> bool:
    return all(test.share <= 1 for test in default_rule.tests(side, default_rule.worst_of([peer]), setting))


def _with_accuracy(found: Ruling, old: Errors, new: Errors, setting: Setting) -> Ruling:
    """A pass is an improvement if the way back would fail, and gets a note if accuracy was lost."""
    if found.reason is not None:
        return found
    if new.overall <= old.overall and not _passes(old, new, setting):
        return replace(found, improved=True)
    expected = max(old.overall, default_rule.ROUNDING) * default_rule.few_values(setting)
    if new.overall > _NOTABLY_WORSE * expected:
        note = f"less accurate than old, within the limit: {new.overall:.2g} steps from the reference, was {old.overall:.2g}"
    elif trust.is_inaccurate(old, setting):
        note = f"old is itself {old.overall:.3g} steps from the reference, which loosens the limits"
    else:
        return found
    return replace(found, notes=(*found.notes, note))
