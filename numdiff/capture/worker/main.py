"""The process that imports the kernels and runs them. It talks to its supervisor in lines of JSON.

Commands: ``start`` (answered by ``ready`` or ``refused``), ``plan`` (``plan``), ``estimate`` (``estimates``), ``run``.
While a case runs, ``step`` and ``idle`` say what to blame, and ``waiting`` and ``resumed`` enclose a wait for the
device; ``computed`` asks for the next case; ``stored`` follows once its files are written. ``lost`` is the worker's
last word when only a new process can go on.
"""

import contextlib
import faulthandler
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from numdiff.capture import devices
from numdiff.capture.case.process_state import start_threads
from numdiff.capture.case.running import WorkerContext, WorkerLost, run_case
from numdiff.capture.environment import describe_environment, flags, set_tf32
from numdiff.capture.failures import from_exception, summary_of, text_of, without_source
from numdiff.capture.hooks.device_sharing import DEVICE_LOCK, library_tunes_itself, prepare_device_sharing
from numdiff.capture.hooks.inductor import prepare_inductor
from numdiff.capture.hooks.triton_launches import forget_tuning, prepare_triton
from numdiff.capture.kernel import Kernel
from numdiff.capture.machine import core_count
from numdiff.capture.plan.cases import (
    CaseTask,
    cases_not_in_baseline,
    chosen_backends,
    describe_kernel,
    plan_tasks,
)
from numdiff.capture.plan.catalogue import is_built_in
from numdiff.capture.plan.discovery import code_digest, load_kernels
from numdiff.capture.plan.sweep import reading_notes
from numdiff.capture.protocol import QUICK_SET, CapturePlan, CaseJob, WorkerOptions
from numdiff.capture.source_log import source_log
from numdiff.capture.worker.background_writer import BackgroundWriter
from numdiff.capture.worker.calls import CallRunner
from numdiff.capture.worker.estimate import estimate_all
from numdiff.capture.worker.lifetime import end_with_parent
from numdiff.capture.worker.spare import Spare
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Stage
from numdiff.snapshot.serde import dumps, from_json

_CACHED_BYTES = 256 << 20  # What a worker may keep of the device's memory from case to case, beside others.


class _Events:
    def __init__(self, pipe: IO[str]) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._step: tuple[str, Stage] | None = None

    def send(self, event: str, **fields: Any) -> None:
        self.prepare(event, **fields)()

    def prepare(self, event: str, **fields: Any) -> Callable[[], None]:
        """Return a function that sends the event. If it cannot be written as JSON, that is raised now."""
        line = dumps({"event": event, **fields})

        def send() -> None:
            with self._lock:
                self._pipe.write(f"{line}\n")
                self._pipe.flush()

        return send

    def begin(self, name: str, stage: Stage, *, large: bool) -> None:
        if (name, stage) != self._step:
            self._step = name, stage
            self.send("step", name=name, stage=stage, large=large)
        DEVICE_LOCK.give_way()

    def end(self) -> None:
        self._step = None
        self.send("idle")

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self.send("waiting")
        yield
        self.send("resumed")


def serve(commands: IO[str], pipe: IO[str]) -> None:
    """Answer the supervisor's commands until there are no more, and then end the process."""
    _die_first()
    faulthandler.enable(all_threads=False)
    events = _Events(pipe)
    home = Path.cwd()  # The supervisor's paths start here, wherever a kernel goes.
    saver = None
    try:
        start = json.loads(commands.readline())
        request, options = (
            from_json(CaptureOptions, start["request"]),
            from_json(WorkerOptions, start["options"]),
        )
        # The built-in kernels keep nothing between calls, and some take seconds to import.
        needs_spare = request.thorough and not all(map(is_built_in, request.targets))
        spare = (
            Spare(partial(_load_again, request, start["device"], options, events)) if needs_spare else None
        )
        loaded = _load(request, start["device"], options, events)
        context, tasks = replace(loaded.context, in_new_process=spare), loaded.tasks
        events.send("ready")
        for command in map(json.loads, commands):
            os.chdir(home if command["command"] == "plan" else loaded.folder)
            if command["command"] == "plan":
                events.send("plan", plan=_plan(loaded, start["device"]))
            elif command["command"] == "estimate":
                events.send("estimates", estimates=list(estimate_all(tasks, context.request).items()))
            else:
                saver = saver or BackgroundWriter(home / command["root"])
                job = from_json(CaseJob, command["job"])
                _run(
                    replace(job, stored_root=str(home / (job.stored_root or ""))),
                    loaded,
                    home / command["root"],
                    context,
                    saver,
                    events,
                )
                context = replace(context, fresh=False)
    except NumdiffError as error:
        events.send("refused", message=text_of(error))
    except BaseException as error:
        traceback.print_exc()
        if saver is None:
            events.send("refused", message=f"cannot plan the capture: {summary_of(error)}")
        else:
            events.send("lost", failure=from_exception(error, "fwd"))
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(0)  # A thread that a kernel left behind must not keep the process.


def _die_first() -> None:
    """Make this process end with the one that forked it, and before the supervisor if memory runs out."""
    end_with_parent()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


