"""The cases of a request, in order, each with its backends and its folder. Runs in the worker."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from numdiff.capture.kernel import Kernel, rules_of
from numdiff.capture.layouts import LAYOUTS
from numdiff.capture.request import Job, Request
from numdiff.capture.sweep import MAX_CASES, Point, grids_of, points_of, too_many
from numdiff.errors import NumdiffError, unknown
from numdiff.rule import stated
from numdiff.snapshot.keys import Names, case_identity, case_key, join_id
from numdiff.snapshot.manifest import RESERVED_NAMES, KernelInfo


@dataclass(frozen=True)
class Task:
    """A job, with the objects that cannot travel between processes."""

    job: Job
    kernel: Kernel
    point: Point
    layout: str | None

    @property
    def seed(self) -> str:
        """It follows neither the order of cases or axes, nor the layout."""
        return case_identity(self.kernel.name, case_key(self.point.texts))


def plan_tasks(kernels: list[Kernel], request: Request, *, on_cpu: bool) -> list[Task]:
    if request.held:
        return _held_tasks(kernels, request)
    grids = {kernel: grids_of(kernel, request.size) for kernel in kernels}
    _require_known("backend", request.backends, [name for kernel in kernels for name in kernel.backends])
    _require_known(
        "axis", list(request.axes), [axis for each in grids.values() for grid in each for axis in grid]
    )
    tasks: list[Task] = []
    folders = Names(RESERVED_NAMES)
    for kernel in kernels:
        if backends := chosen_backends(kernel, request, on_cpu=on_cpu):
            case_folders = Names()
            for point, layout, params in _variants(points_of(kernel, grids[kernel], request), request):
                key = case_key(params) if point.texts else ""
                folder = folders[kernel.name] + (f"/{case_folders[key]}" if key else "")
                tasks.append(
                    Task(Job(len(tasks), kernel.name, key, params, backends, folder), kernel, point, layout)
                )
        if len(tasks) > MAX_CASES:
            raise too_many("these kernels have at least", len(tasks))
    if not tasks:
        raise NumdiffError("no case is left to run: the kernels exclude every combination that was asked for")
    return tasks


def _held_tasks(kernels: list[Kernel], request: Request) -> list[Task]:
    """Those of a baseline's cases and backends that still exist. The comparison finds the others missing."""
    tasks: list[Task] = []
    left, folders = dict(request.held), Names(RESERVED_NAMES)
    for kernel in kernels:
        case_folders = Names()
        for point, layout, params in _ever_chosen(kernel, request):
            held = left.pop(case_identity(kernel.name, case_key(params)), None)
            if held and (backends := [name for name in kernel.backends if name in held.backends]):
                key = case_key(params) if point.texts else ""
                folder = folders[kernel.name] + (f"/{case_folders[key]}" if key else "")
                job = Job(len(tasks), kernel.name, key, params, backends, folder)
                tasks.append(Task(job, kernel, point, layout))
    return tasks


def _ever_chosen(kernel: Kernel, request: Request) -> Iterator[tuple[Point, str | None, dict[str, str]]]:
    """A sweep that has grown at its front must not push a case out, so ``--num-inputs`` is a last resort."""
    for choice in request.choices:
        grids = grids_of(kernel, choice.size)
        chosen = Request(axes=choice.axes, layouts=choice.layouts)
        for limit in (None, choice.num_inputs):
            try:
                points = points_of(kernel, grids, replace(chosen, num_inputs=limit))
            except NumdiffError:
                if not choice.axes and limit == choice.num_inputs:  # Else a --set value may be gone.
                    raise
            else:
                yield from _variants(points, chosen)
                break


def unheld_cases(kernels: list[Kernel], request: Request) -> dict[str, str]:
    """The ids, by slot, of the cases that a baseline's own options would choose now, and that are not to be run."""
    found = {}
    for kernel, choice in itertools.product(kernels, request.choices):
        chosen = Request(axes=choice.axes, num_inputs=choice.num_inputs, layouts=choice.layouts)
        with contextlib.suppress(NumdiffError):  # A --set value may be gone.
            for _, _, params in _variants(points_of(kernel, grids_of(kernel, choice.size), chosen), chosen):
                found[case_identity(kernel.name, case_key(params))] = join_id(kernel.name, case_key(params))
    return {slot: id for slot, id in found.items() if slot not in request.held}


def request_for(job: Job, request: Request) -> Request:
    """With the passes that a baseline holds of this case."""
    held = request.held.get(case_identity(job.kernel, case_key(job.params)))
    if held is None:
        return request
    return replace(request, mode=held.mode, broadcast=held.broadcast, configs=held.configs)


def _require_known(what: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(what, name, known)


def chosen_backends(kernel: Kernel, request: Request, *, on_cpu: bool) -> list[str]:
    if request.backends:
        return [name for name in kernel.backends if name in request.backends]
    slow = kernel.slow_backends if on_cpu and request.size == "quick" else ()
    return [name for name in kernel.backends if name not in slow] or list(kernel.backends)


def _variants(points: list[Point], request: Request) -> Iterator[tuple[Point, str | None, dict[str, str]]]:
    for point in points:
        yield point, None, point.texts
        axis = "input_layout" if "layout" in point.texts else "layout"
        for layout in LAYOUTS if request.layouts else ():
            yield point, layout, {**point.texts, axis: layout}


def describe_kernel(kernel: Kernel, target: str) -> KernelInfo:
    first = next(iter(kernel.backends))
    reference = None if kernel.reference is False else first if kernel.reference is None else "reference"
    return KernelInfo(list(kernel.backends), reference, [stated(rule) for rule in rules_of(kernel)], target)
