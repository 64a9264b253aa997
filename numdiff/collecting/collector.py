"""Counting the calls of one process, and storing the first of each distinct kind in the spool.

This runs inside the user's program. It only reads the arguments, and no error of its own may reach the program.
"""

import hashlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from numdiff.arrays import Array
from numdiff.capture.calls.operators import ONLY_RESULTS
from numdiff.capture.calls.precision import changed_flags, read_flags
from numdiff.capture.calls.targets import is_function
from numdiff.capture.failures import summary_of
from numdiff.capture.leaves import flatten
from numdiff.capture.plan.calls import COPIES_OF_A_RESULT
from numdiff.collecting.arguments import CallSignature, NotCollectable, case_params, copy_inputs
from numdiff.collecting.sampling import Sampler
from numdiff.collecting.sites import calling_frames, site_text
from numdiff.collecting.spool import (
    CASE_SHARE,
    JOURNAL_SUFFIX,
    OVER_BUDGET,
    TOO_LARGE,
    CollectRequest,
    process_stem,
)
from numdiff.collecting.tally import TallyWriter
from numdiff.compat import torch_dispatcher, torch_private
from numdiff.snapshot.ids import case_key
from numdiff.snapshot.manifest import Case, ProgramCall
from numdiff.snapshot.serde import dumps
from numdiff.snapshot.storage.safetensors_io import write_tensors

Finish = Callable[[Any], object]  # It is given the call's result. A call that raises is never finished.

_SAMPLED = "all but a sample of similar calls"
_SPARE = 4  # The spool takes so many times the budget, so that late calls can compete with early ones.
_MOST_REMEMBERED = 100_000  # Distinct calls that were left out.


class SeenCall(NamedTuple):
    """A call that the program is about to make."""

    kernel: str
    arguments: dict[str, Any]
    positional: int
    written: Collection[str] = ()  # The arguments that an operator declares that it changes.
    unread: Collection[str] = ()  # Those of them that it only writes. They are stored as zeros.


