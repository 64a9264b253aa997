"""Verifying one snapshot: each backend's results are held to the float64 reference.

One backend of each case is the *anchor*: ``--against``, or else eager, or else the first. It is held to the measured
noise, or without that to the limit for its dtype. The others are compared with it, so they may be a few times as
wrong as it is.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

from numdiff.dtypes import DTYPES
from numdiff.errors import NumdiffError, unknown
from numdiff.judge.measure import is_measurable
from numdiff.judge.modes.files import damaged_inputs, damaged_references, unlisted_tensors
from numdiff.judge.modes.stated_limits import unless_rounding_explains
from numdiff.judge.pairs import RunPair, TensorPair
from numdiff.judge.pipeline import Checked, byte_counter, judge, judge_pair
from numdiff.judge.policy.rules import (
    Policy,
    Rulebook,
    Tolerance,
    rulebook_for,
    unused_kernel_rules,
    unused_rules,
)
from numdiff.judge.properties import element_at
from numdiff.judge.results import (
    Comparison,
    Finding,
    Outcome,
    as_uncovered,
    make_finding,
    make_uncovered,
    notes_of_kind,
    with_notes,
    with_problem,
    with_warnings,
)
from numdiff.judge.verdicts import VERDICTS
from numdiff.judge.waivers import with_waivers
from numdiff.rule import Rule
from numdiff.snapshot.calls import left_out_notes
from numdiff.snapshot.ids import EAGER, GRAD, GRAD_BROADCAST, MUTATED, TensorId, role, selects
from numdiff.snapshot.manifest import CONTROL, NO_RUN, RECORDING, Case, Run, StoredNote, ids_below, leaf_names
from numdiff.snapshot.reader import RunRef, Snapshot, require_matches
from numdiff.text import counted

_GROSS = 8  # No conditioning of a problem excuses an error of so many times its limit.
_OTHER_RANDOM_NUMBERS = (
    "it draws random numbers, and backends draw other ones from the same seed: make the mask or noise an input, "
    'or compile with numdiff.compiled(function, options={"fallback_random": True})'
)
# What a result's difference from its control shows, by the kind of variation.
_CONTROLS = {
    "layout": "it is not what the same values give when they are contiguous",
    "overlap": "it is not what the same values give when they share no memory",
    "history": "it depends on the calls before it",
}
_WIDEST = ("float64", "complex128")
_OUTCOMES: dict[bool | None, Outcome] = {True: "pass", False: "fail", None: "cannot verify"}

# What would settle each kind of inconclusive finding.
_GIVE_A_REFERENCE = "give the kernel a reference= that runs, or reference=False to do without one"
_STATE_A_LIMIT = "state the error that you accept, in a rule or with 'numdiff verify --max-rel-error'"
_CHECK_THE_REFERENCE = (
    "if the float64 result is the right one, the backend is at fault, and any --max-rel-error fails it; "
    "if not, give the kernel a reference= of its own, or a rule with ignore"
)
_REMOVE_THE_VARIATION = "make the backend repeatable, or give a rule that allows for its variation"
_CORRECT_THE_REFERENCE = "give the kernel a reference= whose gradient is right"
_ADD_A_PLAIN_BACKEND = "declare an 'eager' backend first, or give reference="
_NAME_A_TWIN = "name the function's plain PyTorch twin, with --function MODULE:NAME=MODULE:TWIN"


def verify_snapshot(
    snapshot: Snapshot,
    policy: Policy,
    *,
    against: str | None = None,
    max_rel_error: float | None = None,
    progress: Callable[[int, int], None] | None = None,
    known: Mapping[str, list[Finding]] | None = None,
) -> Comparison:
    """Judge every backend of the snapshot under the policy, waivers included.

    ``known`` has the findings, by case id, that a capture already reached on the device under the same policy.
    """
    _check_request(snapshot, against, max_rel_error)
    require_matches(policy.only, [snapshot])
    rules = cache(lambda kernel: _for_verify(rulebook_for(policy, snapshot, kernel, command="verify")))
    by_case = dict(known or {})
    cases = [
        _VerifyCase(
            snapshot,
            case,
            _choose_anchor(snapshot, case, against),
            rules(case.kernel),
            policy.only,
            max_rel_error,
        )
        for case in snapshot.manifest.applicable_cases
        if case.id not in by_case and selects(policy.only, ids_below(case))
    ]
    results = judge(cases, _align_case, _annotate_case, byte_counter(progress, snapshot, snapshot))
    by_case |= {each.case.id: findings for each, findings in zip(cases, results, strict=True)}
    comparison = Comparison(
        "verify",
        None,
        snapshot,
        [finding for case in snapshot.manifest.cases for finding in by_case.get(case.id, ())],
        only=policy.only,
        notes=(*_note_other_anchors(snapshot, against, policy.only), *left_out_notes(snapshot)),
        warnings=(*unused_rules(policy, [snapshot], "verify"), *unused_kernel_rules(snapshot)),
        policy_file=policy.named,
        strictness=policy.strictness,
    )
    return with_waivers(comparison, policy)


def _check_request(snapshot: Snapshot, against: str | None, max_rel_error: float | None) -> None:
    if snapshot.manifest.kind == RECORDING:
        raise NumdiffError(
            f"{snapshot.location} is a recording of a model, so it has no backends to verify: "
            "record again with inputs_from, and compare the two"
        )
    if snapshot.manifest.kind != "capture":
        raise NumdiffError(
            f"{snapshot.location} is not a capture, so it holds no backends and reference to verify: "
            "use 'numdiff compare OLD NEW --reference PATH'"
        )
    backends = {backend: None for case in snapshot.manifest.cases for backend in case.backends}
    if against is not None and against not in backends:
        raise unknown("backend", against, backends)
    if max_rel_error is not None and not 0 < max_rel_error < math.inf:
        raise NumdiffError(f"the largest relative error must be a finite number above 0, not {max_rel_error}")


def _for_verify(rules: Rulebook) -> Rulebook:
    """Drop ``exact`` and ``ulps``, which are meant for two captures of one backend. None has the reference's bits."""
    tolerances = (
        replace(each, rule=replace(each.rule or Rule(), exact=False, ulps=None)) for each in rules.tolerances
    )
    return replace(rules, tolerances=tuple(tolerances))


