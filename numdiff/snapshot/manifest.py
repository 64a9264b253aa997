"""The records of a manifest, and the functions that walk them. docs/format.md describes the same records as JSON.

A ``Manifest`` holds ``Case`` records, a case holds a ``Run`` for each backend, and a run holds an ``Entry`` for
each tensor.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, get_args

from numdiff.dtypes import DTYPES
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, TensorId, join_id, role

FORMAT = 1
MANIFEST = "manifest.json"
JOURNAL = "journal.jsonl"
CODE = "code"  # The folder of texts that cases share, each named by its digest.
SHARED = "shared"  # The folder of inputs that collected cases share, each named by its content.
TRACE = "trace.json"  # In a case's folder.
RESERVED_NAMES = (MANIFEST, JOURNAL)  # At the root; no kernel gets one for its folder.

RECORDING = "recording"  # The manifest's kind.
NOISE = "noise"  # The part of a reference that holds each element's spread, in bfloat16.
# The part of a call's share of a gradient that holds ``.grad`` as the recorded block left it.
TOTAL = "total"
# The part of a result that holds what the same backend gave for the same values without the case's variation.
CONTROL = "control"

SHARE_CAP = 1.5  # An error of so many spreads is no ordinary rounding.


Stage = Literal["inputs", "fwd", "bwd", "bwd_broadcast"]
FailureKind = Literal["exception", "out_of_memory", "int32_overflow", "device_error", "crash", "timeout"]


STAGES: tuple[Stage, ...] = get_args(Stage)
_STAGE_OF_ROLE = {OUTPUT: 1, GRAD: 2, GRAD_BROADCAST: 3}
_STAGE_WORDS = {
    "inputs": "while making the inputs",
    "fwd": "in the forward pass",
    "bwd": "in the backward pass",
    "bwd_broadcast": "in the backward pass from a broadcast gradient",
}
_FAILURE_WORDS = {
    "exception": "raised an exception",
    "out_of_memory": "ran out of memory",
    "int32_overflow": "overflowed int32",
    "device_error": "hit a device error",
    "crash": "crashed",
    "timeout": "timed out",
}


class StoredNote(Enum):
    """The kinds of note in ``Run.notes`` that decisions depend on.

    Format 1 stores a note as a sentence. Each value here is how that sentence begins, so it is part of the format
    and must never be reworded. No other code looks inside a stored note.
    """

    BACKWARD_SKIPPED = "the backward pass was skipped: "  # The kernel's reason follows.
    TRACE_INCOMPLETE = "the trace is incomplete: "  # The reason follows.
    # A replay makes one backward pass from the summed upstream gradients, so it cannot repeat the next two.
    SECOND_ORDER = "a gradient of a gradient entered this call beside its outputs"
    GRADIENT_LEFT_OUT = "a backward pass left out "  # The gradient's name follows.

    def sentence(self, detail: str = "") -> str:
        """Return the note as it is stored."""
        return self.value + detail

    def find(self, run: "Run", detail: str | None = None) -> str | None:
        """Return the run's first note of this kind, which must have this ``detail`` if one is given."""
        notes = (note for note in run.notes if note.startswith(self.value))
        return next((note for note in notes if detail is None or note == self.sentence(detail)), None)


@dataclass(frozen=True, slots=True)
class Summary:
    """Statistics of a tensor's finite elements, or of their magnitudes if it is complex. They are None if it has
    none.
    """

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0

    @property
    def max_abs(self) -> float:
        return max(abs(self.min or 0), abs(self.max or 0))

    @property
    def rms(self) -> float:
        return math.hypot(self.mean or 0, self.std or 0)


