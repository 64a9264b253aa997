"""A capture's tasks, as they run on a Ray node. Each Ray process keeps one worker alive from case to case."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numdiff.capture.driver.device_worker import DeviceWorker, WriteError
from numdiff.capture.driver.process import ForkServer, WorkerProcess
from numdiff.capture.plan.replay import input_files
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.cluster.files import Address, FileBundle, Unreachable, apply_store_settings, bundle_files, reach
from numdiff.errors import NumdiffError
from numdiff.snapshot.integrity import add_digests
from numdiff.snapshot.manifest import CODE, Case, files_of
from numdiff.snapshot.reader import SafetensorsStore
from numdiff.snapshot.serde import dumps, from_json
from numdiff.snapshot.settings import software_differences
from numdiff.snapshot.storage.folder import LocalFolder, copy_files
from numdiff.snapshot.writing.upload import CaseUploader, UploadToken

_IDLE_SECONDS = 10  # After its task, the GPU is no longer this process's to hold memory on.
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR")


@dataclass(frozen=True, repr=False)
class JobConfig:
    """Holds what all the tasks of one capture share."""

    id: str
    request: CaptureOptions
    worker_options: WorkerOptions
    device: str | None
    cwd: str
    code: dict[str, bytes]
    variables: dict[str, str]
    git: dict[str, Any] | None  # The driver's: the node has the files, but not their repository.
    store_settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class TaskArgs:
    """Holds what the tasks need that is known only once the capture is planned."""

    environment: dict[str, Any]
    token: UploadToken | None
    inputs: Address | None


@dataclass(frozen=True)
class TaskResult:
    """A finished case, with the environment of the node that ran it."""

    case: Case
    environment: dict[str, Any]
    files: FileBundle | None  # None: the node has uploaded them.


def plan(config: JobConfig) -> CapturePlan:
    """Import the kernels on a node, and return the capture's plan."""
    with _node_worker(config) as worker:
        return worker.plan


def estimate(config: JobConfig) -> dict[int, SizeEstimate]:
    """Return the estimated size of each job by its index."""
    with _node_worker(config) as worker:
        return worker.first.estimates()


def run(config: JobConfig, args: TaskArgs, job: CaseJob, inputs: FileBundle | None) -> TaskResult:
    """Run one job on a node."""
    with _node_worker(config) as worker:
        worker.require_software(args.environment)
        return worker.run(args, job, inputs)


