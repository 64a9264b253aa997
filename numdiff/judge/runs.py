"""Two runs that are to be judged against each other, and access to their leaves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numdiff.arrays import from_numpy
from numdiff.errors import DamagedError
from numdiff.judge.finding import FAILING, Finding, Side, Tolerance
from numdiff.judge.layouts import Stored, load
from numdiff.judge.policy import Rulebook
from numdiff.judge.selection import leaf_names, selects
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, join_id, role
from numdiff.snapshot.manifest import Case, Entry, Failure, Run, Summary, float_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.summary import summarise

STAGES = ("inputs", "fwd", "bwd", "bwd_broadcast")

_STAGE_OF_ROLE = {OUTPUT: 1, GRAD: 2, GRAD_BROADCAST: 3}
_STAGE_WORDS = {
    "inputs": "while making the inputs",
    "fwd": "in the forward pass",
    "bwd": "in the backward pass",
    "bwd_broadcast": "in the backward pass from a broadcast gradient",
}
_KIND_WORDS = {
    "exception": "raised an exception",
    "out_of_memory": "ran out of memory",
    "int32_overflow": "overflowed int32",
    "device_error": "hit a device error",
    "crash": "crashed",
    "timeout": "timed out",
}


@dataclass(frozen=True)
class View:
    """A run, with the snapshot that holds its bytes."""

    snapshot: Snapshot
    run: Run
    label: str  # What messages call it: "old", "new", "the reference", or a backend's name.

    def __contains__(self, name: str) -> bool:
        run = self.run
        return name in run.tensors or name in run.values or name in run.unread

    def tensor(self, name: str) -> Stored:
        """Raises ``DamagedError``."""
        return load(self.snapshot.store, self.run.tensors[name])

    def repeats(self, name: str) -> list[Stored]:
        entry = self.run.tensors.get(name)
        return [load(self.snapshot.store, repeat) for repeat in entry.repeats] if entry else []

    def number(self, name: str) -> float | complex | None:
        """The leaf, if it is a Python float or complex number."""
        return float_of(self.run.values.get(name))

    def side(self, name: str) -> Side | None:
        """The leaf as the manifest describes it."""
        entry = self.run.tensors.get(name)
        if entry is not None:
            shape = entry.shape if entry.full_shape is None else entry.full_shape
            return Side(entry.dtype, tuple(shape), entry.layout)
        return Side(value=self.run.values[name]) if name in self.run.values else None

    def summary(self, name: str) -> Summary | None:
        """The one taken at capture, or else a fresh one."""
        entry = self.run.tensors.get(name)
        try:
            return (entry.summary or summarise(self.snapshot.store.array(entry))) if entry else None
        except DamagedError:
            return None

    @cached_property
    def largest_gradient(self) -> float:
        """The largest RMS among the gradients from the random upstream gradient."""
        summaries = [self.summary(name) for name in self.run.tensors if role(name) == GRAD]
        return max((summary.rms for summary in summaries if summary), default=0.0)

    def stopped_before(self, name: str) -> bool:
        """Whether the run failed or was skipped before it could make the leaf."""
        failure = self.run.failure
        if failure is None and role(name) in (GRAD, GRAD_BROADCAST) and skipped_backward(self.run):
            return name not in self
        if failure is None:
            return self.run.skipped is not None and role(name) not in map(role, leaf_names(self.run))
        return STAGES.index(failure.stage) <= _STAGE_OF_ROLE.get(role(name), len(STAGES))


def as_tensors(*numbers: float | complex, single: bool = False) -> list[Stored]:
    """Python numbers as tensors of one dtype: single precision if all fit it, as ``item()`` would give them.

    ``single`` says that they were computed in no more than that, so they are rounded to it if they are in its range.
    """
    wide = np.array(numbers)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.complex64 if wide.dtype.kind == "c" else np.float32)
    fits = np.allclose(narrow, wide, rtol=2.0**-23 if single else 0, atol=0, equal_nan=True)
    values = narrow if fits else wide
    arrays = [from_numpy(np.asarray(value)) for value in values]
    return [Stored(Entry("", "", array.dtype.name, []), array, ()) for array in arrays]


def is_single(number: float | complex, true: float | complex | None) -> bool:
    """Whether it is further from its float64 reference than thousands of float64 roundings explain."""
    return true is not None and abs(number - true) > 1e-12 * abs(true)


@dataclass(frozen=True, slots=True)
class Place:
    """A case, or one backend's run of it: what the findings there have in common."""

    kernel: str
    case: str
    backend: str | None = None

    @staticmethod
    def of(case: Case, backend: str | None = None) -> "Place":
        return Place(case.kernel, case.id, backend)

    def id(self, name: str | None = None) -> str:
        return join_id(self.case, self.backend or "", name or "")

    def is_selected(self, patterns: Sequence[str], names: Iterable[str]) -> bool:
        """Whether a filter picks any of these leaves. One that picks the case or the run picks them all."""
        return not patterns or selects(patterns, [self.case, self.id(), *map(self.id, names)])

    def finding(self, name: str | None, verdict: str, reason: str | None = None, **details: Any) -> Finding:
        problems = details.pop("problems", None) or ((verdict,) if verdict in FAILING else ())
        return Finding(
            self.id(name), verdict, self.kernel, self.case, self.backend, name, problems, reason, **details
        )


@dataclass(frozen=True, slots=True)
class RunPair:
    place: Place
    old: View
    new: View
    reference: View | None = None
    rules: Rulebook = Rulebook()  # noqa: RUF009 (frozen)
    always_measure: bool = False  # Against the reference, even where old and new are equal.

    def tolerance(self, name: str) -> Tolerance:
        entry = self.old.run.tensors.get(name) or self.new.run.tensors.get(name)
        return self.rules.tolerance(self.place.id(name), entry.dtype if entry else None)

    def finding(self, name: str, verdict: str, reason: str | None = None, **details: Any) -> Finding:
        """One about a leaf whose values were not measured."""
        sides = {"old": self.old.side(name), "new": self.new.side(name)}
        return self.place.finding(name, verdict, reason, **(sides | details))


def failure_text(label: str, failure: Failure) -> str:
    return f"{label} {_KIND_WORDS[failure.kind]} {_STAGE_WORDS[failure.stage]}: {failure.message}"


def stop_text(label: str, run: Run) -> str | None:
    """Why the run has not all its results, if it has not."""
    if run.failure is not None:
        return failure_text(label, run.failure)
    return None if run.skipped is None else f"{label} was skipped: {run.skipped}"


def skipped_backward(run: Run) -> str | None:
    """Why a run that made its outputs has no gradients, if it asked to skip them."""
    return next((note for note in run.notes if note.startswith("the backward pass was skipped: ")), None)


def side_text(side: Side | None) -> str:
    if side is None:
        return "absent"
    if side.dtype is None:
        value = side.value
        text = str(next(iter(value.values()))) if isinstance(value, dict) and len(value) == 1 else repr(value)
        return text if len(text) <= 60 else f"{text[:57]}..."
    return f"a tensor of {side.dtype}"


def is_empty(tensor: Stored) -> bool:
    """An all-zero sparse tensor stores no values, but is not empty."""
    return math.prod(tensor.shape if tensor.indices is not None else tensor.array.shape) == 0