@dataclass(frozen=True)
class _Loaded:
    """Holds what a worker has once it has imported the kernels."""

    context: WorkerContext
    kernels: dict[Kernel, str]
    tasks: list[CaseTask]
    folder: str  # The working directory, as the kernels' files left it.
    calls: CallRunner | None  # For a program's calls, which the supervisor plans.
    added_folders: list[str]  # Of the import path, those that this Python does not search by itself.


def _load(
    request: CaptureOptions, device_name: str | None, options: WorkerOptions, events: _Events
) -> _Loaded:
    source_log()
    device = devices.open_device(device_name)
    if options.scratch is not None:
        DEVICE_LOCK.open(options.scratch, device, events.waiting)
    prepare_triton(device)
    prepare_inductor()
    prepare_device_sharing()
    home = os.getcwd()
    searched = set(map(os.path.abspath, sys.path))
    added = [each for each in options.import_path if each not in searched]
    sys.path[:0] = options.import_path
    with DEVICE_LOCK.shared():
        calls = CallRunner(request) if request.collected else None
        kernels = {} if calls else load_kernels(request.targets or list(QUICK_SET))
    folder = os.getcwd()
    os.chdir(home)  # While the targets' paths are in use.
    if request.tf32 is not None:
        set_tf32(request.tf32)
    tasks = [] if calls else plan_tasks(list(kernels), request, on_cpu=device.type == "cpu")
    return _Loaded(
        WorkerContext(request, device, flags(), events, options.verifying),
        kernels,
        tasks,
        folder,
        calls,
        added,
    )


def _load_again(
    request: CaptureOptions, device_name: str | None, options: WorkerOptions, events: _Events
) -> tuple[list[CaseTask], torch.device]:
    """Load the kernels in a spare's child. Its worker holds the device's lock meanwhile, so it takes none."""
    loaded = _load(request, device_name, replace(options, scratch=None), events)
    os.chdir(loaded.folder)
    return loaded.tasks, loaded.context.device


def _plan(loaded: _Loaded, device_name: str | None) -> CapturePlan:
    request, device = loaded.context.request, loaded.context.device
    files = [target for target in request.targets if os.path.isfile(target)]
    planned = {task.kernel for task in loaded.tasks}
    slow = {
        name
        for each in planned
        for name in each.backends
        if name not in chosen_backends(each, request, on_cpu=device.type == "cpu")
    }
    notes = [
        f"{name} is slow on a CPU and left out: ask for it with --backend {name}" for name in sorted(slow)
    ]
    return CapturePlan(
        # After the import, which may set flags.
        describe_environment(device, code_folder=str(Path(files[0]).parent) if files else "."),
        [str(device)] if device_name and ":" in device_name else devices.peers(device),
        devices.memory_bytes(device),
        {
            kernel.name: describe_kernel(kernel, target)
            for kernel, target in loaded.kernels.items()
            if kernel in planned
        },
        [task.job for task in loaded.tasks],
        reading_notes(planned, request) + ([] if request.backends else notes),
        code_digest([".", *(str(Path(file).parent) for file in files)]),
        cases_not_in_baseline(list(loaded.kernels), request),
        sources=source_log().digests_and_import_path(),
        worker_memory=devices.worker_memory(device),
        added_folders=loaded.added_folders,
    )


def _run(
    job: CaseJob,
    loaded: _Loaded,
    root: Path,
    context: WorkerContext,
    saver: BackgroundWriter,
    events: _Events,
) -> None:
    planned = [(task.job.kernel, task.job.key) for task in loaded.tasks[job.index : job.index + 1]]
    if not loaded.calls and planned != [(job.kernel, job.key)]:
        raise NumdiffError(f"the sweep of {job.kernel} changes from one import to the next: it must be fixed")
    if context.fresh:
        start_threads()
        if job.neighbours:  # Inductor would start a compiling process for every core, in every worker.
            os.environ.setdefault(
                "TORCHINDUCTOR_COMPILE_THREADS", str(max(core_count() // (job.neighbours + 1), 1))
            )
    try:
        with DEVICE_LOCK.exclusive() if library_tunes_itself(context.device) else DEVICE_LOCK.shared():
            forget_tuning()
            context = replace(context, fresh=context.fresh and not job.neighbours)
            if loaded.calls:
                case, store = loaded.calls.run(job, context, root)
            else:
                case, store = run_case(replace(loaded.tasks[job.index], job=job), context)
    except WorkerLost as lost:
        events.end()
        saver.drain()
        events.send("lost", failure=lost.failure)
        os._exit(1)
    if job.neighbours:
        devices.release_cached_memory(context.device, above=_CACHED_BYTES)
    case = replace(case, sources=source_log().digests())
    report = events.prepare(
        "stored", index=job.index, case=case if context.request.code else without_source(case)
    )

    def done(error: Exception | None) -> None:
        if error is None:
            report()
        else:
            events.send("unsaved", message=getattr(error, "strerror", None) or str(error))

    saver.submit(store, done)
    events.send("computed")
