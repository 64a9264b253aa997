"""The engine for tensors that are on a GPU. Only the totals and a few values come to the host.

The *quick* kernel works in float32, and assumes finite values of ordinary size. Its totals show whether that held.
If not, the *careful* kernel measures the tensors again in float64, and what overflows even that is left to the host.
"""

import math
from dataclasses import make_dataclass
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
import torch
import triton.language as tl

from numdiff.arrays import Array, device_bytes, remember
from numdiff.dtypes import DType, value_table
from numdiff.measure import totals
from numdiff.measure.gpu import kernel, records, self_test
from numdiff.measure.gpu.strips import Float8
from numdiff.measure.gpu.terms import Settings
from numdiff.measure.gpu.variants import REGISTERS, WARP, Variant, axes, variant_for
from numdiff.measure.stats import Z_CAP, Box, ErrorStats, StatsRequest, merge_stats
from numdiff.measure.tiles import tiling

_Constants = make_dataclass("Constants", Variant._fields, frozen=True, eq=False)
_PROCESSOR_REGISTERS = 1 << 16
_LONGEST_RUN = 128  # The most tiles that one program takes. A longer sum would lose float32's precision.


def measure(request: StatsRequest, *, with_trial: bool = False) -> ErrorStats | None:
    """Return the statistics of a request on one device, or None if no kernel takes it or its values.

    ``with_trial`` raises ``RuntimeError`` unless each variant that it needs passes its self-test.
    """
    device = device_bytes(request.old).device
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return measure(request, with_trial=with_trial)
    for careful in (False, True):
        if (variant := variant_for(request, careful=careful)) is None:
            break
        if with_trial:
            self_test.require_agreement(_measure_with, request, variant)
        if (stats := _measure_with(request, variant)) or variant.careful:
            return stats
    return None


