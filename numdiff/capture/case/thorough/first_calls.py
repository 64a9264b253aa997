"""Making a history variation's calls in new processes, where no earlier case has left anything behind.

A cache may live anywhere, in Python or in C++, and only a new process is sure to have none. That takes seconds on a
GPU, so it is done only for a kernel with one implementation. A second one shows a stale result by itself.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from numdiff.arrays import in_memory
from numdiff.capture.case.forward_backward import BackendCall, PassResult, Upstream, run_forward_backward
from numdiff.capture.case.inputs import prepare_inputs
from numdiff.capture.case.thorough.history import among_other_calls
from numdiff.capture.hooks.triton_launches import TritonActivity, watch_triton
from numdiff.capture.kernel import Kernel, functions_of, uncompiled
from numdiff.capture.plan.cases import CaseTask
from numdiff.capture.poison import poison_byte
from numdiff.capture.protocol import CaseJob
from numdiff.measure.bitwise import same_bytes
from numdiff.snapshot.manifest import Run
from numdiff.snapshot.tensors import MemoryStore

# Calls a function in a new process, with that one's tasks and device as its first argument. It gives None on a failure.
InNewProcess = Callable[..., Any]

NOT_FROM_THE_START = (
    "it gives no steady result in a new process, so its calls were made after those of other cases, "
    "and a cache that keeps its first value would not show"
)


class FromTheStart(NamedTuple):
    """The results of one call, each from a new process."""

    after_others: PassResult
    first: PassResult


class _Request(NamedTuple):
    job: CaseJob
    backend: str
    run: Run
    store: MemoryStore
    upstream: Upstream | None
    poison: bool


def has_one_implementation(kernel: Kernel) -> bool:
    """Return whether all of a kernel's backends are one function, compiled or not, and it has no other reference."""
    return len({id(uncompiled(each)) for each in functions_of(kernel)}) == 1


def from_the_start(
    name: str, call: BackendCall, own: Run, in_new_process: InNewProcess
) -> FromTheStart | None:
    """Make a backend's call after the variation's earlier calls, and as the first call of all.

    Return None if that fails, or if the backend draws something in its first call that is another in each process.
    """
    inputs = call.inputs
    request = _Request(
        inputs.task.job, name, inputs.run, _in_memory(inputs.store), call.upstream, call.fill is not None
    )
    after_others, first = (in_new_process(_call, request, each) for each in (True, False))
    if after_others is None or first is None or first.random != own.random:
        return None
    if not _is_same(after_others, first) and not _is_same(in_new_process(_call, request, False), first):
        return None
    return FromTheStart(after_others, first)


def _call(loaded: tuple[list[CaseTask], torch.device], request: _Request, after_others: bool) -> PassResult:
    tasks, device = loaded
    task = replace(tasks[request.job.index], job=request.job)
    inputs = replace(prepare_inputs(task, device), run=request.run, store=request.store)
    backend, result = task.kernel.backends[request.backend], PassResult()
    call = BackendCall(
        backend, inputs, device, request.upstream, fill=poison_byte if request.poison else None
    )
    with watch_triton(TritonActivity()):
        if after_others:
            with among_other_calls(call) as own:
                run_forward_backward(own, result)
        else:
            run_forward_backward(call, result)
    return replace(result, store=_in_memory(result.store))


def _in_memory(store: MemoryStore) -> MemoryStore:
    """Return a copy that can be pickled, of a store whose arrays may be on a device or in files."""
    return MemoryStore(
        {file: {key: in_memory(each) for key, each in arrays.items()} for file, arrays in store.files.items()}
    )


def _is_same(one: PassResult | None, other: PassResult) -> bool:
    if one is None or one.run.tensors.keys() != other.run.tensors.keys():
        return False
    pairs = (
        (one.store.array(one.run.tensors[name]), other.store.array(entry))
        for name, entry in other.run.tensors.items()
    )
    return all(a.nbytes == b.nbytes and same_bytes(a, b) for a, b in pairs)