@dataclass(frozen=True, slots=True)
class Noise:
    """What correct code scores against a reference, as runs of the plain code under random rounding showed it.

    The reference's part ``NOISE`` holds the *spread* of each element over those runs. An error's *share* is its size
    over that spread, and counts as at most ``SHARE_CAP`` in a mean.
    """

    dtype: str  # Of the results that it is the noise of.
    unit: float = 1.0  # The stored spread is in multiples of this.
    mean: float = 0.0  # The mean share.
    tile: float = 0.0  # The largest mean share in up to 256 values of one row.
    bias: float = 0.0  # The standard deviation of the mean share, signed away from zero.
    real_bias: float = 0.0  # The size of that mean under ordinary rounding.
    # Rounding can move a value across a kink, such as ReLU's, so that an element jumps further than that.
    jumps: float = 0.0  # How many elements did so in one run.
    largest_jump: float = 0.0  # As an absolute error.
    tf32: list[str] = field(default_factory=list)  # Which of "matmul" and "convolution" were allowed TF32.


@dataclass(frozen=True, slots=True)
class MeshAxis:
    """How a ``DTensor`` is spread along one axis of its device mesh."""

    # "replicate", "shard", or for partial values "sum", "avg", "max" or "min". Any other kind cannot be joined.
    kind: str
    index: int = 0  # This rank's coordinate.
    dim: int = 0  # The dimension that is sharded.
    strided: bool = False  # It shards what the later axes have sharded, as FSDP does to tensor parallelism.


@dataclass(frozen=True, slots=True)
class Placement:
    """Says which part of a ``DTensor`` one rank holds."""

    mesh: int  # The lowest rank in the device mesh, which tells it from the other meshes of its kind.
    axes: list[MeshAxis]


@dataclass(frozen=True, slots=True)
class Deviation:
    """How far a tensor is from a recorded one. Each error is a share of the recorded value, or of a typical one."""

    mean: float = 0.0
    tile: float = 0.0  # The largest mean among 256 consecutive values.
    local: float = 0.0  # The largest error.
    bias: float = 0.0  # The size of the mean change in magnitude.


@dataclass(frozen=True, slots=True)
class ModelNoise:
    """How far a recorded tensor moved when the whole model ran again under random rounding."""

    typical: float  # The error of a value that is smaller than this counts as a share of this.
    total: Deviation  # With the rounding of everything before it.
    own: Deviation | None = None  # With the rounding of only the module that made it.
    scaled: bool = False  # A comparison scaled it up to a coarser dtype. Stored noise never is.


@dataclass(frozen=True, slots=True)
class Slope:
    """One element of a gradient, as finite differences of the float64 forward pass give it."""

    index: list[int]
    value: float
    error: float  # A bound on the error of ``value``.


@dataclass(frozen=True, slots=True)
class Entry:
    """One stored tensor. A store gives its values in row-major order, whatever its strides were."""

    file: str  # From the snapshot's root.
    key: str  # Its name in that file.
    dtype: str
    shape: list[int]  # Of the stored values.
    digest: str | None = None
    summary: Summary | None = None
    stride: list[int] | None = None  # As the kernel saw or returned it, in torch's elements.
    offset: int = 0
    storage: int | None = None  # Inputs with one number share their memory.
    storage_bytes: int | None = None
    same_as: str | None = None  # It was the very same object as this other input.
    device: str | None = None
    requires_grad: bool = False
    parameter: bool = False  # An input that was an ``nn.Parameter``.
    conj: bool = False  # It was a lazily conjugated view. The stored values are resolved.
    neg: bool = False
    layout: str = "strided"  # Or "jagged", "sparse_coo", "sparse_csr", ...: then this is only the values.
    full_shape: list[int] | None = None  # Of a sparse or jagged tensor; -1 is the ragged axis.
    blocksize: list[int] | None = None  # Of a block-sparse tensor.
    placement: Placement | None = None  # Of a ``DTensor`` in a recording: then this is only one rank's part.
    # "indices"; or "offsets" and maybe "lengths"; for a reference ``NOISE``; and for a result ``CONTROL``.
    parts: dict[str, "Entry"] = field(default_factory=dict)
    unwritten: int = 0  # Elements that are, or were computed from, memory that the kernel never wrote.
    repeats: list["Entry"] = field(default_factory=list)  # The later runs that were furthest from this one.
    noise: Noise | None = None  # Of a reference, if its rounding noise was measured.
    no_noise: str | None = None  # Of a reference: why that could not be done.
    model_noise: ModelNoise | None = None  # In a recording, if the rounding noise was measured.
    stepped: bool = False  # In a recording: a weight or state as a recorded step of the optimizer left it.
    slope: Slope | None = None  # Of a reference's gradient: an element that finite differences contradict.
    # Of a shared input: its file holds ``tensor.permute(stored_axes)``, so that a weight and its transpose are one.
    stored_axes: list[int] | None = None

    @property
    def nbytes(self) -> int:
        """The size of the stored values. A dtype that this release does not know counts as one byte."""
        return math.prod(self.shape) * DTYPES.get(self.dtype, DTYPES["uint8"]).bits // 8


