"""Faults of storing a result, which any kernel can have whatever it computes."""

import random
from collections.abc import Iterator

import torch

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
FAULTS_PER_GROUP = 3


def _truncated(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    nearest = wide.to(dtype)
    too_large = nearest.to(wide.dtype).abs() > wide.abs()
    bits = _BITS[dtype.itemsize]
    return (nearest.view(bits) - too_large.to(bits)).view(dtype)


def _stored_wrongly(fault: str, wide: torch.Tensor, choose: random.Random) -> torch.Tensor:
    wrong = wide.clone()
    rows, flat = wrong.view(-1, wide.shape[-1]), wrong.view(-1)
    row, element = choose.randrange(len(rows)), choose.randrange(len(flat))
    if fault == "element_from_elsewhere":
        flat[element] = flat[element - len(flat) // 2]
    elif fault == "last_column_unwritten":
        rows[:, -1] = 0
    elif fault == "row_5pct":
        rows[row] *= 1.05
    elif fault == "tile_stale":
        rows[row, -8:] = rows[row - 1, :8]
    elif fault == "smallest_flushed":
        wrong[wide.abs() <= wide.abs().flatten().quantile(0.2)] = 0
    return wrong


def damaged(wide: torch.Tensor, dtype: torch.dtype, seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    """A few faulty ways, chosen by `seed`, of storing the correct `wide` as `dtype`."""
    if wide.numel() < 256 or wide.is_complex():
        return
    choose = random.Random(seed)
    faults = ["element_from_elsewhere", "last_column_unwritten", "tile_stale", "smallest_flushed"]
    faults += ["row_5pct"] * (dtype.itemsize > 1)
    faults += ["truncating_cast" if dtype.itemsize <= 2 else "narrow_store"]
    for fault in choose.sample(faults, FAULTS_PER_GROUP):
        if fault == "truncating_cast":
            yield fault, _truncated(wide, dtype)
        elif fault == "narrow_store":
            yield fault, wide.to(torch.float32 if dtype == torch.float64 else torch.half).to(dtype)
        else:
            yield fault, _stored_wrongly(fault, wide, choose).to(dtype)
