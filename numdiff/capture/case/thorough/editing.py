"""Reading a case's stored inputs as tensors, and making copies of the inputs with some of them changed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numdiff.capture.case.inputs import FILE, CaseInputs
from numdiff.capture.kernel import Skip
from numdiff.capture.materialize import dense_values
from numdiff.capture.plan.cases import with_layout
from numdiff.capture.tensors import to_array
from numdiff.snapshot.ids import is_upstream
from numdiff.snapshot.manifest import Entry
from numdiff.snapshot.tensors import MemoryStore

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Inapplicable(Skip):
    """A variation means nothing for these inputs."""


def copied(inputs: CaseInputs, *, upstream: bool = False) -> CaseInputs:
    """Return a copy that shares the stored bytes. It has upstream gradients only if they are asked for."""
    tensors = {name: each for name, each in inputs.run.tensors.items() if upstream or not is_upstream(name)}
    run = inputs.run
    return replace(
        inputs,
        run=replace(
            run, tensors=tensors, values=dict(run.values), tree=dict(run.tree), notes=list(run.notes)
        ),
        store=MemoryStore({FILE: dict(inputs.store.files.get(FILE, {}))}),
    )


def values_of(inputs: CaseInputs, name: str) -> Tensor:
    """Return the stored values of an input, on the CPU. Do not write to them."""
    return dense_values(inputs.store.array(inputs.run.tensors[name]), torch.device("cpu"))


def weight_names(inputs: CaseInputs) -> set[str]:
    """Return the names under which modules' parameters and buffers are stored."""
    return {name for names in inputs.weights.values() for name in names.values()}


def owners(inputs: CaseInputs) -> dict[str, Entry]:
    """Return the entries of the inputs that have elements, and share their memory with no other."""
    entries = {name: each for name, each in inputs.run.tensors.items() if each.same_as is None}
    sharers = Counter(each.storage for each in entries.values() if each.storage is not None)
    return {
        name: each
        for name, each in entries.items()
        if (each.storage is None or sharers[each.storage] == 1)
        and 0 not in each.shape
        and not is_upstream(name)
    }


def arguments(inputs: CaseInputs) -> dict[str, Entry]:
    """Return those of ``owners`` that the backends get as arguments, and so are no module's weights."""
    weights = weight_names(inputs)
    return {name: each for name, each in owners(inputs).items() if name not in weights}


def with_values(inputs: CaseInputs, tensors: Mapping[str, Tensor]) -> CaseInputs:
    """Return a copy in which some inputs hold other values. One whose shape or dtype changes becomes contiguous."""
    changed = copied(inputs)
    for name, entry in inputs.run.tensors.items():
        if (tensor := tensors.get(entry.same_as or name)) is None:
            continue
        array = to_array(tensor)
        new = replace(entry, dtype=array.dtype.name, shape=list(array.shape))
        fits = (new.dtype, new.shape) == (entry.dtype, entry.shape) and not _repeats_elements(entry)
        changed.run.tensors[name] = new if fits else with_layout(new, "contiguous")
        changed.store.add(FILE, {entry.key: array})
    return changed


def _repeats_elements(entry: Entry) -> bool:
    """Return whether two elements of a tensor may lie at one address, as those of an expanded tensor do."""
    reach = 0
    for step, size in sorted(zip(entry.stride or [], entry.shape, strict=False)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def with_entries(inputs: CaseInputs, entries: Mapping[str, Entry]) -> CaseInputs:
    """Return a copy in which some inputs are described otherwise, and keep their stored values."""
    changed = copied(inputs)
    changed.run.tensors.update(entries)
    return changed


def with_plain_values(inputs: CaseInputs, values: Mapping[str, Any]) -> CaseInputs:
    """Return a copy in which some inputs that are no tensors have other values."""
    changed = copied(inputs)
    changed.run.values.update(values)
    return changed


def with_details(inputs: CaseInputs, **details: Any) -> CaseInputs:
    """Return the inputs with some fields of their ``Variation`` set."""
    assert inputs.run.variation is not None
    return replace(inputs, run=replace(inputs.run, variation=replace(inputs.run.variation, **details)))


def python_floats(inputs: CaseInputs) -> dict[str, float]:
    """Return the inputs that are finite Python floats other than zero."""
    return {name: value for name, value in inputs.run.values.items() if type(value) is float and value}
