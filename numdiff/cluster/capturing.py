"""``capture --ray``: a task for each case. The driver runs no kernel and needs no GPU."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numdiff.capture.crew import Crew, Work
from numdiff.capture.replaying import input_files
from numdiff.capture.request import Estimate, Job, Launch, Plan, Request
from numdiff.cluster import station
from numdiff.cluster.access import address_of, pack, store_settings
from numdiff.cluster.luggage import pack_luggage
from numdiff.cluster.session import RETRIES, connected, first_done, losses, node_resources, result_of
from numdiff.cluster.spreading import as_task, spread
from numdiff.cluster.station import Brief, Order, Outcome
from numdiff.errors import NumdiffError
from numdiff.snapshot.copying import copy_files
from numdiff.snapshot.keys import case_key
from numdiff.snapshot.manifest import Case, Failure, Run, files_of
from numdiff.snapshot.uploading import Uploader


@contextlib.contextmanager
def ray_crew(address: str, request: Request, launch: Launch, *, uses_urls: bool) -> Iterator[Crew]:
    """The settings of object stores are sent to the nodes only if the job ``uses_urls``."""
    device = _device(launch)
    luggage = pack_luggage(request.targets)
    here = _here(request)
    with connected(address):
        needs, threads = _needs(device, here["cpu"]["threads"])
        device = device if "GPU" in needs else "cpu"
        variables = {"OMP_NUM_THREADS": str(threads), **here["variables"]}
        settings = store_settings() if uses_urls else {}
        brief = Brief(
            uuid.uuid4().hex,
            request,
            launch,
            device,
            os.getcwd(),
            luggage,
            variables,
            here.get("git"),
            settings,
        )
        yield _RayCrew(brief, needs)


def _device(launch: Launch) -> str | None:
    if len(launch.devices) > 1 or any(":" in device for device in launch.devices):
        raise NumdiffError(
            "with --ray, Ray chooses each GPU: give --device only its kind, such as cuda or cpu"
        )
    return launch.devices[0].lower() if launch.devices else None


def _here(request: Request) -> dict[str, Any]:
    """The commit, the threads and the variables that a capture on this machine would have."""
    import torch

    from numdiff.capture.environment import describe_environment

    folders = [os.path.dirname(target) or "." for target in request.targets if os.path.isfile(target)]
    return describe_environment(torch.device("cpu"), code_folder=folders[0] if folders else ".")


def _needs(device: str | None, threads: int) -> tuple[dict[str, float], int]:
    """A task's resources and threads. On a CPU the bits depend on the threads, so those are a local run's."""
    nodes = node_resources()
    with_gpus = [node for node in nodes if node.get("GPU")]
    if device != "cpu" and (with_gpus or device is not None):  # An autoscaler may yet add the GPUs.
        shares = [int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus]
        return {"GPU": 1}, max(min(shares, default=1), 1)
    return {"CPU": min([threads, *(node["CPU"] for node in nodes if node.get("CPU"))])}, threads


class _RayCrew:
    def __init__(self, brief: Brief, needs: dict[str, float]) -> None:
        import ray

        self._brief, self._needs = ray.put(brief), needs
        self._environment: dict[str, Any] = {}

    def plan(self) -> Plan:
        plan: Plan = self._ask(station.plan)
        if "GPU" in self._needs and plan.environment["device"]["type"] == "cpu":
            note = "Ray gave the task a GPU, but torch finds none on that node: the cases run on the CPU"
            plan = replace(plan, notes=[*plan.notes, note])
        self._environment = plan.environment
        return plan

    def estimates(self) -> dict[int, Estimate]:
        return self._ask(station.estimate)

    def _ask(self, function: Any) -> Any:
        try:
            return result_of(first_done([as_task(function, self._needs).remote(self._brief)], self._needs))
        except losses():
            raise NumdiffError(f"Ray lost the process that loads the kernels {RETRIES + 1} times") from None

    def run(self, work: Work) -> list[dict[str, Any]]:
        old, sink = work.inputs_from, work.sink
        ticket = sink.ticket if isinstance(sink, Uploader) else None
        order = Order(self._environment, ticket, address_of(old.folder) if old else None)
        task = as_task(station.run, self._needs)

        def submit(job: Job, lacking: set[str]) -> Any:
            inputs = pack(old.folder, input_files(job)) if old and lacking else None
            return task.remote(self._brief, order, job, inputs)

        environments = []
        for job, result in spread(work.jobs, submit, self._needs):
            if not isinstance(result, Outcome):
                sink.add(case := _lost(job, result))
            else:
                case = _stored(result, work)
                environments += [result.environment] * (result.environment not in environments)
            work.added(job, case)
        return environments


def _stored(outcome: Outcome, work: Work) -> Case:
    if outcome.files is None:
        assert isinstance(work.sink, Uploader)
        work.sink.record(outcome.case)
    else:
        copy_files(outcome.files, files_of(outcome.case), work.sink.root)
        work.sink.add(outcome.case)
    return outcome.case


def _lost(job: Job, error: Exception) -> Case:
    """A case that took its Ray process or its node with it at every attempt."""
    message = f"Ray lost the process or the node that ran it, {RETRIES + 1} times ({type(error).__name__})"
    run = Run(
        failure=Failure("out_of_memory" if "Memory" in type(error).__name__ else "crash", message, "inputs")
    )
    return Case(
        job.kernel,
        job.key or case_key(job.params) or "default",
        job.params,
        None,
        run,
        None,
        dict.fromkeys(job.backends, run),
    )
