"""Judging tensors that are in memory."""

import warnings
from typing import Any

from numdiff.api.snapshots import Maps
from numdiff.capture.leaves import flatten, leaves_to_run
from numdiff.errors import NumdiffError
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy, flags_rule, strictness_of, with_pairing
from numdiff.judge.results import Comparison
from numdiff.report import overview, terminal
from numdiff.rule import Rule, has_limits
from numdiff.snapshot.manifest import FORMAT, Case, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.tensors import MemoryStore
from numdiff.text import cut

_ROOT = "value"


def assert_close(
    new: Any,
    old: Any,
    reference: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    rule: Rule | None = None,
    strict: bool | None = None,
    allow_inconclusive: bool = False,
    map: Maps = (),
    allow_dtype_change: bool = False,
) -> None:
    """Raise ``AssertionError`` unless ``new`` passes against ``old``, as ``compare`` would judge it.

    The values are torch tensors on any device, NumPy arrays or Python numbers, nested in tuples, lists, dicts
    and dataclasses. Both must have the same leaves, and at least one must hold numbers. No policy file is read.

    >>> numdiff.assert_close(fused_softmax(x), x.softmax(-1), reference=x.double().softmax(-1))

    Args:
        reference: The true values, nested alike. With them, being different is told from being worse.
        rtol: With ``atol``, as in ``torch.testing.assert_close``; one alone sets the other to 0.
        exact: Require equal bits.
        rule: Any other limits, such as ``numdiff.Rule(min_sqnr=30)``.
        strict: By default, every leaf that cannot be judged raises. With False, only an inconclusive one does.
        allow_inconclusive: Accept every leaf that cannot be judged, with a warning for each inconclusive one.
        map: Names that differ, as ``{"old": "new"}`` or ``"old=new"``. A ``*`` is the same text on both sides.
        allow_dtype_change: Judge floats whose dtypes differ at the coarser one.
    """
    __tracebackhide__ = True
    policy = own_policy(
        rule, rtol=rtol, atol=atol, exact=exact, strict=strict, allow_inconclusive=allow_inconclusive
    )
    policy = with_pairing(policy, map, allow_dtype_change=allow_dtype_change)
    true = None if reference is None else in_memory(reference, "reference")
    if message := complaint(in_memory(old, "old"), in_memory(new, "new"), policy, reference=true):
        raise AssertionError(message)


def own_policy(
    rule: Rule | None,
    *,
    rtol: float | None,
    atol: float | None,
    exact: bool,
    strict: bool | None,
    allow_inconclusive: bool,
) -> Policy:
    """Return the policy for an assertion's arguments. Unlike a command, an assertion is strict by default."""
    if not isinstance(rule, Rule | None):
        raise NumdiffError(f"rule must be a numdiff.Rule, not {rule!r}")
    flags = flags_rule(rtol=rtol, atol=atol, exact=exact)
    if rule and flags and has_limits(rule):
        raise NumdiffError("rtol, atol and exact would replace the rule's limits: give them all in the rule")
    if rule and rule.command == "verify":
        raise NumdiffError("a rule with command='verify' does not apply here")
    asked = strictness_of(strict=bool(strict), allow_inconclusive=allow_inconclusive)
    return Policy(
        (rule,) if rule else (), flags=flags, strictness=asked or ("strict" if strict is None else "default")
    )


def complaint(
    old: Snapshot, new: Snapshot, policy: Policy, *, reference: Snapshot | None = None
) -> str | None:
    """Return the message of the assertion's failure, or None if it passes."""
    result = compare_snapshots(old, new, policy, reference=reference)
    # A warning of the result is a rule that matches nothing, or a reference that lacks a leaf.
    for warning in (*result.warnings, *overview.accepted_gap_texts(result)):
        warnings.warn(warning, stacklevel=3)
    added = [
        f"added     {each.id}: in new, but not in old" for each in result.findings if each.verdict == "added"
    ]
    return failure_message(result, added) if added or not result.passed else None


def in_memory(value: Any, location: str) -> Snapshot:
    store = MemoryStore()
    run = leaves_to_run(flatten({_ROOT: value}), store, lambda name: location, copy=False)
    manifest = Manifest(FORMAT, True, "memory", cases=[Case("", "", backends={"": run})])
    return Snapshot(location, manifest, store, LocalFolder(""))


def failure_message(result: Comparison, added: list[str]) -> str:
    """Return what an assertion says of a result that does not pass. ``added`` are lines about extra leaves."""
    ending = (
        "FAILED  not every leaf could be compared" if result.passed else "  ".join(overview.verdict(result))
    )
    unjudged = [*added, *terminal.unsettled_lines(result, 10)]
    if not (result.failures or unjudged):
        unjudged = [
            f"{each.verdict:<9} {each.id}: {each.reason or 'it holds no tensor values or floats'}"
            for each in result.findings
        ]
    failures = terminal.failure_sections(result, terminal.SCREEN_LINES)
    return terminal.layout([*failures, cut(unjudged, 20), [ending]]).rstrip()
