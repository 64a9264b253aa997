"""Estimating how much a case will store, from the sizes of its inputs alone. No backend runs."""

import json
import math
import os
import signal
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch.overrides import TorchFunctionMode

from numdiff.capture.case.inputs import call_inputs, shape_key
from numdiff.capture.case.thorough.sizes import long_shapes
from numdiff.capture.case.thorough.varying import options_in
from numdiff.capture.leaves import flatten
from numdiff.capture.modules import module_of, state_of
from numdiff.capture.plan.cases import CaseTask
from numdiff.capture.protocol import SizeEstimate
from numdiff.capture.rng import Rng
from numdiff.capture_options import CaptureOptions
from numdiff.compat import torch_private
from numdiff.snapshot.serde import dumps, from_json
from numdiff.snapshot.variations import is_long

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint)
_LARGEST_REAL = 1 << 22
_SECONDS = 20


class _LargeOnMeta(TorchFunctionMode):
    """Puts large new tensors on the meta device. Small ones stay real, since their values may decide other sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.large: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            size = kwargs.get("size") or next((each for each in args if isinstance(each, tuple | list)), args)
            if math.prod(size) > _LARGEST_REAL:
                dtype = kwargs.get("dtype") or (torch.int64 if func is torch.randint else None)
                needs_grad = kwargs.get("requires_grad", False)
                self.large.append(torch.empty(size, dtype=dtype, device="meta", requires_grad=needs_grad))
                return self.large[-1]
        return func(*args, **kwargs)


def estimate_all(tasks: list[CaseTask], request: CaptureOptions) -> dict[int, SizeEstimate]:
    """Return an estimate for each job by its index, for as many jobs as a few seconds allow.

    It runs in a fork, so that whatever ``inputs`` caches, breaks or hangs on stays out of the capture.
    """
    with tempfile.TemporaryFile("w+") as results:
        child = os.fork()
        if child == 0:
            try:
                _estimate_in_child(tasks, request, results)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        results.seek(0)
        lines = (json.loads(line) for line in results if line.endswith("\n"))
        return {index: from_json(SizeEstimate, estimate) for index, estimate in lines}


def _estimate_in_child(tasks: list[CaseTask], request: CaptureOptions, results: IO[str]) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for task in tasks:
        if (estimate := _estimate(task, request)) is not None:
            print(dumps([task.job.index, estimate]), file=results, flush=True)


def _estimate(task: CaseTask, request: CaptureOptions) -> SizeEstimate | None:
    key = task.job.key
    with _LargeOnMeta() as mode:
        try:
            leaves = flatten(call_inputs(task, Rng(task.seed, _sizes_only=True), torch.device("cpu")))
            tensors = list(leaves.tensors.values())
            weights = list(_weights([*leaves.objects.values(), *task.kernel.backends.values()]))
            key = key or shape_key(task, {name: _shape(tensor) for name, tensor in leaves.tensors.items()})
        except Exception:  # It needed the values. What it had drawn by then is the best guess.
            tensors, weights = mode.large, []
            if not tensors:
                return None
    if task.variation and is_long(task.variation):
        fixed = {size for each in weights for size in each.shape}
        if (shapes := long_shapes(list(map(_shape, tensors)), task.variation.name, fixed)) is None:
            return SizeEstimate(key, 0, 0)
        tensors = [
            torch.empty(shape, dtype=each.dtype, device="meta", requires_grad=each.requires_grad)
            for shape, each in zip(shapes, tensors, strict=True)
            if -1 not in shape
        ]
    request = options_in(task.variation, request)
    sizes = [(_nbytes(tensor), tensor.requires_grad) for tensor in (*tensors, *weights)]
    total, output = sum(size for size, _ in sizes), max((size for size, _ in sizes), default=0)
    gradients = (
        sum(size for size, needed in sizes if needed) * (1 + request.broadcast) * (request.mode != "fwd")
    )
    # An output is taken to be as large as the largest input.
    results = gradients + output * (request.mode != "bwd")
    copies = len(task.job.backends) + 2 * (request.reference and task.kernel.reference is not False)
    return SizeEstimate(key, total, total + output * bool(gradients) + results * copies)


def _weights(holders: list[Any]) -> Iterator[torch.Tensor]:
    states = (state_of(module) for module in map(module_of, holders) if module is not None)
    yield from {name: tensor for state in states for name, tensor in state.items()}.values()


def _shape(tensor: torch.Tensor) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def _nbytes(tensor: torch.Tensor) -> int:
    values = torch_private.stored_values(tensor)
    return values.numel() * values.element_size()
