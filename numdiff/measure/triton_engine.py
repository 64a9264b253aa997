"""The engine for tensors that are on a GPU. Only a few kilobytes of records come to the host."""

from contextlib import nullcontext
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction

from numdiff.arrays import Array, device_bytes
from numdiff.dtypes import DType, value_table
from numdiff.measure import records
from numdiff.measure.tiles import SEGMENTS, Tiling, tiling
from numdiff.measure.totals import Job, Totals
from numdiff.measure.triton_kernel import TIE, measure_runs

_PROGRAMS_PER_PROCESSOR = 2  # As many as fit in its registers, so that all run at once and end together.
_LONGEST_RUN = 512  # Tiles. A longer sum would lose float32's precision.
_LONG = 2**31 - 2**13  # With room for a tile's padding.


@dataclass(frozen=True)
class Variant:
    """What the kernel is compiled for."""

    careful: bool
    long: bool  # An element's place needs 64 bits.
    across: int  # Segments in each row of a tile.
    width: int  # The power of 2 that holds a segment.
    even: bool  # No tile is padded or moved back.
    together: int  # Segments that are worked on at a time.
    shift: int  # How many more fraction bits the kernel's precision has than the job's dtype.
    reference: bool
    explicit: bool
    bitwise: bool

    @property
    def warps(self) -> int:
        """Each thread gets two columns."""
        return max(self.width // 64, 1)


def measure(job: Job) -> Totals | None:
    """The totals of a supported job on one device, or None if its values are too extreme for the kernel."""
    device, count = device_bytes(job.old).device, _count(tiling(job.old.shape))
    run = min(-(-count // _programs(device)), _LONGEST_RUN)
    runs = -(-count // run)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        found, again = np.empty((runs, records.FIELDS)), np.arange(runs)
        if records.suits_float32(job):
            found = _launch(job, run, again, careful=False)
            again = np.flatnonzero(records.unsound(found, job, careful=False))
        if again.size:
            found[again] = _launch(job, run, again, careful=True)
            if records.unsound(found[again], job, careful=True).any():
                return None
    return records.totals(job, _tied(job, records.combined(found)), job.old.size)


def _tied(job: Job, record: records.Records) -> records.Records:
    """An element exactly at the local limit is within it, though the quick kernel's reciprocals are inexact."""
    max_z = records.FIELD.new_side_max_z
    if job.local is not None and abs(record[max_z] - job.local) <= job.local * TIE:
        record[max_z] = job.local
    return record


def variant(job: Job, *, careful: bool) -> Variant:
    tiles = tiling(job.old.shape)
    width, across = max(1 << (tiles.segment - 1).bit_length(), 16), tiles.width // tiles.segment
    whole = tiles.rows % tiles.height == tiles.columns % tiles.width == 0
    return Variant(
        careful,
        long=job.old.size >= _LONG,
        across=across,
        width=width,
        even=whole and tiles.segment == width and tiles.height * across == SEGMENTS,
        together=1 if careful else 4,
        shift=(52 if careful else 23) - job.dtype.mantissa,
        reference=job.reference is not None,
        explicit=records.is_explicit(job),
        bitwise=job.bitwise,
    )


@cache
def constant(chosen: Variant) -> Variant:
    """The compiler takes an attribute as a constant only if it is marked as one."""
    return Variant(*map(tl.constexpr, astuple(chosen))) if isinstance(measure_runs, JITFunction) else chosen


def _launch(job: Job, run: int, runs: Any, *, careful: bool) -> records.Records:
    tiles, device = tiling(job.old.shape), device_bytes(job.old).device
    sides = [part for array in (job.old, job.new, job.reference or job.old) for part in _operands(array)]
    settings = torch.from_numpy(records.settings([job], careful=careful)).to(device, non_blocking=True)
    out = torch.empty((len(runs), records.FIELDS), dtype=torch.float64, device=device)
    numbers = torch.from_numpy(runs.astype(np.int32)).to(device) if careful else out
    sizes = tiles.rows, tiles.columns, tiles.height, tiles.segment, _count(tiles), run
    spare = torch.empty((len(runs), 32), dtype=torch.float64 if careful else torch.float32, device=device)
    chosen = variant(job, careful=careful)
    measure_runs[(len(runs),)](
        *sides, settings, out, spare, numbers, *sizes, constant(chosen), num_warps=chosen.warps
    )
    return out.cpu().numpy()


def _operands(array: Array) -> tuple[torch.Tensor, torch.Tensor]:
    """The data, and a table of values if the type has 8 bits: not every GPU can convert those."""
    data = device_bytes(array)
    if array.dtype.bits == 8:
        return data, _table(array.dtype, data.device)
    return data.view(getattr(torch, array.dtype.name.replace("bfloat", "int"))), data


@cache
def _table(dtype: DType, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(value_table(dtype)).to(device)


@cache
def _programs(device: torch.device) -> int:
    processors = (
        torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
    )
    return processors * _PROGRAMS_PER_PROCESSOR


def _count(tiles: Tiling) -> int:
    return -(-tiles.rows // tiles.height) * -(-tiles.columns // tiles.width)
