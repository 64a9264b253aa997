"""The display names what is running, and claims no more of the time left than it knows."""

import io

import pytest
from rich.console import Console
from snapshots import ENVIRONMENT

from numdiff.capture.protocol import CapturePlan, CaseJob
from numdiff.cli.capture_progress import CaptureProgress

JOBS = [CaseJob(n, kernel, f"n={n}", {}, [], "") for n, kernel in enumerate(["quick"] * 3 + ["[slow]"] * 5)]


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
def progress(now):
    progress = CaptureProgress(lambda: now[0])
    environment = ENVIRONMENT | {"device": {"name": "cpu"}}
    progress.began("out", CapturePlan(environment, [], 0, {}, JOBS), JOBS)
    return progress


def test_the_time_left_goes_by_each_kernels_cases(progress, now):
    progress.started(JOBS[0]), progress.started(JOBS[3])
    assert progress.time_left() == ""
    now[0] = 2
    progress.stored(JOBS[0]), progress.started(JOBS[1])
    assert progress.time_left() == "at least 0:00:02 left"
    now[0] = 4
    progress.stored(JOBS[1]), progress.started(JOBS[2])
    now[0] = 6
    progress.stored(JOBS[2]), progress.started(JOBS[4])
    now[0] = 20
    progress.stored(JOBS[3]), progress.started(JOBS[5])
    assert progress.time_left() == "about 0:00:33 left"  # Two workers have 6 + 20 + 2 * 20 seconds of work.
    now[0] = 100
    assert progress.time_left() == "at least 0:00:20 left"


def test_the_running_cases_are_listed(progress, now):
    for job in JOBS[2:5]:
        progress.started(job)
        now[0] += 1
    progress.stored(JOBS[2]), progress.postponed(JOBS[4])
    Console(file=(screen := io.StringIO()), width=100).print(progress.display())
    bar, *running = screen.getvalue().splitlines()
    assert "1/8  0:00:03" in bar and running == ["  0:00:02  [slow]/n=3"]