def _choose_anchor(snapshot: Snapshot, case: Case, against: str | None) -> str:
    info = snapshot.manifest.kernels.get(case.kernel)
    choices = (against, EAGER, *(info.backends if info else ()), *case.backends)
    ran = [backend for backend, run in case.backends.items() if not run.inapplicable]
    return next((backend for backend in choices if backend is not None and backend in ran), "")


def _note_other_anchors(snapshot: Snapshot, against: str | None, only: tuple[str, ...]) -> Iterator[str]:
    lacking = (
        case
        for case in snapshot.manifest.applicable_cases
        if against and case.backends and against not in case.backends
    )
    counts = Counter(
        _choose_anchor(snapshot, case, against) for case in lacking if selects(only, ids_below(case))
    )
    for backend, count in counts.items():
        yield f"{backend} takes the place of {against} in {counted(count, 'case')} without it"


@dataclass(frozen=True)
class _VerifyCase:
    """One case, and how it is to be verified."""

    snapshot: Snapshot
    case: Case
    anchor: str
    rules: Rulebook
    only: Sequence[str]
    max_rel_error: float | None

    @property
    def source(self) -> str | None:
        """The backend whose float64 run is the reference, or "reference" if the kernel declares its own."""
        info = self.snapshot.manifest.kernels.get(self.case.kernel)
        return info.reference if info else None

    @cached_property
    def reference(self) -> RunRef:
        return RunRef(self.snapshot, self.case.reference or NO_RUN, "the reference")

    @cached_property
    def runs(self) -> dict[str, RunRef]:
        return {
            backend: RunRef(self.snapshot, run, backend)
            for backend, run in self.case.backends.items()
            if not run.inapplicable
        }

    def pair_with(self, old: RunRef, backend: str, name: str) -> TensorPair:
        """Pair a backend's result with the same result of another run, under the default rule."""
        runs = RunPair(
            self.case.run_id(backend),
            old,
            self.runs[backend],
            self.reference,
            self.rules,
            always_measure=True,
        )
        return runs.pair(name)

    def pair_alone(self, backend: str, name: str) -> TensorPair:
        """Pair a backend's result with the reference. Rules go by the backend's dtype, not the reference's."""
        own = self.pair_with(self.runs[backend], backend, name)
        exact = is_measurable(self.reference, own.new, name)
        return TensorPair(
            own.id,
            self.reference,
            own.new,
            None,
            own.tolerance,
            old_is_exact=exact,
            max_rel_error=self.max_rel_error,
        )

    def has_user_limits(self, backend: str, name: str) -> bool:
        return self.max_rel_error is not None or self.pair_alone(backend, name).tolerance.has_limits

    def is_plain(self, backend: str | None) -> bool:
        """Return whether a backend is PyTorch's own operators, whose float64 code is apart from the other dtypes'."""
        run = self.case.backends.get(EAGER)
        return backend == EAGER and not (run and run.triton)

    def can_blame(self, backend: str) -> bool:
        """Return whether the reference is sound, and owes nothing to this backend."""
        return self.source != backend and (self.source in (None, "reference") or self.is_plain(self.source))

    def is_screened(self, finding: Finding) -> bool:
        """Return whether capture has shown that the plain code's own dtypes do not explain this failure."""
        variation = self.case.inputs.variation
        if variation is None or not self.is_plain(finding.backend):
            return False
        return variation.kind == "overlap" or (
            variation.kind in ("values", "size") and finding.verdict == "nonfinite"
        )

    def no_reference_text(self) -> str:
        why = self.reference.run.stop_reason("it")
        return f"there is no reference: {why}" if why else "there is no reference"


