"""Joining what a program's processes collected, and fitting it into the budget."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.capture.calls.targets import is_function, parse_target, picks_operator
from numdiff.capture.plan.calls import result_bytes
from numdiff.collecting.spool import (
    CASE_SHARE,
    JOURNAL_SUFFIX,
    OVER_BUDGET,
    SHARED_FROM,
    STARTUP,
    TOO_LARGE,
    CollectRequest,
)
from numdiff.collecting.tally import Tally, read_tally
from numdiff.snapshot.manifest import Case, KernelInfo
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.serde import from_json
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.writing.local import new_manifest
from numdiff.text import counted, listed

_NAMED = 3


@dataclass(frozen=True)
class Collection:
    """The calls that are to be captured."""

    snapshot: Snapshot  # Its cases have only their inputs, which lie in the spool.
    device: str  # The kind.
    targets: list[str]  # The functions and modules that the cases need.
    import_path: list[str]  # The program's, if there are any targets.
    unseen: list[str]  # A sentence for each kind of process or code whose calls could not even be counted.
    left_out: list[str]  # Likewise for the calls that were seen.
    unmatched: list[str]  # A sentence for each option that picked nothing that the program called.


def select_calls(spool: Path, request: CollectRequest, device: str | None) -> Collection:
    """Return the calls on one kind of device that fit the budget. By default it is any accelerator that was used."""
    spooled, total = _read_cases(spool), read_tally(spool)
    distinct = {case.id: case for case in reversed(spooled)}  # The lowest rank's inputs are kept.
    cases = [_counted(distinct[each], total) for each in dict.fromkeys(case.id for case in spooled)]
    kind = device or next((str(case.device) for case in cases if case.device != "cpu"), "cpu")
    here = [case for case in cases if case.device == kind] or cases  # Or they all move to that device.
    fitting = {case.id: fitted for case in here if (fitted := _within(case, request.max_bytes // CASE_SHARE))}
    chosen = _choose(list(fitting.values()), total.elementwise, request)
    present = set(map(id, here))
    elsewhere = f"calls on another device than {kind}, which --device chooses"
    for case in cases:
        if case.id not in chosen and case.call:
            reason = OVER_BUDGET if case.id in fitting else TOO_LARGE if id(case) in present else elsewhere
            total.left_out[reason][case.kernel] += case.call.count
    reduced = Counter(case.kernel for case in here if case.id in chosen and fitting[case.id] is not case)
    kept = sorted((case for case in fitting.values() if case.id in chosen), key=lambda case: case.kernel)
    kernels_kept = dict.fromkeys(case.kernel for case in kept)
    infos = {
        name: KernelInfo([], target=total.definers.get(name), calls=total.calls.get(name))
        for name in kernels_kept
    }
    folder = LocalFolder(str(spool))
    manifest = replace(new_manifest(kernels=infos, cases=kept), complete=True)
    functions = [each for each in request.functions if any(map(parse_target(each).picks, kernels_kept))]
    imported = {parse_target(each).source for each in functions}
    modules = [info.target for info in infos.values() if info.target and info.target not in imported]
    import_path = [
        each for each in total.import_path if Path(each) != spool / STARTUP and Path(each).exists()
    ]
    return Collection(
        Snapshot("the collected calls", manifest, SafetensorsStore(folder), folder),
        kind,
        list(dict.fromkeys([*modules, *functions])),
        import_path if modules or functions else [],
        total.unseen,
        list(_left_out(total, reduced)),
        list(_unmatched(request, total)),
    )


def _read_cases(spool: Path) -> list[Case]:
    """Return every process's cases, in the order of their ranks. A line that was cut short is ignored."""
    journals = sorted(spool.glob(f"*{JOURNAL_SUFFIX}"))
    lines = (line for journal in journals for line in journal.read_bytes().split(b"\n")[:-1])
    return [from_json(Case, json.loads(line)) for line in lines]


