"""Making or replaying a case's inputs once, and keeping them as stored. Each run of a kernel gets its own copy."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np
import torch

from numdiff.arrays import in_memory
from numdiff.capture.case.process_state import restored_state
from numdiff.capture.leaves import Leaves, flatten, has_special_types, type_name
from numdiff.capture.modules import module_of, state_of
from numdiff.capture.plan.cases import LAYOUTS, CaseTask, with_layout
from numdiff.capture.plan.discovery import seed_everything
from numdiff.capture.plan.sweep import accepted_arguments
from numdiff.capture.poison import fill_new_memory, poison_byte
from numdiff.capture.rng import Rng
from numdiff.capture.tensors import UnstorableError, describe_tensor, on_host, to_array
from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.measure.bitwise import same_bytes
from numdiff.snapshot.ids import PARAM, UPSTREAM, case_key, is_upstream, is_weight, role, seed_of
from numdiff.snapshot.manifest import Entry, Run
from numdiff.snapshot.reader import SafetensorsStore
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.tensors import MemoryStore, Store

FILE = "inputs.safetensors"


@dataclass
class CaseInputs:
    """The stored inputs of one case. The upstream gradients are added later, when the outputs' shapes are known."""

    task: CaseTask
    run: Run
    store: MemoryStore = field(default_factory=MemoryStore)
    models: Mapping[str, Any] = field(default_factory=dict)  # What ``inputs`` returned, where it is needed.
    objects: dict[str, Any] = field(default_factory=dict)  # The leaves of that which cannot be stored.
    weights: dict[torch.nn.Module, dict[str, str]] = field(default_factory=dict)  # Own name -> stored name.

    @property
    def seed(self) -> int:
        return seed_of(self.task.seed)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        try:
            entry, arrays = describe_tensor(tensor, FILE, name, copy=True)
        except UnstorableError as error:
            raise NumdiffError(f"the input {name!r} cannot be stored: {error}") from None
        self.store.add(FILE, {key: on_host(array) for key, array in arrays.items()})
        self.run.tensors[name] = entry


def call_inputs(task: CaseTask, rng: Rng, device: torch.device) -> Mapping[str, Any]:
    """Call the kernel's ``inputs`` function, and check that it returns a dict."""
    extras = accepted_arguments(task.kernel.inputs, {"rng": rng, "device": device}, rest=False)
    made = task.kernel.inputs(**task.point.values, **extras)
    if not isinstance(made, Mapping) or not all(isinstance(name, str) for name in made):
        raise NumdiffError(
            f"inputs must return a dict of the backends' arguments by name, not a {type_name(made)}"
        )
    return made


def shape_key(task: CaseTask, shapes: Mapping[str, Any]) -> str:
    """Return the key of a kernel without a sweep, such as ``x=48x97``. A ragged axis is written ``j``."""
    texts = {
        name: "x".join("j" if size == -1 else str(size) for size in shape) for name, shape in shapes.items()
    }
    return case_key({name: text or "scalar" for name, text in texts.items()} | task.job.params) or "default"


def key_of(inputs: CaseInputs) -> str:
    """Return the case's key, which for a kernel without a sweep comes from its inputs' shapes."""
    if inputs.task.job.key:
        return inputs.task.job.key
    weights = {name for names in inputs.weights.values() for name in names.values()}
    own = {name: entry for name, entry in inputs.run.tensors.items() if name not in weights}
    roots = set(inputs.run.tree or ())
    shapes = {
        name: entry.full_shape or entry.shape
        for name, entry in own.items()
        if name in roots or name.partition(".")[0] in roots
    }
    return shape_key(inputs.task, shapes)


def prepare_inputs(task: CaseTask, device: torch.device) -> CaseInputs:
    """Make or replay the inputs of a case, and add the weights of its modules."""
    return _prepare(task, task.job.stored_inputs, device)


def make_inputs(task: CaseTask, device: torch.device) -> CaseInputs:
    """Make the inputs of a case anew, even where it replays stored ones."""
    return _prepare(task, None, device)


def _prepare(task: CaseTask, stored: Run | None, device: torch.device) -> CaseInputs:
    inputs = CaseInputs(task, Run(tree={}, variation=stored.variation if stored else None))
    seed_everything(inputs.seed, device)
    if stored is None or stored.unread:  # Inputs that could not be stored are made again.
        _make(inputs, _leaves(inputs, device))
    else:
        _replay(inputs, stored, SafetensorsStore(LocalFolder(task.job.stored_root or ".")), device)
    for name, each in inputs.objects.items():
        if isinstance(each, torch.nn.Module):
            _add_weights(inputs, each, name, name)
        elif not callable(each) and not isinstance(each, Enum):
            inputs.run.notes.append(f"the input {name}, a {type_name(each)}, is not stored: it is made anew")
    # Of every declared backend, so that the inputs do not depend on which ones run.
    for name, backend in [*task.kernel.backends.items(), ("reference", task.kernel.reference)]:
        if (module := module_of(backend)) is not None and module not in inputs.weights:
            _add_weights(inputs, module, PARAM, f"{PARAM}.{name}")
    return inputs


def _leaves(inputs: CaseInputs, device: torch.device) -> Leaves:
    # Unfilled, a buffer for the output would hold, and store, what the heap did.
    with restored_state(), fill_new_memory(poison_byte):
        inputs.models = call_inputs(inputs.task, Rng(inputs.task.seed), device)
    leaves = flatten(inputs.models)
    modules = {name: each for name, each in leaves.objects.items() if isinstance(each, torch.nn.Module)}
    weights = [f"{prefix}.{name}" for prefix, module in modules.items() for name in state_of(module)]
    for name in [*leaves.tensors, *weights]:
        if is_upstream(name) or (is_weight(name) and PARAM in leaves.tree and name in leaves.tensors):
            raise NumdiffError(f"the input name {name!r} is numdiff's own: rename {role(name)!r}")
    inputs.objects = leaves.objects
    return leaves