class Collector:
    """Collects the calls of all of a process's threads."""

    def __init__(self, spool: Path, request: CollectRequest) -> None:
        self._spool, self._request = spool, request
        self._start_flags = read_flags()
        self._sampler = Sampler()
        self._outcomes: dict[Hashable, Callable[[], None]] = {}  # How to count each distinct call.
        self._stored_kernels: set[str] = set()
        # What is in the spool, by ``is_function``. A suite's many operators must leave room for its functions.
        self._spooled_bytes, self._spooled_cases = Counter[bool](), Counter[bool]()
        self._graphs = torch_dispatcher.compiled_graph_count()
        self.begin_process()

    def begin_process(self) -> None:
        """Start this process's own files. A forked child calls this too, and stores nothing that its parent has."""
        self._stem = process_stem(self._spool)
        self._lock = threading.RLock()
        self.tally = TallyWriter(self._spool)

    def observe(self, call: SeenCall) -> Finish | None:
        """Count a call. If it is to be stored, copy its inputs now and return what stores them."""
        return None if torch_dispatcher.is_tracing() else self._guarded(call.kernel, self._observe, call)

    def leave_out(self, reason: str, kernel: str) -> None:
        """Count a call that is not stored."""
        self.tally.add("left out", reason, kernel)

    def count_graphs(self) -> None:
        """Count the graphs that ``torch.compile`` has made since the last time. A program may reset torch's count."""
        before, self._graphs = self._graphs, torch_dispatcher.compiled_graph_count()
        self.tally.add("graph", count=self._graphs - before if self._graphs >= before else self._graphs)

    def _guarded(self, kernel: str, work: Callable[[Any], Finish | None], argument: Any) -> Finish | None:
        """Call ``work``. The program sees none of its errors, and neither it nor the collector its operators."""
        with (
            self._lock,
            torch_dispatcher.unwatched(),
            torch_private.without_function_modes(),
            torch_private.without_dispatch_modes(),
        ):
            try:
                return work(argument)
            except NotCollectable as reason:
                self.leave_out(str(reason), kernel)
            except Exception as error:
                self.leave_out(f"calls that could not be stored: {summary_of(error).splitlines()[0]}", kernel)
        return None

    def _observe(self, call: SeenCall) -> Finish | None:
        self.tally.add("call", call.kernel)
        signature = CallSignature.of(call.arguments)
        device, grad, test = signature.device, torch.is_grad_enabled(), None
        if is_function(call.kernel):
            # Each test gives a function values of its own, while most of its operators only prepare and check those.
            test = _running_test()
        else:
            grad = grad and signature.requires_grad
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        flags = read_flags()
        changed = {} if flags == self._start_flags else changed_flags(self._start_flags, flags)
        form = (call.kernel, *signature.form, device, test, grad, autocast, *changed.items())
        identity = (form, tuple(signature.sizes), *signature.details)
        if count := self._outcomes.get(identity):
            return count()
        if (frames := calling_frames()) is None:
            self.tally.add("call", call.kernel, count=-1)
            return None
        if any(map(torch_private.is_inside_transform, signature.tensors)):
            raise NotCollectable("calls inside a torch.func transform")
        if device == "cuda" and torch.cuda.is_current_stream_capturing():
            raise NotCollectable("calls inside a CUDA graph")
        family = (form, *((frame.f_code, frame.f_lineno) for frame in frames[-1:]))
        if reason := self._why_not_stored(call.kernel, family, signature):
            if len(self._outcomes) < _MOST_REMEMBERED:
                self._outcomes[identity] = partial(self.leave_out, reason, call.kernel)
            raise NotCollectable(reason)
        record = ProgramCall(
            call.positional,
            sites=[site_text(frame, quoting=self._request.code) for frame in frames],
            test=_running_test(),
            grad=grad,
            autocast=None if autocast is None else str(autocast).removeprefix("torch."),
            flags=changed,
            only=ONLY_RESULTS.get(call.kernel),
        )
        return self._copy(call, record, device, identity)

    def _why_not_stored(self, kernel: str, family: Hashable, signature: CallSignature) -> str | None:
        size, request = sum(each.nbytes for each in signature.tensors), self._request
        if size > request.max_bytes // CASE_SHARE:
            return TOO_LARGE
        if request.sample and not self._sampler.keeps(family, tuple(signature.sizes)):
            return _SAMPLED
        is_full = (
            self._spooled_bytes[is_function(kernel)] + size > _SPARE * request.max_bytes
            or self._spooled_cases[is_function(kernel)] >= _SPARE * request.max_cases
        )
        return OVER_BUDGET if is_full and kernel in self._stored_kernels else None

    def _copy(self, call: SeenCall, record: ProgramCall, device: str, identity: Hashable) -> Finish:
        tensors = {
            name: list(flatten({name: each}).tensors.values()) for name, each in call.arguments.items()
        }
        inputs, arrays = copy_inputs(call.arguments)
        others = {id(each) for name in tensors.keys() - set(call.unread) for each in tensors[name]}
        for name, tensor in flatten({name: call.arguments[name] for name in call.unread}).tensors.items():
            if id(tensor) not in others:
                arrays[name].raw(0, arrays[name].size).fill(0)
        params = case_params(call.arguments, identity)
        on_host = [name for name, each in tensors.items() if device != "cpu" and each and each[0].is_cpu]
        case = Case(call.kernel, case_key(params), params, device, inputs)
        versions = _versions(tensors) if record.grad else {}

        def finish(result: Any) -> None:
            now = _versions(tensors) if record.grad else {}
            written = [
                name for name in tensors if name in call.written or now.get(name) != versions.get(name)
            ]
            results = flatten({"output": [result, *(tensors[name] for name in written)]}).tensors.values()
            distinct = [
                each for each in {id(each): each for each in results}.values() if torch.is_tensor(each)
            ]
            size = sum(each.numel() * each.element_size() for each in distinct)
            made = replace(case, call=replace(record, on_host=on_host, written=written, result_bytes=size))
            if size * COPIES_OF_A_RESULT > self._request.max_bytes // CASE_SHARE:
                self._outcomes[identity] = partial(self.leave_out, TOO_LARGE, call.kernel)
            else:
                self._store(
                    made, arrays, differentiable=record.grad and any(each.requires_grad for each in distinct)
                )
                self._outcomes[identity] = partial(self._count, made.id)
            self._outcomes[identity]()

        return partial(self._guarded, call.kernel, finish)

    def _count(self, id: str) -> None:
        self.tally.add("case", id)

    def _store(self, case: Case, arrays: dict[str, Array], *, differentiable: bool) -> None:
        for name, entry in case.inputs.tensors.items():
            key, written = self._store_tensor(arrays[name])
            self._spooled_bytes[is_function(case.kernel)] += written
            case.inputs.tensors[name] = replace(
                entry,
                file=f"{key}.safetensors",
                key=key,
                requires_grad=entry.requires_grad and differentiable,
            )
        self.tally.add("import path", *(os.path.abspath(each) for each in sys.path if isinstance(each, str)))
        with open(self._stem.with_suffix(JOURNAL_SUFFIX), "a", encoding="ascii") as journal:
            journal.write(f"{dumps(case)}\n")
        self._spooled_cases[is_function(case.kernel)] += 1
        self._stored_kernels.add(case.kernel)

    def _store_tensor(self, array: Array) -> tuple[str, int]:
        """Write a tensor unless some process has. Return the name that its content gives it, and the bytes written."""
        content = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
        content.update(array.raw(0, array.size).data)
        key = content.hexdigest()[:32]
        if (path := self._spool / f"{key}.safetensors").exists() or not self._spool.exists():
            return key, 0
        write_tensors(self._stem, {key: array})
        os.replace(self._stem, path)
        return key, array.nbytes


def _versions(tensors: dict[str, list[torch.Tensor]]) -> dict[str, list[int]]:
    """Return how often each argument's tensors that require grad have been changed in place."""
    return {
        name: [torch_private.version_counter(each) for each in held if each.requires_grad]
        for name, held in tensors.items()
        if any(each.requires_grad for each in held)
    }


def _running_test() -> str | None:
    """Return the id of the pytest test that is running. The variable ends in the phase, such as ``(call)``."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or None
