"""A capture's tasks, as a Ray process runs them. It keeps one worker from case to case."""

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

from numdiff.capture.lane import Lane, WriteError
from numdiff.capture.process import Worker
from numdiff.capture.replaying import input_files
from numdiff.capture.request import Estimate, Job, Launch, Plan, Request
from numdiff.cluster.access import Address, Parcel, Unreachable, apply_store_settings, pack, reach
from numdiff.errors import NumdiffError
from numdiff.snapshot.copying import copy_files
from numdiff.snapshot.folder import LocalFolder
from numdiff.snapshot.manifest import CODE, Case, files_of
from numdiff.snapshot.mixing import software_differences
from numdiff.snapshot.reading import SafetensorsStore
from numdiff.snapshot.records import dumps, from_json
from numdiff.snapshot.sealing import seal
from numdiff.snapshot.uploading import Courier, Ticket

_IDLE_SECONDS = 10  # After its task, the GPU is no longer this process's to hold memory on.
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR")


@dataclass(frozen=True, repr=False)
class Brief:
    """What all the tasks of one capture share."""

    id: str
    request: Request
    launch: Launch
    device: str | None
    cwd: str
    luggage: dict[str, bytes]
    variables: dict[str, str]
    git: dict[str, Any] | None  # The driver's: the node has the files, but not their repository.
    store_settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Order:
    """What is known once the capture is planned."""

    environment: dict[str, Any]
    ticket: Ticket | None
    inputs: Address | None


@dataclass(frozen=True)
class Outcome:
    case: Case
    environment: dict[str, Any]
    files: Parcel | None  # None: the node has uploaded them.


def plan(brief: Brief) -> Plan:
    with _station(brief) as station:
        return station.plan


def estimate(brief: Brief) -> dict[int, Estimate]:
    with _station(brief) as station:
        return station.first.estimates()


def run(brief: Brief, order: Order, job: Job, inputs: Parcel | None) -> Outcome:
    with _station(brief) as station:
        station.require_software(order.environment)
        return station.run(order, job, inputs)


