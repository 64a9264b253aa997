"""Whether two captures of a case had the same inputs."""

from collections.abc import Collection
from dataclasses import dataclass, field

from numdiff.errors import DamagedError
from numdiff.judge.assessment import Pair
from numdiff.judge.finding import Finding
from numdiff.judge.jobs import Job, together
from numdiff.judge.layouts import align, shape_mismatch
from numdiff.judge.remarks import edits, is_edited, layout_change
from numdiff.judge.runs import Place, View, side_text
from numdiff.judge.selection import leaf_names
from numdiff.rule import Rule
from numdiff.snapshot.ids import OUTPUT, PARAM, UPSTREAM, role
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reader import Snapshot

_BITWISE = Rule(exact=True)
_LISTED = 3


@dataclass
class Inputs:
    """How the inputs of one case differ, each by its name."""

    forward: dict[str, str] = field(default_factory=dict)
    upstream: dict[str, str] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)
    consequences: list[str] = field(default_factory=list)  # Upstream gradients that changed with an output.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def changed_outputs(old: Case, new: Case) -> set[str]:
    """Those that a backend lost, or now gives in another dtype or shape. Each has a failing finding of its own."""
    changed = set()
    for backend in old.backends.keys() & new.backends.keys():
        run = new.backends[backend]
        for name, was in old.backends[backend].tensors.items():
            now = run.tensors.get(name)
            if role(name) == OUTPUT and (now is None or (was.dtype, was.shape) != (now.dtype, now.shape)):
                changed.add(name)
    return changed


def compare_inputs(old: View, new: View, changed: Collection[str] = ()) -> Job[Inputs]:
    """A weight that one side lacks came or went with a module. If it matters, the results show it.

    An upstream gradient is drawn to fit its output, so it changes with one of the ``changed`` outputs. That is no
    fault of the inputs, and the gradients are judged, as they are in a replay.
    """
    every = dict.fromkeys(leaf_names(old.run) + leaf_names(new.run))
    names = [name for name in every if role(name) != PARAM or (name in old and name in new)]
    inputs = Inputs(notes=[f"in new: {note}" for note in new.run.notes if note not in old.run.notes])
    if len(names) < len(every):
        inputs.notes.append(
            f"only one side has {min(every.keys() - names)}" + " and more" * (len(every) - len(names) > 1)
        )
    yield from together(_record(inputs, old, new, name) for name in names)
    for output in sorted(changed):
        if (name := f"{UPSTREAM}.{output}") in inputs.upstream and _form(old, name) != _form(new, name):
            inputs.consequences.append(
                f"{output} changed, and with it {name}, which {inputs.upstream.pop(name)}"
            )
    return inputs


def _form(view: View, name: str) -> object:
    entry = view.run.tensors.get(name)
    return entry and (entry.dtype, entry.shape)


def _record(inputs: Inputs, old: View, new: View, name: str) -> Job[None]:
    try:
        difference = yield from _difference(old, new, name)
    except DamagedError as error:
        inputs.damaged[name] = str(error)
        return
    if difference:
        (inputs.upstream if role(name) == UPSTREAM else inputs.forward)[name] = difference
        inputs.warnings += [f"input {name} was {edit}" for edit in edits(name, old, new)]
    elif name in old.run.unread:
        inputs.notes.append(f"input {name} was not compared: {old.run.unread[name]}")
    elif name in old.run.tensors:
        changes = layout_change(old.run.tensors[name], new.run.tensors[name])
        inputs.notes += [f"input {name} has the same values, but its {change}" for change in changes]


def _difference(old: View, new: View, name: str) -> Job[str | None]:
    if name not in old or name not in new:
        return f"is only in {old.label if name in old else new.label}"
    if name not in old.run.tensors or name not in new.run.tensors:
        was, now = old.side(name), new.side(name)
        return None if repr(was) == repr(now) else f"was {side_text(was)} and is {side_text(now)}"
    first, second = old.tensor(name), new.tensor(name)
    if first.array.dtype is not second.array.dtype:
        return f"was {first.array.dtype.name} and is {second.array.dtype.name}"
    if mismatch := shape_mismatch(first, second):
        return f"has another shape ({mismatch})"
    first, second = align([first, second])
    (assessment,) = yield [Pair(first.array, second.array, rule=_BITWISE)]
    if assessment.verdict == "corrupt":
        raise DamagedError(assessment.reason)
    if assessment.problems:
        return f"differs in {assessment.exceeding:,} of {first.array.size:,} elements"
    # As after a replay of a damaged file: equal now, but not when each side's results were made.
    differed = old.run.tensors[name].digest != new.run.tensors[name].digest
    edited = [view.label for view in (old, new) if differed and is_edited(view, name)]
    return f"changed after capture in {' and '.join(edited)}" if edited else None


def inputs_finding(place: Place, inputs: Inputs, old: Snapshot, new: Snapshot) -> Finding:
    """The one finding of a case whose inputs differ."""
    differences = [f"{name} {how}" for name, how in (inputs.forward or inputs.upstream).items()]
    if len(differences) > _LISTED:
        differences[_LISTED:] = [f"and {len(differences) - _LISTED:,} more"]
    what = "the inputs differ, so the case says nothing"
    if not inputs.forward:
        what = "the upstream gradients differ, so the gradients from them say nothing"
    reason = f"{what}: {'; '.join(differences)}"
    return place.finding(None, "inputs", reason, command=_replay(old, new), warnings=tuple(inputs.warnings))


def _replay(old: Snapshot, new: Snapshot) -> tuple[str, ...]:
    if old.manifest.kind != "capture" or new.manifest.kind != "capture":
        return ()
    targets = dict.fromkeys(info.target for info in new.manifest.kernels.values() if info.target)
    named = [f"./{target}" if target.startswith("-") else target for target in targets]
    return ("numdiff", "capture", *named, *_options(new), "--inputs-from", old.location)


def _options(new: Snapshot) -> list[str]:
    """Those that the replay would not take from old. With no ``-o`` it gets a new folder, and replaces nothing."""
    backends, mode = new.manifest.request.get("backends"), new.manifest.request.get("mode")
    chosen = (
        [word for name in backends for word in ("--backend", str(name))] if isinstance(backends, list) else []
    )
    return chosen + (["--mode", mode] if mode in ("fwd", "bwd") else [])
