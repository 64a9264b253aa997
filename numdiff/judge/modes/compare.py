"""Comparing two snapshots: each backend's results in new are held to the same backend's results in old."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Protocol

from numdiff.errors import DamagedError, NumdiffError
from numdiff.judge.modes.files import damaged_references, unlisted_tensors
from numdiff.judge.modes.fixes import recognise_fix
from numdiff.judge.modes.inductor import mark_first_kernel
from numdiff.judge.modes.inputs import (
    AlignedInputs,
    InputDiff,
    align_inputs,
    diff_inputs,
    inputs_finding,
    new_notes,
)
from numdiff.judge.modes.models.recordings import judge_recordings
from numdiff.judge.modes.stated_limits import unless_rounding_explains
from numdiff.judge.pairs import CasePair, RunPair, TensorPair, case_pairs, reference_of
from numdiff.judge.pipeline import Checked, byte_counter, judge
from numdiff.judge.policy.rules import Policy, changed_kernel_rules, unused_kernel_rules, unused_rules
from numdiff.judge.results import Comparison, Finding, make_finding, make_uncovered, with_notes, with_warnings
from numdiff.judge.tolerance.values import Progress
from numdiff.judge.views.pairing import make_views
from numdiff.judge.waivers import with_waivers
from numdiff.snapshot.calls import left_out_notes
from numdiff.snapshot.ids import MUTATED, TensorId, follows_upstream, role, selects
from numdiff.snapshot.integrity import trusting_digests
from numdiff.snapshot.manifest import NO_RUN, RECORDING, STAGES, Run, StoredNote, float_of, leaf_names
from numdiff.snapshot.reader import SafetensorsStore, Snapshot, require_matches
from numdiff.snapshot.settings import Environment, environment_differences
from numdiff.text import counted


class CaseResult(NamedTuple):
    """The findings of one case."""

    findings: list[Finding]
    same_inputs: bool = False  # It has stored inputs, and they were found equal.
    trusted: int = 0  # So many tensors were taken as identical by their digests.


class CaseJudge(Protocol):
    """Judges cases, and returns their results in order. ``--ray`` brings one that runs on a cluster."""

    def __call__(
        self, cases: Sequence[CasePair], *, trust_digests: bool, progress: Progress | None
    ) -> list[CaseResult]: ...


def compare_snapshots(
    old: Snapshot,
    new: Snapshot,
    policy: Policy,
    *,
    reference: Snapshot | None = None,
    progress: Callable[[int, int], None] | None = None,
    trust_digests: bool = False,
    on_cluster: CaseJudge | None = None,
) -> Comparison:
    """Judge ``new`` against ``old`` under the policy, waivers included."""
    views = make_views(old, new, policy)
    stored = {} if views.old is old and views.new is new else {"old": old, "new": new}
    old, new, policy = views.old, views.new, views.policy
    require_matches(policy.only, [old, new])
    warnings = [
        *views.warnings,
        *unused_rules(policy, [old, new], "compare"),
        *unused_kernel_rules(old),
        *changed_kernel_rules(old, new),
    ]
    warnings += _check_given_reference(old, reference) if reference else []
    cases, counter = case_pairs(old, new, policy, reference), byte_counter(progress, old, new)
    notes = [*views.notes, *left_out_notes(old)]
    if old.manifest.id is not None and old.manifest.id == new.manifest.id:
        notes.append("old and new are copies of one capture")
    comparison = Comparison(
        "compare",
        old,
        new,
        [],
        environment=environment_differences(*_environments(old, new), _shared_runs(cases)),
        only=policy.only,
        warnings=tuple(warnings),
        policy_file=policy.named,
        reference=reference,
        strictness=policy.strictness,
        pairing_flags=policy.pairing_flags,
        stored=stored,
    )
    kinds = {old.manifest.kind, new.manifest.kind}
    if RECORDING in kinds:
        if trust_digests or on_cluster:
            notes.append(
                "--ray and --trust-digests do not apply to recordings: all was read, on this machine"
            )
        comparison = judge_recordings(replace(comparison, notes=tuple(notes)), cases, counter, views.advice)
        return with_waivers(views.finish(comparison), policy)
    if on_cluster and stored:
        notes.append("--ray does not apply to renamed or rounded tensors: all was compared on this machine")
        on_cluster = None
    if on_cluster and not all(
        isinstance(side.store, SafetensorsStore) for side in (old, new, reference or old)
    ):
        notes.append("--ray spreads only snapshots: plain files were compared on this machine")
        on_cluster = None
    results = (on_cluster or judge_cases)(cases, trust_digests=trust_digests, progress=counter)
    if trust_digests:
        count = sum(result.trusted for result in results)
        tensors = f"{counted(count, 'tensor')} {'was' if count == 1 else 'were'}"
        notes.append(f"--trust-digests: {tensors} taken as identical by the recorded digests, and not read")
    comparison = replace(
        comparison,
        findings=[finding for result in results for finding in result.findings],
        notes=tuple(notes),
        same_inputs=sum(result.same_inputs for result in results),
    )
    comparison = views.finish(comparison)
    return with_waivers(mark_first_kernel(comparison) if kinds == {"inductor"} else comparison, policy)


def judge_cases(
    cases: Sequence[CasePair], *, trust_digests: bool, progress: Progress | None
) -> list[CaseResult]:
    """Judge the cases in this process."""
    return judge(
        map(_trust_digests, cases) if trust_digests else cases, _align_case, _annotate_case, progress
    )


def _trust_digests(cases: CasePair) -> CasePair:
    old, new = (trusting_digests(*side) for side in cases.sides)
    return replace(cases, snapshots=(old, new))


def _environments(old: Snapshot, new: Snapshot) -> tuple[Environment, Environment]:
    """Return the environments to compare. A recording knows of Triton only if its program imported it."""
    was, now = old.manifest.environment, new.manifest.environment
    if any(
        side.manifest.kind == RECORDING and "triton" not in side.manifest.environment for side in (old, new)
    ):
        was, now = ({name: each for name, each in side.items() if name != "triton"} for side in (was, now))
    return was, now


def _shared_runs(cases: Iterable[CasePair]) -> Iterator[tuple[Run, Run]]:
    for each in cases:
        if each.old and each.new:
            theirs = each.new.backends
            yield from (
                (run, theirs[backend]) for backend, run in each.old.backends.items() if backend in theirs
            )


def _check_given_reference(old: Snapshot, reference: Snapshot) -> list[str]:
    """Return a warning if the user's reference fits only some of old's tensors. Raise if it fits none."""

    def shapes(run: Run) -> dict[str, list[int]]:
        tensors = {name: entry.full_shape or entry.shape for name, entry in run.tensors.items()}
        return tensors | {name: [] for name, value in run.values.items() if float_of(value) is not None}

    fitting = total = 0
    for case in old.manifest.cases:
        for runs in CasePair(case, None, (old, old), given=(reference, reference.case(case))).runs():
            wanted, offered = shapes(runs.old.run), shapes(runs.reference.run if runs.reference else NO_RUN)
            total += len(wanted)
            fitting += sum(offered.get(name) == shape for name, shape in wanted.items())
    if not fitting:
        named = (
            "the reference"
            if reference.manifest.kind == "memory"
            else f"{reference.location}, the reference,"
        )
        raise NumdiffError(f"{named} has no tensor with the name and shape of one in {old.location}")
    if fitting == total:
        return []
    return [
        f"{reference.location} has no reference of the right shape for {total - fitting:,} of {total:,} tensors"
    ]


# Align: which runs and tensors of a case can be compared, and what is said of the others.


@dataclass(frozen=True, slots=True)
class _AlignedRun:
    runs: RunPair
    whole: Finding | None  # A finding about the run as a whole, unless both sides ran to their end.
    pairs: list[TensorPair]


@dataclass(frozen=True, slots=True)
class _AlignedCase:
    cases: CasePair
    runs: Sequence[_AlignedRun] = ()
    inputs: AlignedInputs | None = None  # It is None where the inputs cannot be compared.
    # Findings about a case that one side lacks, or could not make the inputs of.
    whole: Sequence[Finding] = ()

    @property
    def pairs(self) -> list[TensorPair]:
        inputs = self.inputs.pairs.values() if self.inputs else ()
        return [*inputs, *(pair for run in self.runs for pair in run.pairs)]


def _align_case(cases: CasePair) -> _AlignedCase:
    old, new, only = cases.old, cases.new, cases.only
    backends = [runs for runs in cases.runs() if not only or runs.id.is_selected(only, runs.names())]
    if not backends and not selects(only, [cases.case.id]):
        return _AlignedCase(cases)
    if (old is None or new is None) and list(cases.case.backends) == [""]:
        # A plain file has findings for its tensors.
        return _AlignedCase(cases, [_align_run(backends[0], only)])
    if old is None or new is None or old.inputs.stop_reason("") or new.inputs.stop_reason(""):
        return _AlignedCase(cases, whole=_whole_case(cases, backends))
    held = [runs for runs in backends if not (runs.old.run.inapplicable or runs.new.run.inapplicable)]
    return _AlignedCase(cases, [_align_run(runs, only) for runs in held], align_inputs(cases))


def _align_run(runs: RunPair, only: Sequence[str]) -> _AlignedRun:
    whole, names = _whole_run(runs, only), runs.names(only)
    if whole and (whole.verdict == "corrupt" or runs.old.is_absent or runs.new.is_absent):
        names = [name for name in names if role(name) != MUTATED or not runs.id.backend]
        if whole.verdict in ("missing", "added") and names:
            return _AlignedRun(runs, None, list(map(runs.pair, names)))
        return _AlignedRun(runs, whole, [])
    return _AlignedRun(runs, whole, [runs.pair(name) for name in names if _was_reached(runs, name, whole)])


def _was_reached(runs: RunPair, name: str, whole: Finding | None) -> bool:
    """Return False for a result that a side lacks because it stopped early. The finding about the run covers it."""
    if whole is None or (name in runs.old and name in runs.new):
        return True
    lacking = runs.new if name in runs.old else runs.old
    return whole.passed is not False and not lacking.run.stopped_before(name)


def _whole_case(cases: CasePair, backends: list[RunPair]) -> list[Finding]:
    id, old, new = cases.case.run_id(), cases.old, cases.new
    stopped = _stopped(id, old.inputs if old else None, new.inputs if new else None)
    assert stopped is not None
    held = [runs for runs in backends if not runs.new.run.inapplicable]
    if stopped.verdict == "added" and any(runs.new.run.stop_reason("") for runs in held):
        return [finding for runs in held if (finding := _whole_run(runs, cases.only))]
    never_ran = all(runs.old.run.skipped is not None and not runs.old.run.tensors for runs in backends)
    if stopped.verdict == "missing" and backends and never_ran:
        stopped = make_uncovered(id, "skipped", "every backend was skipped in old")
    damage = next(filter(None, (_damaged_file(id, runs) for runs in backends)), None)
    return [_unless_ignored(damage or stopped, backends, cases.only)]


def _whole_run(runs: RunPair, only: Sequence[str]) -> Finding | None:
    old, new = (None if side.is_absent else side.run for side in (runs.old, runs.new))
    finding = _damaged_file(runs.id, runs) or _stopped(runs.id, old, new)
    find_skip = StoredNote.BACKWARD_SKIPPED.find
    if finding is None and find_skip(runs.old.run) and (skipped := find_skip(runs.new.run)):
        finding = make_uncovered(runs.id, "skipped", f"on both sides, {skipped}")
    if finding is None and not runs.names():
        finding = make_uncovered(runs.id, "skipped", "it has no results on either side")
    return finding and _unless_ignored(finding, [runs], only)


def _damaged_file(id: TensorId, runs: RunPair) -> Finding | None:
    """Return why a plain file is unreadable. Its reader has already listed it as one tensor without a name."""
    for side in (runs.old, runs.new):
        try:
            if "" in side.run.tensors:
                side.tensor("")
        except DamagedError as error:
            return make_finding(id, "corrupt", str(error))
    return None


def _stopped(id: TensorId, old: Run | None, new: Run | None) -> Finding | None:
    """Return the finding for a run that is absent, failed or was skipped on either side."""
    was, now = (old or NO_RUN).stop_reason("old"), (new or NO_RUN).stop_reason("new")
    if new is not None and new.failure is not None:
        if (
            old is None
            or old.failure is None
            or STAGES.index(new.failure.stage) < STAGES.index(old.failure.stage)
        ):
            return make_finding(id, "error", now)
        return make_uncovered(id, "failed", f"fails on both sides; {now}")
    if old is None or (old.skipped is not None and new is not None and not now):
        return make_uncovered(id, "skipped", now) if now else make_finding(id, "added", was)
    if was and new is not None and not now:
        advice = "old has nothing to hold new to: check new with 'numdiff verify', and accept it into old"
        return make_uncovered(id, "inconclusive", was, advice)
    lost = bool(old.tensors) and (new is None or not new.tensors)
    if was and not lost and (new is not None or old.skipped is not None):
        return make_uncovered(
            id, "skipped", f"skipped on both sides: {old.skipped}" if now and old.skipped else was
        )
    if new is None or now:
        return make_finding(id, "missing", now or "in old, but not in new")
    return None


def _unless_ignored(finding: Finding, backends: list[RunPair], only: Sequence[str]) -> Finding:
    """Finish a finding about a whole run or case. It is ignored only when everything below it is."""
    tolerances = [runs.tolerance(name) for runs in backends for name in runs.names(only) or [""]]
    if tolerances and all(each.ignores for each in tolerances):
        return make_uncovered(
            finding.origin, "ignored", tolerances[0].ignored_text(), tolerance=tolerances[0]
        )
    unwritten = (runs.new.unwritten_text(name) for runs in backends for name in runs.new.run.tensors)
    return with_warnings(finding, filter(None, unwritten) if finding.verdict == "added" else ())


# Annotate: drop the findings that differing inputs make meaningless, and add those about inputs and files.


def _annotate_case(aligned: _AlignedCase, checked: Checked) -> CaseResult:
    cases = aligned.cases
    if aligned.inputs is None:
        leaves = ([run.whole] if run.whole else map(checked.__getitem__, run.pairs) for run in aligned.runs)
        return CaseResult([*aligned.whole, *chain.from_iterable(leaves)])
    inputs = diff_inputs(aligned.inputs, checked)
    kept = [[pair for pair in run.pairs if not _is_void(pair, inputs)] for run in aligned.runs]
    voided = any(len(pairs) < len(run.pairs) for pairs, run in zip(kept, aligned.runs, strict=True))
    findings = [
        make_finding(cases.case.run_id("inputs").leaf(name), "corrupt", why)
        for name, why in inputs.damaged.items()
    ]
    if voided:
        findings.append(inputs_finding(cases, inputs))
    for run, pairs in zip(aligned.runs, kept, strict=True):
        findings += _annotate_run(
            run, [unless_rounding_explains(pair, checked[pair]) for pair in pairs], inputs
        )
    references = [*(run.runs.reference for run in aligned.runs), reference_of(*cases.sides[1])]
    findings += damaged_references(cases.case, references)
    findings += unlisted_tensors(cases.sides, ["inputs"])
    findings += unlisted_tensors(
        cases.sides, ["reference", *(run.runs.id.backend or "" for run in aligned.runs)]
    )
    stored = aligned.inputs.runs.old.run
    same = bool(stored.tensors) and not (voided or inputs.forward or inputs.damaged or stored.unread)
    assessments = (checked[pair].assessment for pair in chain(aligned.inputs.pairs.values(), *kept))
    return CaseResult(findings, same, sum(each is not None and each.trusted for each in assessments))


def _is_void(pair: TensorPair, inputs: InputDiff) -> bool:
    """Return whether the two sides of a result came from different inputs, so that comparing them says nothing."""
    if not (inputs.forward or (inputs.upstream and follows_upstream(pair.name))):
        return False
    if pair.old.is_absent or pair.new.is_absent:
        return False
    # A gradient that was lost is missing, whatever the upstream gradients were.
    holders = (pair.old, pair.new) if inputs.forward else (pair.old.run.tensors, pair.new.run.tensors)
    comparable = role(pair.name) == MUTATED or all(pair.name in each for each in holders)
    return comparable and not pair.tolerance.ignores


def _annotate_run(aligned: _AlignedRun, findings: list[Finding], inputs: InputDiff) -> list[Finding]:
    old, new = aligned.runs.old, aligned.runs.new
    if findings and not (old.is_absent or new.is_absent):
        if inputs.consequences:
            findings = [
                with_notes(each, inputs.consequences)
                if each.passed is False and follows_upstream(each.name or "")
                else each
                for each in findings
            ]
        notes = new_notes(old.run, new.run)
        if old.run.tree != new.run.tree and set(leaf_names(old.run)) == set(leaf_names(new.run)):
            notes.append("the results have the same names, but are nested or ordered differently")
        findings[0] = with_notes(findings[0], notes)
    findings = [aligned.whole, *findings] if aligned.whole else findings
    if aligned.runs.reference and not (inputs.forward or inputs.upstream):
        findings = [each if each.passed else recognise_fix(aligned.runs, each) for each in findings]
    return [with_notes(each, inputs.notes) for each in findings] if inputs.notes else findings
