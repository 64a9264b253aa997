"""Storing each parameter's ``.grad`` as a block leaves it. Under data parallelism, only that shows the all-reduce."""

from collections.abc import Iterable

from torch import nn

from numdiff.recording.call import ModuleCall
from numdiff.recording.choosing import ModuleSelection
from numdiff.recording.tensor_store import TensorStore
from numdiff.snapshot.ids import GRAD


def with_gradients(choice: ModuleSelection) -> set[int]:
    """Return the ids of the parameters that have a gradient already, and so will hold more than the block's."""
    model: nn.Module = next(iter(choice.names))
    return {id(each) for each in model.parameters() if each.is_leaf and each.grad is not None}


def store_totals(
    calls: Iterable[ModuleCall], choice: ModuleSelection, store: TensorStore, apart: set[int]
) -> None:
    """Store each gradient with the last share that was added to it, unless its parameter's id is in ``apart``."""
    done = set(apart)
    for call in sorted(calls, key=lambda call: (-call.timing.backward, call.timing.enter)):
        for name, parameter in choice.parameters(call.module, call.below).items() if call.module else ():
            share = f"{GRAD}.{name}"
            if share in call.results.tensors and id(parameter) not in done and parameter.grad is not None:
                done.add(id(parameter))
                store.put_total(call.case, call.results, share, parameter.grad)