class _NodeWorker:
    def __init__(self, config: JobConfig) -> None:
        self.key = _key(config)
        self._scratch = Path(tempfile.mkdtemp(prefix="numdiff-")).resolve()
        self._lifeline = _removed_at_exit(self._scratch)
        self._tree, self._spool = self._scratch / "tree", self._scratch / "spool"
        self._uploader: tuple[CaseUploader | None] | None = None
        self._started = contextlib.ExitStack()
        try:
            self._start(config)
        except BaseException as error:
            self.close()
            if isinstance(error, NumdiffError):
                raise NumdiffError(f"on the Ray node {_node()}: {self._at_home(str(error))}") from None
            raise

    def _start(self, config: JobConfig) -> None:
        """Unpack the code and start the worker. The files keep their layout under ``tree``, so relative paths still
        hold.
        """
        for path, data in config.code.items():
            (file := self._away(path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        (cwd := self._away(config.cwd)).mkdir(parents=True, exist_ok=True)
        targets = [str(self._away(each)) if os.path.isabs(each) else each for each in config.request.targets]
        request = replace(config.request, targets=targets)
        worker_options = replace(
            config.worker_options,
            compile_cache=config.worker_options.compile_cache or str(self._scratch / "cache"),
        )
        server = ForkServer(request, worker_options, cwd=cwd)
        self._started.callback(server.close)
        self.first = WorkerProcess(server, config.device)
        self._started.callback(self.first.stop)
        plan = from_json(CapturePlan, json.loads(self._at_home(dumps(self.first.plan()))))
        environment = {name: section for name, section in plan.environment.items() if name != "git"}
        self.plan = replace(plan, environment=environment | ({"git": config.git} if config.git else {}))
        self._worker = DeviceWorker(server, plan.devices[0], self._spool, self.first)
        self._started.callback(self._worker.stop)

    def _away(self, path: str) -> Path:
        return self._tree / path.lstrip("/")

    def _at_home(self, text: str) -> str:
        return text.replace(str(self._tree), "")

    def require_software(self, planned: dict[str, Any]) -> None:
        found = software_differences(self.plan.environment, planned)
        if found:
            said = "; ".join(f"{each.path} is {each.old} there, not {each.new}" for each in found)
            raise NumdiffError(
                f"the Ray node {_node()} has other software than the one that planned the capture: {said}. "
                "Give every node the same, and finish with --resume"
            )

    def run(self, args: TaskArgs, job: CaseJob, inputs: FileBundle | None) -> TaskResult:
        if args.inputs is not None and input_files(job):
            copy_files(inputs or reach(args.inputs), input_files(job), self._spool / ".inputs")
            job = replace(job, stored_root=str(self._spool / ".inputs"))
        jobs, cases = iter([job]), []
        self._worker.run(lambda: next(jobs, None), lambda _, case: cases.append(case))
        case = from_json(Case, json.loads(self._at_home(dumps(cases[0]))))
        spool = LocalFolder(str(self._spool))
        case = replace(add_digests(case, SafetensorsStore(spool)), node=_node())
        if (uploader := self._uploader_for(args.token)) is not None:
            uploader.upload(case)
        files = None if uploader else bundle_files(spool, files_of(case))
        for folder in self._spool.glob("*"):  # What is mapped stays readable.
            if folder.name != CODE:
                shutil.rmtree(folder)
        return TaskResult(case, self.plan.environment, files)

    def _uploader_for(self, token: UploadToken | None) -> CaseUploader | None:
        """Return an uploader, or None if the URL does not lead this node to the driver's store."""
        if self._uploader is None:
            self._uploader = (None,)
            with contextlib.suppress(NumdiffError):
                if token is not None and (uploader := CaseUploader(token, self._spool)).is_owner():
                    self._uploader = (uploader,)
        return self._uploader[0]

    def close(self) -> None:
        self._started.close()
        os.close(self._lifeline)


def _removed_at_exit(folder: Path) -> int:
    """Return a descriptor whose closing removes the folder. Ray ends its processes without a chance to tidy up."""
    watched, held = os.pipe()
    script = 'exec 3<&0; (read line <&3; rm -rf -- "$0") &'
    quiet = subprocess.DEVNULL
    subprocess.run(
        ["sh", "-c", script, folder], stdin=watched, stdout=quiet, stderr=quiet, start_new_session=True
    )
    os.close(watched)
    return held


@dataclass
class _WorkerCache:
    worker: _NodeWorker | None = None
    timer: threading.Timer | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)

    def drop(self) -> None:
        if self.worker is not None:
            self.worker.close()
        self.worker = None

    def drop_if_idle(self) -> None:
        with self.lock:
            if self.timer is threading.current_thread():
                self.drop()


_cache = _WorkerCache()


@contextlib.contextmanager
def _node_worker(config: JobConfig) -> Iterator[_NodeWorker]:
    os.environ.update(config.variables)
    apply_store_settings(config.store_settings)
    with _cache.lock:
        if _cache.timer is not None:
            _cache.timer.cancel()
        try:
            if _cache.worker is None or _cache.worker.key != _key(config):
                _cache.drop()
                _cache.worker = _NodeWorker(config)
            yield _cache.worker
        except Unreachable:
            raise
        except BaseException as error:
            _cache.drop()
            if isinstance(error, OSError | WriteError):
                raise NumdiffError(f"the Ray node {_node()} cannot write its files: {error}") from None
            raise
        finally:
            _cache.timer = threading.Timer(_IDLE_SECONDS, _cache.drop_if_idle)
            _cache.timer.daemon = True
            _cache.timer.start()


def _key(config: JobConfig) -> tuple[str | None, ...]:
    """Return what a worker can be reused for. Ray may give a process's next task another GPU."""
    return config.id, *map(os.environ.get, _VISIBLE)


def _node() -> str:
    import ray

    gpus = "".join(f" GPU {each}" for each in ray.get_gpu_ids())
    return f"{ray.util.get_node_ip_address()} {ray.get_runtime_context().get_node_id()[:8]}{gpus}"
