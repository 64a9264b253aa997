"""The self-test that a GPU kernel must pass, held to engines that are right and engines that are planted wrong."""

from dataclasses import replace

import pytest
from engine_cases import FLOATS, SHAPES, defined, on_device, seeded_job

from numdiff.measure.gpu import self_test
from numdiff.measure.gpu.variants import variant


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    monkeypatch.setattr(self_test, "_passed", set())


def job_of(dtype="float32", shape=(64, 700), *, referenced=False, skew=0):
    return on_device(
        seeded_job(0, dtype=dtype, shape=shape, limits={}, referenced=referenced), "cpu", skew=skew
    )


@pytest.mark.parametrize("careful", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_right_engine_is_tried_once_on_faults_of_each_kind(dtype, careful):
    seen = []

    def engine(trial):
        seen.append(defined(trial))
        return seen[-1]

    for _ in range(2):
        self_test.hold(engine, job_of(dtype, referenced=True), careful)
    (found,) = seen
    assert found.beyond and found.from_zero and found.new.zeroed and found.new.rough and found.old.zeroed
    assert (found.nonfinite, found.both_nan) == (careful, careful)


@pytest.mark.parametrize("skew", [0, 1])
@pytest.mark.parametrize(
    "shape", [*SHAPES[:-2], (100, 1002), (64, 2048), (70_001,), (5, 9000), (40, 900, 3)], ids=str
)
def test_the_trial_runs_the_jobs_own_variant(shape, skew):
    def chosen(job):
        return variant(job, careful=False, ptx=True, aligned=job.old.source.tensor.data_ptr() % 4 == 0)

    job, seen = job_of("bfloat16", shape, skew=skew), []
    self_test.hold(lambda trial: seen.append(chosen(trial)) or defined(trial), job, False)
    assert seen == [chosen(job)]


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (lambda job: defined(replace(job, new=job.old)), "from_zero"),
        (lambda job: defined(job)._replace(max_abs_at=0), "max_abs_at"),
        (lambda job: defined(job)._replace(beyond=0), "beyond"),
        (lambda job: (true := defined(job))._replace(new=true.new._replace(max_z=0.0)), "new.max_z"),
        (lambda job: (true := defined(job))._replace(weight=true.weight * 0.9), "weight"),
    ],
)
def test_a_miscompiled_engine_is_refused_every_time(fault, name):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"its {name} is wrong"):
            self_test.hold(fault, job_of(), False)


def test_an_engine_that_declines_the_trial_has_not_passed_it():
    with pytest.raises(RuntimeError, match="declines ordinary values"):
        self_test.hold(lambda trial: None, job_of(), False)
