"""The self-test that a GPU kernel must pass, held to engines that are right and engines that are planted wrong."""

from dataclasses import replace

import pytest
from engine_cases import FLOATS, SHAPES, defined, on_device, seeded_job

from numdiff.measure.gpu import self_test
from numdiff.measure.gpu.variants import variant_for


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    monkeypatch.setattr(self_test, "_passed", set())


def job_of(dtype="float32", shape=(64, 700), *, skew=0, **options):
    job = seeded_job(0, dtype=dtype, shape=shape, limits={}, **{"referenced": False} | options)
    return on_device(job, "cpu", skew=skew)


def try_out(engine, job, careful=False):
    self_test.require_agreement(lambda trial, variant: engine(trial), job, variant_for(job, careful=careful))


def trials_of(job, careful=False):
    """What a right engine is given when it is asked for twice."""
    seen = []
    for _ in range(2):
        try_out(lambda trial: seen.append(trial) or defined(trial), job, careful)
    return seen


@pytest.mark.parametrize("careful", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_right_engine_is_tried_once_on_faults_of_each_kind(dtype, careful):
    signed, found = map(defined, trials_of(job_of(dtype, referenced=True), careful))
    assert signed.negative and not found.negative
    assert found.beyond and found.from_zero and found.new.zeroed and found.old.zeroed
    assert found.nonfinite == found.both_nan == (careful or dtype == "float64")


def test_the_trial_of_a_request_with_noise_has_elements_on_both_sides_of_the_cap():
    found, _ = map(defined, trials_of(job_of("bfloat16", noisy=True)))
    assert 0 < found.new.capped < found.measured / 2


@pytest.mark.parametrize("skew", [0, 1])
@pytest.mark.parametrize(
    "shape", [*SHAPES[:-2], (100, 1002), (64, 2048), (70_001,), (5, 9000), (40, 900, 3)], ids=str
)
def test_the_trial_suits_the_jobs_own_variant(shape, skew):
    job = job_of("bfloat16", shape, skew=skew)
    assert list(map(variant_for, trials_of(job))) == [variant_for(job)] * 2


def test_another_dtype_or_alignment_is_tried_anew():
    for job in (
        job_of("float8_e5m2"),
        job_of("float8_e4m3fn"),
        job_of(shape=(9, 701)),
        job_of(shape=(9, 701), skew=1),
    ):
        assert len(trials_of(job)) == 2


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (lambda job: defined(replace(job, new=job.old)), "from_zero"),
        (lambda job: defined(job)._replace(max_abs_at=0), "max_abs_at"),
        (lambda job: defined(job)._replace(beyond=0), "beyond"),
        (lambda job: defined(job)._replace(negative=0), "negative"),
        (lambda job: (true := defined(job))._replace(new=true.new._replace(zeroed=0)), "new.zeroed"),
        (lambda job: defined(job)._replace(box=((0, 1), (0, 1))), "box"),
        (lambda job: (true := defined(job))._replace(new=true.new._replace(max_z=0.0)), "new.max_z"),
        (lambda job: (true := defined(job))._replace(weight=true.weight * 0.9), "weight"),
    ],
)
def test_a_miscompiled_engine_is_refused_every_time(fault, name):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"its {name} is wrong"):
            try_out(fault, job_of())


def test_an_engine_that_declines_the_trial_has_not_passed_it():
    with pytest.raises(RuntimeError, match="declines ordinary values"):
        try_out(lambda trial: None, job_of())