@dataclass(frozen=True, slots=True)
class Failure:
    """How and at which stage a run failed."""

    kind: FailureKind
    message: str
    stage: Stage = "fwd"
    traceback: str | None = None

    def describe(self, label: str) -> str:
        """Return a sentence that says how and when the run called ``label`` failed."""
        return f"{label} {_FAILURE_WORDS[self.kind]} {_STAGE_WORDS[self.stage]}: {self.message}"


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """A kernel that was launched in one configuration, or a graph that Inductor compiled."""

    kind: str  # "triton", "inductor" or "library".
    name: str
    stage: Stage = "fwd"
    count: int = 1  # In one run of that stage.
    config: dict[str, Any] = field(default_factory=dict)  # Constants, warps, stages; the first launch's grid.
    tuned: list[str] = field(default_factory=list)  # The settings that an autotuner chose.
    source: str | None = None  # A text's name: its digest and an extension.
    generated: str | None = None  # Likewise: PTX, or Inductor's code.


@dataclass(frozen=True, slots=True)
class LaunchedCode:
    """The kernels that one backend launched."""

    stages: list[Stage] = field(default_factory=list)  # Those that ran to their end.
    kernels: list[KernelLaunch] = field(default_factory=list)
    libraries: bool = False  # Library kernels were recorded, as they are on a GPU.
    stored: bool = True  # False after --no-code: the texts' names are all there is.
    gaps: dict[str, str] = field(default_factory=dict)  # Kinds that could not be recorded, and why.


@dataclass(frozen=True, slots=True)
class OtherCall:
    """A call that is made beside a case's own. It has the case's inputs, apart from what is given here."""

    scale: float  # Each dense floating-point argument is rolled by one element, and multiplied by this.
    # These tensors get these shapes. An axis is cut, or made longer by repeating its last slice.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # These plain values replace the case's.