def _counted(case: Case, total: Tally) -> Case:
    return replace(case, call=case.call and replace(case.call, count=total.counts.get(case.id, 1)))


def _bytes_beside(case: Case, stored: set[str]) -> int:
    """Return about how many bytes a case adds to a snapshot that has the inputs with these keys."""
    assert case.call is not None
    sizes = {entry.key: entry.nbytes for entry in case.inputs.tensors.values()}
    new = sum(size for key, size in sizes.items() if key not in stored or size < SHARED_FROM)
    return new + result_bytes(case.inputs, case.call)


def _within(case: Case, limit: int) -> Case | None:
    """Return the case, without the gradients of its largest inputs if it is over the limit, or None if it stays so."""
    while _bytes_beside(case, set()) > limit:
        tensors = case.inputs.tensors
        largest = max((entry.nbytes for entry in tensors.values() if entry.requires_grad), default=None)
        if largest is None:
            return None
        fixed = {
            name: replace(each, requires_grad=False)
            for name, each in tensors.items()
            if each.nbytes >= largest
        }
        case = replace(case, inputs=replace(case.inputs, tensors=tensors | fixed))
    return case


def _choose(cases: list[Case], elementwise: set[str], request: CollectRequest) -> set[str]:
    """Return the ids of the cases that fit the budget.

    Functions come before operators. Each kernel first gets one case, and further cases of elementwise operators come
    last. Otherwise cases go by their cost for each call that they stand for, times how many their kernel has by then.
    """
    least = request.max_bytes / request.max_cases  # A small case still uses up its share of --max-cases.
    costs = {
        case.id: max(_bytes_beside(case, set()), least) / (case.call.count if case.call else 1)
        for case in cases
    }
    turns, taken = {}, Counter[str]()
    for case in sorted(cases, key=lambda case: costs[case.id]):
        taken[case.kernel] += 1
        turns[case.id] = (
            not is_function(case.kernel),
            taken[case.kernel] > 1,
            case.kernel in elementwise,
            costs[case.id] * taken[case.kernel],
        )
    chosen: set[str] = set()
    stored: set[str] = set()
    room = request.max_bytes
    for case in sorted(cases, key=lambda case: turns[case.id]):
        if len(chosen) < request.max_cases and (size := _bytes_beside(case, stored)) <= room:
            room -= size
            chosen.add(case.id)
            stored.update(entry.key for entry in case.inputs.tensors.values())
    return chosen


def _left_out(total: Tally, reduced: Counter[str]) -> Iterator[str]:
    def most_frequent(kernels: dict[str, int]) -> str:
        return listed([kernel for kernel, _ in Counter(kernels).most_common()], _NAMED)

    if total.compiled_graphs:
        yield f"the kernels that torch.compile generated: {counted(total.compiled_graphs, 'graph')}"
    for reason, kernels in sorted(
        total.left_out.items(), key=lambda item: item[0] not in (TOO_LARGE, OVER_BUDGET)
    ):
        yield f"{reason}: {counted(sum(kernels.values()), 'call')} of {most_frequent(kernels)}"
    if reduced:
        cases = counted(reduced.total(), "case")
        yield f"gradients that are too large for --max-size: in {cases} of {most_frequent(reduced)}"


def _unmatched(request: CollectRequest, total: Tally) -> Iterator[str]:
    called = [*total.calls, *(kernel for kernels in total.left_out.values() for kernel in kernels)]
    outside = " outside torch.compile" * bool(total.compiled_graphs)
    for text in request.functions:
        if not any(map(parse_target(text).picks, called)):
            kinds = "Python function, autograd Function or custom_op"
            yield f"--function {text} matches no {kinds} that the program called{outside}"
    for glob in request.operators:
        if glob != "*" and not any(picks_operator(glob, each) for each in called if not is_function(each)):
            yield f"--ops {glob} matches no operator that the program called{outside}"
