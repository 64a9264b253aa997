"""Working out once all that launching the GPU kernels needs and that does not depend on the data.

A gigabyte takes the GPU under a millisecond, so the host's microseconds count too.
"""

from collections.abc import Hashable
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction

from numdiff.arrays import Array, device_bytes
from numdiff.dtypes import DType, value_table
from numdiff.measure import record_layout
from numdiff.measure.gpu.combine import combine
from numdiff.measure.gpu.kernel import measure_runs
from numdiff.measure.gpu.variants import Variant, for_combining, variant
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import tiling

REGISTERS, RESIDENT = 168, 384  # For each thread, and the threads that then fit on a processor.
_KEPT = 256
_COMPILED = isinstance(measure_runs, JITFunction)  # Or else interpreted.


@dataclass
class Launcher:
    """Starts a kernel. After the first time it skips Triton's search for the compiled form."""

    kernel: Any
    chosen: Variant
    constants: list[torch.Tensor]  # Each side's table, and the settings.
    sizes: tuple[int, int, int, int]
    compiled: Any = None
    known: tuple[int, ...] = ()

    def __call__(
        self, programs: int, request: StatsRequest, buffers: tuple[torch.Tensor, torch.Tensor], *counts: int
    ) -> None:
        sides, chosen = (request.old, request.new, request.reference or request.old), self.chosen
        if self.compiled is not None:
            addresses = [tensor.data_ptr() for tensor in (*map(device_bytes, sides), *buffers)]
            self.compiled[programs, 1, 1](*addresses, *self.known, *counts, chosen)
            return
        tensors = *(_words(side, chosen) for side in sides), *buffers, *self.constants
        options = {"num_warps": chosen.threads // 32} | ({"maxnreg": REGISTERS} if chosen.ptx else {})
        # The compiler takes an attribute as a constant only if it is marked as one.
        constant = Variant(*map(tl.constexpr, astuple(chosen))) if _COMPILED else chosen
        compiled = self.kernel[programs,](*tensors, *self.sizes, *counts, constant, **options)
        self.known = *(tensor.data_ptr() for tensor in self.constants), *self.sizes
        self.compiled = compiled if _COMPILED else None


@dataclass
class LaunchPlan:
    measure: Launcher
    combine: Launcher
    tiles: int
    tried: bool = False


_plans: dict[Hashable, LaunchPlan] = {}


def plan_for(request: StatsRequest, device: torch.device, *, careful: bool) -> LaunchPlan:
    """Its key holds all that Triton specialises a kernel on: types, alignment and sizes."""
    sides = [
        (side.dtype, device_bytes(side).data_ptr() % 16)
        for side in (request.old, request.new, request.reference or request.old)
    ]
    limits = (
        request.floor,
        request.local,
        request.tolerance,
        request.ulps,
        request.bitwise,
        request.forgive,
        request.reference is None,
    )
    key = device, careful, request.old.shape, request.dtype, request.step, request.smallest, limits, *sides
    if (plan := _plans.get(key)) is None:
        tiles, aligned = (
            tiling(request.old.shape),
            (sides[0][1] | sides[1][1]) % (request.old.dtype.bits // 4) == 0,
        )
        chosen = variant(request, careful=careful, ptx=_has_ptx(device), aligned=aligned)
        constants = [_table(dtype, device) for dtype, _ in sides]
        constants.append(torch.from_numpy(record_layout.settings([request], careful=careful)).to(device))
        sizes = tiles.rows, tiles.columns, tiles.height, tiles.segment
        if len(_plans) >= _KEPT:
            _plans.clear()
        plan = _plans[key] = LaunchPlan(
            Launcher(measure_runs, chosen, constants, sizes),
            Launcher(combine, for_combining(chosen), constants, sizes),
            -(-tiles.rows // tiles.height) * -(-tiles.columns // tiles.width),
        )
    return plan


def _words(array: Array, chosen: Variant) -> torch.Tensor:
    """The data in the type that the kernel loads."""
    data: torch.Tensor = device_bytes(array)
    if array.dtype.bits == 8:
        return data
    name = f"int{2 * array.dtype.bits}" if chosen.parts == 2 else array.dtype.name.replace("bfloat", "int")
    return data.view(getattr(torch, name))


@cache
def _table(dtype: DType, device: torch.device) -> torch.Tensor:
    """The values of an 8-bit type, since not every GPU can convert those. Other types never read theirs."""
    return torch.from_numpy(value_table(dtype) if dtype.bits == 8 else np.zeros(1, np.float32)).to(device)


def _has_ptx(device: torch.device) -> bool:
    return _COMPILED and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
