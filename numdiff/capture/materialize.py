"""Rebuilding stored tensors on a device, with their strides, offsets and shared memory."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from numdiff.arrays import Array
from numdiff.capture.poison import poison_byte
from numdiff.capture.tensors import as_bits, flat_bytes
from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Entry
from numdiff.snapshot.tensors import Store


@dataclass(frozen=True, eq=False)
class InputTensor:
    """One input of one run of a backend."""

    tensor: torch.Tensor  # What the backend gets.
    leaf: torch.Tensor  # Where its gradient arrives: for a jagged tensor, the values.

    def dense(self) -> torch.Tensor:
        """Return the memory that a kernel could change."""
        return torch_private.stored_values(self.leaf.detach())

    def gradient(self) -> torch.Tensor | None:
        grad = self.leaf.grad
        if grad is None or not self.tensor.is_nested:
            return grad
        return jagged(
            grad, self.tensor.offsets(), self.tensor.lengths(), torch_private.ragged_axis(self.tensor)
        )


def materialize(
    entries: Mapping[str, Entry], store: Store, device: torch.device, *, wide: bool
) -> dict[str, InputTensor]:
    """Return fresh tensors for the entries. With ``wide``, floats are cast up to float64."""
    storages: dict[torch.dtype | None, dict[Any, torch.UntypedStorage]] = {}
    parts: dict[Any, torch.Tensor] = {}
    placed: dict[str, InputTensor] = {}
    own = {name: entry for name, entry in entries.items() if entry.same_as not in entries}
    sharers = Counter((entry.storage, entry.dtype) for entry in own.values())
    has_parts = any(entry.parts for entry in own.values())
    for name, entry in sorted(own.items(), key=lambda item: bool(item[1].parts)):
        array = store.array(entry)
        values = dense_values(array, device)
        widens = wide and array.dtype.inexact
        # Views of one storage stay so in float64.
        if widens and entry.storage is not None and sharers[entry.storage, entry.dtype] > 1:
            scale = 64 // array.dtype.part.bits
            entry = replace(entry, storage_bytes=entry.storage_bytes and entry.storage_bytes * scale)
            values = _to_float64(values)
        values = _strided(entry, values, storages.setdefault(values.dtype if widens else None, {}), device)
        if has_parts and array.dtype.kind == "int" and values.dim() == 1 and not entry.parts:
            parts[_identity(array)] = values  # It may be a jagged input's offsets, passed beside it.
        placed[name] = _assemble(
            entry, _to_float64(values) if widens else values, _parts(entry, store, parts, device)
        )
    return {name: placed[name if name in own else entry.same_as or name] for name, entry in entries.items()}


def written_into(kept: dict[str, InputTensor], placed: dict[str, InputTensor]) -> dict[str, InputTensor]:
    """Return ``placed``, with its values copied into those tensors of ``kept`` that have the same form.

    The others take their places in ``kept``.
    """
    for name, new in placed.items():
        old = kept.get(name)
        if old is None or not _same_form(old.tensor, new.tensor):
            kept[name] = new
        else:
            write_bits(as_bits(old.tensor), as_bits(new.tensor))
            torch.autograd.graph.increment_version(old.tensor)  # A correct cache may go by it.
            old.tensor.grad = None
    return {name: kept[name] for name in placed}


def _same_form(*tensors: torch.Tensor) -> bool:
    if any(
        each.layout != torch.strided or each.is_nested or each.is_conj() or each.is_neg() for each in tensors
    ):
        return False
    return len({(each.dtype, each.shape, each.stride(), each.requires_grad) for each in tensors}) == 1


def _to_float64(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def extent(entry: Entry) -> int:
    """Return how many elements from the start of its storage the tensor reaches."""
    steps = zip(entry.shape, entry.stride or [], strict=False)
    return 0 if 0 in entry.shape else entry.offset + 1 + sum((size - 1) * stride for size, stride in steps)


def dense_values(array: Array, device: torch.device) -> torch.Tensor:
    """Return an array as a contiguous tensor. On the CPU it shares the array's memory."""
    dtype = getattr(torch, array.dtype.name)
    shape = (*array.shape[:-1], array.shape[-1] // 2) if array.dtype.bits == 4 else array.shape
    if not array.size:
        return torch.empty(shape, dtype=dtype, device=device)
    return flat_bytes(array).to(device).view(dtype).view(shape)


def _strided(
    entry: Entry, values: torch.Tensor, storages: dict[Any, Any], device: torch.device
) -> torch.Tensor:
    stride = list(values.stride()) if entry.stride is None else entry.stride
    if not stride and values.numel() == 1:  # Packed float4 is stored with an axis even where it has none.
        values = values.view(())
    if len(stride) != values.dim() or min([entry.offset, *stride]) < 0:
        raise NumdiffError(
            f"the stored strides {stride} do not fit {entry.key!r}, of shape {list(values.shape)}"
        )
    reach = entry.offset + 1 + sum((size - 1) * step for size, step in zip(values.shape, stride, strict=True))
    needed = reach * values.element_size() if values.numel() else 0
    group = object() if entry.storage is None else entry.storage
    if group not in storages:
        # What lies between a view's elements is not stored. It is poison, so that reading it shows.
        size = needed if entry.storage_bytes is None else entry.storage_bytes
        storages[group] = torch.full(
            (size,), poison_byte(entry.dtype), dtype=torch.uint8, device=device
        ).untyped_storage()
    if needed > storages[group].nbytes():  # set_ would grow it without a word.
        raise NumdiffError(f"the stored strides of {entry.key!r} reach past the end of its storage")
    tensor = values.new_empty(0).set_(storages[group], entry.offset, values.shape, stride)
    _write(tensor, values, entry)
    tensor = tensor.conj() if entry.conj else tensor
    return (torch_private.negated_view(tensor) if entry.neg else tensor).detach()


def _write(tensor: torch.Tensor, values: torch.Tensor, entry: Entry) -> None:
    values = values.conj().resolve_conj() if entry.conj else values
    values = -values if entry.neg else values
    write_bits(as_bits(tensor), as_bits(values))


def write_bits(target: torch.Tensor, bits: torch.Tensor) -> None:
    """Copy ``bits`` into ``target``, which may have strides of 0."""
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in target.stride())
    target[once].copy_(bits[once])


