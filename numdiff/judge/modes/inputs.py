"""Finding out whether two captures of a case had the same inputs."""

import math
from dataclasses import dataclass, field

from numdiff.capture_options import replay_flags
from numdiff.errors import NumdiffError
from numdiff.judge.check import edit_warnings, layout_changes
from numdiff.judge.pairs import CasePair, RunPair, TensorPair
from numdiff.judge.pipeline import Checked
from numdiff.judge.policy.rules import Tolerance
from numdiff.judge.results import Finding, make_finding, with_warnings
from numdiff.rule import Rule
from numdiff.snapshot.ids import OUTPUT, UPSTREAM, is_upstream, is_weight, role
from numdiff.snapshot.integrity import is_edited
from numdiff.snapshot.manifest import Run
from numdiff.snapshot.reader import RunRef, Snapshot, stored_options
from numdiff.snapshot.tensors import spec_text
from numdiff.text import shorten

_BITWISE = Tolerance(rule=Rule(exact=True))


@dataclass(frozen=True, slots=True)
class AlignedInputs:
    """The inputs of one case on both sides."""

    cases: CasePair
    runs: RunPair
    pairs: dict[str, TensorPair]  # By name, for those that are tensors on both sides.


@dataclass(slots=True)
class InputDiff:
    """How the inputs of one case differ. Each dict gives a phrase for an input's name."""

    forward: dict[str, str] = field(default_factory=dict)
    upstream: dict[str, str] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)
    consequences: list[str] = field(default_factory=list)  # Upstream gradients that changed with an output.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def align_inputs(cases: CasePair) -> AlignedInputs:
    """Pair the input tensors of a case that both sides have. They must be equal bit for bit."""
    runs = cases.run("inputs")
    names = (name for name in runs.old.run.tensors if name in runs.new.run.tensors)
    return AlignedInputs(
        cases,
        runs,
        {name: TensorPair(runs.id.leaf(name), runs.old, runs.new, None, _BITWISE) for name in names},
    )


def diff_inputs(aligned: AlignedInputs, checked: Checked) -> InputDiff:
    """Sort the differences between the inputs by what they make meaningless.

    A weight that one side lacks came or went with a module. If that matters, the results show it. An upstream
    gradient is drawn to fit its output, so it changes when that output's dtype or shape does. That is no fault of
    the inputs, and the gradients are still judged.
    """
    old, new, every = aligned.runs.old, aligned.runs.new, aligned.runs.names()
    plain = {*old.run.values, *new.run.values}  # These are always the user's, whatever their names.
    names = [name for name in every if name in plain or not is_weight(name) or (name in old and name in new)]
    diff = InputDiff(notes=new_notes(old.run, new.run))
    if len(names) < len(every):
        diff.notes.append(
            f"only one side has {' '.join(shorten(sorted(set(every) - set(names)), 1, 'and more'))}"
        )
    for name in names:
        finding = checked[aligned.pairs[name]] if name in aligned.pairs else None
        if finding and finding.verdict == "corrupt":
            diff.damaged[name] = finding.reason or ""
        elif how := _tensor_difference(old, new, finding) if finding else _value_difference(old, new, name):
            (diff.upstream if is_upstream(name) and name not in plain else diff.forward)[name] = how
            diff.warnings += [f"input {name} was {edit}" for edit in edit_warnings(name, old, new)]
        elif name in old.run.unread:
            diff.notes.append(f"input {name} was not compared: {old.run.unread[name]}")
        elif finding:
            changes = layout_changes(old.run.tensors[name], new.run.tensors[name])
            diff.notes += [f"input {name} has the same values, but its {change}" for change in changes]
    for output in sorted(_changed_outputs(aligned.cases)) if diff.upstream else ():
        name = f"{UPSTREAM}.{output}"
        if name in diff.upstream and _form(old, name) != _form(new, name):
            diff.consequences.append(f"{output} changed, and with it {name}, which {diff.upstream.pop(name)}")
    return diff


def new_notes(old: Run, new: Run) -> list[str]:
    """Return the stored notes that only new's run has."""
    return [f"in new: {note}" for note in new.notes if note not in old.notes]


def _value_difference(old: RunRef, new: RunRef, name: str) -> str | None:
    if name not in old or name not in new:
        return f"is only in {old.label if name in old else new.label}"
    digests = old.run.unread_digests.get(name), new.run.unread_digests.get(name)
    if all(digests) and digests[0] != digests[1]:
        return "could not be read, and its bytes differ"
    was, now = old.spec(name), new.spec(name)
    return None if repr(was) == repr(now) else f"was {spec_text(was)} and is {spec_text(now)}"


def _tensor_difference(old: RunRef, new: RunRef, finding: Finding) -> str | None:
    name = finding.name or ""
    if "dtype" in finding.problems and finding.old and finding.new:
        return f"was {finding.old.dtype} and is {finding.new.dtype}"
    if "shape" in finding.problems:
        return f"has another shape ({finding.reason})"
    if finding.values_fail and finding.assessment and finding.operands:
        return (
            f"differs in {finding.assessment.exceeding:,} of {math.prod(finding.operands.shape):,} elements"
        )
    # After a replay of a damaged file the inputs are equal now, but were not when each side's results were made.
    differed = old.run.tensors[name].digest != new.run.tensors[name].digest
    edited = [side.label for side in (old, new) if differed and is_edited(side, name)]
    return f"changed after capture in {' and '.join(edited)}" if edited else None


def _changed_outputs(cases: CasePair) -> set[str]:
    """Return the outputs that a backend lost, or now gives in another dtype or shape. Each fails by itself."""
    return {
        name
        for runs in cases.runs()
        for name in runs.old.run.tensors
        if role(name) == OUTPUT and not runs.new.is_absent and _form(runs.old, name) != _form(runs.new, name)
    }


def _form(side: RunRef, name: str) -> object:
    entry = side.run.tensors.get(name)
    return entry and (entry.dtype, entry.shape)


def inputs_finding(cases: CasePair, diff: InputDiff) -> Finding:
    """Return the one finding of a case whose inputs differ."""
    differences = shorten([f"{name} {how}" for name, how in (diff.forward or diff.upstream).items()], 3)
    what = "the inputs differ, so the case says nothing"
    if not diff.forward:
        what = "the upstream gradients differ, so the gradients from them say nothing"
    reason, command = f"{what}: {'; '.join(differences)}", _replay_command(*cases.snapshots)
    if any(is_edited(cases.run("inputs").old, name) for name in (*diff.forward, *diff.upstream)):
        # A replay would only read the same damage again.
        reason, command = f"{reason}. First restore old from a copy, or make it again", ()
    return with_warnings(make_finding(cases.case.run_id(), "inputs", reason, command=command), diff.warnings)


def _replay_command(old: Snapshot, new: Snapshot) -> tuple[str, ...]:
    """Return the command that captures new again on old's inputs. It names no output, so it replaces nothing."""
    if old.manifest.kind != "capture" or new.manifest.kind != "capture":
        return ()
    targets = dict.fromkeys(info.target for info in new.manifest.kernels.values() if info.target)
    named = [f"./{target}" if target.startswith("-") else target for target in targets]
    try:
        flags = replay_flags(stored_options(new)[0])
    except NumdiffError:  # A damaged record of the options must not stop the comparison.
        flags = []
    return ("numdiff", "capture", *named, *flags, "--inputs-from", old.location)
