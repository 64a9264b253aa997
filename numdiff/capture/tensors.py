"""Converting torch tensors of every dtype and layout into arrays and manifest entries."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from numdiff.arrays import Array, Bytes, MemorySource
from numdiff.capture.objects import attributes, members
from numdiff.compat import torch_private
from numdiff.dtypes import DTYPES, DType
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Entry

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_PINNED = 2 << 30  # Pinned blocks are rounded up to a power of two, and never given back.


class UnstorableError(NumdiffError):
    """A tensor has no values, or none that a snapshot can hold."""


@dataclass(frozen=True, eq=False, slots=True)
class DeviceSource:
    """Bytes that are still on an accelerator. Reading copies a range to the host."""

    tensor: torch.Tensor  # Flat, contiguous, uint8.
    # A few small ranges, each with its start, that the latest comparison brought along. Any copy takes 20 us.
    seen: dict[str, tuple[int, bytes]] = field(default_factory=dict)

    def read(self, start: int, stop: int) -> Bytes:
        for first, data in tuple(self.seen.values()):
            if first <= start and stop <= first + len(data):
                return np.frombuffer(data, np.uint8, stop - start, start - first)
        return self.tensor[start:stop].cpu().numpy()

    def gather(self, spans: list[tuple[int, int]]) -> Bytes:
        """Return several ranges, joined, in one copy. Evenly spaced ranges, as in a tile, need only one view."""
        (first, stop), stride = spans[0], spans[1][0] - spans[0][0]
        if stride > 0 and spans == [(first + at * stride, stop + at * stride) for at in range(len(spans))]:
            rows = self.tensor[first:].as_strided((len(spans), stop - first), (stride, 1))
            return rows.contiguous().cpu().numpy().reshape(-1)
        return torch.cat([self.tensor[start:stop] for start, stop in spans]).cpu().numpy()


def dtype_of(tensor: torch.Tensor) -> DType:
    """Return a tensor's dtype. Raises ``UnstorableError`` if a snapshot cannot hold it."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UnstorableError(f"its dtype, {name}, cannot be stored")
    return DTYPES[name]


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View the same memory as integers, which every device can copy and compare. A lazy conj or neg is dropped."""
    plain = tensor.conj() if tensor.is_conj() else tensor
    plain = torch_private.negated_view(plain) if plain.is_neg() else plain
    plain = torch.view_as_real(plain) if plain.element_size() == 16 else plain
    return plain.view(_SAME_SIZE[plain.element_size()])


def to_array(tensor: torch.Tensor, *, copy: bool = False) -> Array:
    """Return a dense tensor's values, left on their device. Without ``copy`` they may share the tensor's memory."""
    dtype, shape = dtype_of(tensor), tuple(tensor.shape)
    bits = as_bits(tensor.detach().resolve_conj().resolve_neg())
    bits = bits.clone(memory_format=torch.contiguous_format) if copy else bits.contiguous()
    flat = bits.as_strided((bits.numel(),), (1,)).view(torch.uint8)  # One element may have any stride.
    if dtype.bits == 4:
        shape = (*shape[:-1], 2 * (shape[-1] if shape else 1))
    return Array(dtype, shape, MemorySource(flat.numpy()) if flat.is_cpu else DeviceSource(flat))


def flat_bytes(array: Array) -> torch.Tensor:
    """Return an array's bytes as a uint8 tensor on the device that holds them. Do not write to it."""
    if isinstance(array.source, DeviceSource):
        return array.source.tensor
    raw = array.raw(0, array.size)
    return torch.from_numpy(raw if raw.flags.writeable else raw.copy())


def on_host(array: Array) -> Array:
    """Return the array in host memory. It uses pinned memory, which is many times quicker and which torch reuses."""
    if not isinstance(array.source, DeviceSource):
        return array
    data = array.source.tensor
    try:
        host = torch.empty(
            data.shape, dtype=torch.uint8, device="cpu", pin_memory=data.numel() <= _MAX_PINNED
        )
    except RuntimeError:
        host = torch.empty(data.shape, dtype=torch.uint8, device="cpu")
    return replace(array, source=MemorySource(host.copy_(data).numpy()))


def describe_tensor(
    tensor: torch.Tensor, file: str, key: str, *, copy: bool
) -> tuple[Entry, dict[str, Array]]:
    """Return a tensor's entry, and the arrays to store for it by key. Raises ``UnstorableError``."""
    requires_grad, tensor = tensor.requires_grad, _unwrap(_local(tensor).detach())
    values, parts, full_shape = _components(tensor)
    arrays = {key: to_array(values, copy=copy)}
    entry = replace(
        _entry(arrays[key], file, key),
        stride=list(values.stride()),
        offset=values.storage_offset(),
        device=str(tensor.device),
        requires_grad=requires_grad,
        conj=values.is_conj(),
        neg=values.is_neg(),
        layout="jagged" if tensor.is_nested else str(tensor.layout).removeprefix("torch."),
        full_shape=full_shape,
        blocksize=_blocksize(tensor),
    )
    for part, indices in parts.items():
        array = arrays[f"{key}:{part}"] = to_array(indices, copy=copy)
        entry.parts[part] = _entry(array, file, f"{key}:{part}")
    return entry, arrays


