"""Judges the values of pairs of tensors: equal bytes, then a user's limits or the default rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from numdiff.dtypes import DTYPES, DType
from numdiff.errors import DamagedError
from numdiff.judge import default_rule, default_ruling, explicit_rule
from numdiff.judge.assessment import Assessment, Pair
from numdiff.judge.default_ruling import Passes
from numdiff.judge.evidence import Ruling, accuracies, assessment
from numdiff.judge.ordering import sorted_rows
from numdiff.measure.bitwise import all_nan, same_bytes
from numdiff.measure.dispatch import measure
from numdiff.measure.stats import ErrorStats, Peaks, StatsRequest
from numdiff.rule import Rule, has_limits

_NO_RULE = Rule()
_ALL_NAN = Assessment("uncovered", reason="all NaN on both sides")
_IDENTICAL = Assessment(
    "identical",
    limit_used=0.0,
    max_abs_error=0.0,
    max_rel_error=0.0,
    max_ulp_error=0,
    rms_error=0.0,
    mean_rel_error=0.0,
    bias_ulps=0.0,
    rtol_to_pass=0.0,
    atol_to_pass=0.0,
)


def assess(pairs: Sequence[Pair], *, progress: Callable[[int], None] | None = None) -> list[Assessment]:
    """One assessment for each pair. ``progress`` hears of bytes done, which add up to those of old and new."""
    advance = None if progress is None else _meter(pairs, progress)
    judges = [_judge(pair, advance and partial(advance, place)) for place, pair in enumerate(pairs)]
    results: dict[int, Assessment] = {}
    answers: dict[int, ErrorStats | DamagedError | None] = dict.fromkeys(range(len(pairs)))
    peaks: Peaks = {}
    while answers:
        jobs = {}
        for place, answer in answers.items():
            outcome = _resume(judges[place], answer)
            if isinstance(outcome, StatsRequest):
                jobs[place] = outcome
                continue
            results[place] = outcome
            if advance:
                advance(place, pairs[place].old.size)
        answers = _measured(jobs, advance, peaks)
    return [results[place] for place in range(len(pairs))]


def _meter(pairs: Sequence[Pair], progress: Callable[[int], None]) -> Callable[[int, int], None]:
    """Turns a pair's elements into bytes, and counts none twice however many passes it takes."""
    left = [pair.old.nbytes + pair.new.nbytes for pair in pairs]

    def advance(place: int, elements: int) -> None:
        pair = pairs[place]
        if done := min(left[place], (elements * (pair.old.dtype.bits + pair.new.dtype.bits) + 15) // 8):
            left[place] -= done
            progress(done)

    return advance


def _measured(
    jobs: dict[int, StatsRequest], advance: Callable[[int, int], None] | None, peaks: Peaks
) -> dict[int, ErrorStats | DamagedError | None]:
    places = list(jobs)
    totals = measure(
        list(jobs.values()), advance=advance and (lambda job, count: advance(places[job], count)), peaks=peaks
    )
    return dict(zip(places, totals, strict=True))


def _resume(judge: Passes[Assessment], answer: ErrorStats | DamagedError | None) -> StatsRequest | Assessment:
    try:
        if isinstance(answer, DamagedError):
            return judge.throw(answer)
        return next(judge) if answer is None else judge.send(answer)
    except StopIteration as finished:
        found: Assessment = finished.value
        return found
    except DamagedError as error:
        return Assessment("corrupt", reason=str(error))


def _judge(pair: Pair, advance: Callable[[int], None] | None) -> Passes[Assessment]:
    rule = pair.rule or _NO_RULE
    if pair.old.size == 0 or same_bytes(pair.old, pair.new, advance=advance):
        return (yield from _identical(pair))
    if pair.noise:  # A run that changed its dtype says nothing of how much the values vary.
        pair = replace(pair, noise=tuple(run for run in pair.noise if run.dtype is pair.old.dtype))
    if rule.unordered:
        pair = _sorted(pair)
    job = _job(pair)
    # A type that is only an exponent has no steps to count: its neighbours are a factor of 2 apart.
    if job.dtype.inexact and job.dtype.mantissa == 0 and not has_limits(rule):
        rule = replace(rule, ulps=1)
    if (rule is not _NO_RULE and has_limits(rule)) or not job.dtype.inexact:
        job = explicit_rule.limited(replace(job, local=None), rule)
        first = yield job
        ruling = yield from _by_limits(pair, rule, job, first)
    else:
        job = default_ruling.first_pass(job)
        first = yield job
        ruling = yield from default_ruling.ruling(pair, rule, job, first)
    if first.both_nan == pair.old.size and ruling.reason is None:
        return _ALL_NAN
    return assessment(pair, ruling, first)


def _identical(pair: Pair) -> Passes[Assessment]:
    if all_nan(pair.old):
        return _ALL_NAN
    if not pair.always_measure or pair.reference is None or pair.old.size == 0:
        return _IDENTICAL
    old, new = accuracies((yield _job(pair)))
    return replace(_IDENTICAL, old_accuracy=old, new_accuracy=new, reference_used=old is not None)


def _by_limits(pair: Pair, rule: Rule, job: StatsRequest, first: ErrorStats) -> Passes[Ruling]:
    """Old's noise cannot widen a user's limits, but any of old's runs is as good as the first."""
    ruling = explicit_rule.ruling(first, rule)
    for run in pair.noise if ruling.reason else ():
        other = explicit_rule.ruling((yield replace(job, old=run, reference=None)), rule)
        if other.reason is None and not other.totals.nonfinite:
            return replace(other, totals=first, notes=("within the limits of another of old's runs",))
    return ruling


def _sorted(pair: Pair) -> Pair:
    return replace(
        pair,
        old=sorted_rows(pair.old),
        new=sorted_rows(pair.new),
        reference=pair.reference and sorted_rows(pair.reference),
        noise=tuple(map(sorted_rows, pair.noise)),
    )


def _job(pair: Pair) -> StatsRequest:
    dtype, step, normal, local = _precision(pair.old.dtype, pair.new.dtype)
    # Hardware may flush the subnormals of wider types. Those of float16 are everyday probabilities, and count.
    smallest = normal / 64 if dtype is DTYPES["float16"] else normal
    return StatsRequest(
        pair.old, pair.new, pair.reference, dtype, step, smallest, max(pair.floor, normal), local
    )


@cache
def _precision(old: DType, new: DType) -> tuple[DType, float, float, float]:
    """The coarser dtype, its step, the larger smallest normal value, and the plain limit on an element."""
    floats = [dtype.part for dtype in (old, new) if dtype.inexact]
    coarser = min(floats or [DTYPES["float64"]], key=lambda dtype: dtype.mantissa)
    smallest = 2.0 ** max(dtype.min_exponent for dtype in floats or [coarser])
    return (
        coarser if floats else old,
        default_rule.step(coarser),
        smallest,
        default_rule.plain_local_limit(coarser),
    )
