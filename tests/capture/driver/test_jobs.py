"""Cases run side by side, and neither their results nor their failures depend on their neighbours."""

import os
import threading
from contextlib import nullcontext

import pytest
import torch
from captures import capture, digests, write_kernels
from command import numdiff

from numdiff.capture.driver import capacity
from numdiff.capture.driver.capacity import Capacity
from numdiff.capture.driver.schedule import Schedule
from numdiff.capture.hooks.device_sharing import DeviceLock
from numdiff.capture.machine import available_memory, core_count
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate, WorkerMemory

GIB = 1 << 30

KERNELS = """
import ctypes, pathlib

workers = pathlib.Path(os.environ["WORKERS"])
(workers / str(os.getpid())).touch()

def alive():
    return sum(os.path.exists(f"/proc/{each.name}") for each in workers.glob("[0-9]*"))

def meet(x):
    # None of the three can finish before all of them have begun.
    (workers / f"met{os.getpid()}").touch()
    while len(list(workers.glob("met*"))) < int(os.environ["JOBS"]):
        time.sleep(0.01)
    return x.sum(), torch.get_num_threads(), os.getppid()

def hungry(x):
    if alive() > 1:
        raise MemoryError
    return x * 2

def killed(x):
    if alive() > 1:
        os.kill(os.getpid(), 9)
    return x * 2

def kernel(name, backends, **options):
    inputs = lambda rng, seed=0: {"x": rng.normal(100_000).requires_grad_()}
    return Kernel(name, inputs=inputs, backends=backends, reference=False, **options)

kernels = [
    kernel("meet", {"eager": meet}, sweep={"seed": [0, 1, 2]}),
    kernel("hungry", {"eager": hungry}),
    kernel("killed", {"eager": killed}),
    kernel("broken", {"segfault": lambda x: ctypes.string_at(0), "eager": lambda x: torch.dropout(x, 0.5, True)}),
    kernel("greedy", {"eager": lambda x: torch.empty(2**50)}),
]
"""

TIMED = """
import pathlib
from numdiff.capture.hooks.device_sharing import DEVICE_LOCK

def backend(x):
    if not pathlib.Path(f"began{len(x)}").exists():
        pathlib.Path(f"began{len(x)}").touch()
        while len(list(pathlib.Path().glob("began*"))) < 3:
            time.sleep(0.01)
        with DEVICE_LOCK.exclusive():
            began = time.monotonic()
            time.sleep(1.5)
            with open("timed", "a") as file:
                print(began, time.monotonic(), file=file)
    return x

timed = Kernel("timed", inputs=lambda n: {"x": torch.ones(n)}, backends={"eager": backend}, sweep={"n": [1, 2, 3]})
"""

ONCE = """
os.mkdir("imported")  # As a file that takes a fixed port would, it fails in a second worker.

def backend(x):
    time.sleep(0.2)
    return x

once = Kernel("once", inputs=lambda n: {"x": torch.ones(n)}, backends={"eager": backend}, sweep={"n": [1, 2, 3]})
"""


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    if not os.path.exists("/proc/self"):
        pytest.skip("needs /proc")
    folder = tmp_path_factory.mktemp("jobs")
    kernels, made = write_kernels(folder, KERNELS), {}
    for jobs in (1, 3):
        (workers := folder / f"workers{jobs}").mkdir()
        env = {"WORKERS": str(workers), "JOBS": str(jobs), "OMP_NUM_THREADS": "2"}
        made[jobs] = capture(kernels, folder / f"out{jobs}", "--jobs", jobs, env=env, status=1)
    return made


def test_the_snapshot_does_not_depend_on_the_number_of_jobs(captures):
    alone, together = captures.values()
    assert list(digests(together).items()) == list(digests(alone).items())
    assert together.manifest["environment"] == alone.manifest["environment"]
    assert together.manifest["request"] == alone.manifest["request"]


def test_the_workers_come_from_one_process_and_keep_their_threads(captures):
    values = [captures[3].run("meet", case=case)["values"] for case in range(3)]
    assert values[0] == values[1] == values[2]
    assert values[0]["output.1"] == captures[1].run("meet")["values"]["output.1"]


@pytest.mark.parametrize("jobs", [1, 3])
def test_only_what_fails_alone_is_a_failure(captures, jobs):
    failures = {
        (case["kernel"], name): run["failure"]["kind"]
        for case in captures[jobs].manifest["cases"]
        for name, run in case["backends"].items()
        if "failure" in run
    }
    assert failures == {("broken", "segfault"): "crash", ("greedy", "eager"): "out_of_memory"}


def test_workers_time_one_at_a_time_and_their_wait_is_no_timeout(tmp_path):
    capture(write_kernels(tmp_path, TIMED), "out", "--jobs", 3, "--timeout", 4, cwd=tmp_path)
    times = [float(word) for word in (tmp_path / "timed").read_text().split()]
    assert len(times) == 6 and times == sorted(times)


def test_a_running_case_gives_way_to_a_worker_that_waits_to_time(tmp_path):
    running, timing, waits, order = DeviceLock(), DeviceLock(), threading.Event(), []
    running.open(tmp_path, torch.device("cpu"), nullcontext)
    timing.open(tmp_path, torch.device("cpu"), lambda: nullcontext(waits.set()))

    def time():
        with timing.exclusive():
            order.append("timed")

    with running.shared():
        running.give_way()
        threading.Thread(target=time, daemon=True).start()
        assert waits.wait(60)
        order.append("first pass")
        running.give_way()
        order.append("second pass")
    assert order == ["first pass", "timed", "second pass"]