@dataclass(frozen=True, slots=True)
class Variation:
    """How ``--thorough`` made a case's inputs from those of another case."""

    axis: str  # The parameter that holds ``name``. Without it, the key is that of the other case.
    name: str
    kind: str  # "values", "layout", "overlap", "size", "history" or "gradients".
    backward: bool = True  # False: only the forward pass runs.
    torch_only: bool = False  # Only PyTorch's own operators, eager or compiled, must get it right.
    signed: list[str] = field(default_factory=list)  # The outputs in which the sign of a zero counts.
    earlier: list[OtherCall] = field(default_factory=list)
    # These follow the forward pass, before its outputs are read and its backward pass runs.
    later: list[OtherCall] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Run:
    """The named tensors and plain values that are a case's inputs, or that one backend made from them.

    A run that failed keeps what its earlier stages made.
    """

    tensors: dict[str, Entry] = field(default_factory=dict)
    # Leaves that are no tensors; a lost gradient is None.
    values: dict[str, Any] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # Leaves that could not be stored or read, and why.
    # For unread leaves: a digest of the content, or ``NO_NUMBERS``. Without one, nothing shows that two are equal.
    unread_digests: dict[str, str] = field(default_factory=dict)
    tree: Any = None  # How the leaves nest.
    failure: Failure | None = None
    skipped: str | None = None  # The reason.
    runs: int = 1
    # Leaves whose type, shape or plain value changed in a repeat.
    varying: list[str] = field(default_factory=list)
    # Of a Python float that varied: its furthest value.
    repeats: dict[str, Any] = field(default_factory=dict)
    random: bool = False  # It drew from torch's random number generator, as dropout does.
    triton: bool = False  # It launched a Triton kernel from Python.
    interpreted: bool = False  # ... in Triton's interpreter.
    # Those that differed from the environment's after it.
    flags: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    code: LaunchedCode | None = None
    variation: Variation | None = None  # Of inputs.
    inapplicable: bool = False  # It was skipped since the variation means nothing here, and gets no finding.
    # Under ``--thorough``: for each output that shares memory with an input or an earlier output, that one's name.
    aliases: dict[str, str] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.values or name in self.unread

    def stop_reason(self, label: str) -> str | None:
        """Return a sentence that says why the run failed or was skipped, or None if it ran to its end."""
        if self.failure is not None:
            return self.failure.describe(label)
        return None if self.skipped is None else f"{label} was skipped: {self.skipped}"

    def stopped_before(self, name: str) -> bool:
        """Return whether the run failed or was skipped before it could make this result."""
        if self.failure is not None:
            return STAGES.index(self.failure.stage) <= _STAGE_OF_ROLE.get(role(name), len(STAGES))
        if role(name) in (GRAD, GRAD_BROADCAST) and StoredNote.BACKWARD_SKIPPED.find(self):
            return name not in self
        return self.skipped is not None and role(name) not in map(role, leaf_names(self))


NO_NUMBERS = "no numbers"  # In place of the digest of an unread leaf that is known to hold no results.
NO_RUN = Run()  # Stands for a run that a snapshot does not have. It is never filled in.


@dataclass(frozen=True, slots=True)
class ProgramCall:
    """How and where a program made the call that ``numdiff run`` stored as a case. Its arguments are the inputs."""

    positional: int = 0  # So many of the arguments were given by position.
    count: int = 1  # How often the program made it.
    sites: list[str] = field(default_factory=list)  # Of the first time: the user's line, then a library's.
    test: str | None = None  # The pytest test that was running.
    grad: bool = True  # Autograd was on.
    autocast: str | None = None  # The dtype, if autocast was on.
    flags: dict[str, Any] = field(default_factory=dict)  # The precision flags that the program had changed.
    on_host: list[str] = field(default_factory=list)  # Arguments on the CPU, beside others on a GPU.
    written: list[str] = field(default_factory=list)  # Arguments that it changes, which a replay copies.
    only: int | None = None  # The one result that is kept, if the others are not well defined.
    no_backward: str | None = None  # The error of its backward pass, if it is therefore only run forward.
    no_broadcast: str | None = None  # Likewise, if only the pass from a broadcast gradient is left out.
    result_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Case:
    """One kernel at one point of its sweep, with its inputs, its reference and the run of each backend."""

    kernel: str
    key: str  # "rows=64,cols=1025,dtype=float32"
    params: dict[str, str] = field(default_factory=dict)
    device: str | None = None  # "cuda:1 NVIDIA H100"
    inputs: Run = field(default_factory=Run)
    reference: Run | None = None
    backends: dict[str, Run] = field(default_factory=dict)
    trace: str | None = None  # A file, from the snapshot's root.
    node: str | None = None  # In a Ray cluster: "10.0.0.7 3f9c21ab GPU 5".
    # What its worker had loaded. A writer moves these into the manifest's ``sources``, so none is stored here.
    sources: dict[str, str] = field(default_factory=dict)
    call: ProgramCall | None = None  # If it was collected from a program.

    @property
    def id(self) -> str:
        return join_id(self.kernel, self.key)

    def run_id(self, backend: str | None = None) -> TensorId:
        """Return the id of one of the case's runs, or without a backend that of the case."""
        return TensorId(self.kernel, self.key, backend)

    def run(self, label: str) -> Run | None:
        """Return a backend's run, the "inputs" or the "reference", or a backend's controls as "eager/control"."""
        backend, _, part = label.partition("/")
        if part == CONTROL and backend in self.backends:
            entries = self.backends[backend].tensors.items()
            return Run({name: entry.parts[CONTROL] for name, entry in entries if CONTROL in entry.parts})
        return self.backends.get(label) or {"inputs": self.inputs, "reference": self.reference}.get(label)


