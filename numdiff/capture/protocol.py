"""The records that the supervisor and its workers exchange as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any

from numdiff.snapshot.manifest import Failure, KernelInfo, ProgramCall, Run

QUICK_SET = ("softmax", "matmul", "layer_norm", "flash_attention")


@dataclass(frozen=True)
class WorkerOptions:
    """Says where and how workers run. None of this is ever taken from a snapshot."""

    python: str | None = None
    devices: list[str] = field(default_factory=list)  # None is the best there are.
    timeout: float = math.inf  # Seconds for one case and backend.
    compile_cache: str | None = None  # By default a new, empty one.
    verbose: bool = False
    verifying: str | None = None  # The folder in which workers leave the findings of ``--verify``.
    scratch: str | None = None  # A temporary folder, which the workers delete if their supervisor is killed.
    jobs: int | None = None  # The most workers at a time. By default, as the cores and the memory allow.
    import_path: list[str] = field(default_factory=list)  # Folders that come first on ``sys.path``.


@dataclass(frozen=True)
class CaseJob:
    """One case to run. Every worker makes the same plan, so ``index`` is enough to tell it which."""

    index: int
    kernel: str
    key: str  # Empty for a kernel without a sweep, whose key waits for its inputs' shapes.
    params: dict[str, str]
    backends: list[str]
    folder: str  # From the snapshot's root; the kernel's folder where the key is not known yet.
    stored_inputs: Run | None = None  # To replay, with the files under ``stored_root``.
    stored_reference: Run | None = None  # Its noise is used again where it still holds.
    stored_root: str | None = None
    failures: dict[str, Failure] = field(default_factory=dict)  # Steps that ended a worker: not run again.
    neighbours: int = 0  # How many other workers may be using the device while it runs.
    call: ProgramCall | None = None  # A collected call is in no worker's plan, so its job says all.
    is_variation: bool = False  # ``--thorough`` added it, and leaves it out if the inputs do not allow it.


@dataclass(frozen=True)
class SizeEstimate:
    """How many bytes one case is expected to take."""

    key: str
    input_bytes: int
    stored_bytes: int


@dataclass(frozen=True)
class WorkerMemory:
    """What a worker that has imported the kernels holds, and what its device has left, in bytes."""

    host: int = 0
    device: int = 0
    device_free: int | None = None  # None: the device has no memory of its own, or does not say.


@dataclass(frozen=True)
class CapturePlan:
    """What a worker found once it had imported the kernels: the environment, and the jobs to run."""

    environment: dict[str, Any]
    devices: list[str]  # All that the request's device stands for: each GPU of one model, for "cuda".
    memory_bytes: int  # Of the device.
    kernels: dict[str, KernelInfo]
    jobs: list[CaseJob]
    notes: list[str] = field(default_factory=list)
    code_digest: str | None = None
    unheld: dict[str, str] = field(default_factory=dict)  # For ``check``: the ids of cases not run, by slot.
    sources: dict[str, str] = field(default_factory=dict)  # The code loaded so far, as a manifest has it.
    worker_memory: WorkerMemory = field(default_factory=WorkerMemory)
    added_folders: list[str] = field(
        default_factory=list
    )  # Of the import path, those that its Python lacked.
    warnings: list[str] = field(default_factory=list)
