"""The checks of ``verify`` that need no second implementation: controls, and finite differences."""

from dataclasses import replace

from numdiff.judge.modes.verifying.case import VerifyCase, is_far_off
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.properties import element_at
from numdiff.judge.results import Finding, as_unverified, with_problem
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, role
from numdiff.snapshot.manifest import CONTROL, NO_RUN
from numdiff.snapshot.reader import RunRef

# What a result's difference from its control shows, by the name of the variation or else its kind.
_CONTROLS = {
    "layout": "it is not what the same values give when they are contiguous",
    "overlap": "it is not what the same values give when they share no memory",
    "history": "it depends on the calls before it",
    "before_another_call": "a later call changes it",
}
_CORRECT_THE_REFERENCE = "give the kernel a reference= whose gradient is right"


def check_control(case: VerifyCase, backend: str, name: str, finding: Finding) -> Finding:
    """Fail a result that is not what the same backend gave for the same values without the variation."""
    entry, variation = case.runs[backend].run.tensors.get(name), case.case.inputs.variation
    if variation is None or entry is None or CONTROL not in entry.parts:
        return finding
    if finding.outcome == "baseline nondeterministic":  # It is reported as that, and may be so by design.
        return finding
    if finding.passed is False and variation.kind != "history":  # There the control tells the cause.
        return finding
    label = f"{backend}/{CONTROL}"
    control = RunRef(case.snapshot, case.case.run(label) or NO_RUN, "its control")
    pair = case.pair_with(control, backend, name)
    found = judge_pair(pair)
    if found.passed and found.verdict != "identical" and name in case.reference:
        # The reference may have the same fault, and the control's distance from it would then excuse any other.
        alone = judge_pair(replace(case.pair_alone(backend, name), new=control))
        found = judge_pair(replace(pair, reference=None)) if is_far_off(alone) else found
    if found.passed is not False:
        return finding
    shown = _CONTROLS.get(variation.name) or _CONTROLS.get(variation.kind)
    reason = found.reason if found.verdict == "corrupt" else f"{shown}: {found.reason}"
    return replace(found, reason=reason, against=label)


def check_slope(case: VerifyCase, backend: str, name: str, finding: Finding) -> Finding:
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
        return as_unverified(finding, reason, _CORRECT_THE_REFERENCE)
    if name != twin:
        return finding
    failed = with_problem(finding, "values", f"{said}, but {backend} gives {own:.6g}")
    return replace(failed, cause="finite_differences", outcome=None)
