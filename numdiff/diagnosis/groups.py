"""Grouping a comparison's failures by their pattern, and finding what each group's cases have in common."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from numdiff.diagnosis.patterns import Inspection, inspect_failure, launch_constants
from numdiff.diagnosis.sample import ELEMENTS
from numdiff.diagnosis.spatial import TAIL_CAUSE
from numdiff.diagnosis.variations import VariedFailures
from numdiff.judge.results import Comparison, Finding, severity
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, params_of, role
from numdiff.snapshot.manifest import RECORDING

# The failures whose values are looked at: for one screen, and for a report in a file.
GLANCE, THOROUGH = 64, 1000
_ALL_ELEMENTS, _FEWEST_ELEMENTS = 1 << 19, 1 << 13  # For all the looks together, and for any one.
_FEWEST_PLAIN = 3  # Failures in plain files, which are no sweep, before a shared trait means anything.
_OWN_CAUSE = ("tail", "truncation", "precision")  # These name the mask themselves, or are not its work.


class Facts(NamedTuple):
    """The properties of a finding that a group could have in common."""

    backend: str | None
    role: str | None
    name: str | None
    axes: tuple[tuple[str, str], ...]


class Traits(NamedTuple):
    """What some failures share, and the passing findings of their kernel lack."""

    said: list[str]
    ragged: str | None  # An axis whose partial tiles, and nothing simpler, set the failures apart.
    by_axis: bool  # Some trait speaks of an axis of the sweep.


@dataclass(frozen=True)
class FailureGroup:
    """Failures of one kernel with the same verdict and pattern, the worst first. Lost precision may span kernels.

    Failures in the variations of ``--thorough`` are grouped as ``diagnosis/variations.py`` says.
    """

    findings: list[Finding]
    pattern: str | None  # Its kind.
    traits: tuple[str, ...]
    blames_tail: bool = False  # Only ragged sizes fail, and the traits name that cause.


@dataclass(frozen=True)
class Diagnosis:
    """The groups of a comparison's failures, and what was seen in each failure's values."""

    looks: dict[str, Inspection]  # By id.
    # The first divergence's, and then the worst first.
    groups: list[FailureGroup]
    unexamined: list[Finding]  # Past the budget, and in no group.
    followers: list[Finding]  # Downstream of another finding, and in no group.


def diagnose(comparison: Comparison, limit: int | None = GLANCE) -> Diagnosis:
    """Inspect the values of ``limit`` failures, or of all, and group them. An earlier call's inspections are
    reused.
    """
    made = comparison.derived(_earlier_diagnoses)
    earlier = made[-1] if made else None
    wanted = sum(bool(each.assessment) for each in comparison.failures)
    if earlier and len(earlier.looks) >= min(wanted, wanted if limit is None else limit):
        return earlier
    first = comparison.first_divergence
    followers = [each for each in comparison.failures if each.follows]
    varied = VariedFailures(comparison)
    own = (each for each in comparison.failures if not each.follows and not varied.variation_of(each))
    leaders = _interleave(sorted(own, key=severity))
    leaders.sort(key=lambda each: each.id != first)
    looks = dict(earlier.looks) if earlier else {}
    measured = [each for each in (*leaders, *_interleave(varied.in_turn()), *followers) if each.assessment]
    elements = min(max(_ALL_ELEMENTS // max(len(measured), 1), _FEWEST_ELEMENTS), ELEMENTS)
    for finding in measured[:limit]:
        if finding.id not in looks:
            looks[finding.id] = inspect_failure(comparison, finding, elements=elements)
    unexamined = [each for each in leaders if each.assessment and each.id not in looks]
    examined = [each for each in leaders if not each.assessment or each.id in looks]
    examined.sort(key=lambda each: (each.id != first, severity(each)))
    groups = _group_failures(examined, looks, _Peers(comparison, unexamined, varied), first)
    groups = [
        replace(each, findings=[*each.findings, *varied.inherited_from(each.findings)]) for each in groups
    ]
    unexamined += varied.inherited_from(unexamined)
    groups += [_variation_group(members, looks, varied) for members in varied.groups]
    groups.sort(key=lambda each: (each.findings[0].id != first, severity(each.findings[0])))
    # A lost tail can look like a wrong factor, among much else. The sweep is the better evidence.
    for finding in (
        each for group in groups if group.blames_tail and group.pattern != "tail" for each in group.findings
    ):
        if look := looks.get(finding.id):  # A failure that a variation inherits can be past the budget.
            patterns = tuple(replace(each, cause="") for each in look.patterns)
            looks[finding.id] = replace(look, patterns=patterns)
    made.append(Diagnosis(looks, groups, unexamined, followers))
    return made[-1]


def _earlier_diagnoses(comparison: Comparison) -> list[Diagnosis]:
    return []


def _interleave(failures: Sequence[Finding]) -> list[Finding]:
    """Order failures for variety: the first of each verdict, then the first of each kernel, then the second of
    each.
    """
    seen: Counter[object] = Counter()
    ranks = []
    for finding in failures:
        ranks.append((seen[finding.verdict] > 0, seen[finding.kernel, finding.verdict]))
        seen.update([finding.verdict, (finding.kernel, finding.verdict)])
    return [failures[number] for number in sorted(range(len(failures)), key=ranks.__getitem__)]


class _Peers:
    """Holds each kernel's findings, to tell what its failing ones have in common."""

    def __init__(self, comparison: Comparison, unexamined: list[Finding], varied: VariedFailures) -> None:
        self._kind, self._new = comparison.new.manifest.kind, comparison.new
        self._unsure = {self.kernel(each) for each in unexamined}
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        self._known: dict[str, tuple[list[Facts], Traits]] = {}
        for finding in comparison.findings if comparison.failures else ():
            if not varied.variation_of(finding):  # Its key need not give its sizes.
                self._findings[self.kernel(finding)].append(finding)

    def kernel(self, finding: Finding) -> str:
        return finding.kernel if self._kind == "capture" else ""

    def traits(self, members: list[Finding], pattern: str | None) -> tuple[str, bool]:
        """Describe what some failures of one kernel have in common, and return whether that blames a partial tile.

        The traits of all the kernel's failures are preferred if they speak of an axis. Where one fault shows as
        several patterns, it is an accident which case shows which.
        """
        # Where one result feeds the next, what fails is what lies downstream, whatever its shape.
        if self._kind in (RECORDING, "inductor") or (
            self._kind != "capture" and len(members) < _FEWEST_PLAIN
        ):
            return "", False
        kernel, own = self.kernel(members[0]), list(dict.fromkeys(map(facts_of, members)))
        passing, traits = self._of_kernel(kernel)
        if kernel not in self._unsure and len(own) > 1 and not traits.by_axis:
            traits = shared_traits(own, passing, launch_constants(self._new.run(members[0].origin).run))
        masked = bool(traits.ragged and members[0].assessment and pattern not in _OWN_CAUSE)
        return ", ".join(traits.said) + f"; likely {TAIL_CAUSE}, along {traits.ragged}" * masked, masked

    def _of_kernel(self, kernel: str) -> tuple[list[Facts], Traits]:
        """Return the facts of a kernel's passing findings, and the traits of all its failures."""
        if kernel not in self._known:
            findings = self._findings[kernel]
            passing = list(dict.fromkeys(facts_of(each) for each in findings if each.is_evidence))
            failures = [each for each in findings if each.passed is False]
            failing = dict.fromkeys(map(facts_of, failures if passing else failures[:1]))
            self._known[kernel] = (
                passing,
                shared_traits(failing, passing, launch_constants(self._new.run(failures[0].origin).run)),
            )
        return self._known[kernel]


