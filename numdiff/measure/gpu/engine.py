"""The engine for tensors that are on a GPU. Only one record comes to the host, unless some run needs care."""

from functools import cache

import numpy as np
import torch

from numdiff.arrays import device_bytes, remember
from numdiff.measure import record_layout
from numdiff.measure.gpu import self_test
from numdiff.measure.gpu.launch_plan import RESIDENT, LaunchPlan, plan_for
from numdiff.measure.record_layout import FIELD, FIELDS, Records
from numdiff.measure.stats import ErrorStats, StatsRequest

_LONGEST_RUN = 128  # Tiles. A longer sum would lose float32's precision.


def measure(request: StatsRequest, *, with_trial: bool = False) -> ErrorStats | None:
    """The totals of a supported job on one device, or None if its values are too extreme for the kernel."""
    device = device_bytes(request.old).device
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return measure(request, with_trial=with_trial)
    quick = record_layout.suits_float32(request)
    plan = _plan(request, device, careful=not quick, with_trial=with_trial)
    if not quick:
        return _carefully(request, plan, device, [(0, plan.tiles)], np.empty((0, FIELDS)))
    run = _run(plan, device, plan.tiles)
    runs = -(-plan.tiles // run)
    found = torch.empty((runs, FIELDS), dtype=torch.float64, device=device)
    plan.measure(runs, request, (found, found), plan.tiles, run)
    result = _combined(request, plan, found)
    if record_layout.is_sound(result, request, careful=False):
        return _totals(request, result)
    each = found.cpu().numpy()
    unsound = record_layout.unsound(each, request, careful=False)
    starts = (np.flatnonzero(unsound) * run).tolist()
    spans = [(start, min(start + run, plan.tiles)) for start in starts]
    plan = _plan(request, device, careful=True, with_trial=with_trial)
    return _carefully(request, plan, device, spans, each[~unsound])


def _plan(request: StatsRequest, device: torch.device, *, careful: bool, with_trial: bool) -> LaunchPlan:
    plan = plan_for(request, device, careful=careful)
    if with_trial and not plan.tried:
        self_test.hold(measure, request, careful)
        plan.tried = True
    return plan


def _carefully(
    request: StatsRequest, plan: LaunchPlan, device: torch.device, spans: list[tuple[int, int]], kept: Records
) -> ErrorStats | None:
    """Measure some ``spans`` of tiles, cut up so that even one keeps the GPU busy. The rest have their records."""
    run = _run(plan, device, sum(stop - start for start, stop in spans) or 1)
    spans = [(at, min(at + run, stop)) for start, stop in spans for at in range(start, stop, run)]
    found = torch.empty((len(spans) + len(kept), FIELDS), dtype=torch.float64, device=device)
    found[len(spans) :] = torch.from_numpy(kept)
    if spans:
        plan.measure(
            len(spans),
            request,
            (found, torch.tensor(spans, dtype=torch.int32, device=device)),
            plan.tiles,
            run,
        )
    result = _combined(request, plan, found)
    return _totals(request, result) if record_layout.is_sound(result, request, careful=True) else None


def _run(plan: LaunchPlan, device: torch.device, tiles: int) -> int:
    """How many of the tiles each program takes, so that they fill the GPU a whole number of times."""
    programs = _programs(device, plan.measure.chosen.threads)
    waves = -(-tiles // (programs * _LONGEST_RUN))
    return -(-tiles // (programs * waves))


@cache
def _programs(device: torch.device, threads: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count * (RESIDENT // threads)


def _combined(request: StatsRequest, plan: LaunchPlan, found: torch.Tensor) -> Records:
    """What ``combine`` makes of the records. The GPU writes it to pinned memory, which saves a copy."""
    out = torch.empty(FIELDS + 7, dtype=torch.float64, device="cpu", pin_memory=found.is_cuda)
    plan.combine(FIELDS, request, (found, out), found.shape[0])
    result: Records = out.numpy()
    if found.is_cuda:
        torch.cuda.current_stream().synchronize()
    return result


def _totals(request: StatsRequest, result: Records) -> ErrorStats:
    # The quick kernel knows the largest z to 20 bits, yet one that is exactly at a limit must be within it.
    z, is_worst = (
        result.item(-1),
        not (request.forgive or record_layout.is_explicit(request) or result.item(FIELD.nonfinite)),
    )
    if is_worst and request.local is not None and (z > request.local or not result.item(FIELD.beyond)):
        result[FIELD.new_side_max_z], result[FIELD.worst] = z, z / request.local
    totals, values = (
        record_layout.to_stats(request, result[:FIELDS], request.old.size),
        result[FIELDS:].tobytes(),
    )
    for at, side in ((0, request.old), (8, request.new), (16, request.reference)):
        if side is not None:  # A report shows these values.
            size = side.dtype.bits // 8
            remember(side, "max_abs", totals.max_abs_at * size, values[at : at + size])
            remember(side, "worst", totals.worst_at * size, values[at + 24 : at + 24 + size])
    return totals
