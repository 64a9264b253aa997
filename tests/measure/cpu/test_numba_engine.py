"""The CPU kernels against the definition, on seeded data of every dtype, shape and kind."""

import itertools
import random
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from engine_cases import (
    FLOATS,
    KINDS,
    LIMITS,
    defined,
    differences,
    job_at_the_limit,
    make_job,
    moved,
    seeded_job,
    tensors,
    with_noise,
)

from numdiff.arrays import Array, MemorySource
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.measure import dispatch, numpy_engine, threads
from numdiff.measure.cpu import engine, scalars
from numdiff.measure.stats import LOCATION_FIELDS, StatsRequest
from numdiff.rule import Rule

pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(engine, "WINDOW_BYTES", 1 << 16)
    monkeypatch.setattr(dispatch, "PIECE", 1 << 12)


@pytest.fixture
def no_numpy(monkeypatch):
    for name in ("measure_part", "measure_alike"):
        monkeypatch.setattr(numpy_engine, name, lambda *_: pytest.fail("NumPy was asked"))


def unaligned(array):
    data = np.concatenate([np.zeros(1, np.uint8), array.raw(0, array.size)])
    return Array(array.dtype, array.shape, MemorySource(data[1:]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_totals_are_the_definitions(dtype):
    start = 1000 * FLOATS.index(dtype)
    jobs = [
        seeded_job(start + number, dtype=dtype, noisy=number % 3 == 1) for number in range(9 * len(KINDS))
    ]
    found = dispatch.measure([moved(job, unaligned) if place % 4 else job for place, job in enumerate(jobs)])
    assert {place: wrong for place, job in enumerate(jobs) if (wrong := differences(found[place], job))} == {}


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("columns", [16, 48, 64, 100, 1056])
def test_rows_that_fill_whole_registers_and_rows_that_do_not(dtype, columns):
    jobs = [seeded_job(number, dtype=dtype, shape=(3, 13, columns)) for number in range(3 * len(KINDS))]
    found = dispatch.measure(jobs)
    assert {place: wrong for place, job in enumerate(jobs) if (wrong := differences(found[place], job))} == {}


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("referenced", [False, True])
def test_zeros_on_some_sides_alone_are_counted(dtype, referenced):
    for zeroed in itertools.product([0, 1], repeat=3):
        sides = tensors(dtype, (32, 512), "plain")
        for side in itertools.compress(sides, zeroed):
            side[20, 300], side[3, 7] = 0.0, -0.0
        job = make_job(*sides[: 2 + referenced])
        assert differences(dispatch.measure([job])[0], job) == {}, zeroed


def test_sides_and_references_of_other_dtypes():
    for number in range(60):
        rng = random.Random(number)
        sides = tensors("float32", (19, 300), rng.choice(["plain", "far", "sparse", "nonfinite"]), number)
        job = make_job(
            *(side.to(getattr(torch, rng.choice(FLOATS[:5]))) for side in sides), **rng.choice(LIMITS[:6])
        )
        assert differences(dispatch.measure([job])[0], job) == {}, number


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_small_jobs_are_measured_together_with_their_own_limits(dtype):
    jobs = [
        seeded_job(number, dtype=dtype, shape=(5, 40), limits={}, referenced=False) for number in range(40)
    ]
    jobs = [replace(job, floor=place % 3 / 7, local=1.0 + place) for place, job in enumerate(jobs)]
    assert [differences(found, job) for found, job in zip(dispatch.measure(jobs), jobs, strict=True)] == [
        {}
    ] * 40


@pytest.mark.parametrize("dtype", [name for name in FLOATS if name != "float64"])
def test_the_kernels_need_no_help_below_float64(dtype, no_numpy):
    jobs = [seeded_job(number, dtype=dtype, shape=(35, 600)) for number in range(2 * len(KINDS))]
    jobs = [replace(job, bitwise=False) for job in jobs]  # NumPy compares the bits of two NaN.
    assert [totals.measured > 0 for totals in dispatch.measure(jobs)] == [True] * len(jobs)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("kind", ["sparse", "nonfinite"])
def test_ordinary_values_and_infinities_need_only_the_quick_kernel(kernels, no_numpy, dtype, kind):
    job = make_job(*tensors(dtype, (35, 600), kind))
    quick = lambda careful, _: None if careful else kernels[False]  # noqa: E731
    found = engine.measure_large(
        [job, with_noise(job), replace(job, reference=None)], quick, lambda *_: None, {}
    )
    assert all(totals.measured for totals in found)


@pytest.mark.parametrize("shape", [(50, 2400), (3, 12345), (20001,), (2100, 17)])
@pytest.mark.parametrize("noisy", [False, True])
def test_a_window_of_many_blocks(shape, noisy, monkeypatch):
    monkeypatch.setattr(engine, "WINDOW_BYTES", 1 << 24)
    jobs = [seeded_job(number, dtype=FLOATS[number % 4], shape=shape, noisy=noisy) for number in range(1, 6)]
    assert [differences(found, job) for found, job in zip(dispatch.measure(jobs), jobs, strict=True)] == [
        {}
    ] * 5


@pytest.mark.parametrize("extreme", [1e-60, 1e-38, 1e60])
def test_a_reference_beyond_float32_keeps_its_value(extreme):
    old, new, true = tensors("float32", (20, 300), "plain")
    true[3, 5], new[7, 7] = extreme, torch.nan
    job = with_noise(make_job(old, new, true))
    assert differences(dispatch.measure([job])[0], job) == {}


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_values_that_are_never_negative_have_their_zeroed_ones_counted(dtype):
    old, new, true = (side.abs() for side in tensors(dtype, (35, 600), "plain"))
    old[30, 1], new[0, 5], new[34, 599] = 0, 0, -1
    (found,) = dispatch.measure([make_job(old, new, true)])
    assert (found.negative, found.old.zeroed, found.new.zeroed) == (0, 1, 2)


def test_float16_is_widened_rightly_on_a_processor_that_cannot():
    patterns = np.arange(1 << 16).astype(np.int16)
    found = list(map(numba.njit(scalars._half_by_arithmetic), patterns))
    np.testing.assert_array_equal(found, patterns.view(np.float16))
    np.testing.assert_array_equal(np.signbit(found), patterns < 0)


@pytest.mark.parametrize("name", [name for name in DTYPES if name not in FLOATS])
def test_other_dtypes_get_the_definition_itself(name):
    dtype, rng = DTYPES[name], np.random.default_rng(0)
    data = rng.integers(0, 2 if name == "bool" else 64, (2, 640 * dtype.bits // 8), dtype=np.uint8)
    old, new = (Array(dtype, (20, 32), MemorySource(side)) for side in data)
    job = StatsRequest(old, new, None, dtype.part, 2.0**-16, 2.0**-126, ulps=1)
    assert dispatch.measure([job]) == [defined(job)]


@pytest.mark.parametrize("shape", [(6, 9, 1, 700), (9000, 3, 2), (40, 40, 5, 3)])
def test_the_box_is_tight_when_most_tiles_add_nothing_to_it(shape, monkeypatch):
    monkeypatch.setattr(engine, "WINDOW_BYTES", 1 << 24)
    old = tensors("float32", shape, "plain")[0]
    box = tuple((length // 3, length - length // 5) for length in shape)
    new = old.clone()
    new[tuple(slice(*bounds) for bounds in box)] += 1
    (found,) = dispatch.measure([make_job(old, new)])
    assert (found.box, found.beyond) == (box, int((new != old).sum()))


def test_the_largest_error_is_exact_where_float32_ties():
    old, new = torch.zeros(64, 512), torch.ones(64, 512)
    old[:], old[50, 300] = 1e-12, -1e-12
    (found,) = dispatch.measure([make_job(old, new)])
    assert (found.max_abs, found.max_abs_at) == (1 - old[50, 300].item(), 50 * 512 + 300)


def test_totals_do_not_depend_on_the_number_of_threads(monkeypatch):
    jobs = [seeded_job(number, shape=(100, 700)) for number in range(len(KINDS))]
    found = []
    for count in (1, 2, 7):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        found.append(repr(dispatch.measure(jobs)))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    "rule", [None, Rule(rtol=2**-7, atol=1e-5), Rule(ulps=2), Rule(outliers=5), Rule(exact=True)]
)
def test_a_verdict_does_not_depend_on_the_engine(rule):
    pairs = [ArrayPair(job.old, job.new, job.reference, rule) for job in map(seeded_job, range(60))]
    with dispatch.numpy_only():
        true = assess(pairs)
    assert {each.verdict for each in true} >= {"values", "nonfinite"}
    facts = [
        [(a.verdict, a.exceeding, a.region, a.max_abs_error) for a in side] for side in (assess(pairs), true)
    ]
    assert facts[0] == facts[1]


@pytest.mark.parametrize("referenced", [False, True])
@pytest.mark.parametrize(("local", "nan", "read"), [(9.0, False, 2), (9.0, True, 3), (1e6, False, 1)])
def test_a_pass_for_places_reads_only_the_windows_that_have_some(referenced, local, nan, read):
    old, new, true = tensors("bfloat16", (320, 256), "plain")
    new[5, 7] += 3
    new[300, 200] -= 5
    new[150, 9] = torch.nan if nan else new[150, 9]
    job, peaks, heard = make_job(old, new, true if referenced else None), {}, []
    dispatch.measure([job], peaks=peaks)
    job = replace(job, local=local, places_only=True)
    (found,) = dispatch.measure([job], peaks=peaks, advance=lambda _, done: heard.append(done))
    (whole,) = dispatch.measure([job])
    assert [getattr(found, name) for name in LOCATION_FIELDS] == [
        getattr(whole, name) for name in LOCATION_FIELDS
    ]
    assert (len(heard), found.beyond) == (read, 2 + nan if local < 10 else 0)


@pytest.mark.parametrize("dtype", FLOATS[:4])
def test_windows_that_are_left_out_change_no_place(dtype):
    for number in range(len(KINDS)):
        job, peaks = seeded_job(number, dtype=dtype, shape=(100, 700), limits={}), {}
        (first,) = dispatch.measure([job], peaks=peaks)
        job = replace(job, local=max(first.new.max_z, 1) * [0.5, 0.95, 2][number % 3], places_only=True)
        found, whole = (dispatch.measure([job], peaks=known)[0] for known in (peaks, {}))
        assert [getattr(found, name) for name in LOCATION_FIELDS] == [
            getattr(whole, name) for name in LOCATION_FIELDS
        ], number


def test_the_definition_decides_what_is_within_float32_of_a_limit():
    job = make_job(*tensors("float32", (100, 700), "plain")[:2])

    def judged(least):
        return assess([ArrayPair(job.old, job.new, rule=Rule(min_sqnr=least))])[0]

    with dispatch.numpy_only():
        true = judged(0).sqnr_db
    assert judged(0).sqnr_db != true
    assert [judged(true + off).verdict for off in (-1e-10, 1e-10)] == ["close", "values"]


def test_an_element_exactly_at_the_limit_is_within_it():
    (found,) = dispatch.measure([job_at_the_limit()])
    assert (found.new.max_z, found.beyond) == (2, 0)


def test_a_damaged_window_spoils_only_its_job_and_progress_adds_up():
    class Truncated(MemorySource):
        def read(self, start, stop):
            if stop > 100_000:
                raise DamagedError("it is truncated")
            return self.data[start:stop]

    job, heard = make_job(*tensors("float32", (100, 700), "plain")), [0, 0]
    broken = replace(job, new=replace(job.new, source=Truncated(job.new.source.data)))
    found = dispatch.measure(
        [broken, job], advance=lambda place, done: heard.__setitem__(place, heard[place] + done)
    )
    assert (str(found[0]), found[1].measured, heard[1]) == ("it is truncated", 70_000, 70_000)
