"""A sparse tensor in its own layout, from the coordinates that it is stored as."""

import math

import torch

from numdiff.snapshot.manifest import Entry


def sparse(entry: Entry, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    shape, layout = entry.full_shape or [], getattr(torch, entry.layout)
    if layout == torch.sparse_coo:
        return _coalesced(indices, values, shape)
    # torch converts one matrix at a time. All those of a batch have equally many values, and lie in order.
    batch, size = shape[: len(indices) - 2], shape[len(indices) - 2 :]
    count = math.prod(batch)
    pieces = zip(indices[-2:].tensor_split(count, dim=1), values.tensor_split(count), strict=True)
    matrices = [
        _coalesced(*each, size).to_sparse(layout=layout, blocksize=entry.blocksize) for each in pieces
    ]
    stacked = (torch.stack(parts) for parts in zip(*map(_parts, matrices), strict=True))
    shaped = (part.view(*batch, *part.shape[1:]) for part in stacked)
    return torch.sparse_compressed_tensor(
        *shaped, shape, layout=layout, device=values.device, check_invariants=True
    )


def _coalesced(indices: torch.Tensor, values: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()


def _parts(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    return matrix.ccol_indices(), matrix.row_indices(), matrix.values()
