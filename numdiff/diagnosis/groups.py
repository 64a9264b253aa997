"""A comparison's failures, looked at within a budget and grouped by pattern."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from numdiff.diagnosis.origins import Origins
from numdiff.diagnosis.patterns import Look, look_at
from numdiff.diagnosis.sample import ELEMENTS
from numdiff.diagnosis.traits import Facts, Traits, facts_of, shared_traits
from numdiff.judge.comparison import Comparison
from numdiff.judge.finding import Finding
from numdiff.snapshot.recordings import RECORDING

# The failures whose values are looked at: for one screen, and for a report in a file.
GLANCE, THOROUGH = 64, 1000
_ALL_ELEMENTS, _FEWEST_ELEMENTS = 1 << 19, 1 << 13  # For all the looks together, and for any one.
_FEWEST_PLAIN = 3  # Failures in plain files, which are no sweep, before a shared trait means anything.
_OWN_CAUSE = ("tail", "truncation", "precision")  # These name the mask themselves, or are not its work.


@dataclass(frozen=True)
class Group:
    """Failures with one verdict and one pattern; or with none, in one kernel."""

    findings: list[Finding]
    pattern: str | None  # Its kind.
    traits: tuple[str, ...]


@dataclass(frozen=True)
class Diagnosis:
    looks: dict[str, Look]  # By id.
    groups: list[Group]  # The first divergence's, then one of each verdict and kernel, then the others.
    unexamined: list[Finding]  # Past the budget, and in no group.
    followers: list[Finding]  # Downstream of another finding, and in no group.


_made: WeakKeyDictionary[Comparison, Diagnosis] = WeakKeyDictionary()


def diagnose(comparison: Comparison, limit: int | None = GLANCE) -> Diagnosis:
    """Looks at the values of ``limit`` failures, or of all. An earlier call's looks are kept."""
    earlier = _made.get(comparison)
    if earlier and (not earlier.unexamined or (limit is not None and len(earlier.looks) >= limit)):
        return earlier
    first = comparison.first_divergence
    followers = [each for each in comparison.failures if each.follows]
    leaders = _varied([each for each in comparison.failures if not each.follows])
    leaders.sort(key=lambda each: each.id != first)
    origins, looks = Origins(comparison.new), dict(earlier.looks) if earlier else {}
    measured = [each for each in (*leaders, *followers) if each.assessment]
    elements = min(max(_ALL_ELEMENTS // max(len(measured), 1), _FEWEST_ELEMENTS), ELEMENTS)
    for finding in measured[:limit]:
        if finding.id not in looks:
            looks[finding.id] = look_at(finding, origins, elements=elements)
    unexamined = [each for each in leaders if each.assessment and each.id not in looks]
    examined = [each for each in leaders if not each.assessment or each.id in looks]
    groups = _grouped(examined, looks, _Peers(comparison, origins, unexamined), first)
    _made[comparison] = Diagnosis(looks, groups, unexamined, followers)
    return _made[comparison]


def _varied(failures: Sequence[Finding]) -> list[Finding]:
    """The first of each verdict, then the first of each kernel, then the second of each."""
    seen: Counter[object] = Counter()
    ranks = []
    for finding in failures:
        ranks.append((seen[finding.verdict] > 0, seen[finding.kernel, finding.verdict]))
        seen.update([finding.verdict, (finding.kernel, finding.verdict)])
    return [failures[number] for number in sorted(range(len(failures)), key=ranks.__getitem__)]


class _Peers:
    """Each kernel's findings, for telling what its failing ones share."""

    def __init__(self, comparison: Comparison, origins: Origins, unexamined: list[Finding]) -> None:
        self._kind, self._origins = comparison.new.manifest.kind, origins
        self._unsure = {self.kernel(each) for each in unexamined}
        self._findings: dict[str, list[Finding]] = defaultdict(list)
        self._known: dict[str, tuple[list[Facts], Traits]] = {}
        for finding in comparison.findings if comparison.failures else ():
            self._findings[self.kernel(finding)].append(finding)

    def kernel(self, finding: Finding) -> str:
        return finding.kernel if self._kind == "capture" else ""

    def traits(self, members: list[Finding], pattern: str | None) -> str:
        """Of some failures in one kernel. Those of all its failures say more, if the axes tell them apart:
        where one fault shows as several patterns, which case shows which is an accident.
        """
        # Where one result feeds the next, what fails is what lies downstream, whatever its shape.
        if self._kind in (RECORDING, "inductor") or (
            self._kind != "capture" and len(members) < _FEWEST_PLAIN
        ):
            return ""
        kernel, own = self.kernel(members[0]), list(dict.fromkeys(map(facts_of, members)))
        passing, traits = self._of_kernel(kernel)
        if kernel not in self._unsure and len(own) > 1 and not any(" where " in each for each in traits.said):
            traits = shared_traits(own, passing, self._origins.constants(members[0]))
        masked = traits.ragged and members[0].assessment and pattern not in _OWN_CAUSE
        return ", ".join(traits.said) + (
            f"; likely a missing or wrong tail mask along {traits.ragged}" * bool(masked)
        )

    def _of_kernel(self, kernel: str) -> tuple[list[Facts], Traits]:
        """What is known of its passing findings, and the traits of all its failures."""
        if kernel not in self._known:
            findings = self._findings[kernel]
            passing = list(dict.fromkeys(facts_of(each) for each in findings if each.is_evidence))
            failures = [each for each in findings if each.passed is False]
            failing = dict.fromkeys(map(facts_of, failures if passing else failures[:1]))
            self._known[kernel] = (
                passing,
                shared_traits(failing, passing, self._origins.constants(failures[0])),
            )
        return self._known[kernel]


def _grouped(
    findings: list[Finding], looks: dict[str, Look], peers: _Peers, first: str | None
) -> list[Group]:
    alike: dict[tuple[str | None, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        patterns = looks[finding.id].patterns if finding.id in looks else ()
        kind = patterns[0].kind if patterns else None
        # Failures that were not measured are alike only if they say the same.
        reason = None if finding.assessment else (finding.reason or "")[:200]
        alone = finding.id if finding.id == first else None
        alike[kind, finding.verdict, None if kind else peers.kernel(finding), reason, alone].append(finding)
    return [Group(members, key[0], _traits(members, key[0], peers)) for key, members in alike.items()]


def _traits(members: list[Finding], pattern: str | None, peers: _Peers) -> tuple[str, ...]:
    kernels = defaultdict(list)
    for finding in members:
        kernels[peers.kernel(finding)].append(finding)
    said = {kernel: peers.traits(findings, pattern) for kernel, findings in kernels.items()}
    if len(set(said.values())) == 1:
        return tuple(filter(None, set(said.values())))
    return tuple(f"in {kernel}: {text}" for kernel, text in said.items() if text)
