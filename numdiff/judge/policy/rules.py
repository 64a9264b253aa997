"""The policy, and how it picks a tolerance for each tensor.

Flags override the policy file, which overrides a kernel's own rules.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from numdiff.errors import NumdiffError, unknown
from numdiff.judge.policy.name_map import NameMap, read_maps
from numdiff.judge.policy.waiver import Waiver
from numdiff.judge.verdicts import Strictness
from numdiff.rule import Rule, has_limits
from numdiff.snapshot.ids import TensorId, id_matches, join_id, selects
from numdiff.snapshot.manifest import ids_below, leaf_names
from numdiff.snapshot.reader import Snapshot, judged_runs

RULE_KEYS = tuple(each.name for each in fields(Rule))


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """A release must have measured each combination of these. No kernels means all, and no backends or dtypes means
    any.
    """

    kernels: tuple[str, ...] = ()  # Globs.
    backends: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    backward: bool = False


@dataclass(frozen=True)
class Upgrade:
    """A setting of the environment that must differ. The values are globs, or the start of a version."""

    path: str
    old: str = "*"
    new: str = "*"


@dataclass(frozen=True, kw_only=True)
class ReleaseRequirements:
    """What the ``[release]`` table requires, beyond the tolerances."""

    coverage: tuple[Coverage, ...] = ()
    device: str | None = None  # A torch device type, "gpu", or a part of the device's name.
    upgrades: tuple[Upgrade, ...] = ()
    may_change: tuple[str, ...] = ()  # Globs over the environment's paths.


@dataclass(frozen=True)
class CheckDefaults:
    """The defaults that the ``[check]`` table gives to ``numdiff check``."""

    kernels: tuple[str, ...] = ()
    baseline: str | None = None


@dataclass(frozen=True, slots=True)
class Tolerance:
    """The rule that one tensor is held to, and where it came from. Without a rule, the default one applies."""

    source: Literal["default", "flags", "policy", "kernel", "verify"] = "default"
    name: str | None = None  # "numdiff.toml, rule 2"
    rule: Rule | None = None
    # Where the limits on rounding noise came from. It is None for a user's own limits, and for integers.
    noise: Literal["measured", "assumed"] | None = None

    @property
    def ignores(self) -> bool:
        return self.rule is not None and self.rule.ignore

    @property
    def has_limits(self) -> bool:
        """Whether the user gave limits that replace the default ones."""
        return self.rule is not None and has_limits(self.rule)

    def ignored_text(self) -> str:
        """Return the reason for a finding that this tolerance ignores."""
        why = self.rule and self.rule.reason
        return f"ignored by {self.name}" + (f": {why}" if why else "")


_DEFAULT = Tolerance()
_DEFAULTS = {measured: Tolerance(noise="measured" if measured else "assumed") for measured in (False, True)}


def with_noise_kind(tolerance: Tolerance, *, measured: bool) -> Tolerance:
    """Return the tolerance, saying whether its noise was measured or assumed."""
    default = _DEFAULTS[measured]
    return default if tolerance is _DEFAULT else replace(tolerance, noise=default.noise)


@dataclass(frozen=True)
class Policy:
    """Everything that the user asked of the judging, in a file or with flags."""

    rules: tuple[Rule, ...] = ()
    path: str | None = None  # Of the file that the rules came from.
    named: str | None = None  # That path, if the user gave it; None if it was found.
    flags: Rule | None = None
    only: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()
    requirements: ReleaseRequirements = field(default_factory=ReleaseRequirements)
    check: CheckDefaults = field(default_factory=CheckDefaults)
    strictness: Strictness = "default"
    maps: tuple[NameMap, ...] = ()
    allow_dtype_change: bool = False
    pairing_flags: tuple[str, ...] = ()  # What the last two got from the caller, as a command line gives it.


@dataclass(frozen=True, slots=True)
class Rulebook:
    """The rules for one kernel's tensors, strongest first."""

    tolerances: tuple[Tolerance, ...] = ()
    flags: Rule | None = None

    def tolerance(self, id: TensorId, dtype: str | None) -> Tolerance:
        """Return the tolerance for the tensor with this id and dtype."""
        text = str(id) if self.tolerances else ""
        found = next((each for each in self.tolerances if _applies(each.rule, text, dtype)), _DEFAULT)
        if self.flags is None or found.ignores:
            return found
        # Flags replace limits. That an order means nothing is no limit, but bitwise means in order too.
        unordered = found.rule is not None and found.rule.unordered and not self.flags.exact
        return Tolerance("flags", None, replace(self.flags, unordered=True) if unordered else self.flags)


def _applies(rule: Rule | None, id: str, dtype: str | None) -> bool:
    return rule is not None and rule.dtype in (None, dtype) and id_matches(rule.match, id)