def test_a_capture_goes_on_without_a_worker_that_cannot_start(tmp_path):
    captured = capture(write_kernels(tmp_path, ONCE), tmp_path / "out", "--jobs", 2, cwd=tmp_path)
    assert "a further worker could not start" in captured.said and "FileExistsError" in captured.said
    assert len(captured.cases("once")) == 3


@pytest.mark.parametrize("command", ["capture", "check"])
def test_a_number_of_jobs_below_one_is_refused(command):
    assert "Invalid value for '--jobs'" in numdiff(command, "--jobs", 0, status=2).stderr


def test_ray_refuses_a_number_of_jobs(tmp_path):
    said = numdiff("capture", "--ray", "local", "--jobs", 2, cwd=tmp_path, status=2).stderr
    assert "leave out --jobs" in said


def jobs_of(*kernels):
    return [CaseJob(index, kernel, "", {}, [], "") for index, kernel in enumerate(kernels)]


def started(schedule):
    assert all(map(schedule.wait_until_needed, range(schedule.workers)))
    return schedule


def test_a_larger_case_waits_until_enough_workers_have_ended():
    schedule = started(Schedule(jobs_of(*"aaaa"), {0: 0, 1: 2}, workers=3, devices=1))
    assert [(job.index, job.neighbours) for job in map(schedule.take, (2, 1))] == [(2, 2), (3, 2)]
    assert schedule.take(0) is None and not schedule.wait_for_job(2)
    schedule.leave(2)
    assert (schedule.take(1).index, schedule.take(0)) == (1, None)
    threading.Timer(0.01, schedule.leave, [1]).start()
    assert schedule.wait_for_job(0)
    assert (job := schedule.take(0)).index == 0 and job.neighbours == 0


def test_a_postponed_case_has_one_worker_on_each_device():
    schedule = started(Schedule(jobs_of(*"abcd"), {}, workers=4, devices=2))
    first, *_ = map(schedule.take, range(4))
    schedule.postpone(first)
    schedule.leave(3)
    assert first.neighbours == 1 and schedule.take(0) is None
    schedule.leave(2)
    assert (again := schedule.take(1)).index == first.index and again.neighbours == 0


@pytest.mark.parametrize(("workers", "order"), [(1, "aaaabb"), (2, "abaaba")])
def test_kernels_take_turns_among_several_workers(workers, order):
    schedule = Schedule(jobs_of(*"aaaabb"), {}, workers, 1)
    assert "".join(schedule.take(0).kernel for _ in order) == order


@pytest.mark.parametrize(("seconds", "needed"), [(0.1, []), (1.5, [1]), (60, [1, 2, 3])])
def test_by_default_a_worker_starts_only_if_there_is_work_for_it(seconds, needed, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("numdiff.capture.driver.schedule.monotonic", lambda: now[0])
    schedule = Schedule(jobs_of(*"aaaaa"), {}, workers=5, devices=1, start_seconds=2.0)
    schedule.take(0), schedule.finish(), schedule.take(0)
    now[0] = seconds
    schedule._closed.wait = lambda _: schedule.close()  # The capture ends while the first idle worker waits.
    assert [number for number in range(1, 5) if schedule.wait_until_needed(number)] == needed


def machine(monkeypatch, *, cores=16, host=128, device=None, devices=1, threads=8, held=0):
    monkeypatch.setattr(capacity, "core_count", lambda: cores)
    monkeypatch.setattr(capacity, "available_memory", lambda: host * GIB)
    environment = {"device": {"type": "cuda" if device else "cpu"}, "cpu": {"threads": threads}}
    memory = WorkerMemory(GIB, held * GIB, device and (device - held) * GIB)
    return Capacity.of_this_machine(CapturePlan(environment, [], 0, {}, [], worker_memory=memory), devices)


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"device": 80}, 16),
        ({"device": 8}, 4),
        ({"device": 8, "devices": 2}, 8),
        ({"device": 80, "held": 19}, 2),
        ({"device": 80, "host": 12}, 3),
        ({"device": 80, "cores": 2, "devices": 4}, 4),
        ({"threads": 8}, 2),
        ({"threads": 1}, 16),
        ({"threads": 32, "host": 1}, 1),
    ],
)
def test_the_default_follows_the_cores_and_the_memory(monkeypatch, options, workers):
    assert machine(monkeypatch, **options).default_workers() == workers


def test_fewer_workers_fit_beside_a_larger_case(monkeypatch):
    h100 = machine(monkeypatch, device=80)
    assert [h100.workers_beside(SizeEstimate("", 0, size * GIB)) for size in (1, 4, 20)] == [16, 4, 0]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
            "sys/fs/cgroup/job/memory.max": "4096\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "proc/meminfo": "MemTotal: 64 kB\nMemAvailable:    4 kB\n",
        },
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    assert core_count(tmp_path) == 96 and available_memory(tmp_path) > 4096
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (core_count(tmp_path), available_memory(tmp_path)) == (1, 4096)
