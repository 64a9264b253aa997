"""Finding the inputs that a kernel changed, or returned as outputs.

Bytes are compared, as Triton's writes leave the version counter alone.
"""

from collections.abc import Mapping
from typing import Any

import torch

from numdiff.capture.leaves import Leaves
from numdiff.capture.materialize import InputTensor, write_bits
from numdiff.capture.tensors import as_bits
from numdiff.compat import torch_private
from numdiff.snapshot.ids import MUTATED


class MutationWatch:
    """Keeps a copy of each input from before a call."""

    def __init__(self) -> None:
        self._before: dict[str, tuple[InputTensor, torch.Tensor]] = {}
        self._gapped: dict[str, torch.Tensor] = {}  # A copy of the whole storage, for views that leave gaps.

    def add(self, name: str, placed: InputTensor) -> None:
        dense = placed.dense()
        self._before[name] = (placed, as_bits(dense).clone())
        is_view = placed.leaf.layout == torch.strided and dense.untyped_storage().nbytes() > dense.nbytes
        if is_view and not any(
            _share_storage(dense, self._before[other][0].dense()) for other in self._gapped
        ):
            self._gapped[name] = _storage_bytes(dense).clone()

    def changed(self, now: Mapping[str, Any]) -> Leaves:
        """Return the inputs that changed. ``now`` has what is in each input's place, which may be another tensor."""
        leaves = Leaves()
        for name, (placed, bits) in self._before.items():
            current = now.get(name, placed.tensor)
            if isinstance(current, torch.Tensor) and current is not placed.tensor:
                placed = InputTensor(current, current.values() if current.is_nested else current)
            after = as_bits(placed.dense())
            if after.dtype != bits.dtype or not torch.equal(after.to(bits.device), bits):
                leaves.tensors[f"{MUTATED}.{name}"] = placed.tensor
        for name in filter(self._wrote_in_gaps, self._gapped):
            leaves.values[f"{MUTATED}.{name} (outside its view)"] = True
        return leaves

    def _wrote_in_gaps(self, name: str) -> bool:
        """Return whether the storage changed anywhere outside the views that the kernel was given."""
        expected, view = self._gapped[name], self._before[name][0].dense()
        if _storage_bytes(view).shape != expected.shape:  # It was resized, which the view itself shows.
            return False
        for placed, _ in self._before.values():
            if _share_storage(other := placed.dense(), view):
                bits = as_bits(other)
                place = (expected.untyped_storage(), bits.storage_offset(), bits.shape, bits.stride())
                write_bits(bits.new_empty(0).set_(*place), bits)
        return not torch.equal(expected, _storage_bytes(view))


def find_aliases(outputs: Mapping[str, Any], inputs: Mapping[str, InputTensor]) -> dict[str, str]:
    """Return for each output the input in whose memory it lies, or else the earlier output that begins where it does.

    Outputs that are other parts of one buffer are no aliases, since writing to one leaves the others alone.
    """
    owners: dict[int, str] = {}
    for name, placed in inputs.items():
        owners.setdefault(torch_private.storage_id(placed.dense()), name)
    found, starts = {}, dict[tuple[int, int], str]()
    for name, output in outputs.items():
        is_plain = type(output) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and output.layout == torch.strided and not output.is_nested and output.numel():
            storage = torch_private.storage_id(output)
            owner = owners.get(storage) or starts.setdefault((storage, output.data_ptr()), name)
            found.update({name: owner} if owner != name else {})
    return found


def _share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch_private.storage_id(one) == torch_private.storage_id(other)


def _storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