def _group_failures(
    findings: list[Finding], looks: dict[str, Inspection], peers: _Peers, first: str | None
) -> list[FailureGroup]:
    alike: dict[tuple[str | None, ...], list[Finding]] = defaultdict(list)
    worst_in_run: dict[tuple[object, ...], tuple[str | None, ...]] = {}
    for finding in findings:
        patterns = looks[finding.id].patterns if finding.id in looks else ()
        kind = patterns[0].kind if patterns else None
        # Failures that were not measured are alike only if they say the same.
        reason = None if finding.assessment else (finding.reason or "")[:200]
        alone = finding.id if finding.id == first else None
        # A setting such as TF32 reaches every kernel. Any other pattern in two kernels has two causes.
        source = patterns[0].cause if kind == "precision" else peers.kernel(finding)
        key: tuple[str | None, ...] = kind, finding.verdict, source, reason, alone
        if finding.assessment and finding.backend and not alone:
            # A failure with no pattern of its own goes with a worse one of its run, as a gradient with its output.
            worst = worst_in_run.setdefault((finding.origin.leaf(None), finding.verdict), key)
            key = key if kind else worst
        alike[key].append(finding)
    return [_pattern_group(members, key[0], peers) for key, members in alike.items()]


def _variation_group(
    members: list[Finding], looks: dict[str, Inspection], varied: VariedFailures
) -> FailureGroup:
    """Return the group of failures that only variations of one kind expose, with the names of those variations."""
    if varied.is_absent(members[0]):
        return FailureGroup(
            members, None, ("only in variations of --thorough that new was captured without",)
        )
    variations = [each for each in map(varied.variation_of, members) if each]
    *others, last = dict.fromkeys(each.name for each in variations)

    def facts(findings: list[Finding]) -> list[Facts]:
        found = ((facts_of(each), varied.base_axes(each)) for each in findings)
        return list(dict.fromkeys(each._replace(axes=axes) for each, axes in found))

    shared = shared_traits(facts(members), facts(varied.passing_like(members)), ()).said
    named = f"only with the variation {', '.join(others)}{' or ' * bool(others)}{last}"
    patterns = looks[members[0].id].patterns if members[0].id in looks else ()
    return FailureGroup(members, patterns[0].kind if patterns else None, (", ".join([named, *shared]),))


