"""What a recording needs under ``torch.distributed``. Nothing here communicates, so no rank waits for another."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from numdiff.compat.torch_private import UntracedDispatchMode
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import MeshAxis, Placement
from numdiff.snapshot.reader import Snapshot

T = TypeVar("T")


def world_size() -> int:
    """Return the number of ranks in the running job, or 1 outside one."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def _is_a(value: object, module: str, kind: str) -> bool:
    """Check a type without importing its module, which is slow and is loaded if anything has that type."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_dtensor(value: object) -> bool:
    """Return whether a value is a ``DTensor``."""
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def _is_fully_sharded(module: nn.Module) -> bool:
    return _is_a(module, "torch.distributed.fsdp", "FSDPModule")


def placement_of(tensor: Any) -> Placement | None:
    """Return which part of a ``DTensor`` this rank holds, or None for any other tensor."""
    if not is_dtensor(tensor) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return None
    axes = [_mesh_axis(each, index) for each, index in zip(tensor.placements, coordinate, strict=True)]
    return Placement(int(tensor.device_mesh.mesh.min()), axes)


def _mesh_axis(placement: Any, index: int) -> MeshAxis:
    if placement.is_replicate():
        return MeshAxis("replicate", index)
    # A subclass of Partial is no plain reduction.
    if type(placement) is sys.modules["torch.distributed.tensor"].Partial:
        return MeshAxis(placement.reduce_op, index)
    if placement.is_shard() or hasattr(placement, "split_factor"):
        return MeshAxis("shard", index, placement.dim, strided=getattr(placement, "split_factor", 1) > 1)
    return MeshAxis(type(placement).__name__, index)


def placed_like(local: Tensor, model: Any, placements: Iterable[Any] | None = None) -> Any:
    """Return this rank's part as a ``DTensor`` with the mesh and shape of another, and by default its placements."""
    return type(model).from_local(
        local,
        model.device_mesh,
        model.placements if placements is None else list(placements),
        shape=model.shape,
        stride=model.stride(),
    )


def locally(change: Callable[[Tensor], Tensor], tensor: Any) -> Any:
    """Return ``change(tensor)``, which must keep the shape. A ``DTensor``'s own operators may communicate: even
    ``clone`` reduces a partial sum.
    """
    if not is_dtensor(tensor):
        return change(tensor)
    with torch.no_grad():
        return placed_like(change(tensor.to_local()), tensor)


def add_locally(one: Any, other: Any) -> Any:
    """Return the sum of two gradients. Where ``DTensor``s are placed differently, it is left as a partial sum."""
    if not (is_dtensor(one) and is_dtensor(other)):
        return one + other
    with torch.no_grad():
        if one.placements == other.placements:
            return placed_like(one.to_local() + other.to_local(), one)
        terms = [sys.modules["torch.distributed.tensor"].Partial()] * len(one.placements)
        return placed_like(_as_term(one) + _as_term(other), one, terms)


def _as_term(tensor: Any) -> Tensor:
    """Return a tensor of a ``DTensor``'s whole shape, whose sum over the ranks is the ``DTensor``'s value."""
    mesh, local = tensor.device_mesh, tensor.to_local()
    whole = place = local.new_zeros(tensor.shape)
    for at, (placement, index) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if placement.is_shard():
            size = place.shape[placement.dim]
            chunk = -(-size // mesh.size(at))
            start = min(chunk * index, size)
            place = place.narrow(placement.dim, start, min(chunk, size - start))
        elif placement.is_replicate() and index:
            return whole
        elif placement.is_partial() and placement.reduce_op == "avg":
            local = local / mesh.size(at)
    place.copy_(local)
    return whole


def locally_without(total: Any, part: Any) -> Tensor | None:
    """Return one ``DTensor`` less another, or None if nothing is left on this rank."""
    with torch.no_grad():
        rest = add_locally(total, locally(Tensor.neg, part))
        return rest if rest.to_local().any() else None


@contextmanager
def while_gathered(module: nn.Module, find: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Yield a function that gives ``find()`` as of the end of the call, before FSDP2 sharded its weights again."""
    if not _is_fully_sharded(module):
        yield find
        return
    found: list[T] = []
    with module.register_forward_hook(lambda *_: found.append(find()), prepend=True):
        yield lambda: found[-1] if found else find()


def is_sharded(model: nn.Module) -> bool:
    """Return whether any of a model's weights is a ``DTensor``, or is managed by FSDP."""
    return any(map(is_dtensor, model.parameters())) or any(
        _is_fully_sharded(each) or _is_a(each, "torch.distributed.fsdp", "FullyShardedDataParallel")
        for each in model.modules()
    )


def require_replayable(model: nn.Module, old: Snapshot) -> None:
    """Raise before the block begins if a replay cannot work. Every rank decides alike, so none is left waiting."""
    plainly = "record it without inputs_from, and compare the two recordings"
    ranks = old.manifest.request.get("ranks", 1)
    if ranks != world_size():
        raise NumdiffError(
            f"a replay needs the same ranks, but {old.location} has {ranks} and this run has {world_size()}: {plainly}"
        )
    if is_sharded(model):
        raise NumdiffError(
            f"a model whose weights are sharded, or are DTensors, cannot be replayed: {plainly}"
        )


class CommunicationError(Exception):
    """A side run was about to communicate. The other ranks may not make that run, and would never answer."""


class _Silent(UntracedDispatchMode):
    """Stops a collective before it starts."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # A compiled module stays compiled.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace and "wait" not in operator.name():
            raise CommunicationError(f"it calls {operator.name()}, and a replay never communicates")
        return operator(*args, **(kwargs or {}))


def without_communication() -> AbstractContextManager[object]:
    """Return a context in which a collective raises ``CommunicationError``."""
    return _Silent() if world_size() > 1 else nullcontext()
