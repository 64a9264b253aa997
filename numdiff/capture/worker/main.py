"""The process that imports the kernels and runs them. It talks to its supervisor in lines of JSON.

Commands: ``start`` (answered by ``plan`` or ``refused``), ``estimate`` (``estimates``), ``run``. While a case
runs, ``step`` and ``idle`` say what to blame; ``computed`` asks for the next case; ``stored`` follows once its
files are written. ``lost`` is the worker's last word after a sticky device error.
"""

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from numdiff.capture import devices
from numdiff.capture.environment import describe_environment, set_tf32
from numdiff.capture.failures import without_source
from numdiff.capture.hooks.inductor import prepare_inductor
from numdiff.capture.hooks.triton_launches import prepare_triton
from numdiff.capture.plan.cases import (
    CaseTask,
    cases_not_in_baseline,
    chosen_backends,
    describe_kernel,
    plan_tasks,
)
from numdiff.capture.plan.discovery import code_digest, load_kernels
from numdiff.capture.plan.sweep import reading_notes
from numdiff.capture.protocol import QUICK_SET, CapturePlan, CaseJob
from numdiff.capture.source_log import source_log
from numdiff.capture.worker.background_writer import BackgroundWriter
from numdiff.capture.worker.case import DeviceLost, WorkerContext, run_case
from numdiff.capture.worker.estimate import estimate_all
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Stage
from numdiff.snapshot.serde import dumps, from_json

_PR_SET_PDEATHSIG = 1


class _Events:
    def __init__(self, pipe: IO[str]) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, event: str, **fields: Any) -> None:
        line = dumps({"event": event, **fields})
        with self._lock:
            print(line, file=self._pipe, flush=True)

    def begin(self, name: str, stage: Stage, *, large: bool) -> None:
        self.send("step", name=name, stage=stage, large=large)

    def end(self) -> None:
        self.send("idle")


def serve(commands: IO[str], pipe: IO[str]) -> None:
    """Answer the supervisor's commands until there are no more, and then end the process."""
    _die_first()
    faulthandler.enable(all_threads=False)
    events = _Events(pipe)
    try:
        start = json.loads(commands.readline())
        context, tasks = _start(from_json(CaptureOptions, start["request"]), start["device"], events)
        context = replace(context, verifying=start["verifying"])
        saver = None
        for command in map(json.loads, commands):
            if command["command"] == "estimate":
                events.send("estimates", estimates=list(estimate_all(tasks, context.request).items()))
            else:
                saver = saver or BackgroundWriter(Path(command["root"]))
                _run(from_json(CaseJob, command["job"]), tasks, context, saver, events)
    except NumdiffError as error:
        events.send("refused", message=str(error))
    sys.stdout.flush()
    os._exit(0)  # A thread that a kernel left behind must not keep the process.


def _die_first() -> None:
    """Make this process end with the supervisor, which holds the folder's lock, and before it if memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _start(
    request: CaptureOptions, device_name: str | None, events: _Events
) -> tuple[WorkerContext, list[CaseTask]]:
    sources = source_log()
    device = devices.open_device(device_name)
    prepare_triton(device)
    prepare_inductor()
    kernels = load_kernels(request.targets or list(QUICK_SET))
    if request.tf32 is not None:
        set_tf32(request.tf32)
    on_cpu = device.type == "cpu"
    tasks = plan_tasks(list(kernels), request, on_cpu=on_cpu)
    files = [target for target in request.targets if os.path.isfile(target)]
    # After the import, which may set flags.
    environment = describe_environment(device, code_folder=str(Path(files[0]).parent) if files else ".")
    planned = {task.kernel for task in tasks}
    slow = {
        name
        for each in planned
        for name in each.backends
        if name not in chosen_backends(each, request, on_cpu=on_cpu)
    }
    notes = [
        f"{name} is slow on a CPU and left out: ask for it with --backend {name}" for name in sorted(slow)
    ]
    plan = CapturePlan(
        environment,
        [str(device)] if device_name and ":" in device_name else devices.peers(device),
        devices.memory_bytes(device),
        {
            kernel.name: describe_kernel(kernel, target)
            for kernel, target in kernels.items()
            if kernel in planned
        },
        [task.job for task in tasks],
        reading_notes(planned, request) + ([] if request.backends else notes),
        code_digest([".", *(str(Path(file).parent) for file in files)]),
        cases_not_in_baseline(list(kernels), request),
        sources=sources.digests_and_import_path(),
    )
    events.send("plan", plan=plan)
    return WorkerContext(request, device, environment["flags"], events), tasks


def _run(
    job: CaseJob, tasks: list[CaseTask], context: WorkerContext, saver: BackgroundWriter, events: _Events
) -> None:
    if job.index >= len(tasks) or (tasks[job.index].job.kernel, tasks[job.index].job.key) != (
        job.kernel,
        job.key,
    ):
        raise NumdiffError(f"the sweep of {job.kernel} changes from one import to the next: it must be fixed")
    try:
        case, store = run_case(replace(tasks[job.index], job=job), context)
    except DeviceLost as lost:
        events.end()
        saver.drain()
        events.send("lost", failure=lost.failure)
        os._exit(1)
    case = replace(case, sources=source_log().digests())

    def done(error: Exception | None) -> None:
        if error is None:
            events.send(
                "stored", index=job.index, case=case if context.request.code else without_source(case)
            )
        else:
            events.send("unsaved", message=getattr(error, "strerror", None) or str(error))

    saver.submit(store, done)
    events.send("computed")