def _pattern_group(members: list[Finding], pattern: str | None, peers: _Peers) -> FailureGroup:
    kernels = defaultdict(list)
    for finding in members:
        kernels[peers.kernel(finding)].append(finding)
    found = {kernel: peers.traits(findings, pattern) for kernel, findings in kernels.items()}
    texts = {text for text, _ in found.values()}
    said = (
        texts if len(texts) == 1 else (f"in {kernel}: {text}" for kernel, (text, _) in found.items() if text)
    )
    return FailureGroup(members, pattern, tuple(filter(None, said)), all(tail for _, tail in found.values()))


# Finding what some failures share, and the passing findings of their kernel lack.

_TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_USUAL_TILE = 128  # Of several that fit the cases equally well, unless a launch constant is among them.
_MOST_AXES = 2  # With more, any handful of cases can be told from the rest.
_ROLES = {GRAD: "gradients", GRAD_BROADCAST: "gradients", OUTPUT: "outputs"}


@dataclass(frozen=True)
class _Trait:
    text: str
    holds: Callable[[Facts], bool]
    weight: int = 0  # Settles a tie.
    ragged: str | None = None  # The axis, if the trait is that no tile divides it.
    of_axis: bool = False


def facts_of(finding: Finding) -> Facts:
    """Return a finding's facts. Plain files have no axes, so their dtype and width stand in."""
    axes = params_of(finding.key)
    side = finding.old or finding.new
    if not axes and side and side.dtype and side.shape:
        axes = {"dtype": side.dtype, "the last axis": str(side.shape[-1])}
    name = finding.name if finding.backend else None
    return Facts(finding.backend, _ROLES.get(role(name or "")), name, tuple(axes.items()))


