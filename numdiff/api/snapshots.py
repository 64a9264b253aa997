"""Judging stored snapshots from Python."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_pair, open_snapshot
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.config import load_policy
from numdiff.judge.policy.rules import Policy, flags_rule, strictness_of, with_pairing
from numdiff.judge.results import Comparison
from numdiff.rule import Rule

Location = str | os.PathLike[str]
Maps = str | Iterable[str] | Mapping[str, str]
ProgressReport = Callable[[int, int], None]


def compare(
    old: Location,
    new: Location,
    *,
    reference: Location | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    only: str | Iterable[str] = (),
    policy: Location | Sequence[Rule] | None = None,
    strict: bool = False,
    allow_inconclusive: bool = False,
    map: Maps = (),
    allow_dtype_change: bool = False,
    trust_digests: bool = False,
    ray: str | None = None,
    progress: ProgressReport | None = None,
) -> Comparison:
    """Judge ``new`` against ``old``: two snapshots, two tensor files or two folders of them, by path or URL.

    A mismatch is a finding in the result. ``NumdiffError`` means that the job could not be done.

    >>> result = numdiff.compare("snapshots/old", "snapshots/new", only="softmax/*")
    >>> assert result.passed, numdiff.render(result)

    Args:
        reference: Files with the true values, in place of old's own reference.
        rtol: With ``atol``, as in ``torch.testing.assert_close``; one alone sets the other to 0.
        exact: Require equal bits.
        only: Globs over ids that narrow both sides.
        policy: A policy file, or rules. By default the nearest file from the working directory upward.
        strict: Pass only if every uncovered finding is one that a rule ignores.
        allow_inconclusive: Let inconclusive findings pass. Either switch overrides the policy file.
        map: Names that differ, as ``{"old": "new"}`` or ``"old=new"``. A ``*`` is the same text on both sides.
        allow_dtype_change: Judge floats whose dtypes differ at the coarser one.
        trust_digests: Take tensors whose recorded digests agree as identical, without reading them.
        ray: The address of a Ray cluster to spread the cases over; ``"local"`` starts one.
        progress: Is called with the bytes read so far, and an estimate of their total.
    """
    settings = policy_of(
        policy,
        flags_rule(rtol=rtol, atol=atol, exact=exact),
        only,
        strict=strict,
        allow_inconclusive=allow_inconclusive,
    )
    first, second = open_pair(old, new)
    true = None if reference is None else open_pair(old, reference)[1]
    on_cluster = None
    if ray is not None:
        from numdiff.cluster.compare import judge_on_ray

        on_cluster = partial(judge_on_ray, ray)
    return compare_snapshots(
        first,
        second,
        with_pairing(settings, map, allow_dtype_change=allow_dtype_change),
        reference=true,
        progress=progress,
        trust_digests=trust_digests,
        on_cluster=on_cluster,
    )


def verify(
    snapshot: Location,
    *,
    against: str | None = None,
    max_rel_error: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    only: str | Iterable[str] = (),
    policy: Location | Sequence[Rule] | None = None,
    strict: bool = False,
    allow_inconclusive: bool = False,
    progress: ProgressReport | None = None,
) -> Comparison:
    """Judge each backend of one snapshot against its reference. The other arguments are those of ``compare``.

    >>> outcomes = {finding.id: finding.outcome for finding in numdiff.verify("snapshots/new").findings}

    Args:
        against: The backend that the others are held to. By default ``eager``, or else the first.
        max_rel_error: The largest relative RMS error against the reference, in place of the default limits.
    """
    from numdiff.judge.modes.verify import verify_snapshot

    if max_rel_error is not None and (rtol is not None or atol is not None):
        raise NumdiffError("give either a largest relative error, or rtol and atol")
    settings = policy_of(
        policy,
        flags_rule(rtol=rtol, atol=atol, exact=False),
        only,
        strict=strict,
        allow_inconclusive=allow_inconclusive,
    )
    return verify_snapshot(
        open_snapshot(snapshot), settings, against=against, max_rel_error=max_rel_error, progress=progress
    )


def render(comparison: Comparison, *, everything: bool = False) -> str:
    """The terminal report as plain text. With ``everything``, it lists each tensor.

    >>> print(numdiff.render(numdiff.compare("snapshots/old", "snapshots/new")))
    """
    from numdiff.report import terminal

    return terminal.render(comparison, everything=everything)


def policy_of(
    source: Location | Sequence[Rule] | None,
    flags: Rule | None,
    only: str | Iterable[str],
    *,
    strict: bool,
    allow_inconclusive: bool,
) -> Policy:
    if isinstance(source, list | tuple) and all(isinstance(rule, Rule) for rule in source):
        policy = Policy(tuple(source))
    elif source is None or isinstance(source, str | os.PathLike):
        policy = replace(load_policy(source), named=None if source is None else os.fspath(source))
    else:
        raise NumdiffError(f"policy must be a file's path or a list of numdiff.Rule, not {source!r}")
    return replace(
        policy,
        flags=flags,
        only=(only,) if isinstance(only, str) else tuple(only),
        strictness=strictness_of(strict=strict, allow_inconclusive=allow_inconclusive) or policy.strictness,
    )
