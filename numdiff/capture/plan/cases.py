"""Listing the cases to capture, in order, each with its backends and its folder. This runs in the worker."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from numdiff.capture.kernel import Kernel, rules_of
from numdiff.capture.plan.sweep import MAX_CASES, SweepPoint, grids_of, points_of, too_many, variation_axis
from numdiff.capture.plan.variations import variations_of
from numdiff.capture.protocol import CaseJob
from numdiff.capture_options import CaptureOptions, values_in
from numdiff.errors import NumdiffError, unknown
from numdiff.rule import stated
from numdiff.snapshot.ids import FileNames, case_identity, case_key, join_id
from numdiff.snapshot.manifest import RESERVED_NAMES, Entry, KernelInfo, Variation


@dataclass(frozen=True)
class CaseTask:
    """A job, together with the objects that cannot travel between processes."""

    job: CaseJob
    kernel: Kernel
    point: SweepPoint
    layout: str | None  # Of every input that is made, and of the upstream gradients.
    variation: Variation | None = None

    @property
    def seed(self) -> str:
        """The seed of the case's inputs. It depends on neither the order of cases or axes, nor the variation."""
        return case_identity(self.kernel.name, case_key(self.point.texts))


class _Variant(NamedTuple):
    """A point of a sweep, or one of the cases that ``--layouts`` or ``--thorough`` adds to it."""

    point: SweepPoint
    params: dict[str, str]
    layout: str | None = None
    variation: Variation | None = None

    def task(
        self, index: int, kernel: Kernel, backends: list[str], folder: str, folders: FileNames
    ) -> CaseTask:
        key = case_key(self.params) if self.point.texts else ""
        folder += f"/{folders[key]}" if key else ""
        job = CaseJob(
            index, kernel.name, key, self.params, backends, folder, is_variation=bool(self.variation)
        )
        return CaseTask(job, kernel, self.point, self.layout, self.variation)


def plan_tasks(kernels: list[Kernel], request: CaptureOptions, *, on_cpu: bool) -> list[CaseTask]:
    """Return a task for each case that the options choose."""
    if request.held:
        return _baseline_tasks(kernels, request)
    grids = {kernel: grids_of(kernel, request.size) for kernel in kernels}
    _require_known("backend", request.backends, [name for kernel in kernels for name in kernel.backends])
    every = [grid for each in grids.values() for grid in each]
    axes, added = [axis for grid in every for axis in grid], list(map(variation_axis, every))
    if not request.thorough and (
        axis := next((each for each in request.axes if each in added), None)
    ) not in (None, *axes):
        raise NumdiffError(
            f"--set {axis}= chooses among the variations of --thorough, so it needs that option"
        )
    _require_known("axis", list(request.axes), axes + added * request.thorough)
    tasks: list[CaseTask] = []
    folders = FileNames(RESERVED_NAMES)
    for kernel in kernels:
        if backends := chosen_backends(kernel, request, on_cpu=on_cpu):
            case_folders = FileNames()
            for variant in _variants(kernel, points_of(kernel, grids[kernel], request), request):
                tasks.append(variant.task(len(tasks), kernel, backends, folders[kernel.name], case_folders))
                if len(tasks) > MAX_CASES and variant.variation:
                    break
        if len(tasks) > MAX_CASES:
            raise too_many("these kernels have at least", len(tasks))
    if not tasks:
        raise NumdiffError("no case is left to run: the kernels exclude every combination that was asked for")
    return tasks


def _baseline_tasks(kernels: list[Kernel], request: CaptureOptions) -> list[CaseTask]:
    """Return tasks for those of a baseline's cases and backends that still exist. The others will be found missing."""
    tasks: list[CaseTask] = []
    left, folders = dict(request.held), FileNames(RESERVED_NAMES)
    for kernel in kernels:
        case_folders = FileNames()
        for variant in _baseline_points(kernel, request):
            held = left.pop(case_identity(kernel.name, case_key(variant.params)), None)
            if held and (backends := [name for name in kernel.backends if name in held.backends]):
                tasks.append(variant.task(len(tasks), kernel, backends, folders[kernel.name], case_folders))
    return tasks