# Align: the anchor against the reference and against its own repeats, and each other backend against the anchor.


@dataclass(frozen=True)
class _AlignedVerify:
    case: _VerifyCase
    # For each backend, the results that it should have.
    names: dict[str, list[str]] = field(default_factory=dict)
    anchor: dict[str, TensorPair] = field(default_factory=dict)  # By name.
    repeats: dict[str, TensorPair] = field(default_factory=dict)  # By name, where the anchor's runs differ.
    others: dict[tuple[str, str], TensorPair] = field(default_factory=dict)  # By backend and name.

    @property
    def pairs(self) -> list[TensorPair]:
        return [*self.anchor.values(), *self.repeats.values(), *self.others.values()]


def _align_case(case: _VerifyCase) -> _AlignedVerify:
    aligned = _AlignedVerify(case)
    if case.case.inputs.stop_reason("") or not case.runs:
        return aligned
    anchor = case.runs[case.anchor]
    for backend, own in case.runs.items():
        is_anchor = backend == case.anchor
        aligned.names[backend] = _expected_names(
            own.run, (case.reference if is_anchor else anchor).run, mutations=not is_anchor
        )
        for name in aligned.names[backend]:
            if is_anchor:
                aligned.anchor[name] = case.pair_alone(backend, name)
                if (first := _first_run(anchor, name)) is not None:
                    aligned.repeats[name] = case.pair_with(first, backend, name)
            elif case.case.run_id(backend).is_selected(case.only, [name]) and (
                name in anchor or _is_mutation(anchor, own, name)
            ):
                aligned.others[backend, name] = case.pair_with(anchor, backend, name)
    return aligned


def _expected_names(own: Run, model: Run, *, mutations: bool) -> list[str]:
    """Return a run's own results, and those of ``model`` that it should have made too."""
    lacking = (name for name in leaf_names(model) if name not in own and not own.stopped_before(name))
    return leaf_names(own) + [name for name in lacking if mutations or role(name) != MUTATED]


def _first_run(anchor: RunRef, name: str) -> RunRef | None:
    """Return the run without the later values of one result, or None if that result did not vary."""
    run, entry = anchor.run, anchor.run.tensors.get(name)
    if name not in run.varying and not (entry and entry.repeats):
        return None
    tensors = run.tensors | {name: replace(entry, repeats=[])} if entry else {}
    return RunRef(anchor.snapshot, replace(run, tensors=tensors, varying=[]), "its first run")


def _is_mutation(anchor: RunRef, own: RunRef, name: str) -> bool:
    return role(name) == MUTATED and not (anchor.run.stopped_before(name) or own.run.stopped_before(name))


# Annotate: decide what each finding proves, given how the anchor did and where the reference came from.


class _AnchorResult(NamedTuple):
    """How the anchor itself did on one result."""

    alone: Finding
    unstable: str | None = None  # How it varies from run to run, if that is beyond the limit.