class _Station:
    def __init__(self, brief: Brief) -> None:
        self.key = _key(brief)
        self._scratch = Path(tempfile.mkdtemp(prefix="numdiff-")).resolve()
        self._lifeline = _removed_at_exit(self._scratch)
        self._tree, self._spool = self._scratch / "tree", self._scratch / "spool"
        self._courier: tuple[Courier | None] | None = None
        self._stops: list[Lane | Worker] = []
        try:
            self._start(brief)
        except BaseException as error:
            self.close()
            if isinstance(error, NumdiffError):
                raise NumdiffError(f"on the Ray node {_node()}: {self._at_home(str(error))}") from None
            raise

    def _start(self, brief: Brief) -> None:
        """The driver's files lie under ``tree`` as they do under its root, so every relative path holds."""
        for path, data in brief.luggage.items():
            (file := self._away(path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        (cwd := self._away(brief.cwd)).mkdir(parents=True, exist_ok=True)
        targets = [str(self._away(each)) if os.path.isabs(each) else each for each in brief.request.targets]
        request = replace(brief.request, targets=targets)
        launch = replace(
            brief.launch, compile_cache=brief.launch.compile_cache or str(self._scratch / "cache")
        )
        self.first = Worker(request, launch, brief.device, cwd=cwd)
        self._stops.append(self.first)
        plan = from_json(Plan, json.loads(self._at_home(dumps(self.first.plan()))))
        environment = {name: section for name, section in plan.environment.items() if name != "git"}
        self.plan = replace(plan, environment=environment | ({"git": brief.git} if brief.git else {}))
        self._lane = Lane(request, launch, plan.devices[0], self._spool, self.first, cwd=cwd)
        self._stops.append(self._lane)

    def _away(self, path: str) -> Path:
        return self._tree / path.lstrip("/")

    def _at_home(self, text: str) -> str:
        return text.replace(str(self._tree), "")

    def require_software(self, planned: dict[str, Any]) -> None:
        found = software_differences(self.plan.environment, planned)
        if found:
            said = "; ".join(f"{path} is {here} there, not {first}" for path, here, first in found)
            raise NumdiffError(
                f"the Ray node {_node()} has other software than the one that planned the capture: {said}. "
                "Give every node the same, and finish with --resume"
            )

    def run(self, order: Order, job: Job, inputs: Parcel | None) -> Outcome:
        if order.inputs is not None and input_files(job):
            copy_files(inputs or reach(order.inputs), input_files(job), self._spool / ".inputs")
            job = replace(job, stored_root=str(self._spool / ".inputs"))
        jobs, cases = iter([job]), []
        self._lane.run(lambda: next(jobs, None), lambda _, case: cases.append(case))
        case = from_json(Case, json.loads(self._at_home(dumps(cases[0]))))
        spool = LocalFolder(str(self._spool))
        case = replace(seal(case, SafetensorsStore(spool)), node=_node())
        if (courier := self._courier_for(order.ticket)) is not None:
            courier.deliver(case)
        files = None if courier else pack(spool, files_of(case))
        for folder in self._spool.glob("*"):  # What is mapped stays readable.
            if folder.name != CODE:
                shutil.rmtree(folder)
        return Outcome(case, self.plan.environment, files)

    def _courier_for(self, ticket: Ticket | None) -> Courier | None:
        """None where the URL does not lead this node to the driver's store."""
        if self._courier is None:
            self._courier = (None,)
            with contextlib.suppress(NumdiffError):
                if ticket is not None and (courier := Courier(ticket, self._spool)).is_owner():
                    self._courier = (courier,)
        return self._courier[0]

    def close(self) -> None:
        for each in self._stops:
            each.stop()
        os.close(self._lifeline)


def _removed_at_exit(folder: Path) -> int:
    """The folder goes once the returned descriptor is closed. Ray ends its processes without a chance to tidy up."""
    watched, held = os.pipe()
    script = 'exec 3<&0; (read line <&3; rm -rf -- "$0") &'
    quiet = subprocess.DEVNULL
    subprocess.run(
        ["sh", "-c", script, folder], stdin=watched, stdout=quiet, stderr=quiet, start_new_session=True
    )
    os.close(watched)
    return held


@dataclass
class _Held:
    station: _Station | None = None
    timer: threading.Timer | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)

    def drop(self) -> None:
        if self.station is not None:
            self.station.close()
        self.station = None

    def drop_if_idle(self) -> None:
        with self.lock:
            if self.timer is threading.current_thread():
                self.drop()


_held = _Held()


@contextlib.contextmanager
def _station(brief: Brief) -> Iterator[_Station]:
    os.environ.update(brief.variables)
    apply_store_settings(brief.store_settings)
    with _held.lock:
        if _held.timer is not None:
            _held.timer.cancel()
        try:
            if _held.station is None or _held.station.key != _key(brief):
                _held.drop()
                _held.station = _Station(brief)
            yield _held.station
        except Unreachable:
            raise
        except BaseException as error:
            _held.drop()
            if isinstance(error, OSError | WriteError):
                raise NumdiffError(f"the Ray node {_node()} cannot write its files: {error}") from None
            raise
        finally:
            _held.timer = threading.Timer(_IDLE_SECONDS, _held.drop_if_idle)
            _held.timer.daemon = True
            _held.timer.start()


def _key(brief: Brief) -> tuple[str | None, ...]:
    """Ray may give a process's next task another GPU."""
    return brief.id, *map(os.environ.get, _VISIBLE)


def _node() -> str:
    import ray

    gpus = "".join(f" GPU {each}" for each in ray.get_gpu_ids())
    return f"{ray.util.get_node_ip_address()} {ray.get_runtime_context().get_node_id()[:8]}{gpus}"