def _blocksize(tensor: torch.Tensor) -> list[int] | None:
    if tensor.layout not in (torch.sparse_bsr, torch.sparse_bsc):
        return None
    return list(tensor.values().shape[-2 - tensor.dense_dim() :][:2])


def _entry(array: Array, file: str, key: str) -> Entry:
    return Entry(file, key, array.dtype.name, list(array.shape))


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise UnstorableError("it is on the meta device, so it has no values")
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if torch_private.is_zero_tensor(tensor):
        return torch.zeros_like(tensor)
    if _has_own_dispatch(tensor):
        raise UnstorableError(f"it is a {type(tensor).__name__}: use the plain tensors inside it")
    return (
        tensor.as_subclass(torch.Tensor)
        if tensor.layout == torch.strided and not tensor.is_nested
        else tensor
    )


def _is_distributed(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a DTensor, or the result of a collective that may still be running."""
    return hasattr(tensor, "to_local") or hasattr(tensor, "trigger_wait")


def _local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a distributed tensor, once it has arrived. Any other tensor is returned as it is."""
    while _is_distributed(tensor):
        with torch.no_grad():
            tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor.trigger_wait()
    return tensor


def _has_own_dispatch(tensor: torch.Tensor) -> bool:
    own = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own and tensor.layout != torch.jagged


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's numbers all lie in its members, as those of a quantized tensor do."""
    tensor = _local(tensor)
    if not (tensor.is_quantized or _has_own_dispatch(tensor)):
        return False
    # One that shows no tensor keeps its numbers elsewhere, and so cannot be stored.
    return any(
        isinstance(each, torch.Tensor | np.ndarray)
        for member in tensor_members(tensor).values()
        for each in (member, *(members(member) or {}).values())
    )


def tensor_members(tensor: torch.Tensor) -> dict[str, Any]:
    """Return what a tensor holds besides its own elements: the tensors that it wraps, or attributes such as a scale."""
    tensor = _local(tensor)
    if tensor.is_quantized:
        return {"dequantized": tensor.dequantize()}
    found = attributes(tensor)
    if not _has_own_dispatch(tensor):
        # Libraries keep their books on tensors, and training frameworks keep gradients on parameters.
        public = {
            name: each
            for name, each in found.items()
            if not name.startswith("_") and isinstance(each, torch.Tensor | float)
        }
        return {} if type(tensor) is torch.nn.Parameter else public
    if tensor.layout == torch.strided and torch_private.has_memory(tensor):
        with torch_private.without_dispatch_modes(), torch_private.without_function_modes():
            found["data"] = torch.Tensor.detach(tensor)
    return found


def _components(tensor: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor], list[int] | None]:
    """Return a tensor's values, its indices or offsets by name, and the full shape of a sparse or jagged tensor."""
    if tensor.is_nested:
        return _jagged_components(tensor)
    if tensor.layout == torch.strided:
        return tensor, {}, None
    # Coalesced: an embedding's gradient repeats its indices, in an order that means nothing.
    coalesced = tensor.to_sparse_coo().coalesce()
    return coalesced.values(), {"indices": coalesced.indices()}, list(tensor.shape)


def _jagged_components(tensor: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor], list[int]]:
    if tensor.layout != torch.jagged:
        try:
            tensor = torch.nested.nested_tensor(list(tensor.unbind()), layout=torch.jagged)
        except RuntimeError:
            raise UnstorableError("it is a nested tensor with more than one ragged axis") from None
    ragged = torch_private.ragged_axis(tensor)
    shape = [-1 if axis == ragged else int(size) for axis, size in enumerate(tensor.shape)]
    values, offsets, lengths = tensor.values(), tensor.offsets(), tensor.lengths()
    parts = {"offsets": offsets} if lengths is None else {"offsets": offsets, "lengths": lengths}
    position = torch.arange(values.shape[ragged - 1], device=values.device)
    ends = offsets[1:] if lengths is None else offsets[:-1] + lengths
    # An element is in a row when more rows have begun than have ended. The others are holes, and mean nothing.
    begun, ended = (
        torch.searchsorted(edges.sort().values, position, right=True) for edges in (offsets[:-1], ends)
    )
    holes = position[begun == ended]
    if holes.numel():
        values = values.clone()
        as_bits(values).index_fill_(ragged - 1, holes, 0)
    return values, parts, shape