def _annotate_case(aligned: _AlignedVerify, checked: Checked) -> list[Finding]:
    case, stored = aligned.case, aligned.case.case
    stopped = _stopped(stored.run_id(), "the case", stored.inputs)
    if stopped or not stored.backends:
        findings = [stopped or make_uncovered(stored.run_id(), "skipped", "no backend ran")]
    else:
        findings = [
            *damaged_inputs(case.snapshot, stored),
            *damaged_references(stored, [case.reference]),
            *_annotate_backends(aligned, checked),
            *unlisted_tensors([(case.snapshot, stored)], ["inputs", "reference", *stored.backends]),
        ]
    return [replace(each, outcome=each.outcome or _OUTCOMES[each.passed]) for each in findings]


def _annotate_backends(aligned: _AlignedVerify, checked: Checked) -> Iterator[Finding]:
    case = aligned.case
    anchors = {name: _anchor_result(aligned, name, checked) for name in aligned.anchor}
    for backend, names in aligned.names.items():
        id = case.case.run_id(backend)
        if id.is_selected(case.only, [*names, *anchors]):
            for each in _about_run(case, id, names):
                yield (
                    as_uncovered(each, "ignored", f"ignored: {each.reason}")
                    if _ignores_all(case, id)
                    else each
                )
        for name in (name for name in names if id.is_selected(case.only, [name])):
            pair, anchor = aligned.others.get((backend, name)), anchors.get(name)
            if backend == case.anchor:
                yield _verify_anchor(case, name, anchors[name])
                continue
            if pair is None or (
                anchor and anchor.alone.verdict == "corrupt" and not _is_mutation(pair.old, pair.new, name)
            ):
                finding = _judge_alone(case, backend, name)
            else:
                finding = _verify_other(case, pair, checked[pair], anchor)
            yield _finish(case, backend, name, finding)


def _stopped(id: TensorId, label: str, run: Run) -> Finding | None:
    reason = run.stop_reason(label)
    if reason is None:
        return None
    return make_finding(id, "error", reason) if run.failure else make_uncovered(id, "skipped", reason)


def _about_run(case: _VerifyCase, id: TensorId, names: list[str]) -> Iterator[Finding]:
    """Yield the findings about a backend's run as a whole."""
    backend = id.backend or ""
    run = case.case.backends[backend]
    if stopped := _stopped(id, backend, run):
        yield stopped
        return
    if skipped := StoredNote.BACKWARD_SKIPPED.find(run):
        yield make_uncovered(id, "skipped", skipped)
    if not names:
        yield make_uncovered(id, "skipped", "it has no results")


def _ignores_all(case: _VerifyCase, id: TensorId) -> bool:
    """Return whether the rules ignore, for this backend, every tensor that any run of the case made."""
    runs = [case.reference.run, *case.case.backends.values()]
    dtypes = {name: entry.dtype for run in runs for name, entry in run.tensors.items()} or {"": ""}
    return all(case.rules.tolerance(id.leaf(name), dtype).ignores for name, dtype in dtypes.items())


def _anchor_result(aligned: _AlignedVerify, name: str, checked: Checked) -> _AnchorResult:
    alone = _annotate_alone(aligned.case, aligned.anchor[name], checked[aligned.anchor[name]])
    if name not in aligned.repeats:
        return _AnchorResult(alone)
    repeated = checked[aligned.repeats[name]]
    alone = with_notes(alone, notes_of_kind(repeated, "varies"), "varies")
    return _AnchorResult(alone, repeated.reason if "nondeterministic" in repeated.problems else None)


def _judge_alone(case: _VerifyCase, backend: str, name: str) -> Finding:
    """Judge a backend against the reference alone, where the anchor turned out to be of no help."""
    pair = case.pair_alone(backend, name)
    return _annotate_alone(case, pair, judge_pair(pair))


def _annotate_alone(case: _VerifyCase, pair: TensorPair, finding: Finding) -> Finding:
    """Leave a result that the reference lacks unverified, unless it is an input that a custom kernel changed."""
    if pair.tolerance.ignores:
        return finding
    finding, reference = unless_rounding_explains(pair, finding), case.reference.run
    mutates = (
        role(pair.name) == MUTATED
        and reference.tensors
        and not reference.failure
        and not case.is_plain(pair.id.backend)
    )
    if not (pair.name in reference or mutates or finding.verdict == "corrupt"):
        if reference.failure:
            advice = _NAME_A_TWIN if case.case.call else _GIVE_A_REFERENCE
            finding = pair.uncovered("inconclusive", case.no_reference_text(), advice)
        else:
            finding = pair.uncovered("skipped", case.no_reference_text())
    return replace(finding, against="reference")


