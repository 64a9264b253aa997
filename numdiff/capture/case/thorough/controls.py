"""Calling a backend on a variation's values without the variation, so that it can be held to its own result."""

from dataclasses import replace

from numdiff.capture.case.forward_backward import PassResult
from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.case.thorough.editing import copied
from numdiff.capture.case.thorough.memory import OUT, contiguous
from numdiff.capture.plan.cases import with_layout
from numdiff.snapshot.manifest import CONTROL, Entry, Run
from numdiff.snapshot.tensors import MemoryStore


def control_inputs(inputs: CaseInputs, run: Run) -> CaseInputs | None:
    """Return the inputs on which a backend must give what it gave in this run, or None if there are no such."""
    variation = inputs.run.variation
    if variation is None or run.failure or not run.tensors:
        return None
    if variation.kind == "history":
        return inputs
    # By PyTorch's convention, ``out`` may be an operand. Any other input is overwritten in the order that code says.
    out = inputs.run.tensors.get(OUT)
    is_ordered = variation.torch_only and not (out and out.same_as)
    if run.random or is_ordered or variation.kind not in ("layout", "overlap"):
        return None
    if variation.kind == "layout":
        return contiguous(inputs)
    apart = copied(inputs)
    for name, entry in inputs.run.tensors.items():
        apart.run.tensors[name] = with_layout(replace(entry, same_as=None), "contiguous")
    return apart


def controls_in(result: PassResult, run: Run) -> tuple[dict[str, Entry], MemoryStore]:
    """Return the dense results of a control call that the run has too, each under a key of its own."""
    entries, store = {}, MemoryStore()
    for name, entry in result.run.tensors.items():
        if name in run.tensors and not entry.parts:
            entries[name] = replace(entry, key=f"{entry.key}:{CONTROL}")
            store.add(entry.file, {entries[name].key: result.store.array(entry)})
    return entries, store