def _baseline_points(kernel: Kernel, request: CaptureOptions) -> Iterator[_Variant]:
    """Yield every point that a baseline's options could choose.

    ``--num-inputs`` is a last resort, so that a sweep which has grown at its front does not push a case out.
    """
    for choice in request.choices:
        grids = grids_of(kernel, choice.size)
        for limit in (None, choice.num_inputs):
            try:
                points = points_of(kernel, grids, replace(choice, num_inputs=limit))
            except NumdiffError:
                if not choice.axes and limit == choice.num_inputs:  # Else a --set value may be gone.
                    raise
            else:
                yield from _variants(kernel, points, choice)
                break


def cases_not_in_baseline(kernels: list[Kernel], request: CaptureOptions) -> dict[str, str]:
    """Return the ids, by slot, of the cases that a baseline's own options would choose now but that it does not
    hold.
    """
    found = {}
    for kernel, choice in itertools.product(kernels, request.choices):
        with contextlib.suppress(NumdiffError):  # A --set value may be gone.
            for each in _variants(kernel, points_of(kernel, grids_of(kernel, choice.size), choice), choice):
                key = case_key(each.params)
                found[case_identity(kernel.name, key)] = join_id(kernel.name, key)
    return {slot: id for slot, id in found.items() if slot not in request.held}


def options_for(job: CaseJob, request: CaptureOptions) -> CaptureOptions:
    """Return the options for one job. In a check, its passes are those that the baseline holds of that case."""
    held = request.held.get(case_identity(job.kernel, case_key(job.params)))
    return request if held is None else replace(request, **values_in(held, "passes"))


def _require_known(what: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(what, name, known)


def chosen_backends(kernel: Kernel, request: CaptureOptions, *, on_cpu: bool) -> list[str]:
    """Return the kernel's backends that are to run."""
    if request.backends:
        return [name for name in kernel.backends if name in request.backends]
    slow = kernel.slow_backends if on_cpu and request.size == "quick" else ()
    return [name for name in kernel.backends if name not in slow] or list(kernel.backends)


def _variants(kernel: Kernel, points: list[SweepPoint], request: CaptureOptions) -> Iterator[_Variant]:
    for point in points:
        yield _Variant(point, point.texts)
        for each in variations_of(kernel, point, request):
            yield _Variant(point, {**point.texts, each.axis: each.name}, variation=each)
        axis = "input_layout" if "layout" in point.texts else "layout"
        for layout in LAYOUTS if request.layouts else ():
            yield _Variant(point, {**point.texts, axis: layout}, layout)


def describe_kernel(kernel: Kernel, target: str) -> KernelInfo:
    """Return what a manifest records of a kernel."""
    first = next(iter(kernel.backends))
    reference = None if kernel.reference is False else first if kernel.reference is None else "reference"
    return KernelInfo(list(kernel.backends), reference, [stated(rule) for rule in rules_of(kernel)], target)


# ``--layouts`` runs the same values again, laid out in memory in ways that kernels get wrong.

LAYOUTS = ("transposed", "sliced", "misaligned")


def with_layout(entry: Entry, layout: str | None) -> Entry:
    """Return a dense entry with the strides and the offset of a layout, in a storage of its own.

    That is one of ``LAYOUTS``, "channels_last" or "contiguous". A tensor that cannot have it becomes contiguous.
    """
    if layout is None or entry.layout != "strided" or entry.dtype == "float4_e2m1fn_x2":
        return entry
    shape, offset = entry.shape, 0
    if layout == "transposed" and len(shape) > 1:  # As ``x.mT.contiguous().mT``.
        *outer, rows, cols = _contiguous_strides([*shape[:-2], shape[-1], shape[-2]])
        stride = [*outer, cols, rows]
    elif layout == "channels_last" and len(shape) > 3:
        batch, *places, channels = _contiguous_strides([shape[0], *shape[2:], shape[1]])
        stride = [batch, channels, *places]
    elif (
        layout == "sliced" and shape
    ):  # As ``wider[..., :-3:2]``: gaps between elements, and more after a row.
        stride = [*_contiguous_strides([*shape[:-1], 2 * shape[-1] + 3])[:-1], 2]
    else:
        stride, offset = _contiguous_strides(shape), int(layout == "misaligned")
    return replace(entry, stride=stride, offset=offset, storage=None, storage_bytes=None)


def _contiguous_strides(shape: list[int]) -> list[int]:
    stride = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        stride[axis] = stride[axis + 1] * max(shape[axis + 1], 1)
    return stride
