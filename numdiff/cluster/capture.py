"""Running ``capture --ray``, with a task for each case. The driver runs no kernel and needs no GPU."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numdiff.capture.driver.executor import Executor, Workload
from numdiff.capture.plan.replay import input_files
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.cluster import node_worker
from numdiff.cluster.code_bundle import bundle_code
from numdiff.cluster.files import address_of, bundle_files, store_settings
from numdiff.cluster.node_worker import JobConfig, TaskArgs, TaskResult
from numdiff.cluster.session import ATTEMPTS, as_task, connected, node_resources, spread
from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import case_key
from numdiff.snapshot.manifest import Case, Failure, Run, files_of
from numdiff.snapshot.storage.folder import copy_files
from numdiff.snapshot.writing.upload import UrlWriter


@contextlib.contextmanager
def ray_executor(
    address: str, request: CaptureOptions, worker_options: WorkerOptions, *, uses_urls: bool
) -> Iterator[Executor]:
    """Yield an executor for a Ray cluster. The settings of object stores go to the nodes only if ``uses_urls``."""
    if worker_options.jobs is not None:
        raise NumdiffError("with --ray, Ray decides how many cases run side by side: leave out --jobs")
    device = _device(worker_options)
    code = bundle_code(request.targets)
    with connected(address):
        here = _here(request)
        needs, threads = _needs(device, here["cpu"]["threads"])
        device = device if "GPU" in needs else "cpu"
        variables = {"OMP_NUM_THREADS": str(threads), **here["variables"]}
        settings = store_settings() if uses_urls else {}
        config = JobConfig(
            uuid.uuid4().hex,
            request,
            worker_options,
            device,
            os.getcwd(),
            code,
            variables,
            here.get("git"),
            settings,
        )
        yield _RayExecutor(config, needs)


def _device(worker_options: WorkerOptions) -> str | None:
    if len(worker_options.devices) > 1 or any(":" in device for device in worker_options.devices):
        raise NumdiffError(
            "with --ray, Ray chooses each GPU: give --device only its kind, such as cuda or cpu"
        )
    return worker_options.devices[0].lower() if worker_options.devices else None


def _here(request: CaptureOptions) -> dict[str, Any]:
    """Return the environment that a capture on this machine would have, for its commit, threads and variables."""
    import torch

    from numdiff.capture.environment import describe_environment

    folders = [os.path.dirname(target) or "." for target in request.targets if os.path.isfile(target)]
    return describe_environment(torch.device("cpu"), code_folder=folders[0] if folders else ".")


def _needs(device: str | None, threads: int) -> tuple[dict[str, float], int]:
    """Return a task's resources and threads. On a CPU the bits depend on the threads, so they match a local run's."""
    nodes = node_resources()
    with_gpus = [node for node in nodes if node.get("GPU")]
    if device != "cpu" and (with_gpus or device is not None):  # An autoscaler may yet add the GPUs.
        shares = [int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus]
        return {"GPU": 1}, max(min(shares, default=1), 1)
    return {"CPU": min([threads, *(node["CPU"] for node in nodes if node.get("CPU"))])}, threads


class _RayExecutor:
    def __init__(self, config: JobConfig, needs: dict[str, float]) -> None:
        import ray

        self._config, self._needs = ray.put(config), needs
        self._environment: dict[str, Any] = {}

    def plan(self) -> CapturePlan:
        plan: CapturePlan = self._ask(node_worker.plan)
        if "GPU" in self._needs and plan.environment["device"]["type"] == "cpu":
            note = "Ray gave the task a GPU, but torch finds none on that node: the cases run on the CPU"
            plan = replace(plan, notes=[*plan.notes, note])
        self._environment = plan.environment
        return plan

    def estimates(self) -> dict[int, SizeEstimate]:
        return self._ask(node_worker.estimate)

    def _ask(self, function: Any) -> Any:
        task = as_task(function, self._needs)
        [(_, result)] = spread([self._config], lambda config, _: task.remote(config), self._needs)
        if isinstance(result, Exception):
            raise NumdiffError(
                f"Ray lost the process that loads the kernels {ATTEMPTS} times ({type(result).__name__})"
            )
        return result

    def run(self, work: Workload) -> list[dict[str, Any]]:
        old, writer = work.inputs_from, work.writer
        token = writer.token if isinstance(writer, UrlWriter) else None
        args = TaskArgs(self._environment, token, address_of(old.folder) if old else None)
        task = as_task(node_worker.run, self._needs)

        def submit(job: CaseJob, lacking: set[str]) -> Any:
            work.observer.started(job)
            inputs = bundle_files(old.folder, input_files(job)) if old and lacking else None
            return task.remote(self._config, args, job, inputs)

        environments = []
        for job, result in spread(work.jobs, submit, self._needs):
            if not isinstance(result, TaskResult):
                writer.add(case := _lost(job, result))
            else:
                case = _stored(result, work)
                environments += [result.environment] * (result.environment not in environments)
            work.added(job, case)
        return environments


def _stored(result: TaskResult, work: Workload) -> Case:
    if result.files is None:
        assert isinstance(work.writer, UrlWriter)
        work.writer.record(result.case)
    else:
        copy_files(result.files, files_of(result.case), work.writer.root)
        work.writer.add(result.case)
    return result.case


def _lost(job: CaseJob, error: Exception) -> Case:
    """Return the record of a case that took its Ray process or its node with it at every attempt."""
    message = f"Ray lost the process or the node that ran it, {ATTEMPTS} times ({type(error).__name__})"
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