def _verify_anchor(case: _VerifyCase, name: str, result: _AnchorResult) -> Finding:
    """Decide on the anchor's own result. If it may be the reference that is off, the result is left unverified."""
    finding, anchor = result.alone, case.anchor
    if finding.verdict == "corrupt":
        return finding
    if result.unstable:
        finding = _with_unstable_anchor(case, finding, result.unstable)
    elif finding.passed is False and not (case.has_user_limits(anchor, name) or finding.cause == "zero_sign"):
        measured = finding.tolerance is not None and finding.tolerance.noise == "measured"
        limit = "beyond its measured noise" if measured else "past the limit for its dtype"
        said = f"{anchor} is itself {limit}: {finding.reason}"
        # Measured noise allows for the problem's conditioning, so a gross error beyond it has no excuse.
        blamed = (
            case.can_blame(anchor)
            or (measured and finding.problems == ("values",))
            or case.is_screened(finding)
        )
        excused = (case.source == anchor or case.is_plain(anchor)) and not (blamed and _is_gross(finding))
        finding = (
            _unverified(finding, said, _how_to_settle(finding)) if excused else with_warnings(finding, [said])
        )
    return _finish(case, anchor, name, finding)


def _verify_other(
    case: _VerifyCase, pair: TensorPair, relative: Finding, anchor: _AnchorResult | None
) -> Finding:
    """Decide on another backend's result. ``relative`` is its finding against the anchor."""
    # A reference that this backend computed, and that the anchor does not confirm, must not speak for it.
    if case.source == pair.id.backend and anchor is not None and not anchor.alone.passed:
        return replace(judge_pair(replace(pair, reference=None)), against=case.anchor)
    relative = replace(relative, against=case.anchor)
    if anchor is None or relative.assessment is None or not is_measurable(pair.old, pair.new, pair.name):
        return relative
    finding = _verify_values(case, pair, relative, anchor)
    if relative.cause == "aliasing" and finding.passed is not False:  # So does a shared memory.
        return relative
    if "dtype" in relative.problems and "dtype" not in finding.problems:  # That fails however the values did.
        assert relative.old is not None and relative.new is not None
        return with_problem(
            finding, "dtype", f"{case.anchor} gives {relative.old.dtype}, not {relative.new.dtype}"
        )
    return finding


def _verify_values(case: _VerifyCase, pair: TensorPair, relative: Finding, anchor: _AnchorResult) -> Finding:
    backend, name = pair.new.label, pair.name
    if name not in case.reference:
        if anchor.unstable and not _is_beyond_noise(relative):
            return _with_unstable_anchor(case, relative, anchor.unstable)
        if case.max_rel_error is not None:
            held = replace(pair, tolerance=Tolerance(), old_is_exact=True, max_rel_error=case.max_rel_error)
            relative = replace(judge_pair(held), against=case.anchor)
        return with_notes(relative, [f"judged against {case.anchor} alone; {case.no_reference_text()}"])
    by_user = case.has_user_limits(backend, name)
    if anchor.alone.passed and not anchor.unstable and not by_user:
        return relative
    alone = _judge_alone(case, backend, name)
    if alone.passed is not False or by_user or (case.can_blame(case.anchor) and _is_gross(alone)):
        return alone
    if anchor.unstable and not _is_beyond_noise(relative):
        return _with_unstable_anchor(case, alone, anchor.unstable)
    if any(VERDICTS[problem].numeric for problem in relative.problems):
        return relative
    return _unverified(
        alone,
        f"{backend} is no worse than {case.anchor}, but both are past the limit: {alone.reason}",
        _how_to_settle(alone),
    )


def _how_to_settle(finding: Finding) -> str:
    """Return the advice for a result that is past the limit for its dtype. No limit allows an unmatched NaN."""
    return _STATE_A_LIMIT if finding.problems == ("values",) else _CHECK_THE_REFERENCE


def _is_gross(finding: Finding) -> bool:
    used = finding.assessment.limit_used if finding.assessment else None
    by_dtype = finding.tolerance is not None and finding.tolerance.source == "verify"
    return finding.verdict != "values" or not by_dtype or used is None or used > _GROSS


def _is_beyond_noise(relative: Finding) -> bool:
    """Return whether a result is far past limits that already allow for the anchor's own variation."""
    found = relative.assessment
    return (
        relative.passed is False
        and found is not None
        and bool(found.nonfinite or (found.limit_used or 0) > _GROSS)
    )