@dataclass(frozen=True, slots=True)
class KernelInfo:
    """What a kernel declared, apart from its cases."""

    backends: list[str]  # All that were declared, in order.
    reference: str | None = None  # The backend that ran in float64; "reference" for the kernel's own.
    rules: list[dict[str, Any]] = field(default_factory=list)
    target: str | None = None  # The built-in, file or module as it was named. Never imported from here.
    calls: int | None = None  # How often the program called it, the calls that were left out included.


@dataclass(frozen=True, slots=True)
class AcceptedChange:
    """One thing that ``accept`` changed. The figures are relative RMS errors, where they could be measured."""

    id: str
    verdict: str
    before: float | None = None  # The baseline's, against its reference.
    after: float | None = None  # The accepted values', against the same.
    moved: float | None = None  # Of the accepted values against the baseline's.
    new_reference: bool = False  # The reference was replaced too.


@dataclass(frozen=True, slots=True)
class AcceptRecord:
    """The record of one use of ``accept``, with the id, environment and options of the capture that it took from."""

    time: str
    reason: str | None = None
    source: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    request: dict[str, Any] = field(default_factory=dict)
    changes: list[AcceptedChange] = field(default_factory=list)
    into: str | None = None  # The id that the baseline had before.
    # The baseline's, if this accept changed it.
    replaced_environment: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ShardPlan:
    """Says where a shard's cases belong in the whole capture."""

    plan: str  # A digest of the names and backends of all the cases.
    total: int
    places: list[int] = field(default_factory=list)  # For each case of this shard, from 0.


@dataclass(frozen=True, slots=True)
class Manifest:
    """Everything about a snapshot except the bytes of its tensors and texts."""

    format: int
    complete: bool
    kind: str = "capture"  # Or the name of the other format that this was read from.
    id: str | None = None  # Of the capture: copies of a snapshot share it.
    created: str | None = None
    numdiff: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    request: dict[str, Any] = field(default_factory=dict)  # The options that chose and ran the cases.
    shard: list[int] | None = None  # [I, N]: only a part of a capture.
    part: ShardPlan | None = None
    code_digest: str | None = None  # Of the project's Python files that the kernels imported.
    sources: dict[str, str] = field(default_factory=dict)  # The digest of all code that was loaded, by path.
    planned: int | None = None  # The number of cases, once complete.
    kernels: dict[str, KernelInfo] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    accepts: list[AcceptRecord] = field(default_factory=list)  # Oldest first.

    @property
    def applicable_cases(self) -> list[Case]:
        """The cases without those variations of ``--thorough`` that mean nothing for their inputs."""
        return [case for case in self.cases if not case.inputs.inapplicable]

    def declared_backend(self, kernel: str, name: str) -> str:
        """Return the backend that a run belongs to. ``--configs`` names its runs ``backend@configuration``."""
        declared = self.kernels[kernel].backends if kernel in self.kernels else []
        owners = (each for each in declared if name == each or name.startswith(f"{each}@"))
        return max(owners, key=len, default=name)


def float_of(value: Any) -> float | complex | None:
    """Return a stored plain value as a number if it is a Python float or complex number, and otherwise None."""
    for kind in (float, complex) if isinstance(value, dict) else ():
        try:
            return kind(value[kind.__name__])
        except (KeyError, TypeError, ValueError):
            continue
    return value if isinstance(value, float) else None