def _measure_with(request: StatsRequest, variant: Variant) -> ErrorStats | None:
    """Return the statistics that one variant finds, or None if they are unsound."""
    tiles = tiling(request.old.shape)
    parts: list[ErrorStats] = []
    count = -(-tiles.rows // tiles.height) * -(-tiles.columns // tiles.width)
    most = _programs(device_bytes(request.old).device, variant) * _LONGEST_RUN
    for begin in range(0, count, most):
        found, box = _launch(request, variant, range(begin, min(begin + most, count)))
        if not _is_sound(found, request, variant):
            return None
        found["measured"] = (0 if parts else request.old.size) - found["measured"]
        parts.append(totals.to_stats(request, _finished(found, request, variant), box))
    return reduce(merge_stats, parts)


def _launch(request: StatsRequest, variant: Variant, part: range) -> tuple[dict[str, Any], Box | None]:
    """Measure some tiles, and return the kernel's totals by name and the box around the elements beyond."""
    sides, tiles = (request.old, request.new, request.reference), tiling(request.old.shape)
    device = device_bytes(request.old).device
    programs = min(len(part), _programs(device, variant))
    written = torch.zeros((programs + 1) * records.RECORD, dtype=torch.int64, device=device)
    kernel.measure_tiles[programs,](
        *(array and _typed(array) for array in (*sides, request.noise)),
        *(side and _float8(side.dtype) for side in sides),
        _numbers(_settings(request, variant), request.old.shape, device),
        written,
        tiles.rows,
        tiles.columns // variant.vector,
        tiles.height,
        tiles.segment // variant.vector,
        tiles.width // tiles.segment,
        -(-tiles.columns // tiles.width),
        part.start,
        part.stop,
        _constants(variant),
        num_warps=variant.threads // WARP,
        **({"maxnreg": REGISTERS} if variant.ptx else {}),
    )
    shown = request.old, request.new, request.reference or request.old
    sizes = tuple(side.dtype.bits // 8 for side in shown)
    joined = torch.empty(records.RECORD + 2 * len(shown), dtype=torch.int64, device=device)
    records.join_records[records.RECORD,](
        written, programs, joined, *map(device_bytes, shown), *sizes, request.old.size, num_warps=16
    )
    record = joined.cpu().numpy().view(np.uint64)
    integers = record.tolist()
    found = dict(zip(records.FIELDS, integers, strict=False))
    found.update(zip(records.REALS, record.view(np.float64).tolist(), strict=False), max_ulp=found["max_ulp"])
    values = iter(integers[records.RECORD :])
    for name in ("max_abs_at", "worst_at"):  # A report shows the values there.
        for side, size in zip(shown, sizes, strict=True):
            remember(side, name, found[name] * size, next(values).to_bytes(8, "little")[:size])
    return found, _box(request.old.shape, integers[records.BOX :]) if found["beyond"] else None


@cache
def _programs(device: torch.device, variant: Variant) -> int:
    """Return how many programs the device's registers hold at once."""
    resident = _PROCESSOR_REGISTERS // (REGISTERS * variant.threads)
    return min(
        torch.cuda.get_device_properties(device).multi_processor_count * resident, records.MOST_PROGRAMS
    )


def _typed(array: Array) -> torch.Tensor:
    """Return an array's data in the type that the kernel loads: its own, or integers that it decodes."""
    name = "uint8" if array.dtype.bits == 8 else array.dtype.name.replace("bfloat", "int")
    return device_bytes(array).view(getattr(torch, name))


@cache
def _constants(variant: Variant) -> object:
    """Return the variant as one constant for Triton, which looks it up by identity in each launch."""
    return _Constants(*map(tl.constexpr, variant))


@cache
def _float8(dtype: DType) -> Float8 | None:
    if dtype.bits != 8:
        return None
    values = value_table(dtype).tolist()
    infinity = values.index(math.inf) if math.inf in values else -1
    nan = 128 if math.isnan(values[128]) else -1
    constants = 23 - dtype.mantissa, 2.0 ** (126 + dtype.min_exponent), dtype.max, infinity, nan
    return Float8(*map(tl.constexpr, constants))


def _settings(request: StatsRequest, variant: Variant) -> Settings:
    rtol, atol = request.tolerance or (0.0, math.inf)
    return Settings(
        per_step=1 / request.step,
        smallest=request.smallest,
        floor=max(request.floor, request.smallest),
        cap=request.cap,
        local=math.inf if request.local is None or request.local >= Z_CAP else request.local,
        rtol=rtol,
        atol=atol,
        ulps=math.inf if request.ulps is None else request.ulps * variant.ulp,
        bitwise=request.bitwise,
    )


@lru_cache(maxsize=256)
def _numbers(settings: Settings, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return the settings on the device, followed by the length of each axis that ``axes`` lists, and a 1."""
    numbers = [*settings, *(length for _, length in axes(shape)), 1]
    return torch.tensor(numbers, dtype=torch.float64, device=device)


def _box(shape: tuple[int, ...], reaches: list[int]) -> Box | None:
    """Return the box that reaches so far from the start and from the end of each axis that ``axes`` lists."""
    pairs = zip(reaches[::2], reaches[1::2], strict=False)
    box = []
    for length in reversed(shape):
        from_start, from_end = next(pairs) if length > 1 else (1, 1)
        box.append((length - from_end, from_start))
    return tuple(reversed(box)) or None


def _is_sound(found: dict[str, Any], request: StatsRequest, variant: Variant) -> bool:
    """Return whether nothing in a kernel's totals overflowed, or underflowed by enough to matter."""
    least = variant.least
    if found["tiny"] or not math.isfinite(sum(found[name] for name in records.SUMS)):
        return False
    if not (least < request.step < 1 / least and request.floor < 1 / least):
        return False
    if any(0 < found[name] < least for name in ("max_abs", "new_max_abs", "old_max_abs", "max_base")):
        return False
    if found["nonzero"] and found["rms_old"] < least**2:
        return False
    # Squares that add up to 0 may have underflowed, unless they are of narrower values in float64.
    may_underflow = not variant.careful or request.new.dtype.bits == 64
    return not (may_underflow and found["max_abs"] and found["rms_new"] < least**2)


def _finished(found: dict[str, Any], request: StatsRequest, variant: Variant) -> dict[str, Any]:
    """Return a kernel's totals with the arithmetic done that it leaves to the host."""
    found = found | {name: min(found[name], Z_CAP) for name in ("new_max_z", "old_max_z")}
    found["max_ulp"] //= variant.ulp
    found["sum_ulps"] /= variant.ulp
    if not variant.noise:
        found["old_exponents"] += found["nonzero"] * math.floor(math.log2(request.smallest))
    if variant.explicit:
        return found
    if request.local is None:
        worst = {"worst": math.inf} if found["nonfinite"] else {"worst": 0.0, "worst_at": 0}
        return found | worst | {"worst_allowed": math.inf}
    # A quotient is a few roundings off, but 16-bit values are often exactly at the limit, and that must pass.
    if found["beyond"] == found["nonfinite"] and math.isclose(
        found["new_max_z"], request.local, rel_tol=1e-6
    ):
        found["new_max_z"] = request.local
    return found | {
        "worst": math.inf if found["nonfinite"] else found["new_max_z"] / request.local,
        "worst_allowed": found["worst_allowed"]
        * request.local
        * request.step,  # The kernel gave the scale there.
    }