def _unverified(finding: Finding, reason: str, advice: str) -> Finding:
    return with_warnings(as_uncovered(finding, "inconclusive", reason, advice=advice), [reason])


def _with_unstable_anchor(case: _VerifyCase, finding: Finding, how: str) -> Finding:
    reason = how if finding.backend == case.anchor else f"it is held to {case.anchor}, and {how}"
    if finding.backend == case.anchor and not case.is_plain(case.anchor):
        finding = with_problem(finding, "nondeterministic", reason)
    else:
        finding = _unverified(finding, reason, _REMOVE_THE_VARIATION)
    return replace(finding, outcome="baseline nondeterministic")


def _finish(case: _VerifyCase, backend: str, name: str, finding: Finding) -> Finding:
    """Take back a pass that only shows that a backend agrees with itself, and fail any unwritten memory."""
    is_source = case.source == case.snapshot.manifest.declared_backend(case.case.kernel, backend)
    if finding.passed and is_source and not case.is_plain(backend) and name in case.reference:
        finding = as_uncovered(
            finding,
            "inconclusive",
            f"{backend} is its own reference and is not plain PyTorch, so a bug would be in both",
            advice=_NAME_A_TWIN if case.case.call else _ADD_A_PLAIN_BACKEND,
        )
    if case.source == backend and finding.verdict == "identical" and not _was_widened(case.case, finding):
        said = "proves nothing: in these dtypes the reference is the same computation"
        finding = with_notes(replace(finding, assessment=None), [said])
    finding = _check_slope(case, backend, name, _check_control(case, backend, name, finding))
    if finding.values_fail and case.runs[backend].run.random:
        finding = with_notes(finding, [_OTHER_RANDOM_NUMBERS])
    unwritten = case.runs[backend].unwritten_text(name)
    if unwritten and finding.cause != "unwritten_memory":
        nonfinite = finding.assessment is not None and finding.assessment.nonfinite
        finding = replace(
            with_problem(finding, "nonfinite" if nonfinite else "values", unwritten), outcome=None
        )
    return finding


def _check_control(case: _VerifyCase, backend: str, name: str, finding: Finding) -> Finding:
    """Fail a result that is not what the same backend gave for the same values without the variation."""
    entry, variation = case.runs[backend].run.tensors.get(name), case.case.inputs.variation
    if finding.passed is False or variation is None or entry is None or CONTROL not in entry.parts:
        return finding
    label = f"{backend}/{CONTROL}"
    control = RunRef(case.snapshot, case.case.run(label) or NO_RUN, "its control")
    found = judge_pair(case.pair_with(control, backend, name))
    if found.passed is not False:
        return finding
    reason = (
        found.reason if found.verdict == "corrupt" else f"{_CONTROLS.get(variation.kind)}: {found.reason}"
    )
    return replace(found, reason=reason, against=label)


def _check_slope(case: _VerifyCase, backend: str, name: str, finding: Finding) -> Finding:
    """Hold a gradient to finite differences where they contradict the reference, which then proves nothing."""
    twin = GRAD + name.removeprefix(GRAD_BROADCAST) if role(name) == GRAD_BROADCAST else name
    entry = case.reference.run.tensors.get(twin)
    if (
        entry is None
        or (slope := entry.slope) is None
        or finding.gap == "ignored"
        or finding.verdict == "corrupt"
    ):
        return finding
    own, true = (element_at(run, twin, slope) for run in (case.runs[backend], case.reference))
    if own is None or true is None:
        return finding
    said = f"finite differences of the float64 forward pass give {slope.value:.6g} for {twin}{slope.index}"
    if abs(own - slope.value) < abs(own - true):
        reason = f"{said}, as {backend} does, but the reference has {true:.6g}"
        return _unverified(finding, reason, _CORRECT_THE_REFERENCE)
    if name != twin:
        return finding
    failed = with_problem(finding, "values", f"{said}, but {backend} gives {own:.6g}")
    return replace(failed, cause="finite_differences", outcome=None)


def _was_widened(case: Case, finding: Finding) -> bool:
    """Return whether the reference had more bits than this result: some input was cast up, and it is no float64."""
    dtypes = filter(None, (DTYPES.get(entry.dtype) for entry in case.inputs.tensors.values()))
    widened = any(each.inexact and each.name not in _WIDEST for each in dtypes)
    return widened and not (finding.new is not None and finding.new.dtype in _WIDEST)