def timeout_failure(seconds: float, stage: Stage) -> Failure:
    """Return the failure of a run that took too long. Format 1 stores the limit only in this message."""
    return Failure("timeout", f"timed out: no result within --timeout {seconds:g} s", stage)


def timeout_of(failure: Failure) -> float | None:
    """Return the limit in seconds that ``timeout_failure`` was given, or None for any other failure."""
    found = re.search(r"--timeout (\d+\.?\d*)", failure.message) if failure.kind == "timeout" else None
    return float(found[1]) if found else None


def leaf_names(*runs: Run) -> list[str]:
    """Return the name of each tensor, plain value and unread object in any of the runs, in order."""
    return list(
        {name: None for run in runs for leaves in (run.tensors, run.values, run.unread) for name in leaves}
    )


def runs_of(case: Case) -> Iterator[tuple[str, Run]]:
    """Yield each run of a case with the name that it has in ids: the inputs, the reference, then the backends."""
    yield "inputs", case.inputs
    if case.reference is not None:
        yield "reference", case.reference
    yield from case.backends.items()


def ids_below(case: Case) -> Iterator[str]:
    """Yield the ids of the case, of its backends and of their results."""
    case_id = case.id
    yield case_id
    for backend, run in case.backends.items():
        yield join_id(case_id, backend)
        for name in leaf_names(run):
            yield join_id(case_id, backend, name)


def with_parts_and_repeats(entry: Entry) -> Iterator[Entry]:
    """Yield the entry, and then the entries of its parts and repeats."""
    yield entry
    for companion in (*entry.parts.values(), *entry.repeats):
        yield from with_parts_and_repeats(companion)


def entries_of(case: Case) -> Iterator[Entry]:
    """Yield every stored tensor of the case."""
    for _, run in runs_of(case):
        for entry in run.tensors.values():
            yield from with_parts_and_repeats(entry)


def map_runs(case: Case, change: Callable[[Run], Run]) -> Case:
    """Return the case with ``change`` applied to each of its runs, in the order of ``runs_of``."""
    return replace(
        case,
        inputs=change(case.inputs),
        reference=case.reference and change(case.reference),
        backends={name: change(run) for name, run in case.backends.items()},
    )


def map_entry(entry: Entry, change: Callable[[Entry], Entry]) -> Entry:
    """Return the entry with ``change`` applied to it, and then to its parts and repeats."""
    changed = change(entry)
    if not entry.parts and not entry.repeats:
        return changed
    parts = {name: map_entry(part, change) for name, part in entry.parts.items()}
    return replace(changed, parts=parts, repeats=[map_entry(each, change) for each in entry.repeats])


def map_entries(case: Case, change: Callable[[Entry], Entry]) -> Case:
    """Return the case with ``change`` applied to every stored tensor, in the order of ``entries_of``."""
    return map_runs(
        case,
        lambda run: replace(
            run, tensors={name: map_entry(each, change) for name, each in run.tensors.items()}
        ),
    )


def texts_of(case: Case) -> set[str]:
    """Return the names of the source and generated code that are stored for the case."""
    codes = (run.code for _, run in runs_of(case) if run.code and run.code.stored)
    return {name for code in codes for each in code.kernels for name in (each.source, each.generated) if name}


def files_of(case: Case) -> set[str]:
    """Return every file that the case needs, relative to the snapshot's root. Other cases may share its texts."""
    others = [f"{CODE}/{name}" for name in texts_of(case)] + ([case.trace] if case.trace else [])
    return {entry.file for entry in entries_of(case)}.union(others)


@dataclass(frozen=True, slots=True)
class Unread:
    """A leaf that has no reader."""

    reason: str
    digest: str | None  # ``NO_NUMBERS`` if it holds no results, and None if its content is not known.