def strictness_of(*, strict: bool, allow_inconclusive: bool) -> Strictness | None:
    """Return what these two switches ask for, or None if both are off."""
    if strict and allow_inconclusive:
        raise NumdiffError(
            "strict refuses every gap, and allow-inconclusive accepts every gap: give only one of them"
        )
    return "strict" if strict else "lenient" if allow_inconclusive else None


def with_pairing(policy: Policy, maps: Any, *, allow_dtype_change: bool) -> Policy:
    """Return the policy with what ``--map`` and ``--allow-dtype-change`` add to it."""
    given = read_maps(() if maps is None else maps)
    return replace(
        policy,
        maps=(*policy.maps, *given),
        allow_dtype_change=policy.allow_dtype_change or allow_dtype_change,
        pairing_flags=(
            *(f"--map={each}" for each in given),
            *["--allow-dtype-change"] * bool(allow_dtype_change),
        ),
    )


def flags_rule(*, rtol: float | None, atol: float | None, exact: bool) -> Rule | None:
    """Return the rule that ``--rtol``, ``--atol`` and ``--exact`` amount to, or None if none was given."""
    return Rule(rtol=rtol, atol=atol, exact=exact) if exact or rtol is not None or atol is not None else None


def rule_from(table: Mapping[str, Any]) -> Rule:
    """Build a rule from a table of a policy file or a manifest."""
    for key in table:
        if key not in RULE_KEYS:
            raise unknown("key", key, RULE_KEYS)
    return Rule(**table)


def rulebook_for(policy: Policy, snapshot: Snapshot, kernel: str, *, command: str) -> Rulebook:
    """Return the rules for one kernel. Within the file, and within the kernel's own, a later rule overrides an
    earlier.
    """
    from_file = [Tolerance("policy", _name(policy, n), rule) for n, rule in enumerate(policy.rules, 1)]
    own = enumerate(_kernel_rules(snapshot, kernel), 1)
    from_kernel = [Tolerance("kernel", f"{kernel}, rule {number}", rule) for number, rule in own]
    meant = [each for each in from_kernel + from_file if each.rule and _is_for(each.rule, command)]
    return Rulebook(tuple(reversed(meant)), policy.flags)


def _is_for(rule: Rule, command: str) -> bool:
    return rule.command in (None, command)


def _name(policy: Policy, number: int) -> str:
    return ", ".join(filter(None, (policy.path, f"rule {number}")))


def _kernel_rules(snapshot: Snapshot, kernel: str) -> list[Rule]:
    info = snapshot.manifest.kernels.get(kernel)
    try:
        return [rule_from(table) for table in info.rules] if info else []
    except NumdiffError as error:
        raise NumdiffError(
            f"{snapshot.location} holds a rule for {kernel!r} that cannot be applied: {error}"
        ) from None


def unused_rules(policy: Policy, snapshots: Sequence[Snapshot], command: str) -> list[str]:
    """Return a warning for each rule of the file that matches nothing, or that later rules always override."""
    rules = {number: rule for number, rule in enumerate(policy.rules, 1) if _is_for(rule, command)}
    matched, applied = set(), set()
    for id, dtype in _typed_ids(snapshots) if rules else ():
        numbers = [number for number, rule in rules.items() if _applies(rule, id, dtype)]
        matched.update(numbers)
        applied.update(numbers[-1:])
        if len(applied) == len(rules):
            break
    return [
        f"{_name(policy, number)} ({_scope(rule)}) "
        + ("never applies: a later rule overrides it" if number in matched else "matches nothing")
        for number, rule in rules.items()
        if number not in applied
    ]


def _scope(rule: Rule) -> str:
    return f"match {rule.match!r}" + (f", dtype {rule.dtype}" if rule.dtype else "")


def _typed_ids(snapshots: Sequence[Snapshot]) -> Iterator[tuple[str, str | None]]:
    for snapshot in snapshots:
        for case in snapshot.manifest.cases:
            for backend, run in judged_runs(snapshot, case):
                names = leaf_names(run) or [""]
                for name in names:
                    entry = run.tensors.get(name)
                    yield join_id(case.id, backend, name), entry.dtype if entry else None


def unused_kernel_rules(snapshot: Snapshot) -> Iterator[str]:
    """Yield a warning for each of a kernel's own rules whose glob matches nothing. Its dtype may simply not have
    run.
    """
    for kernel in snapshot.manifest.kernels:
        for number, rule in enumerate(_kernel_rules(snapshot, kernel), 1):
            cases = [case for case in snapshot.manifest.cases if case.kernel == kernel]
            if cases and not selects([rule.match], (id for case in cases for id in ids_below(case))):
                yield f"{kernel}, rule {number} (match {rule.match!r}) matches nothing"


def changed_kernel_rules(old: Snapshot, new: Snapshot) -> Iterator[str]:
    """Yield a warning for each kernel that declares other rules in new than in old."""
    for kernel, info in old.manifest.kernels.items():
        if kernel in new.manifest.kernels and new.manifest.kernels[kernel].rules != info.rules:
            yield f"{kernel} declares another tolerance in new than in old: old's applies"
