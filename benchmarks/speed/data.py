"""The tensors that are compared. Every element of new differs from old."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from numdiff.arrays import Array
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.storage.safetensors_io import read_tensors

COLUMNS = 4096
OUTCOMES = {"within the limit": "close", "beyond the limit": "values"}


def normal(nbytes: int, dtype: torch.dtype, device: str = "cpu") -> torch.Tensor:
    shape, generator = (nbytes // dtype.itemsize // COLUMNS, COLUMNS), torch.Generator(device).manual_seed(0)
    values = torch.randn(shape, generator=generator, device=device).to(dtype)
    values.masked_fill_(values == 0, 1)
    if (
        dtype == torch.bfloat16
    ):  # Only near the top of a binade is a change of every last bit within the limit.
        values.view(torch.int16).bitwise_or_(0x70)
    return values


def sides(nbytes: int, dtype: torch.dtype, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
    """Old, and a float64 reference that is as near to it as to a ``close`` new."""
    old = normal(nbytes, dtype, device)
    return old, old.double().add_(changed(old, "close")).div_(2)


def changed(old: torch.Tensor, verdict: str) -> torch.Tensor:
    """``close`` flips each value's last bit; ``values`` moves it by half the RMS."""
    if verdict == "values":
        return old + 0.5
    return (old.view(torch.int32 if old.dtype == torch.float32 else torch.int16) ^ 1).view(old.dtype)


def stored(path: Path, tensor: torch.Tensor) -> Array:
    """The tensor as numdiff reads it from a file, which is in the page cache."""
    save_file({"x": tensor}, path)
    return read_tensors(LocalFolder(str(path.parent)), path.name)["x"]