def _make(inputs: CaseInputs, leaves: Leaves) -> None:
    run = inputs.run
    run.tree.update(leaves.tree)
    run.values.update(leaves.values | {name: _object_value(each) for name, each in leaves.objects.items()})
    tensors = {name: _tensor(name, each) for name, each in leaves.tensors.items()}
    for name, tensor in tensors.items():
        inputs.add(name, tensor)
        if isinstance(tensor, torch.nn.Parameter) and not tensor.is_nested:
            run.tensors[name] = replace(run.tensors[name], parameter=True)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested:
            run.notes.append(
                f"the input {name}, a {type_name(tensor)}, reaches the backends without its class"
            )
    _record_sharing(run, tensors)
    sharers = Counter(entry.storage for entry in run.tensors.values() if entry.same_as is None)
    for name, entry in run.tensors.items():
        if sharers[entry.storage] == 1:  # Views of one storage keep the layout that makes them so.
            run.tensors[name] = with_layout(entry, inputs.task.layout)


def _object_value(value: Any) -> dict[str, str]:
    return {"object": type_name(value) + (f".{value.name}" if isinstance(value, Enum) else "")}


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        raise NumdiffError(f"the input {name!r} is a NumPy array: pass torch.from_numpy(...) of it")
    return value


def _record_sharing(run: Run, tensors: Mapping[str, torch.Tensor]) -> None:
    first_name: dict[int, str] = {}
    numbers: dict[int, int] = {}
    for name, tensor in tensors.items():
        entry, same = run.tensors[name], first_name.setdefault(id(tensor), name)
        if entry.layout == "strided":
            storage = tensor.untyped_storage()
            number = numbers.setdefault(torch_private.storage_id(tensor), len(numbers))
            entry = replace(entry, storage=number, storage_bytes=storage.nbytes())
        run.tensors[name] = replace(entry, same_as=None if same == name else same)


def _replay(inputs: CaseInputs, stored: Run, store: Store, device: torch.device) -> None:
    objects = [name for name, value in stored.values.items() if isinstance(value, dict) and "object" in value]
    inputs.run.values.update(stored.values)
    if objects or any(map(has_special_types, stored.tree.values())):
        _leaves(inputs, device)
        for name in objects:
            if name not in inputs.objects:
                raise NumdiffError(f"inputs no longer returns {name!r}, which is not stored")
            inputs.run.values[name] = _object_value(inputs.objects[name])
    inputs.run.tree.update(stored.tree)
    inputs.run.tensors.update(
        {name: _load_entry(entry, store, inputs.store) for name, entry in stored.tensors.items()}
    )


def _load_entry(entry: Entry, source: Store, target: MemoryStore) -> Entry:
    """Copy a stored tensor into fresh memory, since a file's tensors are not aligned and the file may be replaced."""
    array = in_memory(source.array(entry))
    if entry.stored_axes is not None:  # The case may also have the same weight untransposed.
        entry = replace(entry, key=f"{entry.key}{entry.stored_axes}", stored_axes=None)
    target.add(FILE, {entry.key: array})
    parts = {name: _load_entry(part, source, target) for name, part in entry.parts.items()}
    found: dict[str, Any] = {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "digest": None,
        "summary": None,
    }
    return replace(entry, file=FILE, parts=parts, **found)


def _add_weights(inputs: CaseInputs, module: torch.nn.Module, prefix: str, own_prefix: str) -> None:
    """Store a module's weights. Modules share those whose names and shapes agree, and others go under
    ``own_prefix``.
    """
    names = inputs.weights[module] = {}
    tied: dict[int, str] = {}
    for name, tensor in state_of(module).items():
        stored = f"{prefix}.{name}"
        if stored in inputs.run.tensors and inputs.run.tensors[stored].shape != list(tensor.shape):
            stored = f"{own_prefix}.{name}"
        names[name] = stored = tied.setdefault(id(tensor), stored)
        if stored not in inputs.run.tensors or inputs.run.tensors[stored].shape != list(tensor.shape):
            inputs.add(stored, tensor)
        elif not isinstance(tensor, torch.nn.Parameter) and not _equals_stored(inputs, stored, tensor):
            inputs.run.notes.append(
                f"the module's own buffer {name} differs from the stored {stored}, which it ran on"
            )


def _equals_stored(inputs: CaseInputs, name: str, tensor: torch.Tensor) -> bool:
    stored = inputs.store.array(inputs.run.tensors[name])
    return tensor.layout != torch.strided or same_bytes(stored, to_array(tensor))


def upstream_entry(inputs: CaseInputs, name: str, output: torch.Tensor) -> Entry | None:
    """Return the stored upstream gradient of one dense output, or None if it is stored with another shape."""
    key = f"{UPSTREAM}.{name}"
    if key not in inputs.run.tensors:
        inputs.add(key, random_upstream(inputs, name, output))
        variation = inputs.run.variation
        layout = variation.name if variation and variation.name in (*LAYOUTS, "channels_last") else None
        inputs.run.tensors[key] = with_layout(inputs.run.tensors[key], inputs.task.layout or layout)
    entry = inputs.run.tensors[key]
    return entry if entry.shape == list(output.shape) else None


def random_upstream(inputs: CaseInputs, name: str, output: torch.Tensor) -> torch.Tensor:
    """Draw an upstream gradient for an output, with a seed of its own."""
    return Rng(f"{inputs.task.seed}/{UPSTREAM}.{name}").normal(output.shape, dtype=output.dtype)
