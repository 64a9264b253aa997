"""Deciding when a variation may keep the graph that ``torch.compile`` made for the case before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numdiff.capture.case.inputs import CaseInputs
from numdiff.snapshot.ids import is_upstream
from numdiff.snapshot.manifest import Run


@dataclass
class GraphReuse:
    """Remembers a worker's latest case.

    A graph is kept only where compiling anew must give the same one: the inputs differ in nothing but the values of
    their tensors, and there is one graph, so that none was shaped by a value or by another backend's settings.
    """

    _signature: Any = None

    def begin(self, inputs: CaseInputs) -> bool:
        """Return whether this case may keep what is compiled. Until ``end``, no other may."""
        latest, self._signature = self._signature, None
        return inputs.run.variation is not None and latest is not None and latest == _signature(inputs)

    def end(self, inputs: CaseInputs, backends: Mapping[str, Run]) -> None:
        """Note that a case has run."""
        kernel = inputs.task.kernel
        graphs = [
            name
            for name, run in backends.items()
            for each in (run.code.kernels if run.code else ())
            if each.kind == "inductor" and each.stage == "fwd"
        ]
        compiles_reference = kernel.reference is None and next(iter(kernel.backends)) in graphs
        is_whole = not any(run.failure for run in backends.values())
        self._signature = (
            _signature(inputs) if len(graphs) == 1 and is_whole and not compiles_reference else None
        )


def _signature(inputs: CaseInputs) -> Any:
    """Return all that a compiled graph can depend on, or None if that includes objects or other calls."""
    if inputs.objects or (inputs.run.variation and inputs.run.variation.kind == "history"):
        return None
    tensors = [
        (
            name,
            each.dtype,
            each.shape,
            each.stride,
            each.offset,
            each.storage,
            each.same_as,
            each.requires_grad,
        )
        for name, each in inputs.run.tensors.items()
        if not is_upstream(name)
    ]
    is_dense = all(each.layout == "strided" for each in inputs.run.tensors.values())
    return (inputs.task.kernel, inputs.task.seed, repr(inputs.run.values), tensors) if is_dense else None