def _parts(entry: Entry, store: Store, made: dict[Any, Any], device: torch.device) -> dict[str, torch.Tensor]:
    """Return a tensor's indices or offsets. Equal offsets become one object, as torch needs to combine jagged
    tensors.
    """
    found = {}
    for name, part in entry.parts.items():
        array = store.array(part)
        if (identity := _identity(array)) not in made:
            made[identity] = dense_values(array, device).clone()
        found[name] = made[identity]
    return found


def _identity(array: Array) -> Any:
    return array.dtype, array.shape, array.raw(0, array.size).tobytes()


def _assemble(entry: Entry, values: torch.Tensor, parts: dict[str, torch.Tensor]) -> InputTensor:
    if entry.layout == "jagged":
        values.requires_grad_(entry.requires_grad)
        ragged = (entry.full_shape or []).index(-1)
        return InputTensor(jagged(values, parts["offsets"], parts.get("lengths"), ragged), values)
    if entry.layout != "strided":
        values = _sparse(entry, parts["indices"], values).detach()
    values = torch.nn.Parameter(values, requires_grad=False) if entry.parameter else values
    values.requires_grad_(entry.requires_grad)
    return InputTensor(values, values)


def jagged(
    values: torch.Tensor, offsets: torch.Tensor, lengths: torch.Tensor | None, ragged: int
) -> torch.Tensor:
    """Return a jagged tensor, after checking that its offsets stay within its values."""
    sizes = (offsets.diff() if lengths is None else lengths).tolist()
    if min([*sizes, *offsets.tolist()]) < 0 or int(offsets.max()) > values.shape[ragged - 1]:
        raise NumdiffError("the offsets of a jagged input reach outside its values")
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, lengths, ragged, min_seqlen=min(sizes, default=0), max_seqlen=max(sizes, default=0)
    )


def _sparse(entry: Entry, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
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
    stacked = (torch.stack(parts) for parts in zip(*map(_compressed_parts, matrices), strict=True))
    shaped = (part.view(*batch, *part.shape[1:]) for part in stacked)
    return torch.sparse_compressed_tensor(
        *shaped, shape, layout=layout, device=values.device, check_invariants=True
    )


def _coalesced(indices: torch.Tensor, values: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()


def _compressed_parts(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
        return matrix.crow_indices(), matrix.col_indices(), matrix.values()
    return matrix.ccol_indices(), matrix.row_indices(), matrix.values()