def shared_traits(
    failing: Collection[Facts], passing: Collection[Facts], constants: Iterable[object]
) -> Traits:
    """Return traits that are true of all the failures. Each rules out passing findings that the earlier ones leave."""
    tiles = {each for each in constants if type(each) is int and each in _TILES}
    left, chosen = list(passing), []
    stages = [_same(failing, "backend"), _same(failing, "role")]
    stages += [list(_of_axes(failing, tiles))] * _MOST_AXES + [_same(failing, "name")]
    for traits in stages:
        outcomes = [([facts for facts in left if trait.holds(facts)], trait) for trait in traits]
        if outcomes:
            kept, best = min(outcomes, key=lambda each: (len(each[0]), -each[1].weight))
            chosen += [best] * (len(kept) < len(left))
            left = kept
    if chosen and chosen[-1] in stages[-1]:  # A result's name says whether it is a gradient.
        chosen = [each for each in chosen if each not in stages[1]]
    results = {(facts.backend, facts.name) for facts in failing}
    clean = not any((facts.backend, facts.name) in results for facts in left)
    peers = [facts for facts in passing if (facts.backend, facts.name) in results]
    ragged = [each.ragged for each in chosen if each.ragged and _alternates(each.ragged, failing, peers)]
    return Traits(
        [each.text for each in chosen],
        ragged[0] if ragged and clean else None,
        any(each.of_axis for each in chosen),
    )


def _alternates(axis: str, failing: Collection[Facts], passing: Collection[Facts]) -> bool:
    """Return whether failing and passing sizes interleave, so that no simple bound tells them apart."""
    bad, good = (
        {int(value) for facts in side for name, value in facts.axes if name == axis and _is_count(value)}
        for side in (failing, passing)
    )
    good -= bad
    return bool(good) and min(bad) < max(good) and min(good) < max(bad)


def _same(failing: Collection[Facts], field: str) -> list[_Trait]:
    value, *others = {getattr(facts, field) for facts in failing}
    text = f"only in {'the backend ' * (field == 'backend')}{value}"
    return [] if others or not value else [_Trait(text, lambda facts: getattr(facts, field) == value)]


def _of_axes(failing: Collection[Facts], tiles: set[int]) -> Iterator[_Trait]:
    cases = [dict(axes) for axes in dict.fromkeys(facts.axes for facts in failing)]
    for axis in (axis for axis in cases[0] if all(axis in case for case in cases)):
        values = sorted({case[axis] for case in cases})
        if all(map(_is_count, values)):
            yield from _of_sizes(axis, sorted(map(int, values)), tiles)
        elif len(values) <= 2:
            yield _on(axis, f"is {' or '.join(values)}", values.__contains__, 1)


def _of_sizes(axis: str, sizes: list[int], tiles: set[int]) -> Iterator[_Trait]:
    def on(text: str, holds: Callable[[int], bool], weight: int) -> _Trait:
        return _on(axis, text, lambda value: not _is_count(value) or holds(int(value)), weight)

    def ragged(tile: int) -> _Trait:
        weight = tile + 10_000 if tile in tiles else tile if tile <= _USUAL_TILE else 2
        return replace(on(f"is not a multiple of {tile}", lambda size: size % tile != 0, weight), ragged=axis)

    if len(sizes) == 1:
        yield on(f"is {sizes[0]}", lambda size: size == sizes[0], 3)
    else:
        yield on(f"is {sizes[0]} or more", lambda size: size >= sizes[0], 3)
        yield on(f"is {sizes[-1]} or less", lambda size: size <= sizes[-1], 3)
    # That a power of two is no multiple of a larger one says only that it is small.
    if any(size & (size - 1) for size in sizes):
        yield from (ragged(tile) for tile in _TILES if all(size % tile for size in sizes))


def _on(axis: str, text: str, holds: Callable[[str], bool], weight: int) -> _Trait:
    return _Trait(
        f"only where {axis} {text}",
        lambda facts: all(holds(value) for name, value in facts.axes if name == axis),
        weight,
        of_axis=True,
    )


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20
