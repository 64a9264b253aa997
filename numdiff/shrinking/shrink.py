"""Shrinking one finding, from its id to a stored case that shows the same fault."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.capture.plan.catalogue import GRAPHS, OPINFO, is_built_in
from numdiff.diagnosis.lookup import pick_finding, resolve_id
from numdiff.errors import NumdiffError
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.verdicts import VERDICTS
from numdiff.shrinking.search import Params, Search, size_axes
from numdiff.shrinking.trials import Symptom, Trials
from numdiff.snapshot.ids import case_key, selects
from numdiff.snapshot.manifest import Case, ids_below
from numdiff.snapshot.reader import Snapshot

# Each capture imports the kernels anew, so many cases share one. Fewer do where each has to be compiled.
_WIDTH, _COMPILED_WIDTH = 16, 8


@dataclass(frozen=True)
class Shrunk:
    """The smallest case that was found."""

    case: Case
    finding: Finding
    neighbour: Params | None  # The nearest case that passes.
    tried: int


def case_to_shrink(snapshot: Snapshot, id: str) -> tuple[Case, str]:
    """Return the case that an id lies in, and the id as it is stored."""
    wanted, only = resolve_id(id, [snapshot])
    cases = [case for case in snapshot.manifest.cases if selects(only, ids_below(case))]
    if len(cases) != 1:
        raise NumdiffError(
            f"{id!r} lies in {len(cases):,} cases: give the id of one finding, as a report has it"
        )
    if cases[0].call:
        raise NumdiffError(
            f"{cases[0].id} is a program's call, whose inputs cannot be made at other sizes: "
            "write a script of it with 'numdiff explain --repro'"
        )
    if not any(_axes(snapshot, cases[0])):
        raise NumdiffError(
            f"{cases[0].id} has no integer axis to shrink: choose a case whose sizes are axes of the sweep, "
            "or write a script of this one with 'numdiff explain --repro'"
        )
    return cases[0], wanted


def _axes(snapshot: Snapshot, case: Case) -> tuple[list[str], str | None]:
    """Return the axes that hold sizes, which a seed or a sample's number is not, and that of a graph's steps."""
    info = snapshot.manifest.kernels.get(case.kernel)
    target = (info and info.target) or ""
    catalogue = target.partition(".")[0] if is_built_in(target) else None
    sizes = size_axes(case.params, ["seed", *(["sample"] if catalogue == OPINFO else [])])
    return sizes, "steps" if catalogue == GRAPHS else None


def _without_variation(snapshot: Snapshot, case: Case, axes: list[str]) -> Params | None:
    """Return the parameters of the ordinary case that has a variation's sizes, or None if it is no variation.

    The size that a variation sets is no axis, so a very long one can be lowered only from there.
    """
    if (variation := case.inputs.variation) is None:
        return None
    params = {axis: text for axis, text in case.params.items() if axis != variation.axis}
    bases = (each for each in snapshot.manifest.cases if (each.kernel, each.params) == (case.kernel, params))
    became: dict[str, set[int]] = defaultdict(set)
    for name, entry in next(bases, case).inputs.tensors.items():
        for old, new in zip(entry.shape, case.inputs.tensors.get(name, entry).shape, strict=False):
            became[str(old)].add(new)
    # The sweep cannot give one of two equal axes a size of its own.
    sizes = {old: str(min(new)) for old, new in became.items() if len(new) == 1}
    return params | {
        axis: "x".join(sizes.get(each, each) for each in params[axis].split("x")) for axis in axes
    }


def shrink(
    trials: Trials, id: str, scratch: Path, output: Callable[[], Path], improved: Callable[[Params], None]
) -> Shrunk:
    """Shrink the finding with this id. ``output`` gives the folder for the smallest case, once that is known."""
    case, folder = trials.case, scratch / "trial"
    symptom = _symptom(trials, id, folder)
    backends = [symptom.finding.backend, symptom.finding.against]
    trials = replace(trials, backends=[name for name in case.backends if name in backends])
    if trials.old is None and trials.results([case.params], symptom, folder) != ["fails"]:
        raise NumdiffError(
            f"{symptom.finding.id} does not fail in that way when it runs again here: "
            "use the kernels, --python, --device and --tf32 that it was captured with"
        )
    compiles = any(
        launch.kind != "library"
        for name in trials.backends
        if (code := case.backends[name].code)
        for launch in code.kernels
    )
    axes, steps = _axes(trials.snapshot, case)
    start = case.params
    plain = _without_variation(trials.snapshot, case, axes)
    if plain is not None and trials.results([plain], symptom, folder) == ["fails"]:
        improved(start := plain)
    search = Search(
        start,
        lambda cases: trials.results(cases, symptom, folder),
        axes,
        steps,
        width=_COMPILED_WIDTH if compiles else _WIDTH,
        improved=improved,
    )
    best = search.shrink()
    swept = [each.params for each in trials.snapshot.manifest.cases if each.kernel == case.kernel]
    neighbour = search.neighbour(swept)
    if neighbour is None and (variation := case.inputs.variation) and variation.axis in best:
        plain = {axis: text for axis, text in best.items() if axis != variation.axis}
        neighbour = plain if trials.results([plain], symptom, folder) == ["passes"] else None
    comparison = trials.judge([best], output())
    finding = symptom.shown_in(comparison, case_key(best))
    if finding is None:
        raise NumdiffError(
            f"{case_key(best)} failed once, but not when it ran again: the fault depends on more than the case. "
            "Capture it with a larger --repeat, and shrink that"
        )
    return Shrunk(comparison.new.manifest.cases[0], finding, neighbour, len(search.results))


def _symptom(trials: Trials, id: str, folder: Path) -> Symptom:
    """Return how the finding fails: in the stored snapshot, or for a comparison when both sides run it again."""
    comparison: Comparison
    if trials.old is None:
        comparison = trials.verify(trials.snapshot, (trials.case.id,))
        advice = "for a finding of compare, give --old-python or --old-target"
    else:
        comparison = trials.judge([trials.case.params], folder.with_name("first"))
        advice = "that is when both sides run it again, so check that they are the ones that were compared"
    finding = pick_finding(comparison, id)
    if finding.passed is not False and finding.gap != "inconclusive":
        raise NumdiffError(
            f"{finding.id} does not fail in {comparison.command}: it is {finding.verdict}; {advice}"
        )
    if not VERDICTS[finding.verdict].about_kernel:
        raise NumdiffError(
            f"there is nothing to shrink: {finding.verdict!r} is about the snapshots, not the kernel"
        )
    return Symptom.of(comparison, finding)
